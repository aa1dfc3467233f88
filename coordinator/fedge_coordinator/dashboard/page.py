"""Packs the page into one HTML file, which fetches its view while it is open, or else carries one.

BokehJS comes from the installed `bokeh` package. It and the view are gzipped and in Base64. That makes a report less
than half as long, and leaves no way for a name in the view to be read as markup.
"""

import gzip
from base64 import b64encode
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, distribution
from importlib.resources import files
from pathlib import Path
from string import Template

from msgspec import json

from fedge_coordinator.dashboard.view import ComparisonView, FleetView

LIBRARY = "bokeh/server/static/js/bokeh.min.js", "bokeh/server/static/js/bokeh-api.min.js"
SCRIPTS = "dom", "words", "charts", "answers", "curves", "domains", "timeline", "table", "fleet", "comparison", "main"


def library() -> bytes:
    try:
        package = distribution("bokeh")  # which is never imported
    except PackageNotFoundError:
        raise ModuleNotFoundError("No module named 'bokeh'", name="bokeh") from None
    return b"\n".join(Path(str(package.locate_file(name))).read_bytes() for name in LIBRARY)


def page(view: FleetView | ComparisonView | None = None) -> bytes:
    static, charts = files(__package__) / "static", library()
    script = '"use strict";\n' + "\n".join((static / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    hashes = " ".join(f"'sha256-{b64encode(sha256(each).digest()).decode()}'" for each in (script.encode(), charts))
    # BokehJS makes style elements as it goes. They can fetch nothing.
    policy = f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; "
    policy += "form-action 'none'" + ("" if view else "; connect-src 'self'")
    parts = {"library": _packed(charts), "view": _packed(json.encode(view)) if view else "", "script": script}
    return filled("page.html", policy=policy, **parts)


def filled(template: str, **parts: str) -> bytes:
    """The parts are markup."""
    static = files(__package__) / "static"
    style = "\n".join((static / name).read_text("utf-8") for name in ("theme.css", "page.css"))
    return Template((static / template).read_text("utf-8")).substitute(parts, style=style).encode()


def _packed(data: bytes) -> str:
    return b64encode(gzip.compress(data, 6, mtime=0)).decode()
