"""A segmenter's answers. Canaries and shadows compare masks on a grid, by the names of their classes."""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fedge_agent.data.samples import Flags, Floats, Integers, Targets
from fedge_agent.mask_images import as_png, from_png, likeliest
from fedge_agent.prediction import Errors, Prediction
from fedge_agent.tasks.chance import shuffled_errors
from fedge_agent.tasks.classification import names_of
from fedge_core.job import Data
from fedge_core.job.masks import VOID
from fedge_core.names import fold

CANARY_GRID, SHADOW_GRID = 32, 8  # points a side
NONE = 0  # in place of a name's checksum, at a void pixel
SHUFFLES = 3


class Segmentation:
    def __init__(self, spec: Data) -> None:
        self._spec, self._classes = spec, spec.class_names
        self.shapes: dict[str, tuple[int, ...]] = {"probabilities": (len(self._classes), *spec.shape[1:])}

    def fill(self, found: list[Prediction], outputs: Mapping[str, Floats]) -> None:
        for prediction, probabilities in zip(found, outputs["probabilities"], strict=True):
            mask = likeliest(probabilities)
            shares = np.bincount(mask.ravel(), minlength=len(self._classes)) / mask.size
            prediction.shares = dict(zip(self._classes, shares.round(6).tolist(), strict=True))
            prediction.mask = as_png(mask, self._spec)

    def withheld(self, prediction: Prediction) -> Prediction:
        return replace(prediction, shares=None, mask=None)

    def guess(self, prediction: Prediction) -> bytes | None:
        if not prediction.mask or not prediction.shares:
            return None
        mask = from_png(prediction.mask)
        names = [fold(name) for name in prediction.shares]
        return _checksums(names).take(_on_grid(mask, SHADOW_GRID)).tobytes()

    def apart(self, one: bytes, other: bytes) -> float:
        return float(np.mean(np.frombuffer(one, np.uint32) != np.frombuffer(other, np.uint32)))

    def decided(self, outputs: Mapping[str, Floats]) -> Targets:
        classes: Integers = _on_grid(outputs["probabilities"], CANARY_GRID).argmax(1)
        return _checksums(names_of(self._spec)).take(classes)

    def truths(self, labels: Targets) -> Targets:
        return _checksums(names_of(self._spec)).take(_on_grid(labels, CANARY_GRID))

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        """1 less each image's own mIoU. By pixels alone, a model that misses every small defect would pass."""
        total, classes, known = np.zeros(len(truths)), np.zeros(len(truths)), truths != NONE
        for name in np.union1d(answers, truths[known]):
            given, due = (answers == name) & known, truths == name
            either = (given | due).sum((1, 2))
            total += (given & due).sum((1, 2)) / np.maximum(either, 1)
            classes += either > 0
        return np.asarray((classes - total) / np.maximum(classes, 1))

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        return shuffled_errors(self.errors, answers, truths, SHUFFLES)

    def rivals(self, other: Data) -> bool:
        return len(set(names_of(self._spec)) & set(names_of(other))) > 1

    def shared(self, other: Data, truths: Targets) -> Flags:
        return np.asarray(np.isin(truths, _checksums(names_of(other))).all((1, 2)))

    def strata(self, truths: Targets) -> None:
        return None


def _checksums(names: list[str]) -> NDArray[np.uint32]:
    """By a mask's value."""
    return np.array([crc32(name.encode()) for name in names] + [NONE] * (VOID + 1 - len(names)), np.uint32)


def _on_grid(planes: NDArray[Any], points: int) -> NDArray[Any]:
    rows, columns = ((2 * np.arange(points) + 1) * size // (2 * points) for size in planes.shape[-2:])
    return planes[..., rows[:, None], columns]
