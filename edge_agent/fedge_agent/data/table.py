"""CSV and TSV files, as the rows of a time series or of a table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np

from fedge_agent.data.blocks import Block
from fedge_agent.data.cells import Cells, opened
from fedge_agent.data.decimals import Decimals, is_number
from fedge_agent.data.header import Header, find_header
from fedge_agent.data.names import MISSING, Names, quoted
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.samples import Floats, Integers
from fedge_agent.data.times import NotATime, Seconds, moments, timed
from fedge_core.job.data import SECONDS
from fedge_core.names import fold

FRACTION = re.compile(r"\s*[+-]?[0-9]*[.,]([0-9]+([eE][+-][0-9]+)?)")
FEWEST_ALIKE = 10  # numbers with equally many decimals, before one with fewer is taken to be cut short
PAGE = 4096  # a buffered writer, and a power cut, leave a whole number of these


def read(reading: Reading) -> Iterator[Rows]:
    blocks = _read(reading)
    return timed(blocks, reading) if reading.spec.time else (rows for rows, _ in blocks)


def categories(cells: list[str], codes: Integers, column: str, reading: Reading, lines: Sequence[int] | None) -> Floats:
    """Each row's position among the column's categories, or NaN. `cells` are distinct, and `codes` index them."""
    found = list(map(_names(reading.spec.categories[column]).find, cells))
    unknown = np.array([index is None and fold(cell) not in MISSING for cell, index in zip(cells, found, strict=True)])
    if unknown.any():
        reading.note(unknown[codes], "value", f"in column {column} that data.categories does not list", lines)
    return np.array(found, np.float32).take(codes)


@lru_cache(256)
def _names(values: tuple[str | float, ...]) -> Names:
    return Names((str(value), index) for index, value in enumerate(values))


def _read(reading: Reading) -> Iterator[tuple[Rows, Seconds]]:
    spec, source = reading.spec, reading.source
    label = spec.label if reading.labels and spec.in_column else None
    used = [*spec.features, *filter(None, [label, spec.time])]
    optional = [*spec.optional, *([label] if label and spec.blank is not None else [])]
    with opened(source) as text:
        if not (header := find_header(text.head, used, reading, optional)):
            return
        text.note(header, reading.notes)
        at = {name: header.position(name) for name in used if fold(name) in header.names}
        if label and label not in at:
            reading.lacks_labels()
        numeric = [name for name in (*spec.channels, *([label] if label and not spec.named else [])) if name in at]
        places = [place for place, name in enumerate(spec.channels) if name in at]
        values_known = [*(label for label, _ in spec.labels), *map(str, chain(*spec.categories.values()))]
        cells, decimals = Cells(text, header, values_known), Decimals(source, header.separator)
        for block in _finished(cells, header, numeric, reading):
            numbers = decimals.columns(block, {at[name]: name for name in numeric}, np.float32)
            values = np.empty((len(block.lines), len(spec.features)), np.float32)
            values[:, places if spec.optional else slice(len(places))] = numbers[: len(places)].T
            for index, name in enumerate(spec.features):
                if name not in at:
                    values[:, index] = np.nan
                elif name in spec.categories:
                    values[:, index] = categories(*block.coded(at[name]), name, reading, block.lines)
            if not label or not reading.labels:
                labels = reading.folder_labels(len(values))
            elif label not in at:
                labels = np.full(len(values), spec.blank, reading.labels.type)
            elif spec.named:
                labels = reading.labels.number(*block.coded(at[label]), source, block.lines)
            else:
                labels = numbers[-1]
            rows = reading.rows(values, labels, block.lines)
            if cells.restarts:
                breaks = np.searchsorted(block.lines, cells.restarts)
                rows = replace(rows, breaks=breaks[breaks < len(values)])
                del cells.restarts[: len(rows.breaks)]
            yield rows, _seconds(block, at[spec.time], decimals, reading) if spec.time else np.empty(0)
        decimals.check()


def _seconds(block: Block, at: int, decimals: Decimals, reading: Reading) -> Seconds:
    column, lines = reading.spec.time or "", block.lines
    some = block.text(at, np.arange(0, len(lines), 1 + len(lines) // 10))
    if is_number(next((cell for cell in some if fold(cell) not in MISSING), "0")):
        seconds: Seconds = decimals.columns(block, {at: column}, np.float64)[0]
        seconds *= SECONDS[reading.spec.units.get(column, "s")]
        return seconds[:, None].repeat(2, 1)
    cells = block.text(at)
    try:
        return moments(cells)
    except NotATime as error:
        row, cause = error.args[0], f"in column {column} is not a time such as 2024-03-01 12:00:00"
        raise reading.source.error(f"{quoted(cells[row])} {cause}", f"a value {cause}", lines[row]) from None


def _finished(cells: Cells, header: Header, numeric: list[str], reading: Reading) -> Iterator[Block]:
    """Every block, then a last line with no newline, unless it may be unfinished."""
    yield from cells
    if cells.total:
        reading.notes.add(1, "row", "of totals", reading.source, cells.total)
    if not cells.tail.replace(header.separator, "").strip():
        return
    source, row = reading.source, cells.tail_row()
    reading.final = not source.is_being_written()
    if row and reading.final and not _is_cut(cells, row.text(len(header.names) - 1)[0], header, numeric, reading):
        yield row
    else:
        reading.notes.add(1, "last line", "with no newline, which may be unfinished", source, cells.line)


def _is_cut(cells: Cells, cell: str, header: Header, numeric: list[str], reading: Reading) -> bool:
    """Whether the last cell of a file that nothing is writing looks cut short, as by a power failure."""
    separator, column, spec = header.separator, header.names[-1], reading.spec
    if cells.tail.endswith('"') or (cell.strip() and cells.tail.rstrip(" ").endswith(separator)):
        return False
    if column not in map(fold, spec.used_columns):
        return False
    if reading.source.path.stat().st_size % PAGE == 0:
        return True
    above = [line.rpartition(separator)[2] for line in cells.above]
    if not cell.strip():
        return all(map(str.strip, above))
    if column in map(fold, numeric):
        places = [len(match[1]) if (match := FRACTION.fullmatch(text)) else 0 for text in [*filter(None, above), cell]]
        # Where the number of decimals varies, a zero or two may have been dropped from the end.
        fewer = len(places) > FEWEST_ALIKE and places[-1] < min(places[:-1]) - 3 * (len(set(places[:-1])) > 1)
        return fewer or not is_number(cell)
    if reading.labels and column == fold(spec.label):
        # "run" under "run_fast" is more likely half a label than a run of one row.
        last = fold(above[-1]) if above and spec.window not in (None, 1) else ""
        known = reading.labels.names.find(cell) is not None
        return (last != fold(cell) and last.startswith(fold(cell))) if known else reading.labels.begins_another(cell)
    return bool(above) and column == fold(spec.time or "") and len(cell.strip()) < len(above[-1].strip()) - 1
