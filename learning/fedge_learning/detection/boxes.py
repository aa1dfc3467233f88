"""Boxes as tensors of [batch, 4, ...]: left, top, right and bottom, in fractions of the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedge_core.job.boxes import CLASS, DIFFICULT, STRIDE, cells_in

USUAL_SIZE = 3.0  # cells; of a box whose outputs are zero
LOG_REACH = 6.0  # of a size's logarithm, either way
TINY = 1e-12


@dataclass(frozen=True)
class Truth:
    """A batch's labels. Each image has the same number of slots, and an empty one has the class -1."""

    boxes: Tensor
    classes: Tensor  # [batch, slots], as floats
    counted: Tensor  # 1 where a slot holds a box that is not difficult

    @staticmethod
    def of(labels: Tensor) -> "Truth":
        columns = labels.transpose(1, 2)
        classes = columns[:, CLASS]
        return Truth(columns[:, :4], classes, (classes >= 0).float() * (1 - columns[:, DIFFICULT]))

    def objects(self, classes: int) -> Tensor:
        """[batch, classes]: how many count."""
        return (one_hot(self.classes, classes) * self.counted[:, None]).sum(2)


@dataclass(frozen=True)
class Grid:
    """A detector's cells over an image."""

    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return cells_in(self.height, self.width)

    def cell(self, like: Tensor) -> Tensor:
        """Its width and height, [2, 1]."""
        return torch.tensor([[STRIDE / self.width], [STRIDE / self.height]], device=like.device)

    def middles(self, like: Tensor) -> Tensor:
        """Each cell's x and y, [2, cells], counted in cells."""
        rows, columns = self.shape
        return torch.tensor([(x + 0.5, y + 0.5) for y in range(rows) for x in range(columns)], device=like.device).T

    def boxes(self, outputs: Tensor) -> Tensor:
        """From a detector's last four planes: the centre's offset from the cell's, and the size's logarithm."""
        offsets, sizes = outputs[:, -4:].flatten(2).split(2, 1)
        centres = (self.middles(outputs) + offsets) * self.cell(outputs)
        halves = sizes.clamp(-LOG_REACH, LOG_REACH).exp() * (self.cell(outputs) * (USUAL_SIZE / 2))
        return torch.cat([centres - halves, centres + halves], 1)


def one_hot(classes: Tensor, count: int) -> Tensor:
    """From [batch, n] to [batch, count, n]."""
    return (classes[:, None] == torch.arange(count, device=classes.device).float()[:, None]).float()


def area(low: Tensor, high: Tensor) -> Tensor:
    sides = (high - low).relu()
    return sides[:, 0] * sides[:, 1]


def overlap(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The areas of the intersection and the union. The two broadcast."""
    (low, high), (other_low, other_high) = one.split(2, 1), other.split(2, 1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    return shared, (area(low, high) + area(other_low, other_high) - shared).clamp(min=TINY)


def pairwise_iou(rows: Tensor, columns: Tensor) -> Tensor:
    shared, union = overlap(rows[:, :, :, None], columns[:, :, None, :])
    return shared / union


def picked(boxes: Tensor, places: Tensor) -> Tensor:
    """For `places` of [batch, n], [batch, 4, n]."""
    return boxes.gather(2, places[:, None].expand(-1, boxes.shape[1], -1))
