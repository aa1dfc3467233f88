"""Files that are whole or absent after a power cut, and locks that end with their process.

Names that are new each time are kept from pathlib, which interns them: Python 3.12 never frees such a string.
"""

# ruff: noqa: PTH105, PTH108, PTH118, PTH120
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

from fedge_core.errors import FedgeError

PARTIAL = ".partial-"  # starts the name of what is still being written


def require_place(output: Path) -> None:
    """Before the work of making a file that the user has named."""
    if output.is_dir() or not output.parent.is_dir():
        raise FedgeError(f"cannot write {output}: name a file in a folder that exists")


def write_atomically(path: Path | str, data: bytes, *, durable: bool = True, private: bool = True) -> None:
    with replacing(path, durable=durable, private=private) as file:
        file.write(data)


@contextmanager
def replacing(path: Path | str, *, durable: bool = True, private: bool = True) -> Iterator[IO[bytes]]:
    """Without `durable` the file is still whole or absent after a crash of the process, but not after a power cut."""
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f"{PARTIAL}{secrets.token_hex(8)}")
    try:
        with open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with suppress(FileNotFoundError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.filename in (None, partial):
            error.filename = path
        raise
    if durable:
        sync(Path(folder))


def write_checked(path: Path, record: bytes, *, durable: bool = True) -> None:
    """With its SHA-256 at the end, for a disk that loses what it said it had written."""
    write_atomically(path, record + sha256(record).digest(), durable=durable)


def read_checked(path: Path) -> memoryview | None:
    """None if it is damaged."""
    content, check = memoryview(path.read_bytes()), sha256().digest_size
    return content[:-check] if sha256(content[:-check]).digest() == content[-check:] else None


def sweep(folder: Path) -> None:
    """Delete the files that a killed process left half written."""
    for path in folder.glob(f"{PARTIAL}*"):
        with suppress(OSError):
            path.unlink()


def make_folder(path: Path, *, durable: bool = True) -> None:
    """For its owner alone. Without `durable`, a power cut may take it with all that is in it."""
    if not path.is_dir():
        new = [path, *(parent for parent in path.parents if not parent.exists())]
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in new if durable else ():
            with suppress(PermissionError):  # a folder that we may add to, and not list
                sync(folder.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(path: Path) -> IO[bytes] | None:
    """Held until the returned file is closed or the process ends. None if another process has it."""
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
