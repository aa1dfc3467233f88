"""Standard error, which is a service's log: it shows no secret, and a full disk under it stops nothing."""

import re
import sys
from contextlib import suppress
from io import TextIOWrapper

from fedge_core.room import lacks_room

# fedge's own messages quote neither. But a token or a URL that is given in the wrong place is quoted as any word is.
SECRET = re.compile(r"(?P<before>fedge\d+-)[\w-]{40,}|(?P<login>:/[^\s:@]*:)(?!PASSWORD@)[^\s@]+(?=@)")


def screened(text: str) -> str:
    return SECRET.sub(lambda found: f"{found['before'] or found['login']}***", text)


class _Screened(TextIOWrapper):
    def write(self, text: str) -> int:
        try:
            super().write(screened(text))
        except OSError as error:
            if not lacks_room(error):
                raise
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


def screening(descriptor: int) -> TextIOWrapper:
    unbuffered = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
    return _Screened(unbuffered, sys.stderr.encoding, "backslashreplace", line_buffering=True)


def screen() -> None:
    if sys.stderr:  # or it is closed
        sys.stderr = screening(sys.stderr.fileno())
