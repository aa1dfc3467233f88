"""A detector's loss, with its targets worked out from the boxes.

As in TTFNet (Liu et al., 2020), each box has a Gaussian hill around its centre, and all the cells on that hill learn
the box. A cell's score learns its height on the hill, less if its own box fits badly, by the quality focal loss
(Li et al., 2020). So scores rank the better box first.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedge_learning.detection.boxes import TINY, USUAL_SIZE, Grid, Truth, one_hot, overlap, picked

SPREAD, NARROWEST = 0.15, 0.5  # a hill's deviation: as a share of the box's side, and at least, in cells
FOOT = 2.5  # deviations, beyond which a cell is background
FAR = 1e9
SMALLEST = 0.25  # cells; a thinner box is learnt as this
BOX_WEIGHT = 0.7


def losses(grid: Grid, outputs: Tensor, truth: Truth) -> Tensor:
    """Each image's. Its classes count equally, as they do in mAP. A difficult box's cells do not count."""
    owners, hill, volumes = _hills(grid, truth)
    counted, wanted = truth.counted.gather(1, owners), picked(truth.boxes, owners)
    placing = _misplacement(grid, outputs, wanted) * (BOX_WEIGHT * counted * hill / volumes)

    logits = outputs[:, :-4].flatten(2)
    own = one_hot(truth.classes.gather(1, owners), logits.shape[1])
    shared, union = overlap(grid.boxes(outputs.detach()), wanted)
    targets = own * (hill * (1 + shared / union) / 2)[:, None]
    gaps = logits.sigmoid() - targets
    heeded = 1 - own * ((hill > 0).float() * (1 - counted))[:, None]
    scoring = (softplus(logits) - targets * logits) * gaps * gaps * heeded
    return ((scoring + own * placing[:, None]).sum(2) / truth.objects(logits.shape[1]).clamp(min=1)).sum(1)


def _misplacement(grid: Grid, outputs: Tensor, wanted: Tensor) -> Tensor:
    """Each cell's errors of centre and size, relative to its box. IoU cannot steer a large box over a small one."""
    low, high = (wanted / grid.cell(wanted).repeat(2, 1)).split(2, 1)
    sides = (high - low).clamp(min=SMALLEST)
    offsets, sizes = outputs[:, -4:].flatten(2).split(2, 1)
    centres = (grid.middles(outputs) + offsets - (low + high) / 2).abs() * (2 / sides)
    return torch.sum(centres + (sizes - (sides / USUAL_SIZE).log()).abs(), 1)


def _hills(grid: Grid, truth: Truth) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell: the box whose hill is highest there, that height, and the volume of that hill."""
    low, high = (truth.boxes / grid.cell(truth.boxes).repeat(2, 1)).split(2, 1)
    centres, deviations = (low + high) / 2, (SPREAD * (high - low)).clamp(min=NARROWEST)
    squares = []
    for axis, cells in enumerate(reversed(grid.shape)):
        middles = torch.arange(cells, device=low.device) + 0.5
        along = ((middles[:, None] - centres[:, None, axis]) / deviations[:, None, axis]) ** 2
        squares.append(along - along.amin(1, keepdim=True))  # so that the nearest cell is the top
    across, down = squares
    down = down + FAR * (truth.classes < 0).float()[:, None]
    nearest, owners = (down[:, :, None] + across[:, None]).flatten(1, 2).min(2)
    hill = (-nearest / 2).exp() * (nearest < FOOT**2).float()
    volumes = torch.zeros_like(truth.classes).scatter_add(1, owners, hill)
    return owners, hill, volumes.gather(1, owners).clamp(min=TINY)
