"""Segmentation: the model gives a logit for each class at each pixel, and the exported model their probabilities.

The loss is cross-entropy, with a pixel weighed by the inverse root of its class's area in that image. So a crack or a
pedestrian is not drowned by what surrounds it, and no device has to tell the fleet its counts first.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from msgspec import json
from torch import Tensor

from fedge_core.job import Data
from fedge_core.job.masks import VOID
from fedge_core.learner import CONFUSION
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, Tensors
from fedge_learning.distortions import View

LOSS = "local/loss"  # its sum, and the images
SMALLEST = 0.001  # of an image, added to each class's area so that a stray pixel does not rule it


class Segmentation:
    names = TASKS["segmentation"].answers
    wanted = "a score for each of data.classes at each pixel"
    group_count = 1

    def __init__(self, data: Data) -> None:
        self.outputs = len(data.classes)
        self.shape: tuple[int, ...] = (self.outputs, *data.shape[1:])
        self.metadata = {"classes": json.encode(data.class_names).decode()}

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """One-hot, and all zeros where a pixel is void."""
        return self._one_hot(tensors["batch/y"])

    def groups(self, labels: Tensor) -> Tensor:
        return torch.ones(len(labels), 1, device=labels.device)

    def reframed(self, labels: Tensor, view: View) -> Tensor:
        """The nearest pixel's class. What comes into view from beyond an edge is void."""
        rows, columns = (view.places(axis, size).round() for axis, size in enumerate(self.shape[1:]))
        moved = labels.float()
        for axis, places in (1, rows[:, :, None]), (2, columns[:, None]):
            within = places.clamp(0, self.shape[axis] - 1)
            moved = moved.gather(axis, within.long().expand_as(moved)).maximum((places != within) * float(VOID))
        return moved.to(labels.dtype)

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return -(outputs.log_softmax(1) * self._weights(tensors, outputs.shape[2:])).sum((1, 2, 3))

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        weights = self._weights(tensors, outputs.shape[2:])
        return outputs.softmax(1) * weights.sum(1, keepdim=True) - weights

    def sums(self) -> dict[str, Tensor]:
        confusion = torch.zeros(self.outputs, self.outputs, dtype=torch.int64)
        return {LOSS: torch.zeros(2, dtype=torch.float64), CONFUSION: confusion}

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        mask = tensors["batch/mask"]
        loss = torch.stack([(self.losses(tensors, outputs) * mask).sum(), mask.sum()])
        return {LOSS: loss, CONFUSION: self._confusion(tensors, outputs)}

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        hits, cases = _overlaps(sums[CONFUSION].double())
        miou = (hits / (cases - hits).clamp(min=1)).sum() / (cases > 0).double().sum().clamp(min=1)
        return {"miou": miou, "loss": sums[LOSS][0] / sums[LOSS][1].clamp(min=1)}

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """Means are over the classes that occur or are predicted, each by its pixels in all the images together."""
        if CONFUSION not in totals or not (pixels := totals[CONFUSION].sum()):
            return {}
        confusion = totals[CONFUSION]
        hits, truths, cases = np.diag(confusion), confusion.sum(1), confusion.sum(0) + confusion.sum(1)
        return {
            "miou": _miou(hits, cases),
            "dice": float(np.mean(2 * hits[cases > 0] / cases[cases > 0])),
            "pixel_accuracy": float(hits.sum() / pixels),
            "baseline_miou": float(truths.max() / pixels / np.count_nonzero(truths)),
            "loss": float(totals[LOSS][0] / totals[LOSS][1]),
        }

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        return (outputs.softmax(1),)

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        return 1.0

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        return torch.cat(_overlaps(self._confusion(tensors, answers[0])))

    def error(self, marks: Array, samples: float) -> float:
        return 1 - _miou(*np.split(marks, 2))

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        differ = (one[0].argmax(1) != other[0].argmax(1)).float()
        return torch.stack([differ, (one[0] - other[0]).square().sum(1)]).mean((2, 3))

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        labels = torch.randint(self.outputs + 1, (size, *self.shape[1:]), generator=random)
        return labels.masked_fill(labels == self.outputs, VOID).to(torch.uint8)

    def _one_hot(self, labels: Tensor) -> Tensor:
        return (labels.int()[:, None] == torch.arange(self.outputs, device=labels.device).int()[:, None, None]).float()

    def _weights(self, tensors: Mapping[str, Tensor], size: Sequence[int]) -> Tensor:
        """The targets, scaled so that each image's add up to 1. A coarser cell takes two pixels across its middle."""
        if tuple(size) == self.shape[1:]:
            targets = self.targets(tensors)
        else:
            first, second = (self._one_hot(_sampled(tensors["batch/y"], size, at)) for at in (0.25, 0.75))
            targets = first + second
        areas = targets.sum((2, 3), keepdim=True)
        weights = (areas + SMALLEST * areas.sum(1, keepdim=True) + 1).rsqrt()
        return targets * (weights / (areas * weights).sum(1, keepdim=True).clamp(min=1e-6))

    def _confusion(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """Image by image first, as float32 counts the pixels of one exactly."""
        each = self.targets(tensors).flatten(2) @ self._one_hot(outputs.argmax(1)).flatten(2).mT
        return (each.double() * tensors["batch/mask"].double()[:, None, None]).sum(0)


def _sampled(labels: Tensor, size: Sequence[int], at: float) -> Tensor:
    """For each cell of a coarser grid, the pixel that lies so far into it."""
    for axis, cells in enumerate(size, 1):
        places = (torch.arange(cells, device=labels.device) + at) * (labels.shape[axis] / cells)
        labels = labels.int().index_select(axis, places.long())
    return labels


def _overlaps(confusion: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, the pixels that it is rightly given; and its pixels and those given to it, added up."""
    return confusion.flatten()[:: len(confusion) + 1], confusion.sum(0) + confusion.sum(1)


def _miou(hits: Array, cases: Array) -> float:
    return float(np.mean(hits[cases > 0] / (cases - hits)[cases > 0])) if cases.any() else 0.0
