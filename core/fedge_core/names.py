"""When two names, of columns, classes or categories, are the same: to a job, to a board and to `init` alike."""

import unicodedata


def fold(name: str) -> str:
    """A name without its letter case, its spare spaces or its choice of Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold().replace("\N{MINUS SIGN}", "-")
