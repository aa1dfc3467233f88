"""Lists as spreadsheets save and open them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedge_core.encoding import encoding_of
from fedge_core.errors import FedgeError, listed

MAX_BYTES = 256 << 20
HEADER_LINES = 20  # within which the header must come, below any title
# Where a spreadsheet could start a cell, whether it splits at commas or at semicolons, and a formula would follow.
FORMULA = re.compile(r"(?:^|(?<=;))(?=\s*[=+\-@])")

Rows = Iterator[tuple[int, dict[str, str]]]  # each with the number of its line


@dataclass(frozen=True)
class Sheet:
    columns: list[str]  # what each stands for; empty if it is not known
    unknown: list[str]  # the headings of those
    rows: Rows


def read_sheet(path: Path, meanings: Mapping[str, str], needed: Sequence[str]) -> Sheet:
    """`meanings` says which column each heading stands for."""
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise FedgeError(f"{path} is over {MAX_BYTES >> 20} MiB; give it in parts")
    try:
        lines = io.StringIO(data.decode(encoding_of(data)), newline="").readlines()
    except UnicodeDecodeError:
        raise FedgeError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            columns = [meanings.get(cell.strip().casefold(), "") for cell in cells]
            if not set(needed) <= set(columns):
                continue
            if twice := [column for column in columns if column and columns.count(column) > 1]:
                names = " or ".join(f'"{name}"' for name, column in meanings.items() if column == twice[0])
                raise FedgeError(f"{path}, line {number}: keep one column {names}")
            unknown = [cell for cell, column in zip(cells, columns, strict=True) if cell and not column]
            return Sheet(columns, unknown, _rows(path, lines, number, delimiter, columns))
    quoted, header = listed([f'"{column}"' for column in needed]), ",".join(dict.fromkeys(meanings.values()))
    raise FedgeError(f'{path} has no column{"s" * (len(needed) > 1)} {quoted}; start it with a line like "{header}"')


def _rows(path: Path, lines: list[str], start: int, delimiter: str, columns: list[str]) -> Rows:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(columns) - len(row))
            if any(cells[len(columns) :]):
                raise csv.Error("it has more cells than the header")
            if any(cells):
                yield start + reader.line_num, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise FedgeError(f"{path}, line {start + reader.line_num}: {error}") from None


def as_csv(rows: Iterable[Sequence[str | float]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    cells = ([FORMULA.sub("'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()
