"""A board's samples as runs that follow one another see them: with a lasting split, and with what it remembers."""

from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import msgpack

from fedge_agent.continual import MEMORY, SIDES, files, keep_within, memory
from fedge_agent.continual.marks import Marks, marks_of
from fedge_agent.continual.sides import NEITHER, NEW, TRAIN, VALIDATION, Record, Sides, near
from fedge_agent.data.samples import Dataset, Samples
from fedge_agent.data.unlabelled import has_label
from fedge_agent.origins import Source
from fedge_core.job import Data, Job
from fedge_core.plan import MIN_SAMPLES
from fedge_core.tensors import Tensors

# For data that has not changed: the board and run that it was last made ready for, and what came of that.
_ready = WeakKeyDictionary[Samples, tuple[tuple[Path, int], Dataset | None]]()


@dataclass(frozen=True)
class Keeper:
    """A source, with the folder in which its board keeps things."""

    source: Source
    folder: Path
    room: int = 0  # bytes of samples that the board's owner lets it remember
    durable: bool = True

    def dataset(self, spec: Data, validation: float) -> Dataset:
        return self.source.dataset(spec, validation)

    def for_run(self, spec: Data, job: Job, series: int) -> Dataset:
        """Under a lasting split, samples that come during a run wait for the next, so that its scores compare."""
        share, ours = job.evaluation.validation, (self.folder, series)
        data = self.source.dataset(spec, 0.0 if job.continues else share)
        if not (job.continues or self.room):
            return data
        if not (ready := _ready.get(data.all)) or ready[0] != ours:
            if job.continues:
                ready = _ready[data.all] = ours, self._continued(data, spec, job, series)
            else:
                self._note(data, spec, series)
                ready = _ready[data.all] = ours, None
        return ready[1] or data

    def untrained(self, spec: Data, validation: float, *, fits: bool = False) -> Dataset:
        """For judging a release. Labelled samples that no run has met yet validate too.

        If the board `fits` the release, they are split as the next run would split them, so that it can learn them.
        """
        if not (arrays := files.read(self._path(SIDES, spec))):
            return self.source.dataset(spec, validation)
        data, span = self.source.dataset(spec, 0.0), spec.window or 1
        marks, positions = marks_of(data.train, spec), data.train.positions[:]
        record = Record.of(arrays)
        sides = (record.with_new(data.train, marks, validation, span, 0) if fits else record).sides_of(marks)
        sides[(sides == NEW) & has_label(data.train.labels[:]) & ~near(positions, sides == TRAIN, span)] = VALIDATION
        sides[(sides == NEW) & ~near(positions, sides == VALIDATION, span)] = TRAIN
        return _divided(data, marks, sides, files.read(self._path(MEMORY, spec)), spec)

    def news(self, spec: Data) -> int:
        """Samples that no run with a lasting split has met, or that have another label by now."""
        return Record.of(files.read(self._path(SIDES, spec))).news(marks_of(self.source.dataset(spec, 0.0).train, spec))

    def _continued(self, data: Dataset, spec: Data, job: Job, series: int) -> Dataset:
        every, path = data.train, self._path(SIDES, spec)
        marks, record = marks_of(every, spec), Record.of(files.read(path))
        if record.series != series or np.count_nonzero(record.sides_of(marks) == TRAIN) < MIN_SAMPLES:
            record = record.with_new(every, marks, job.evaluation.validation, spec.window or 1, series)
            files.write(path, record.arrays, durable=self.durable)
        sides, held = record.sides_of(marks), self._held(spec)
        if self._is_due(held, series):
            held = self._remember(held, every, marks, sides, spec, series)
        return _divided(data, marks, sides, held if job.replays else {}, spec)

    def _note(self, data: Dataset, spec: Data, series: int) -> None:
        if len(data.all) and self._is_due(held := self._held(spec), series):
            sides, positions = np.full(len(data.all), NEITHER, np.int8), data.all.positions[:]
            for side, part in (TRAIN, data.train), (VALIDATION, data.validation):
                sides[np.isin(positions, part.positions[:])] = side
            self._remember(held, data.all, marks_of(data.all, spec), sides, spec, series)

    def _held(self, spec: Data) -> Tensors:
        return files.read(self._path(MEMORY, spec)) if self.room else {}

    def _is_due(self, held: Tensors, series: int) -> bool:
        """Once in a run, to spare the SD card."""
        return bool(self.room) and not (held and held["series"].item() == series)

    def _remember(self, held: Tensors, every: Samples, marks: Marks, sides: Sides, spec: Data, series: int) -> Tensors:
        held = memory.renewed(held, every, marks, sides, spec, self.room) | {"series": np.array([series])}
        files.write(self._path(MEMORY, spec), held, durable=self.durable)
        keep_within(self.folder, self.room)
        return held

    def _path(self, kind: str, spec: Data) -> Path:
        """Jobs with other classes share a file, unless their labels hold the classes' numbers, as masks do."""
        numbered = spec.class_names if spec.kind == "images" and spec.task not in ("classification", "anomaly") else ()
        sample = spec.kind, spec.features, spec.categories, spec.sample_shape, spec.rate, spec.units
        question = spec.task, spec.label.casefold(), numbered
        return self.folder / (kind + sha256(msgpack.encode([sample, question], order="sorted")).hexdigest()[:16])


@dataclass(frozen=True)
class Untrained:
    """The source on which to judge a release whose run had a lasting split."""

    keeper: Keeper
    fits: bool

    def dataset(self, spec: Data, validation: float) -> Dataset:
        return self.keeper.untrained(spec, validation, fits=self.fits)


def _divided(data: Dataset, marks: Marks, sides: Sides, held: Tensors, spec: Data) -> Dataset:
    every = data.train
    labelled = has_label(every.labels[:])
    train, validation = every.where(sides == TRAIN), every.where((sides == VALIDATION) & labelled)
    data = replace(data, train=train, validation=validation, all=every.where(labelled))
    if held and len(old := memory.recalled(held, marks, VALIDATION, spec)):
        data = replace(data, validation=memory.Together(validation, old))
    if held and len(old := memory.recalled(held, marks, TRAIN, spec)):
        epoch = memory.practice(train.labels[:], old.labels[:]) if not old.annotations else None
        data = replace(data, train=memory.Together(train, old), practice=epoch)
    return data
