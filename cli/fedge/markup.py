"""Users' text in Markdown."""

import re
from collections.abc import Iterable

from fedge_core.errors import printable


def span(words: object) -> str:
    """A code span, in which Markdown and HTML mean nothing."""
    text = printable(str(words))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text.strip() else f"`{text}`"


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> list[str]:
    top, *rest = ([str(cell).replace("|", r"\|") for cell in row] for row in (heading, *rows))
    return [f"| {' | '.join(cells)} |" for cells in (top, ["---"] * len(top), *rest)]
