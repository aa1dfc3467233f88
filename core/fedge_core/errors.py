"""The errors that users are meant to read. Anything else that is raised is a fault in fedge."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches

MISSPELT = 0.85  # as difflib measures it: "label" to "labels" is 0.91, "acc_x" to "acc_t" 0.8


class FedgeError(Exception):
    """Something the user can put right. The message says what is wrong, where, and what to do."""


class JobError(FedgeError):
    """The job, or a file that it names, is wrong."""


class BadSetting(JobError, ValueError):
    """From a section's own checks. As a ValueError, it makes msgspec refuse a message that holds such a section."""


class DataError(FedgeError):
    """A device's data cannot be used.

    The message may quote values and stays on the board. `public` quotes none and goes to the coordinator.
    """

    def __init__(self, message: str, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public or message


class CompileError(FedgeError):
    """A model cannot be turned into a graph."""


class NewerFormat(FedgeError):
    """A folder or file is from a newer release, and has been left as it is."""


class BrokerError(FedgeError):
    """The broker cannot be reached, or will not carry our messages."""


class PeerError(FedgeError):
    """The other side sent something forged, damaged or against the protocol."""


def nearest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A phrase to end an error with: the choice that `word` most resembles, or else all of them."""
    options = list(choices)
    folded = {option.casefold(): option for option in options}
    initials = "".join(part[:1] for part in word.casefold().split("_"))  # learning_rate is lr
    match = get_close_matches(word[:200].casefold(), folded, n=1) or [
        key for key in folded if key == initials != word[:1]
    ]
    if match:
        return f'did you mean "{prefix}{folded[match[0]]}"?'
    return f"choose from {listed(options, 20)}"


def resembling(name: str, others: Iterable[str]) -> str | None:
    """One that seems to be the same name, misspelt or with a unit. Those that differ in a digit or an axis are not."""
    marks = re.compile(r"\d|(?<![a-z])[xyz]|[xyz](?![a-z])")
    for other in sorted(others):
        longer = len(name) > 3 and other.startswith(name) and not other[len(name) :][:1].isdigit()
        alike = marks.findall(name) == marks.findall(other) and SequenceMatcher(None, name, other).ratio() >= MISSPELT
        if longer or alike:
            return other
    return None


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_line(error: BaseException) -> str:
    """Of a library's error, which may go on for pages, or have no text at all."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """A device's words end up on the operator's terminal, where control characters would be obeyed."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else " " for letter in text)
