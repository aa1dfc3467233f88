"""A split into training and validation that lasts from run to run.

Were all the data split afresh, the newest would be what validates and never trains, and a file that sorts early would
push trained samples into validation. So each run splits only the samples that are new, and a sample keeps its side.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedge_agent.continual.marks import Marks
from fedge_agent.data.samples import Flags, Integers, Samples
from fedge_agent.data.split import split
from fedge_agent.data.unlabelled import has_label
from fedge_core.tensors import Tensors

NEW, TRAIN, VALIDATION, NEITHER = -1, 0, 1, 2
MOST_GONE = 100_000  # samples that are still known after they have left the data, in case they come back

Sides = NDArray[np.int8]


@dataclass(frozen=True)
class Record:
    """Of the samples that runs have met, oldest first."""

    keys: Integers
    labels: Integers
    sides: Sides
    series: int = 0  # of the run that last took new ones in

    @classmethod
    def of(cls, arrays: Tensors) -> "Record":
        if not arrays:
            return cls(np.arange(0), np.arange(0), np.zeros(0, np.int8))
        return cls(arrays["keys"], arrays["labels"], arrays["sides"], int(arrays["series"].item()))

    @property
    def arrays(self) -> Tensors:
        return {"keys": self.keys, "labels": self.labels, "sides": self.sides, "series": np.array([self.series])}

    def sides_of(self, marks: Marks) -> Sides:
        return np.append(self.sides, np.int8(NEW))[marks.among(self.keys)]

    def news(self, marks: Marks) -> int:
        """How many samples it has not met, or has met under another label."""
        found = marks.among(self.keys)
        return int(np.count_nonzero((found < 0) | (np.append(self.labels, 0)[found] != _labels(marks))))

    def with_new(self, samples: Samples, marks: Marks, share: float, span: int, series: int) -> "Record":
        found, sides = marks.among(self.keys), self.sides_of(marks)
        new, positions, labelled = found < 0, samples.positions[:], has_label(samples.labels[:])
        span += 2 * marks.reach
        sides[new] = np.where(labelled[new], NEITHER, TRAIN)
        if (new & labelled).any():
            parts = split(samples.where(new & labelled), share, span)
            for side, part in zip((TRAIN, VALIDATION), parts, strict=True):
                sides[np.isin(positions, part.positions[:])] = side
        sides[new & (sides == VALIDATION) & np.isin(marks.keys, marks.keys[sides == TRAIN])] = TRAIN  # copies
        sides[new & (sides == VALIDATION) & near(positions, ~new & (sides == TRAIN), span)] = NEITHER
        sides[new & (sides == TRAIN) & near(positions, ~new & (sides == VALIDATION), span)] = NEITHER
        sides[new & ~labelled & near(positions, sides == VALIDATION, span)] = NEITHER

        labels, now, kept = self.labels.copy(), _labels(marks), np.zeros(len(self.keys), bool)
        labels[found[~new]], kept[found[~new]] = now[~new], True
        kept[np.flatnonzero(~kept)[-MOST_GONE:]] = True
        keys = np.concatenate([self.keys[kept], marks.keys[new]])
        labels = np.concatenate([labels[kept], now[new]])
        return Record(keys, labels, np.concatenate([self.sides[kept], sides[new]]), series)


def _labels(marks: Marks) -> Integers:
    """One for all copies of a sample. If theirs differ, as a dead sensor's may, some would seem new for ever."""
    keys, copies = np.unique(marks.keys, return_inverse=True)
    labels = np.full(len(keys), np.iinfo(np.int64).min)
    np.maximum.at(labels, copies, marks.labels)
    return labels[copies]


def near(positions: Integers, chosen: Flags, span: int) -> Flags:
    """Which samples overlap one of the chosen."""
    others = np.sort(positions[chosen])
    overlaps: Flags = np.searchsorted(others, positions + span) > np.searchsorted(others, positions - span, "right")
    return overlaps
