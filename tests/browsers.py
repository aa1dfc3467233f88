"""Debian's Chromium, headless, with no way to any host but 127.0.0.1."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.skip("needs chromium (apt-get install chromium)")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@contextmanager
def tab(browser, width=1280, **options):
    """At its end it must have had no error from a script or from its security policy. `asked` is its requests."""
    with browser.new_context(viewport={"width": width, "height": 900}, **options) as context:
        context.set_default_timeout(180_000)
        page, errors = context.new_page(), []
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda line: line.type in ("error", "warning") and errors.append(line.text))
        yield page
        assert [error for error in errors if not error.startswith("Failed to load resource")] == []
