"""Finding a device's files, and naming them in messages."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedge_core.errors import DataError


@dataclass(frozen=True)
class Source:
    """A file or folder. The coordinator knows it only by `name`, its path inside the device's data."""

    path: Path
    name: str

    def error(self, cause: str, public: str | None = None, line: int | None = None) -> DataError:
        """`public` replaces a cause that quotes data."""
        at = "" if line is None else f", line {line}"
        return DataError(f"{self.path}{at}: {cause}", f"{self.name}{at}: {public or cause}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self.error("no such file or folder") from None
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror or 'damaged file'})") from None


def whole(path: Path) -> Source:
    """The device's data, taken together."""
    return Source(path, "the device's data")


def find(path: Path) -> list[Source]:
    """The file at `path`, or the visible files under it in the order of their names."""
    with whole(path).reading():
        if path.is_file():
            return [Source(path, _printable(path.name))]
        return list(_walk(whole(path), path, set()))


def _walk(folder: Source, root: Path, visited: set[Path]) -> Iterator[Source]:
    # A link may lead back to a folder that has been read.
    if (real := folder.path.resolve()) in visited:
        return
    visited.add(real)
    with folder.reading():
        for path in sorted(folder.path.iterdir(), key=_natural):
            if path.name.startswith(".") or path.name == "lost+found":
                continue
            source = Source(path, _printable(path.relative_to(root).as_posix()))
            if path.is_dir():
                yield from _walk(source, root, visited)
            elif not path.is_fifo():
                yield source


def _natural(path: Path) -> tuple[list[str | int], str]:
    """Puts day2 before day10, since the order of files stands for time. macOS stores accents decomposed."""
    pieces = re.split(r"([0-9]+)", unicodedata.normalize("NFC", path.name).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _printable(name: str) -> str:
    """A file's name may hold bytes that no message can carry."""
    return name.encode(errors="replace").decode()
