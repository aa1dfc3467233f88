"""From a detector's outputs to a fixed number of boxes, best first. The exported graph does this too."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from fedge_learning.detection.boxes import Grid, pairwise_iou, picked

SAME = 0.5  # the IoU above which two boxes of one class are taken for one object
PASSES = 3


class Found(NamedTuple):
    boxes: Tensor
    scores: Tensor  # [batch, most]; 0 for a place that holds nothing
    classes: Tensor


def decoded(grid: Grid, outputs: Tensor, most: int) -> Found:
    """The peaks of the scores, as in CenterNet (Zhou et al., 2019), less those that repeat a better one."""
    logits, cells = outputs[:, :-4], grid.shape[0] * grid.shape[1]
    peaks = (logits.sigmoid() * (logits >= max_pool2d(logits, 3, 1, 1)).float()).flatten(1)
    scores, places = peaks.topk(min(most, peaks.shape[1]))
    classes = places // cells
    boxes = picked(grid.boxes(outputs), places - classes * cells).clamp(0, 1)
    scores, order = (scores * _distinct(boxes, classes)).topk(scores.shape[1])
    return Found(picked(boxes, order), scores, classes.gather(1, order))


def earlier(count: int, like: Tensor) -> Tensor:
    """[count, count]: whether the row comes before the column."""
    ranks = torch.arange(count, device=like.device)
    return ranks[:, None] < ranks


def _distinct(boxes: Tensor, classes: Tensor) -> Tensor:
    """Cluster-NMS (Zheng et al., 2021): greedy suppression, exact for chains of up to `PASSES` overlaps."""
    alike = (pairwise_iou(boxes, boxes) > SAME) & (classes[:, :, None] == classes[:, None])
    beats = (alike & earlier(classes.shape[1], boxes)).float()
    kept = (beats.sum(1, keepdim=True) == 0).float()
    for _ in range(PASSES - 1):
        kept = (kept @ beats == 0).float()
    return kept[:, 0]
