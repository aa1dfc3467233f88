"""A detector's answers. An image's error is 1 less the F1 of the boxes that would be served for it."""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedge_agent.data.samples import Flags, Floats, Targets
from fedge_agent.prediction import Box, Errors, Prediction
from fedge_agent.tasks.chance import shuffled_errors
from fedge_core.job import Data
from fedge_core.job.boxes import CLASS, COLUMNS, DIFFICULT, EMPTY, answers_in
from fedge_core.names import fold

SAME = 0.5  # the IoU from which a box is right
SHUFFLES = 3

# An image's boxes, best first, in a label's columns. A class is the checksum of its name, which no release changes.
Rows = NDArray[Any]


class Detection:
    def __init__(self, spec: Data) -> None:
        self._spec, self._codes, most = spec, _codes(spec), answers_in(spec)
        self.shapes: dict[str, tuple[int, ...]] = {"scores": (most,), "boxes": (most, 4), "classes": (most,)}

    def fill(self, found: list[Prediction], outputs: Mapping[str, Floats]) -> None:
        names, (_, height, width) = self._spec.class_names, self._spec.shape
        for at, prediction in enumerate(found):
            prediction.width, prediction.height = size = prediction.width or width, prediction.height or height
            scores, boxes, classes = (
                outputs[name][at][outputs["scores"][at] >= self._spec.least_score] for name in self.shapes
            )
            pixels = (boxes.astype(np.float64) * (size * 2)).round(1).tolist()
            prediction.boxes = [
                Box(names[int(index)], round(score, 4), tuple(corners))
                for index, score, corners in zip(classes.tolist(), scores.tolist(), pixels, strict=True)
            ]

    def withheld(self, prediction: Prediction) -> Prediction:
        return replace(prediction, boxes=None)

    def guess(self, prediction: Prediction) -> Rows | None:
        if prediction.boxes is None:
            return None
        size = prediction.width or 1, prediction.height or 1
        rows = [(*np.divide(box.box, size * 2), _code(box.label), 0) for box in prediction.boxes]
        return np.array(rows, np.float32).reshape(-1, COLUMNS)

    def apart(self, one: Rows, other: Rows) -> float:
        return _error(one, other)

    def decided(self, outputs: Mapping[str, Floats]) -> Targets:
        rows = np.zeros((*outputs["scores"].shape, COLUMNS), np.float32)
        rows[..., :4] = np.nan_to_num(outputs["boxes"])
        rows[..., CLASS] = np.where(outputs["scores"] >= self._spec.least_score, outputs["classes"], EMPTY)
        return self.truths(rows)

    def truths(self, labels: Targets) -> Targets:
        rows = labels.copy()
        rows[..., CLASS] = self._codes[labels[..., CLASS].astype(np.int64)]
        return rows

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        """Another release's box of a class that this one lacks has no label, and so is not held against it."""
        known = np.isin(answers[..., CLASS], self._codes[:EMPTY])
        return np.array([_error(found[kept], true) for found, kept, true in zip(answers, known, truths, strict=True)])

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        return shuffled_errors(self.errors, answers, truths, SHUFFLES)

    def rivals(self, other: Data) -> bool:
        return bool(np.isin(self._codes[:EMPTY], _codes(other)).any())

    def shared(self, other: Data, truths: Targets) -> Flags:
        return np.asarray(np.isin(truths[..., CLASS], _codes(other)).all(1))

    def strata(self, truths: Targets) -> None:
        return None


def _code(name: str) -> int:
    return crc32(fold(name).encode()) >> 8  # which a float32 holds exactly


def _codes(spec: Data) -> Floats:
    """By a label's class. The last is for an empty slot."""
    return np.array([*map(_code, spec.class_names), EMPTY], np.float32)


def _error(found: Rows, true: Rows) -> float:
    """Each box takes the closest true one that is still free. One that fits only a difficult box does not count."""
    true = true[true[:, CLASS] != EMPTY]
    low, high = np.maximum(found[:, None, :2], true[:, :2]), np.minimum(found[:, None, 2:4], true[:, 2:4])
    shared = (high - low).clip(0).prod(2)
    ours, theirs = ((rows[:, 2:4] - rows[:, :2]).prod(1) for rows in (found, true))
    iou = shared / (ours[:, None] + theirs - shared).clip(1e-12) * (found[:, None, CLASS] == true[:, CLASS])
    free = true[:, DIFFICULT] == 0
    hits, cases, difficult = 0, int(free.sum()), ~free
    for overlaps in iou:
        if hit := (overlaps * free).max(initial=0) >= SAME:
            free[(overlaps * free).argmax()] = False
            hits += 1
        cases += bool(hit or not (overlaps[difficult] >= SAME).any())
    return 1 - 2 * hits / cases if cases else 0.0
