"""What may be said of an error: in the board's own log, and to the coordinator."""

import re

from fedge_core.errors import printable
from fedge_core.messages import MAX_TEXT

OUT_OF_MEMORY = "it ran out of memory"
# ONNX Runtime, torch, zstd and the system have no type of error in common for this.
_NO_MEMORY = re.compile(r"MemoryError|bad[_ ]alloc|(failed to|can't|cannot) allocate|(out of|not enough) memory", re.I)


def lacks_memory(error: Exception) -> bool:
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def only_kind(error: Exception) -> str:
    """A library's message could quote data, so it does not leave the board."""
    return f"{type(error).__name__}; see the device's own log"


def excerpt(error: BaseException) -> str:
    """For an error that may quote what the coordinator sent, which can be of any length."""
    text = str(error)
    return printable(text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "...")
