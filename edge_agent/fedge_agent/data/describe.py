"""What a device's files hold, found without a job, in one pass and in constant memory."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedge_agent.data import archives, images, sound, videos
from fedge_agent.data.annotated_survey import annotations_of
from fedge_agent.data.arrays import texts_of
from fedge_agent.data.blocks import Block
from fedge_agent.data.cells import Cells, opened
from fedge_agent.data.decimals import GROUPED, Decimals, are_numbers, floats, is_number
from fedge_agent.data.formats import IMAGES, VIDEOS, format_of, sources_of
from fedge_agent.data.header import cells_of, may_be_remarks
from fedge_agent.data.layout import layout_of
from fedge_agent.data.names import MISSING
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import Floats
from fedge_agent.data.sources import Source, whole
from fedge_agent.data.tally import Tally
from fedge_core.description import MOST_VALUES, Column, Description
from fedge_core.errors import DataError
from fedge_core.names import fold

MOST_COLUMNS = 5000
MOST_FOLDERS = 1001
MOST_FAULTS = 5
NOT_A_NUMBER = "is not a number"
DRESSED = re.compile(r"\s*[($€£+-]*\s?\d[\d.,'\s]*([)%$€£-]|°[CF]?|\s[A-Za-z/]{1,4})?\s*")
PREFIXED = re.compile(r".*([^\d<>=][:=>]|\])\s*[+-]?\d[\d.,]*\s*")
MOST_POSTPONED = 10_000
LOOKED_AT = 4  # blocks of each file of sound or arrays


def describe(path: Path) -> Description:
    """A file that cannot be read is among the problems; if none can, that is a `DataError`."""
    format, survey = format_of(path, None), _Survey()
    look = {"text": survey.text, "wav": survey.sound, "images": survey.image, "arrays": survey.arrays}[format.name]
    look = survey.video if format is VIDEOS else look
    sizes, folders, faults = Counter[int](), Counter[str](), list[DataError]()
    for source in survey.ordered(sources_of(path, format.takes, survey.notes)):
        try:
            rows = look(source)
        except DataError as fault:
            faults = [*faults, fault][:MOST_FAULTS]
            continue
        if rows:
            sizes[rows] += 1
            if (folder := Path(source.name).parent.name) in folders or len(folders) < MOST_FOLDERS:
                folders[folder] += rows
    if not sizes:
        raise faults[0] if faults else whole(path).error(survey.notes.explain("has no samples"))
    return Description(
        format=format.name,
        files=sizes.total(),
        rows=sum(size * count for size, count in sizes.items()),
        header=survey.headers[True] >= survey.headers[False],
        columns=tuple(tally.column() for tally in survey.tallies.values()),
        folders=dict(folders),
        file_rows=_quantile(sizes, 0.5),
        short_rows=_quantile(sizes, 0.1),
        rates=dict(survey.rates.most_common(MOST_VALUES)),
        shapes=dict(survey.shapes.most_common(MOST_VALUES)),
        problems=(*(fault.public for fault in faults), *survey.problems(sizes.total())),
        annotations=annotations_of(path) if format is IMAGES else None,
    )


def described(
    names: Sequence[str], blocks: Iterable[Floats], labels: Mapping[str, int], rate: float | None, run: float | None
) -> Description:
    """The same for a sensor's record: some rows [n, channels], the rows of each label, and their mean in a run."""
    tallies = [Tally(name) for name in names]
    for block in blocks:
        for tally, values in zip(tallies, block.T, strict=True):
            tally.add_numbers(values)
    rows, label = sum(labels.values()), replace(_label_column(labels), run=run)
    columns = *(replace(tally.column(), rate=rate) for tally in tallies), *[label] * any(labels)
    rates = {round(rate): rows} if rate else {}
    return Description(format="text", files=1, rows=rows, columns=columns, file_rows=rows, short_rows=rows, rates=rates)


def _label_column(labels: Mapping[str, int]) -> Column:
    """Labels that are all numbers may be a quantity."""
    names, counts = list(labels), list(labels.values())
    values = dict(Counter(labels).most_common()) if len(names) <= MOST_VALUES else {}
    column = Column(name="label", kind="text", count=sum(counts), distinct=len(values) or None, values=values)
    if not are_numbers(names) or not np.isfinite(numbers := floats(names, "".join(names))).all():
        return column
    mean = float(np.average(numbers, weights=counts))
    spread = float(np.average((numbers - mean) ** 2, weights=counts)) ** 0.5
    return replace(column, kind="number", mean=mean, spread=spread, whole=bool((numbers == numbers.round()).all()))


class _Survey:
    """Each method that takes a file returns its number of rows."""

    def __init__(self) -> None:
        self.notes = Notes()
        self.tallies: dict[str, Tally] = {}
        self.rates, self.shapes, self.headers = Counter[int](), Counter[str](), Counter[bool]()
        self._files_with = Counter[str]()
        self._strays: dict[str, tuple[str, int, str]] = {}  # by column: the first text among numbers, and what it is
        self._postponed: list[Source] = []
        self._main: set[str] | None = None  # the columns of the files that were not postponed, once all are read

    def ordered(self, sources: Iterable[Source]) -> Iterator[Source]:
        """Files that may hold only a logger's remarks come again at the end, when the data's columns are known."""
        yield from sources
        self._main = set(self.tallies)
        yield from self._postponed

    def problems(self, files: int) -> list[str]:
        found = list(self.notes.sentences())
        for key, (file, line, what) in self._strays.items():
            if (tally := self.tallies[key]).is_numeric or (what != NOT_A_NUMBER and tally.column().kind == "text"):
                found.append(f"{file}, line {line}: a value in column {tally.name} {what}")
        if len(self.headers) > 1:
            found.append(f"{self.headers[False]} of the {files} files have no header")
        elif lacking := [self.tallies[key].name for key, count in self._files_with.items() if key and count < files]:
            found.append(f"only some of the files have these columns: {', '.join(lacking[:10])}")
        return found

    def text(self, source: Source) -> int:
        with opened(source) as text:
            if not (layout := layout_of(text.head)):
                self.notes.add(1, "file", "with nothing to read", source)
                return 0
            header, spelled = layout
            if self._main is None and len(self._postponed) < MOST_POSTPONED and may_be_remarks(text.head):
                self._postponed.append(source)
                return 0
            if self._main and self._main.isdisjoint(header.names) and may_be_remarks(text.head):
                self.notes.add(1, "file", "with none of the others' columns", source)
                return 0
            text.note(header, self.notes)
            if len(header.names) > MOST_COLUMNS:
                raise source.error(f"has over {MOST_COLUMNS} columns; save such samples as .npz arrays")
            text.least_block = min(1 << 20, 2000 * len(header.names))  # each column costs a fixed time in each block
            twice = {name for name, times in Counter(header.names).items() if times > 1}
            for _ in twice - {""}:
                self.notes.add(1, "name", "that several columns have", source, header.line)
            tallies = {
                at: self._tally(name) for at, name in enumerate(spelled or header.names) if fold(name) not in twice
            }
            for at, unit in enumerate(
                cells_of(text.head[header.units[0] - 1], header.separator) if header.units else ()
            ):
                if at in tallies:
                    tallies[at].stated_unit = unit
            cells, decimals, rows = Cells(text, header), Decimals(source, header.separator), 0
            for block in cells:
                self._add(block, tallies, decimals, source)
                rows += len(block.lines)
                cells.restarts.clear()
            if cells.tail.strip() and (last := cells.tail_row()) and not source.is_being_written():
                rows += 1
                # Half a label must not become a class, so the last row adds only to what is known.
                end = len(header.names) - 1
                known = {at: tally for at, tally in tallies.items() if at < end or tally.knows(last.text(at)[0])}
                self._add(last, known, decimals, source)
            if cells.total:
                self.notes.add(1, "row", "of totals", source, cells.total)
            decimals.check()
        if rows:
            self.headers[spelled is not None] += 1
            self._files_with.update(fold(tally.name) for tally in tallies.values())
        return rows

    def _add(self, block: Block, tallies: dict[int, Tally], decimals: Decimals, source: Source) -> None:
        if not tallies:
            return
        for (at, tally), values, unread in zip(tallies.items(), *block.numbers([*tallies], decimals.mark), strict=True):
            if len(rows := np.flatnonzero(unread)):
                if not are_numbers(cells := block.text(at, rows)):
                    self._add_mixed(tally, cells if len(rows) == len(unread) else block.text(at), block, source)
                    continue
                values[rows] = decimals.read(cells, tally.name, block.lines_of(rows), np.float64)
                if np.isnan(values).any():
                    tally.add_marks(cells)
                if (huge := np.abs(values) > np.finfo(np.float32).max).any():
                    stray = source.name, block.lines[huge.argmax()], "is too large for float32"
                    self._strays.setdefault(fold(tally.name), stray)
            tally.add_numbers(values)

    def _add_mixed(self, tally: Tally, cells: list[str], block: Block, source: Source) -> None:
        # Testing each cell is slow, and needless for timestamps or free text.
        numbers = {cell for cell in set(cells) if cell.strip()[-1:].isdigit() and ":" not in cell and is_number(cell)}
        texts = [cell for cell in cells if cell not in numbers]
        tally.add_texts(texts)
        if numbers:
            tally.add_numbers(floats([cell for cell in cells if cell in numbers], "".join(numbers)))
        if fold(tally.name) not in self._strays:
            row = next((row for row, cell in enumerate(cells) if not is_number(cell)), 0)
            what, some = NOT_A_NUMBER, [cell for cell in dict.fromkeys(texts) if fold(cell) not in MISSING][:100]
            if all(map(DRESSED.fullmatch, some)):
                what = "has thousands separators" if GROUPED.fullmatch(cells[row]) else "has brackets, a sign or a unit"
                what += "; save it as a plain number"
            elif all(map(PREFIXED.fullmatch, some)):
                what = "has text before its number; save it as a plain number"
            self._strays[fold(tally.name)] = source.name, block.lines[row], what

    def sound(self, source: Source) -> int:
        with sound.opened(source) as file:
            for block in islice(sound.blocks_of(file), LOOKED_AT):
                for index, values in enumerate(block.T, 1):
                    self._tally(f"channel{index}").add_numbers(values)
            self.rates[file.samplerate] += file.frames
            self.shapes[str(file.channels)] += file.frames
            return int(file.frames)

    def image(self, source: Source) -> int:
        if not (shape := images.shape_of(source.path)):
            self.notes.add(1, "image", "that cannot be decoded", source)
            return 0
        return self._add_shape(shape, 1)

    def video(self, source: Source) -> int:
        return self._add_shape(*found) if (found := videos.survey(source, self.notes)) else 0

    def _add_shape(self, shape: tuple[int, ...], rows: int) -> int:
        if (name := "x".join(map(str, shape))) in self.shapes or len(self.shapes) < 10 * MOST_VALUES:
            self.shapes[name] += rows
        return rows

    def arrays(self, source: Source) -> int:
        with archives.opened(source) as archive:
            x = archive.open("x")
            if not x.shape or x.dtype.kind not in "biuf":
                raise source.error("x must be an array of real numbers, [n, ...]")
            self.shapes["x".join(map(str, x.shape[1:] or [1]))] += x.shape[0]
            for piece in islice(x.pieces(max(1, archives.PIECE_VALUES // max(1, prod(x.shape[1:])))), LOOKED_AT):
                self._tally("x").add_numbers(piece.reshape(-1))
            for piece in archive.open("y").pieces(archives.PIECE_VALUES) if "y" in archive else ():
                self._add_labels(piece.reshape(-1) if piece.ndim else np.broadcast_to(piece, x.shape[0]))
        return x.shape[0]

    def _add_labels(self, y: NDArray[Any]) -> None:
        if y.dtype.kind in "biuf":
            self._tally("y").add_numbers(y)
        else:
            self._tally("y").add_texts(texts_of(y))

    def _tally(self, name: str) -> Tally:
        if fold(name) not in self.tallies:
            self.tallies[fold(name)] = Tally(name)
        return self.tallies[fold(name)]


def _quantile(sizes: Counter[int], share: float) -> int:
    ordered = sorted(sizes)
    reached = np.cumsum([sizes[size] for size in ordered])
    return ordered[int(np.searchsorted(reached, share * reached[-1], side="right"))]
