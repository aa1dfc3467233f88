"""Finding where a text file's rows start, their separator, and the names of their columns."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from fedge_agent.data.names import MISSING, NUMBER, quoted
from fedge_agent.data.reading import Reading
from fedge_agent.data.sources import Source
from fedge_agent.data.times import WRITTEN
from fedge_core.errors import DataError, nearest, resembling
from fedge_core.names import fold

# A comma comes after those that files with decimal commas have, and a space last, since any cell may hold one.
SEPARATORS = "\t;|, "
MOST_TITLE_LINES = 100
MOST_UNIT_ROWS = 2
FEW_LINES = 10
OPEN_QUOTE = re.compile(r'(^|[\t;|,] ?)"[^"]*$')


@dataclass(frozen=True)
class Header:
    line: int  # if it is not written, the last before the rows
    separator: str
    names: list[str]  # folded
    is_written: bool = True  # in the file
    units: tuple[int, ...] = ()  # the lines under it that describe the columns further

    def position(self, column: str) -> int:
        return self.names.index(fold(column))


def find_header(
    lines: list[str], columns: Sequence[str], reading: Reading, optional: Sequence[str] = ()
) -> Header | None:
    """The first line that names the job's columns, or else data.columns. None, with a note, if the file has no data.

    It may lack those that are `optional`.
    """
    source, wanted = reading.source, set(map(fold, columns))
    needed = wanted.difference(map(fold, optional))
    candidates: list[Header] = []
    for line, text in enumerate(unwrapped(lines), 1):
        if not text.strip() or not (text.endswith("\n") or candidates or reading.spec.columns):
            continue
        header = max(
            (Header(line, separator, folded(text, separator)) for separator in SEPARATORS),
            key=lambda header: _fit(header, wanted),
        )
        if needed.issubset(header.names) and not wanted.isdisjoint(header.names):
            require_spelling(optional, header.names, wanted, source, line)
            for name, times in Counter(header.names).items():
                if name in wanted and times > 1:
                    raise source.error(f"{times} columns are named {quoted(name)}; rename all but one", line=line)
            _note_rows(candidates, len(columns), reading)
            return with_units(header, lines)
        candidates.append(header)
    if not candidates and len(lines) <= MOST_TITLE_LINES:
        reading.notes.add(1, "file", "with nothing to read", source)
        return None
    best = max(candidates, key=lambda header: _fit(header, wanted), default=Header(1, ",", []))
    is_beside = source.path != reading.data and not reading.spec.columns
    if is_beside and wanted.isdisjoint(best.names) and may_be_remarks(lines):
        reading.notes.add(1, "file", "with none of the job's columns", source)
        return None
    # A line that names many of the columns is a header, and the file lacks the rest.
    if not reading.spec.columns or 2 * len(wanted.intersection(best.names)) > len(wanted):
        raise _missing(best, source, [name for name in columns if fold(name) in needed] or columns)
    header = _given(lines, reading)
    for above in candidates:
        is_row = len(above.names) == len(header.names) or 2 * _numbers(above.names) > len(above.names)
        if above.line <= header.line and is_row:
            reading.notes.add(1, "line", "above the first row; columns go by data.columns", source, above.line)
    return header


def require_spelling(
    optional: Iterable[str], names: Sequence[str], wanted: Collection[str], source: Source, line: int | None = None
) -> None:
    """A column that may be absent must not pass for absent because it is spelt another way. Names are folded."""
    for column in optional:
        if (name := fold(column)) not in names and (like := resembling(name, set(names).difference(wanted))):
            cause = f"no column is named {quoted(column)}, but one is named much like it"
            fix = "rename it, to that or to something unlike"
            raise source.error(f"{cause}, {quoted(like)}; {fix}", f"{cause}; {fix}", line)


def may_be_remarks(lines: list[str]) -> bool:
    """Whether a file is like those in which loggers list their settings: very short, or with rows of no numbers."""
    rows = [text for text in lines if text.strip(SEPARATORS + "\n")]
    later = rows[len(rows) // 2 :]
    numbered = (any(_numbers(folded(text, separator)) for separator in SEPARATORS[::-1]) for text in later)
    return len(rows) <= FEW_LINES or sum(numbered) < 0.9 * len(later)


def with_units(header: Header, lines: list[str]) -> Header:
    """A row of units comes straight under the header, with words above numbers, and has nothing that rows have."""
    rows = [
        (line, cells)
        for line, text in enumerate(lines[header.line : header.line + 2 * FEW_LINES], header.line + 1)
        if (cells := folded(text, header.separator))
    ]
    first = next((at for at, (_, cells) in enumerate(rows[: MOST_UNIT_ROWS + 1]) if any(map(is_value, cells))), 0)
    below = {(at, cell) for _, cells in rows[first:] for at, cell in enumerate(cells)} if first else set()
    numeric = {at for at, cell in below if is_value(cell)}
    for _, cells in rows[:first]:
        words = {(at, cell) for at, cell in enumerate(cells) if cell not in MISSING}
        is_row = words & below or any(re.match(r"[<>+-]?\d(?!/)", cell) for _, cell in words)
        if is_row or numeric.isdisjoint(at for at, _ in words):
            return header
    return replace(header, units=tuple(line for line, _ in rows[:first]))


def is_value(cell: str) -> bool:
    """Whether a folded cell is a number or a time."""
    return bool(NUMBER.fullmatch(cell) or (cell[:1].isdigit() and WRITTEN.fullmatch(cell)))


def unwrapped(lines: list[str]) -> list[str]:
    """A spreadsheet wraps a long name inside its quotes. Such lines are joined in the last of them."""
    joined = list(lines)
    for first in range(len(joined)):
        if OPEN_QUOTE.search(joined[first]) and joined[first].count('"') % 2:
            last = next((at for at in range(first + 1, len(joined)) if joined[at].count('"') % 2), None)
            if last is not None:
                text = "".join(joined[first : last + 1])
                joined[first : last + 1] = [""] * (last - first) + [text[:-1].replace("\n", " ") + text[-1]]
    return joined


def cells_of(text: str, separator: str) -> list[str]:
    # numpy.savetxt writes its header as a comment.
    text = text.removeprefix("# ").strip(" \n")
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])


def folded(text: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones at its end."""
    names = list(map(fold, cells_of(text, separator)))
    while names and not names[-1]:
        names.pop()
    return names


def _given(lines: list[str], reading: Reading) -> Header:
    """In a file with no header, the rows start at the first line that has the job's columns, with numbers in them."""
    spec = reading.spec
    layouts = [list(map(fold, spec.columns))]
    if not reading.labels or spec.blank is not None:
        layouts.append([name for name in layouts[0] if name != fold(spec.label)])
    for line, text in enumerate(lines):
        found = []
        for separator in SEPARATORS:
            cells, filled = list(map(fold, cells_of(text, separator))), len(folded(text, separator))
            for names in layouts:
                if 0 < filled <= len(names) <= len(cells):
                    channels = [cells[names.index(fold(channel))] for channel in spec.channels]
                    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in channels)
                    if 2 * numbers >= sum(cell not in MISSING for cell in channels):
                        found.append((numbers, Header(line, separator, names, False)))
        if found:
            return max(found, key=lambda pair: pair[0])[1]
        widest = max((folded(text, separator) for separator in SEPARATORS), key=_numbers)
        if _numbers(widest) >= max(2, len(spec.channels) - 1) and 2 * _numbers(widest) > len(widest):
            cause = f"data.columns names {len(spec.columns)} columns, but this row has {len(widest)}"
            raise reading.source.error(cause, line=line + 1)
    raise reading.source.error(f"has no header with the job's columns, and no row of the {len(spec.columns)} it names")


def _numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def _note_rows(titles: list[Header], columns: int, reading: Reading) -> None:
    for above in titles:
        if _numbers(above.names) >= max(1, columns - 1) and above.separator != " ":
            reading.notes.add(1, "line", "of numbers above the header", reading.source, above.line)


def _fit(header: Header, wanted: set[str]) -> tuple[int, bool, int]:
    return len(wanted.intersection(header.names)), header.separator != " ", len(header.names)


def _missing(header: Header, source: Source, columns: Sequence[str]) -> DataError:
    missing = [column for column in columns if fold(column) not in header.names]
    spare = [name[:40] for name in header.names if name and name not in map(fold, columns)]
    cause = f"no column is named {quoted(missing[0])}"
    if len(missing) > 1:
        cause += f" ({len(missing)} of the job's {len(columns)} columns are missing)"
    if _numbers(header.names) > 1:
        return source.error(f"{cause}; if the file has no header, name its columns in data.columns", line=header.line)
    # In a file with no header the spare names are data.
    return source.error(f"{cause}; {nearest(missing[0], spare)}" if spare else cause, cause, header.line)
