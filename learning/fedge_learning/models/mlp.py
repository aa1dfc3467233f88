"""A fully connected network over the flattened sample."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from torch import nn


def mlp(shape: Sequence[int], classes: int, hidden: Sequence[int] = (200, 200)) -> nn.Module:
    sizes = [prod(shape), *hidden]
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(sizes[-1], classes))
