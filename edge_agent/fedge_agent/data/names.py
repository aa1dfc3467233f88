"""When two names, of columns or of classes, are the same."""

import re
import unicodedata

# A folded name that is really a number.
NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?(e[+-]?[0-9]{1,3})?")


def fold(name: str) -> str:
    """A name without its letter case, its surrounding spaces or its choice of Unicode form."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def quoted(text: str) -> str:
    """A piece of a file, fit for a one-line message."""
    text = " ".join(text.split())
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'
