"""NPZ files, read a piece at a time."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from math import prod
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedge_agent.data import arrays
from fedge_agent.data.header import require_spelling
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.sources import Source
from fedge_core.errors import nearest
from fedge_core.names import fold

PIECE_VALUES = 1 << 17


class Member:
    """An array in an archive, whose rows are taken in order."""

    def __init__(self, file: IO[bytes], name: str, source: Source) -> None:
        self._file = file
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, by_column, self.dtype = read(file)
            if self.dtype.hasobject or not self.dtype.itemsize or min(self.shape, default=0) < 0:
                raise ValueError
        except (ValueError, TokenError):
            raise source.error(f"{name} is damaged or holds Python objects; save it as numbers or as str") from None
        self._whole = None
        if by_column and len(self.shape) > 1:
            self._whole = self._values(prod(self.shape)).reshape(self.shape, order="F")

    def pieces(self, size: int) -> Iterator[NDArray[Any]]:
        if not self.shape:
            yield self._values(1).reshape(())
        for start in range(0, self.shape[0] if self.shape else 0, size):
            shape = min(size, self.shape[0] - start), *self.shape[1:]
            yield self._values(prod(shape)).reshape(shape) if self._whole is None else self._whole[start : start + size]

    def _values(self, count: int) -> NDArray[Any]:
        if len(content := self._file.read(count * self.dtype.itemsize)) < count * self.dtype.itemsize:
            raise EOFError
        return np.frombuffer(content, self.dtype)


class Archive:
    def __init__(self, archive: ZipFile, stack: ExitStack, source: Source) -> None:
        self._archive, self._stack, self._source = archive, stack, source
        self._names = [name.removesuffix(".npy") for name in archive.namelist()]
        self.names = set(map(fold, self._names))

    def __contains__(self, name: str) -> bool:
        return fold(name) in self.names

    def open(self, name: str) -> Member:
        found = [index for index, key in enumerate(self._names) if fold(key) == fold(name)]
        if len(found) != 1:
            cause = f'needs one array named "{name}", and has {len(found)}'
            raise self._source.error(f"{cause}; {nearest(name, self._names)}" if self._names else cause, cause)
        return Member(
            self._stack.enter_context(self._archive.open(self._archive.infolist()[found[0]])), name, self._source
        )


@contextmanager
def opened(source: Source) -> Iterator[Archive]:
    with source.reading(), ExitStack() as stack:
        try:
            yield Archive(stack.enter_context(ZipFile(source.path)), stack, source)
        except (BadZipFile, EOFError, RuntimeError, zlib.error):  # RuntimeError: zip flags that make no sense
            raise source.error("is not a whole .npz file; save it with numpy.savez(file, x=x, y=y)") from None


def read(reading: Reading) -> Iterator[Rows]:
    spec, source = reading.spec, reading.source
    with opened(source) as archive:
        columns = arrays.present(archive.names, reading)
        by_name = bool(columns) and set(spec.required) <= set(columns)
        xs = {name: archive.open(name) for name in (columns if by_name else ["x"])}
        count = arrays.count_of({name: x.shape for name, x in xs.items()}, by_name, reading)
        size = max(1, PIECE_VALUES // max(1, sum(prod(x.shape[1:]) for x in xs.values())))
        ys: Iterator[NDArray[Any] | None] = repeat(None)
        by_position = False
        label = spec.label if spec.label in archive else "y"
        in_column = reading.labels and spec.in_column
        if in_column and label not in archive and spec.blank is not None:
            require_spelling([spec.label], list(archive.names), set(map(fold, spec.used_columns)), source)
            reading.lacks_labels()
            ys = repeat(np.array(np.nan if reading.labels and reading.labels.type is np.float32 else ""))
        elif in_column:
            y = archive.open(label)
            arrays.check_labels(y.shape, count, reading)
            ys = y.pieces(size) if y.shape else repeat(next(y.pieces(1)))
            by_position = arrays.are_positions(archive.open(label).pieces(PIECE_VALUES), reading)
        if not count:
            reading.notes.add(1, "file", "with no samples", source)
        for y_piece, *pieces in zip(ys, *(x.pieces(size) for x in xs.values()), strict=False):
            x = dict(zip(xs, pieces, strict=True)) if by_name else pieces[0]
            yield arrays.rows(x, y_piece, by_position, reading)
