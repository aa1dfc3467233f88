"""Finding a table's header, which also tells its separator: it is the first line that names the job's columns."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from fedge_agent.data.names import NUMBER, fold, quoted
from fedge_agent.data.notes import Notes
from fedge_agent.data.sources import Source
from fedge_core.errors import DataError, nearest

SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 100


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]

    def position(self, column: str) -> int:
        return self.names.index(fold(column))


def read_header(file: TextIO, source: Source, columns: Sequence[str], notes: Notes) -> Header | None:
    """Reads up to the header and no further. None means that the file has no whole line of text yet."""
    wanted = set(map(fold, columns))
    candidates: list[Header] = []
    for line, text in enumerate(islice(file, MOST_TITLE_LINES + 1), 1):
        if not text.strip() or not (text.endswith("\n") or candidates):
            continue
        header = max(
            (Header(line, separator, _names(text, separator)) for separator in SEPARATORS),
            key=lambda header: _fit(header, wanted),
        )
        if wanted.issubset(header.names):
            for name, times in Counter(header.names).items():
                if name in wanted and times > 1:
                    raise source.error(f"{times} columns are named {quoted(name)}; rename all but one", line=line)
            for above in candidates:
                if sum(1 for cell in above.names if NUMBER.fullmatch(cell)) >= max(1, len(columns) - 1):
                    notes.add(1, "line", "of numbers above the header", source, above.line)
            return header
        candidates.append(header)
    if candidates or file.read(1):
        best = max(candidates, key=lambda header: _fit(header, wanted), default=Header(1, ",", []))
        raise _missing(best, source, columns)
    return None


def _names(text: str, separator: str) -> list[str]:
    # numpy.savetxt writes its header as a comment.
    cells = next(csv.reader([text.removeprefix("# ")], delimiter=separator, skipinitialspace=True), [])
    names = list(map(fold, cells))
    while names and not names[-1]:
        names.pop()
    return names


def _fit(header: Header, wanted: set[str]) -> tuple[int, int]:
    return len(wanted.intersection(header.names)), len(header.names)


def _missing(header: Header, source: Source, columns: Sequence[str]) -> DataError:
    missing = [column for column in columns if fold(column) not in header.names]
    spare = [name[:40] for name in header.names if name and name not in map(fold, columns)]
    cause = f"no column is named {quoted(missing[0])}"
    if len(missing) > 1:
        cause += f" ({len(missing)} of the job's {len(columns)} columns are missing)"
    # In a file with no header the spare names are data.
    return source.error(f"{cause}; {nearest(missing[0], spare)}" if spare else cause, cause, header.line)
