"""The rows under a header, cut into cells a block at a time."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import repeat
from typing import TYPE_CHECKING, TextIO

from fedge_agent.data.header import Header
from fedge_agent.data.sources import Source

if TYPE_CHECKING:
    from _csv import Reader

# A block's cells are Python strings, which take about ten times the room of its text.
BLOCK_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Block:
    """Rows of `width` cells, laid end to end, and the line on which each row starts."""

    cells: list[str]
    width: int
    lines: Sequence[int]

    def column(self, position: int) -> list[str]:
        return self.cells[position :: self.width]


class Cells:
    """Iterates over the blocks of rows that end in a newline. A last row that does not is left in `tail`."""

    def __init__(self, file: TextIO, source: Source, header: Header) -> None:
        self._file = file
        self._source = source
        self._separator = header.separator
        self._width = len(header.names)
        self.line = header.line + 1
        self.tail = ""

    def __iter__(self) -> Iterator[Block]:
        # Reading stops at the tail: what a writer adds after it is the rest of that line, and not a row.
        while not self.tail and (text := self._file.read(BLOCK_CHARACTERS) + self._file.readline()):
            lines = StringIO(text).readlines()
            if not lines[-1].endswith("\n"):
                self.tail = lines.pop()
            block = self._plain(lines) or self._general(lines)
            if block.lines:
                yield block

    def tail_row(self) -> Block | None:
        """The tail as a row, unless it stops short of the last column or inside quotes."""
        try:
            row = next(self._reader(iter([self.tail])))
        except csv.Error:
            return None
        return Block(self._fitted(row, self.line), self._width, [self.line]) if len(row) >= self._width else None

    def _plain(self, lines: list[str]) -> Block | None:
        """A faster way through lines with no quotes, no blank rows and the header's number of cells."""
        text = "".join(lines)
        if (
            '"' in text
            or set(map(str.count, lines, repeat(self._separator))) != {self._width - 1}
            or not all(map(str.strip, map(str.lstrip, lines, repeat(self._separator + " \t"))))
        ):
            return None
        first, self.line = self.line, self.line + len(lines)
        cells = text[:-1].replace("\n", self._separator).split(self._separator)
        return Block(cells, self._width, range(first, self.line))

    def _general(self, lines: list[str]) -> Block:
        cells: list[str] = []
        starts = []
        first, count = self.line, len(lines)
        rows = self._reader(self._running_on(lines))
        try:
            while rows.line_num < count:
                row = next(rows)
                if not lines[rows.line_num - 1].endswith("\n"):
                    self.tail = "".join(lines[self.line - first :])
                    break
                if "".join(row).strip():
                    cells += self._fitted(row, self.line)
                    starts.append(self.line)
                self.line = first + rows.line_num
        except csv.Error:
            raise self._source.error("a quote is not closed, or has text after it", line=self.line) from None
        return Block(cells, self._width, starts)

    def _running_on(self, lines: list[str]) -> Iterator[str]:
        """The block's lines, then those that a quoted cell with newlines runs on to, which are added to them."""
        yield from lines
        for line in [self.tail] if self.tail else self._file:
            lines.append(line)
            yield line

    def _reader(self, lines: Iterator[str]) -> "Reader":
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """A row without its trailing separators."""
        if len(row) == self._width:
            return row
        if len(row) < self._width or "".join(row[self._width :]).strip():
            raise self._source.error(f"the header has {self._width} columns, but this row has {len(row)}", line=line)
        return row[: self._width]
