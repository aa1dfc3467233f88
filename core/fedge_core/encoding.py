"""The encoding of a file that a person has saved."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE


def encoding_of(start: bytes) -> str:
    """Excel's "Unicode Text" and Windows PowerShell's `>` write UTF-16, and mark it. Nothing else is guessed."""
    return "utf-16" if start.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
