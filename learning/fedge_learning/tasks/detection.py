"""Detection: for each cell of an image the model gives a logit for each class and a box. The export decodes them."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from msgspec import json
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Data
from fedge_core.job.boxes import CLASS, EMPTY, STRIDE, answers_in
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, Tensors
from fedge_learning.detection import loss, precision
from fedge_learning.detection.boxes import TINY, Grid, Truth, area, pairwise_iou
from fedge_learning.detection.decoding import SAME, Found, decoded
from fedge_learning.distortions import View

LOSS = "local/loss"  # its sum, and the images
COUNTS, OBJECTS = "local/detections", "local/objects"

VISIBLE = 0.4  # of a box, that must stay in view for it to count
FLIPPED = 0.1  # the share of an export's boxes that near ties may change


@runtime_checkable
class Unordered(Protocol):
    """A task whose answers are a set, and so have to be lined up before they can be compared."""

    def aligned(self, found: Sequence[Array], expected: Sequence[Array]) -> list[Array]: ...


class Detection:
    names = TASKS["detection"].answers
    wanted = f"for each cell of {STRIDE} pixels a score for each of data.classes, then four numbers for a box"
    group_count = 1

    def __init__(self, data: Data) -> None:
        self._data, self._grid, self._classes = data, Grid(*data.shape[1:]), len(data.classes)
        self._most = answers_in(data)
        self.outputs = self._classes + 4
        self.shape: tuple[int, ...] = (self.outputs, *self._grid.shape)
        self.metadata = {"classes": json.encode(data.class_names).decode(), "min_score": str(data.least_score)}

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        raise JobError("training.method needs one target for each sample, which detection does not have")

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return self.targets(tensors)

    def groups(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels[:, 0, :1])

    def reframed(self, labels: Tensor, view: View) -> Tensor:
        """A box that is mostly out of view becomes difficult."""
        truth = Truth.of(labels)
        moved = torch.stack([view.moved(truth.boxes[:, side], 1 - side % 2) for side in range(4)], 1)
        low, high = moved[:, :2].minimum(moved[:, 2:]), moved[:, :2].maximum(moved[:, 2:])
        inside = low.clamp(0, 1), high.clamp(0, 1)
        left = area(*inside)
        classes = torch.where(left > TINY, truth.classes, EMPTY)
        difficult = 1 - truth.counted * (left >= VISIBLE * area(low, high)).float()
        return torch.cat([*inside, classes[:, None], difficult[:, None]], 1).transpose(1, 2)

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return loss.losses(self._grid, outputs, Truth.of(tensors["batch/y"]))

    def sums(self) -> dict[str, Tensor]:
        return {
            LOSS: torch.zeros(2, dtype=torch.float64),
            COUNTS: torch.zeros(precision.ROWS, self._classes, precision.BINS, dtype=torch.int64),
            OBJECTS: torch.zeros(self._classes, dtype=torch.int64),
        }

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        mask = tensors["batch/mask"]
        counts, objects = self._counted(tensors, decoded(self._grid, outputs, self._most))
        return {
            LOSS: torch.stack([(self.losses(tensors, outputs) * mask).sum(), mask.sum()]),
            COUNTS: counts,
            OBJECTS: objects,
        }

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        means = precision.mean_precisions(sums[COUNTS], sums[OBJECTS])
        return {"map": means.mean(), "map50": means[0], "loss": sums[LOSS][0] / sums[LOSS][1].clamp(min=1)}

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """Means are over the classes that occur. Images with no objects at all have only a loss."""
        if COUNTS not in totals or not totals[LOSS][1]:
            return {}
        sums = {name: torch.tensor(totals[name]) for name in (LOSS, COUNTS, OBJECTS)}
        found = {name: float(value) for name, value in self.brief(sums).items()}
        return found | {"baseline_map": 0.0} if totals[OBJECTS].any() else {"loss": found["loss"]}

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        found = decoded(self._grid, outputs, self._most)
        return found.scores, found.boxes.transpose(1, 2), found.classes

    def aligned(self, found: Sequence[Array], expected: Sequence[Array]) -> list[Array]:
        """For each expected box, the nearest that was found. Those furthest off, and empty places, are let pass."""
        ours, theirs = (np.concatenate([np.atleast_3d(each) for each in side[:3]], 2) for side in (found, expected))
        gaps = np.abs(theirs[:, :, None] - ours[:, None]).max(3)
        nearest, gaps = np.take_along_axis(ours, gaps.argmin(2)[..., None], 1), gaps.min(2) * (expected[0] > 0)
        excused = gaps > np.quantile(gaps[expected[0] > 0], 1 - FLIPPED, method="lower") if gaps.any() else gaps > 0
        rows = np.where((excused | (expected[0] == 0))[..., None], theirs, nearest)
        return [rows[..., 0], rows[..., 1:5], rows[..., 5], *found[3:]]

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        return 1.0

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        counts, objects = self._counted(tensors, _found(answers))
        return torch.cat([objects, counts.flatten()]).double()

    def error(self, marks: Array, samples: float) -> float:
        objects, counts = torch.tensor(marks).tensor_split([self._classes])
        return 1 - float(precision.mean_precisions(counts.view(precision.ROWS, self._classes, -1), objects).mean())

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        """The share of the served boxes that have no match; and how far scores, and boxes by their scores, are off."""
        ours, theirs = _found(one), _found(other)
        iou = pairwise_iou(ours.boxes, theirs.boxes) * (ours.classes[:, :, None] == theirs.classes[:, None]).float()
        served = [(each.scores >= self._data.least_score).float() for each in (ours, theirs)]
        paired = (iou >= SAME).float() * served[0][:, :, None] * served[1][:, None]
        boxes = (served[0] + served[1]).sum(1)
        differ = (boxes - paired.amax(2).sum(1) - paired.amax(1).sum(1)) / boxes.clamp(min=1)
        off = (ours.scores * (1 - iou.amax(2))).square() + (ours.scores - theirs.scores).square()
        return torch.stack([differ, off.sum(1)])

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        slots = self._data.box_slots
        low, sides, rest = torch.rand(3, size, slots, 2, generator=random)
        labels = torch.cat([0.7 * low, 0.7 * low + 0.05 + 0.25 * sides, (rest * 1.1).floor()], 2)
        labels[..., CLASS] = torch.randint(self._classes, (size, slots), generator=random)
        labels[:, 5:, CLASS] = EMPTY
        return labels

    def _counted(self, tensors: Mapping[str, Tensor], found: Found) -> tuple[Tensor, Tensor]:
        truth, mask = Truth.of(tensors["batch/y"]), tensors["batch/mask"]
        objects = (truth.objects(self._classes) * mask[:, None]).sum(0)
        return precision.counts(found, truth, self._classes, mask), objects


def _found(answers: Sequence[Tensor]) -> Found:
    return Found(answers[1].transpose(1, 2), answers[0], answers[2])
