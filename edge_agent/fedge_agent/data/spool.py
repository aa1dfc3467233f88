"""Arrays that may be larger than memory.

They are read with pread, and not mapped: mapped pages count as the process's memory, and a fault in one is a SIGBUS.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from weakref import finalize

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedge_core.errors import DataError

IN_MEMORY = 4 << 20  # bytes; an array up to this size is held whole
CHUNK = 1 << 18  # bytes
PAGE = 4096


class Spool:
    """Rows are added at the end. Without a `file` they stay in memory while few, then go to an unnamed file."""

    def __init__(self, row: np.dtype[Any], folder: Path | None, file: IO[bytes] | None = None, rows: int = 0) -> None:
        self.row, self.rows = row, rows
        self._folder = folder
        self._file = file
        self._waiting = bytearray()
        if file:
            finalize(self, file.close)

    def add(self, values: NDArray[Any]) -> None:
        self._waiting += np.ascontiguousarray(values, self.row.base).reshape(-1).view(np.uint8).data
        self.rows += len(values)
        if len(self._waiting) > (CHUNK if self._file else IN_MEMORY // 4):
            self.flush()

    def flush(self, *, durable: bool = False) -> None:
        if not self._file:
            self._file = TemporaryFile(dir=self._folder)  # noqa: SIM115
            finalize(self, self._file.close)
        while self._waiting:
            at = self.rows * self.row.itemsize - len(self._waiting)
            self._waiting = self._waiting[os.pwrite(self._file.fileno(), self._waiting, at) :]
        if durable:
            os.fsync(self._file.fileno())

    def read(self, starts: list[int], count: int) -> NDArray[Any]:
        """`count` rows from each start, laid end to end."""
        size = self.row.itemsize
        written = self.rows - len(self._waiting) // size
        if min(starts, default=written) >= written:
            pieces = [self._waiting[(at - written) * size : (at - written + count) * size] for at in starts]
            return np.frombuffer(b"".join(pieces), self.row)
        self.flush()
        assert self._file
        descriptor = self._file.fileno()
        content = b"".join([os.pread(descriptor, count * size, at * size) for at in starts])
        if len(content) != len(starts) * count * size:
            raise DataError("the cache of parsed data was cut short while in use; it is made again at the next start")
        return np.frombuffer(content, self.row)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[NDArray[Any]]:
        stop, step = self.rows if stop is None else stop, max(1, CHUNK // self.row.itemsize)
        for first in range(start, stop, step):
            yield self.read([first], min(step, stop - first))

    def array(self, window: int | None = None) -> "NDArray[Any] | Stored":
        """The rows, or with `window` that many from each row on, as [*row, window]. Nothing more may be added."""
        if self.rows * self.row.itemsize > IN_MEMORY:
            return Stored(self, window)
        return _windows(self.read([0], self.rows), window)


@dataclass(frozen=True)
class Stored:
    """A spool's rows, indexed like an array by a slice, by positions or by the name of a field."""

    spool: Spool
    window: int | None
    field: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        row = self.spool.row[self.field] if self.field else self.spool.row
        return len(self), *row.shape, *([self.window] if self.window else [])

    def __len__(self) -> int:
        return self.spool.rows - (self.window or 1) + 1

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, str):
            return replace(self, field=at)
        found = self._range(*at.indices(len(self))) if isinstance(at, slice) else self._some(at)
        return found[self.field] if self.field else found

    def _range(self, start: int, stop: int, step: int = 1) -> NDArray[Any]:
        start, count = min(start, len(self) - 1), max(stop - start, 0)
        return _windows(self.spool.read([start], max(count, 1) + (self.window or 1) - 1), self.window)[:count:step]

    def _some(self, at: NDArray[Any]) -> NDArray[Any]:
        """One read if they lie close together, and otherwise one for each."""
        span, size = self.window or 1, self.spool.row.itemsize
        first, last = (int(at.min()), int(at.max())) if len(at) else (0, 0)
        if (last - first) * size <= min(IN_MEMORY, len(at) * PAGE) + len(at) * span * size:
            near: NDArray[Any] = self._range(first, last + 1)[at - first]
            return near
        found = self.spool.read(at.tolist(), span)
        return found.reshape(len(at), span, -1).swapaxes(1, 2) if self.window else found


def _windows(rows: NDArray[Any], window: int | None) -> NDArray[Any]:
    return sliding_window_view(rows, window, axis=0) if window else rows
