"""A user's own reader, for files in a format that fedge does not know."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from copy import copy
from dataclasses import replace
from fnmatch import fnmatch
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlencode

from fedge_core.errors import DataError, FedgeError, nearest

if TYPE_CHECKING:
    from fedge_agent.data.reading import Reading, Rows

SCHEME = "reader:"
PIECE_VALUES = 1 << 17
_IMPORTING = ContextVar("importing", default=False)
Function = Callable[[Path], Iterable[Any]]


class Reader(os.PathLike[str]):
    """The files under `path` whose names match `files`, each read by `function`. Give it where data is asked for.

    `function(file)` yields pairs of arrays `(x, y)`. It is defined at the top level of a Python file, because another
    process has to find it; "file.py:name" does as well.
    """

    def __init__(self, path: Path | str, function: Function | str, files: str = "*") -> None:
        if _IMPORTING.get():
            # The script would go on to start a second agent or simulation, inside the first one's worker.
            raise DataError('the reader\'s file is imported, so put its other work under if __name__ == "__main__":')
        self.path, self.files = Path(path).absolute(), files
        self._function = None if isinstance(function, str) else function
        if isinstance(function, str):
            file, _, self._name = function.rpartition(":")
        else:
            file = inspect.getsourcefile(inspect.unwrap(function)) or "" if inspect.isfunction(function) else ""
            self._name = getattr(function, "__qualname__", "")
        self.file = Path(file).absolute()
        if not self._name.isidentifier() or not self.file.is_file():
            raise FedgeError('a reader must be a function at the top level of a Python file, or "file.py:function"')

    @staticmethod
    def named(origin: str) -> "Reader | None":
        """The inverse of `str`. None for any other origin."""
        if not origin.startswith(SCHEME):
            return None
        given = dict(parse_qsl(origin.removeprefix(SCHEME)))
        return Reader(given.get("path", ""), given.get("function", ""), given.get("files", "*"))

    def at(self, path: Path) -> "Reader":
        """The same reader, for other files."""
        other = copy(self)
        other.path, other._function = path.absolute(), self._function
        return other

    def __str__(self) -> str:
        return SCHEME + urlencode({"path": self.path, "function": f"{self.file}:{self._name}", "files": self.files})

    def __fspath__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}

    def version(self) -> str:
        """Changes when the reader's file does."""
        try:
            return f"{self} {sha256(self.file.read_bytes()).hexdigest()}"
        except OSError as error:
            raise DataError(f"{self.file} cannot be read ({error.strerror})", "its reader cannot be read") from None

    def takes(self, name: str) -> bool:
        return fnmatch(name.rpartition("/")[2].lower(), self.files.lower())

    def read(self, reading: "Reading") -> "Iterator[Rows]":
        import numpy as np

        from fedge_agent.data import arrays
        from fedge_core.names import fold

        spec, source = reading.spec, reading.source
        for x, y in self._pairs(reading):
            by_name = isinstance(x, Mapping) and bool(spec.features)
            given = {fold(str(name)): column for name, column in x.items()} if by_name else {"x": x}
            columns = arrays.present(given, reading) if by_name else ["x"]
            if lacking := [name for name in spec.required if by_name and name not in columns] or (
                [] if columns else list(spec.features)
            ):
                cause = f'the reader gave no column named "{lacking[0]}"'
                raise source.error(f"{cause}; {nearest(lacking[0], given)}", cause)
            xs = {name: given[fold(name)] for name in columns}
            count = arrays.count_of({name: array.shape for name, array in xs.items()}, by_name, reading)
            y = y if reading.labels else None
            if y is not None:
                arrays.check_labels(y.shape, count, reading)
            by_position = y is not None and arrays.are_positions([y], reading)
            size = max(1, PIECE_VALUES // max(1, sum(prod(array.shape[1:]) for array in xs.values())))
            for start in range(0, count, size):
                pieces = {name: array[start : start + size] for name, array in xs.items()}
                labels = y[start : start + size] if y is not None and y.ndim else y
                rows = arrays.rows(pieces if by_name else pieces["x"], labels, by_position, reading)
                yield rows if start else replace(rows, breaks=np.union1d(rows.breaks, [0]))

    def _pairs(self, reading: "Reading") -> Iterator[tuple[Any, Any]]:
        """Copies, since a reader may fill the same buffer again."""
        import numpy as np

        try:
            for pair in self._loaded()(reading.source.path):
                if not isinstance(pair, tuple) or len(pair) != 2:
                    raise reading.source.error("the reader must yield pairs (x, y), with None for y if there is none")
                x, y = pair
                x = {name: np.array(column) for name, column in x.items()} if hasattr(x, "items") else np.array(x)
                yield x, None if y is None else np.array(y)
        except (DataError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if Path(at.filename) == self.file]
            cause = f"the reader raised {type(error).__name__}" + (f" at its line {lines[-1]}" if lines else "")
            raise reading.source.error(f"{cause}: {error}", cause) from error

    def _loaded(self) -> Function:
        if not self._function:
            if str(self.file.parent) not in sys.path:
                sys.path.append(str(self.file.parent))
            (context := copy_context()).run(_IMPORTING.set, True)
            names = context.run(runpy.run_path, str(self.file), run_name="fedge_reader")
            if self._name not in names:
                raise DataError(f"{self.file} has no function {self._name}", "its reader's function is missing")
            self._function = names[self._name]
        return self._function
