"""Files that are whole or absent after a power cut, and locks that end with their process."""

import fcntl
import os
import secrets
from pathlib import Path
from typing import IO


def write_atomically(path: Path, data: bytes, *, durable: bool = True, private: bool = True) -> None:
    """Without `durable` the file is still whole or absent after a crash of the process, but not after a power cut."""
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        with partial.open("r+b") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename = path
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def try_lock(path: Path) -> IO[bytes] | None:
    """Held until the returned file is closed or the process ends. None if another process has it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
