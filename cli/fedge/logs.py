"""The command's log, on standard error: plain lines, or JSON."""

import atexit
import logging
import os
import secrets
import sys
from contextlib import suppress
from threading import Thread

from fedge import stderr
from fedge_core.logs import FORMAT_VARIABLE, JsonFormatter

PACKAGES = (
    "fedge",
    *(f"fedge_{part}" for part in ("core", "agent", "learning", "export", "coordinator", "gateway", "sim")),
)
LONGEST = 1 << 16  # bytes of a stray line; a longer one is logged in parts
END = f"{secrets.token_hex()}\n".encode()  # a line that nobody else writes


class _Plain(logging.Handler):
    """Looks `sys.stderr` up for each line, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # In one write, or a prediction that another thread prints to the same file could land inside the line.
        print(f"{kind}{self.format(record)}\n", end="", file=sys.stderr, flush=True)


def as_text() -> None:
    _use(_Plain())


def choose(kind: str | None) -> None:
    """Helper processes take it from the environment."""
    if kind:
        os.environ[FORMAT_VARIABLE] = kind
    if kind == "json" and sys.stderr:  # or it is closed
        _as_json()


def _as_json() -> None:
    """Every line from here on, also of helper processes, C libraries and the user's own code."""
    real = os.dup(2)
    handler = logging.StreamHandler(stream := stderr.screening(real))
    handler.setFormatter(JsonFormatter())
    _use(handler)
    logging.getLogger().addHandler(handler)
    reading, writing = os.pipe()
    os.dup2(writing, 2)

    def relay() -> None:
        with os.fdopen(reading, "rb") as pipe:
            while (line := pipe.readline(LONGEST)) != END:
                if (text := line.decode(errors="replace").rstrip()).startswith('{"time": '):
                    with suppress(OSError):
                        stream.write(text + "\n")
                elif text:
                    logging.getLogger("stderr").warning(text)

    def drain() -> None:
        os.dup2(real, 2)
        os.write(writing, b"\n" + END)
        thread.join()

    (thread := Thread(target=relay, daemon=True)).start()
    atexit.register(drain)


def _use(handler: logging.Handler) -> None:
    for logger in map(logging.getLogger, PACKAGES):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG if os.environ.get("FEDGE_DEBUG") else logging.INFO)
