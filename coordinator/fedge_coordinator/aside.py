"""Slow work that the coordinator does not stand still for: on a thread, or in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import BinaryIO, TypeVar

from fedge_core.orphans import end_with_parent

T = TypeVar("T")


def aside(work: Callable[[], T], *, waits: bool = False) -> Future[T]:
    """A pool's thread would hold up the process's exit. A simulation `waits`, so that work takes no virtual time."""

    def do() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    done = Future[T]()
    if waits:
        do()
    else:
        Thread(target=do, daemon=True).start()
    return done


def child(module: str, *args: str) -> subprocess.Popen[bytes]:
    """It imports from where this process does, and Ctrl-C does not reach it."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
        start_new_session=True,
    )


@contextmanager
def answering() -> Iterator[BinaryIO]:
    """In such a child: the pipe to its parent. What a user's model prints goes to the log instead."""
    end_with_parent(1)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        yield answer
