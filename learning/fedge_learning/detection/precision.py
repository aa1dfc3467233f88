"""COCO's mean average precision (Lin et al., 2014), from counts that can be summed over images and devices.

Each detection is a hit or a false alarm at each IoU threshold, and is counted in a bin of its class and score.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedge_learning.detection.boxes import Truth, pairwise_iou
from fedge_learning.detection.decoding import Found, earlier

THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
BINS = 200  # even in the score's square root, since a young model's scores are all low
RECALLS = 100  # steps from 0 to 1, at whose ends precision is read
CHOICES = 3  # of each detection: the true boxes that it overlaps most
PASSES = 4
ROWS = 1 + 2 * len(THRESHOLDS)


def counts(found: Found, truth: Truth, classes: int, mask: Tensor) -> Tensor:
    """[ROWS, classes, bins], best scores first: all detections; by threshold, hits; and those of difficult boxes."""
    iou = pairwise_iou(found.boxes, truth.boxes) * (found.classes.float()[:, :, None] == truth.classes[:, None]).float()
    thresholds = torch.tensor(THRESHOLDS, device=iou.device)[:, None]
    hit = _hits(iou * truth.counted[:, None], thresholds)
    excused = ((iou * (1 - truth.counted)[:, None]).amax(2)[:, None] >= thresholds).float()
    each = torch.cat([torch.ones_like(hit[:, :1]), hit, (1 - hit) * excused], 1)
    each = each * ((found.scores > 0).float() * mask[:, None])[:, None]
    bins = ((1 - found.scores.sqrt()) * BINS).long().clamp(0, BINS - 1)
    rows = each.transpose(0, 1).flatten(1)
    places = (found.classes * BINS + bins).flatten().expand_as(rows)
    return rows.new_zeros(len(rows), classes * BINS).scatter_add(1, places, rows).view(ROWS, classes, BINS)


def _hits(iou: Tensor, thresholds: Tensor) -> Tensor:
    """[batch, thresholds, detections]. From the best score down, each takes the closest true box that is still free.

    All choose at once, and then again in the light of what the better ones chose.
    """
    batch, detections, slots = iou.shape
    choices = min(CHOICES, slots)
    closeness, wanted = (each.transpose(1, 2).flatten(1) for each in iou.topk(choices))
    rivals = (wanted[:, :, None] == wanted[:, None]) & earlier(detections, iou).repeat(choices, choices)
    near = free = (closeness[:, None] >= thresholds).float()
    for remaining in reversed(range(PASSES)):
        taken, hit = [], iou.new_zeros(batch, len(thresholds), detections)
        for choice in free.split(detections, 2):
            taken.append(choice * (1 - hit))
            hit = hit + taken[-1]
        if remaining:
            free = near * (torch.cat(taken, 2) @ rivals.float() == 0).float()
    return hit


def mean_precisions(counted: Tensor, objects: Tensor) -> Tensor:
    """For each threshold, over the classes that occur; from summed `counts`, and the true boxes of each class."""
    detections, hits, excused = counted.double().cumsum(2).split([1, len(THRESHOLDS), len(THRESHOLDS)])
    best = hits / (detections - excused).clamp(min=1)  # and then the best at this recall or any higher one
    for power in range((BINS - 1).bit_length()):
        best = best.maximum(pad(best[..., 2**power :], (0, 2**power)))
    reached = (RECALLS * hits / objects.double().clamp(min=1)[:, None]).floor() + 1
    each: Tensor = (best * (reached - pad(reached[..., :-1], (1, 0)))).sum(2) / (RECALLS + 1)
    return each.sum(1) / (objects > 0).double().sum().clamp(min=1)
