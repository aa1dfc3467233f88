"""What each of the agent's processes does to itself as it starts. A model's process imports this, so it stays light."""

import ctypes
import os
import resource
from io import BufferedWriter

PR_SET_PDEATHSIG, SIGKILL = 1, 9


def die_with_parent() -> None:
    """The kernel sees to it, as a process that is paused or stuck could not. The parent is the thread that began it."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0)


def cap_memory(memory: int) -> None:
    """Of the calling process, for good."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    limit = memory if ceiling == resource.RLIM_INFINITY else min(memory, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def private_output() -> BufferedWriter:
    """Standard output, for the answer alone. What is printed from now on, as by the owner's reader, goes to the log."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return output
