"""The rows under a header, cut into cells a block at a time."""

import csv
import gzip
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import StringIO, TextIOWrapper
from itertools import islice
from typing import TYPE_CHECKING, TextIO

from fedge_agent.data.blocks import Block, Grid
from fedge_agent.data.header import MOST_TITLE_LINES, SEPARATORS, Header
from fedge_agent.data.notes import Notes
from fedge_agent.data.sources import Source
from fedge_core.encoding import encoding_of
from fedge_core.names import fold

if TYPE_CHECKING:
    from _csv import Reader

# A block's cells may become Python strings, which take about ten times the room of its text.
BLOCK_CHARACTERS = 1 << 17
ABOVE = 50
LONGEST_LINE = 1 << 20
TOTAL = re.compile(r'[\s,;|"]*((grand )?totals?|sum|summe|gesamt):?\s*["\t,;|]', re.IGNORECASE)
# What a serial monitor puts before each line: "12:01:00.020 -> " or "[2024-03-01 12:01:00.020] ".
STAMP = re.compile(r"^(?:\d\d:\d\d:\d\d[.:]\d{3} -?> ?|\[(?:[\d/-]{8,10} )?\d\d:\d\d:\d\d[.:\d]*\] )", re.MULTILINE)


class Text:
    """An open file. Its first lines, in which a header is looked for, are in `head`."""

    def __init__(self, file: TextIO, source: Source) -> None:
        self.source = source
        self._file = file
        self.least_block = 0  # characters
        self.head: list[str] = []
        self.is_stamped = False
        # Stopping at an unfinished line keeps the rest of it, which a writer may add, from passing for a row.
        for line in islice(iter(self.line, ""), MOST_TITLE_LINES + 1):
            self.head.append(line)
            if not line.endswith("\n") or sum(map(len, self.head)) > LONGEST_LINE:
                break
        # The stamps tell when the computer showed a line, in bursts, and not when it was measured.
        self.is_stamped = 2 * sum(bool(STAMP.match(line)) for line in self.head) > len(self.head)
        self.head = list(map(self._unstamped, self.head))

    def line(self) -> str:
        return self._unstamped(self._line())

    def block(self) -> str:
        return self._unstamped(self._file.read(max(BLOCK_CHARACTERS, self.least_block)) + self._line())

    def note(self, header: Header, notes: Notes) -> None:
        """What is in the file besides its header and rows."""
        if self.is_stamped:
            notes.add(1, "column", "of a serial monitor's timestamps", self.source)
        for line in header.units:
            notes.add(1, "row", "of units", self.source, line)

    def _unstamped(self, text: str) -> str:
        return STAMP.sub("", text) if self.is_stamped else text

    def _line(self) -> str:
        if len(line := self._file.readline(LONGEST_LINE)) == LONGEST_LINE:
            raise self.source.error(f"has a line of over {LONGEST_LINE} characters")
        return line


@contextmanager
def opened(source: Source) -> Iterator[Text]:
    opener = gzip.open if source.name.lower().endswith(".gz") else open
    with source.reading():
        try:
            with opener(source.path, "rb") as raw, TextIOWrapper(raw, encoding_of(raw.peek(2))) as file:
                yield Text(file, source)
        except UnicodeDecodeError:
            raise source.error('is not UTF-8 text; save it as "CSV UTF-8"') from None
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise source.error("is not a whole gzip file") from None
        except csv.Error:
            raise source.error("does not start with a header of column names") from None


class Cells:
    """Iterates over the blocks of rows that end in a newline. A last row that does not is left in `tail`."""

    def __init__(self, text: Text, header: Header, known: Collection[str] = ()) -> None:
        """A last row that starts with "Total" or the like is left out, unless that word is a `known` value."""
        self._known = known
        self._text = text
        self._separator = header.separator
        self._width = len(header.names)
        start = max([header.line, *header.units])
        self._first = "".join(text.head[start:])
        self._units = [text.head[line - 1].strip() for line in header.units]
        self._header = text.head[header.line - 1].strip() if header.is_written else ""
        self.restarts: list[int] = []  # lines that repeat the header, as a logger does when it starts again
        self.line = start + 1
        self.tail = "" if text.head[-1].endswith("\n") or self._first else " "
        self.total: int | None = None  # its line
        self.above = deque[str](maxlen=ABOVE)  # the last whole lines

    def __iter__(self) -> Iterator[Block]:
        # Reading stops at the tail: what a writer adds after it is the rest of that line, and not a row.
        while not self.tail and not self.total and (text := self._first or self._text.block()):
            self._first = ""
            text = self._without_total(text)
            end = text.rfind("\n") + 1
            text, self.tail = text[:end], text[end:]
            if not text:
                break
            self.above.extend(text.rsplit("\n", ABOVE + 1)[-ABOVE - 1 : -1])
            repeats_header = self._header and any(line in text for line in [self._header, *self._units])
            block: Block | None = None if repeats_header else Grid.of(text, self._separator, self._width, self.line)
            if block:
                self.line += len(block.lines)
            else:
                block = self._general(StringIO(text).readlines())
            if block.lines:
                yield block

    def _without_total(self, text: str) -> str:
        start = text.rstrip(SEPARATORS + "\n").rfind("\n") + 1
        if not (match := TOTAL.match(text, start)) or fold(match[1]) in map(fold, self._known):
            return text
        if any(map(TOTAL.match, [*self.above, *text[:start].splitlines()])):
            return text
        if text.endswith("\n") and (rest := self._text.block()).strip(SEPARATORS + "\n"):
            return self._without_total(text + rest)
        self.total = self.line + text.count("\n", 0, start)
        return text[:start]

    def tail_row(self) -> Block | None:
        """The tail as a row, unless it stops short of the last column or inside quotes."""
        try:
            row = next(self._reader(iter([self.tail])))
        except csv.Error:
            return None
        return Block(self._fitted(row), [self.line]) if len(row) >= self._width else None

    def _general(self, lines: list[str]) -> Block:
        cells: list[str] = []
        starts: list[int] = []
        first, count = self.line, len(lines)
        rows = self._reader(self._running_on(lines))
        try:
            while rows.line_num < count:
                row = next(rows)
                if not lines[rows.line_num - 1].endswith("\n"):
                    self.tail = "".join(lines[self.line - first :])
                    break
                if self._header and lines[rows.line_num - 1].lstrip("\ufeff").strip() == self._header:
                    self.restarts.append(self.line)
                elif "".join(row).strip() and lines[rows.line_num - 1].strip() not in self._units:
                    cells += row if len(row) == self._width else self._fitted(row)
                    starts.append(self.line)
                self.line = first + rows.line_num
        except csv.Error:
            raise self._text.source.error("a quote is not closed, or has text after it", line=self.line) from None
        return Block(cells, starts)

    def _running_on(self, lines: list[str]) -> Iterator[str]:
        """The block's lines, then those that a quoted cell with newlines runs on to, which are added to them."""
        yield from lines
        for line in [self.tail] if self.tail else iter(self._text.line, ""):
            lines.append(line)
            yield line

    def _reader(self, lines: Iterator[str]) -> "Reader":
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)

    def _fitted(self, row: list[str]) -> list[str]:
        """A row without its trailing separators."""
        if len(row) < self._width or "".join(row[self._width :]).strip():
            cause = f"the {'header' if self._header else 'file'} has {self._width} columns, but this row has {len(row)}"
            raise self._text.source.error(cause, line=self.line)
        return row[: self._width]
