"""A small anchor-free detector: halving stages, summed from the coarsest back up to cells of 8 pixels."""

from collections.abc import Sequence
from itertools import pairwise
from math import log

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, pad

from fedge_core.errors import JobError
from fedge_core.job.boxes import STRIDE

PATCH = 4  # pixels a side
PRIOR = 0.02  # each score at the start, or the background would swamp the first steps (Lin et al., 2017)


class _Centred(nn.Conv2d):
    """Each filter sums to zero (Huang et al., 2017), which speeds training as batch norm does, with no statistics."""

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias, self.stride, self.padding)


class Detector(nn.Module):
    """The first two layers take patches that do not overlap, since unfolding a large image is most of a step's time."""

    BY_CLASS = "scores"  # the layer that has a row for each class

    def __init__(self, channels: int, classes: int, widths: Sequence[int], batch_norm: bool) -> None:
        def layer(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
            conv = _Centred(inputs, outputs, kernel, stride, int(kernel == 3), bias=not batch_norm)
            nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
            conv.bias = None if batch_norm else nn.Parameter(torch.zeros(outputs))
            return nn.Sequential(conv, *[nn.BatchNorm2d(outputs)] * batch_norm, nn.ReLU())

        super().__init__()
        first, fine, *_ = widths
        self.stages = nn.ModuleList(
            [nn.Sequential(layer(channels, first, PATCH, PATCH), layer(first, fine, 2, 2), layer(fine, fine, 3))]
            + [nn.Sequential(layer(a, b, 3, 2), layer(b, b, 3)) for a, b in pairwise(widths[1:])]
        )
        self.back = nn.ModuleList(layer(b, a, 1) for a, b in pairwise(widths[1:]))
        self.blend = layer(fine, fine, 3)
        # Apart, so that in int8 the boxes get a finer scale than the logits.
        self.scores, self.boxes = nn.Conv2d(fine, classes, 1), nn.Conv2d(fine, 4, 1)
        for head, start in (self.scores, log(PRIOR / (1 - PRIOR))), (self.boxes, 0.0):
            nn.init.uniform_(head.weight, -0.02, 0.02)
            head.bias = nn.Parameter(torch.full((head.out_channels,), start))

    def forward(self, x: Tensor) -> Tensor:
        x = pad(x, margins) if any(margins := (0, -x.shape[3] % STRIDE, 0, -x.shape[2] % STRIDE)) else x
        levels = [x := stage(x) for stage in self.stages]
        for back, finer in reversed([*zip(self.back, levels, strict=False)]):
            x = finer + interpolate(back(x), scale_factor=2.0)[:, :, : finer.shape[2], : finer.shape[3]]
        x = self.blend(x)
        return torch.cat([self.scores(x), self.boxes(x)], 1)


def detector(
    shape: Sequence[int], planes: int, widths: Sequence[int] = (16, 24, 32, 48), batch_norm: bool = False
) -> nn.Module:
    """For [channels, height, width] samples. Each further width doubles the size of the objects that it can see."""
    if len(widths) < 2:
        raise JobError('model.args.widths: "detector" needs at least two, for cells of 4 and of 8 pixels')
    return Detector(shape[0], planes - 4, widths, batch_norm)
