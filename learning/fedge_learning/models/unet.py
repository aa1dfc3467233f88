"""A small U-Net (Ronneberger et al., 2015), cut down for a board's CPU.

Nothing is convolved at full size, where a step spends its time moving values rather than multiplying them: the first
layer strides, and the scores are enlarged at the end, and then only outside training. Skips are added rather than
joined, as in LinkNet (Chaurasia and Culurciello, 2017). There is no batch norm, for the reason that `cnn.py` gives, and
group norm slows a step by a third for no gain.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedge_core.errors import JobError


def _block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
    conv.bias = nn.Parameter(torch.zeros(outputs))
    return [conv, nn.ReLU()]


class UNet(nn.Module):
    """For [channels, height, width] images of any size. Each of `widths` is a level, half the size of the last."""

    BY_CLASS = "head"  # the layer that has a row for each class

    def __init__(self, shape: Sequence[int], classes: int, widths: Sequence[int] = (16, 32, 48, 64)) -> None:
        super().__init__()
        if len(widths) < 2:
            raise JobError("model.args.widths needs two levels or more")
        self.down = nn.ModuleList(
            nn.Sequential(*_block(inputs, outputs, 2), *(_block(outputs, outputs) if level > 1 else []))
            for level, (inputs, outputs) in enumerate(pairwise([shape[0], *widths]))
        )
        steps = list(pairwise(reversed(widths)))
        self.narrow = nn.ModuleList(nn.Conv2d(inputs, outputs, 1) for inputs, outputs in steps)
        self.up = nn.ModuleList(
            nn.Sequential(*_block(width, width, kernel=3 if level else 1))
            for level, width in reversed(list(enumerate(widths[:-1])))
        )
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        size, skips = x.shape[2:], []
        for block in self.down:
            skips.append(x := block(x))
        for narrow, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            x = block(skip + functional.interpolate(narrow(x), skip.shape[2:], mode="nearest"))
        scores: Tensor = self.head(x)
        return scores if self.training else functional.interpolate(scores, size, mode="bilinear")
