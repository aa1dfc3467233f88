"""Cells as numbers, in a file that may use either decimal mark."""

import re
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.blocks import Block
from fedge_agent.data.names import MISSING, quoted
from fedge_agent.data.samples import Integers
from fedge_agent.data.sources import Source
from fedge_core.errors import DataError

MARKS = {".": "point", ",": "comma"}
AMBIGUOUS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}\s*")
GROUPED = re.compile(r"\s*[+-]?[0-9]{1,3}([.,'\s][0-9]{3})+([.,][0-9]+)?\s*")
AS_NAN = {spelling(word): "nan" for word in MISSING for spelling in (str.lower, str.upper, str.title)}


class Decimals:
    """Reads the numbers of one file, which has one decimal mark. The other mark would be grouping thousands."""

    def __init__(self, source: Source, separator: str) -> None:
        self._source = source
        self._usual = "," if separator == ";" else "."
        self._mark: str | None = None
        self._doubt: DataError | None = None

    @property
    def mark(self) -> str | None:
        """The file's, once that is certain."""
        return None if self._doubt else self._mark

    def columns(self, block: Block, names: Mapping[int, str], type: Any) -> NDArray[Any]:
        """The numbers at these positions of a block, as [columns, rows]."""
        if not names:
            return np.empty((0, len(block.lines)), type)
        values, unread = block.numbers(list(names), self.mark)
        for (at, name), column, flags in zip(names.items(), values, unread, strict=True):
            if len(rows := np.flatnonzero(flags)):
                column[rows] = self.read(block.text(at, rows), name, block.lines_of(rows), type)
        return values.astype(type, copy=False)

    def read(self, cells: list[str], column: str, lines: Integers, type: Any) -> NDArray[Any]:
        """Cells of one column. A missing value is NaN."""

        def refuse(row: int, cause: str) -> DataError:
            place = f"in column {column} {cause}"
            return self._source.error(f"{quoted(cells[row])} {place}", f"a value {place}", int(lines[row]))

        text = "".join(cells)
        try:
            with np.errstate(over="ignore"):
                values: NDArray[Any] = floats(cells, text).astype(type)
        except ValueError:
            row = _first(not is_number(cell) for cell in cells)
            grouped = "has thousands separators; save the file without them"
            raise refuse(row, grouped if GROUPED.fullmatch(cells[row]) else "is not a number") from None
        if not (finite := ~np.isinf(values)).all():
            raise refuse(int(finite.argmin()), "is infinite, or too large for float32")

        marked = {mark: _first(mark in cell for cell in cells) for mark in MARKS if mark in text}
        for mark, row in sorted(marked.items(), key=lambda item: item[1]):
            if self._mark is None:
                self._mark = mark
                if mark != self._usual:
                    fix = "save the file with commas between columns, decimal points and no thousands separators"
                    self._doubt = refuse(row, f"has a {MARKS[mark]} that may mark decimals or thousands; {fix}")
            elif mark != self._mark:
                self.check()
                fix = "use one decimal mark and no thousands separators"
                raise refuse(row, f"has a {MARKS[mark]}, but other numbers have a {MARKS[self._mark]}; {fix}")
            if self._doubt and any(mark in cell and not AMBIGUOUS.fullmatch(cell) for cell in cells):
                self._doubt = None
        return values

    def check(self) -> None:
        """Stops if the file has an unusual mark for its separator, and no number showed that it marks decimals."""
        if self._doubt:
            raise self._doubt


def floats(cells: list[str], text: str) -> NDArray[np.float64]:
    """`text` is the cells joined. Every loop here runs in C."""
    if "_" in text:
        raise ValueError("only Python reads 1_0 as ten")
    for written, meant in (",", "."), ("\N{MINUS SIGN}", "-"):
        if written in text:
            cells = list(map(methodcaller("replace", written, meant), cells))
    try:
        return np.array(list(map(AS_NAN.get, cells, cells)), np.float64)
    except ValueError:
        cells = list(map(str.strip, cells))
        return np.array(list(map(AS_NAN.get, cells, cells)), np.float64)


def are_numbers(cells: list[str]) -> bool:
    """Or missing values."""
    try:
        floats(cells, "".join(cells))
    except ValueError:
        return False
    return True


def is_number(cell: str) -> bool:
    return are_numbers([cell])


def _first(flags: Iterable[bool]) -> int:
    return next(index for index, flag in enumerate(flags) if flag)
