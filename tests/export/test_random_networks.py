"""Layers in random order and with random settings, so that each meets the others' layouts."""

import math
import random

import pytest
import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Gate(nn.Linear):
    """Squeeze and excitation."""

    def forward(self, x):
        return x * super().forward(x.flatten(2).mean(2)).sigmoid().view(*x.shape[:2], *[1] * (x.dim() - 2))


class OverTokens(nn.Sequential):
    """Applies a layer to the positions as a sequence, with the channels last."""

    def forward(self, x):
        y = self[0](x.flatten(2).transpose(1, 2))
        return (y[0] if isinstance(y, tuple) else y).transpose(1, 2).unflatten(2, x.shape[2:])


def random_layer(pick, channels, sizes):
    def kind(name):
        return getattr(nn, f"{name}{len(sizes)}d")

    def each(*choices):
        return tuple(pick(choices) for _ in sizes)

    def convolution():
        groups = pick([1, 1, channels, *(g for g in (2, 3) if channels % g == 0)])
        outputs = groups * pick([1, 2, 3] if groups > 1 else [2, 6, 32])
        settings = each(1, 2, 3, 3, 5), each(1, 1, 2, 3), each(0, 1, 2)
        name = pick(["Conv", "Conv", "ConvTranspose"])
        return kind(name)(channels, outputs, *settings, dilation=each(1, 1, 2), groups=groups, bias=pick([True, False]))

    window = each(2, 3, 5), each(1, 2, 3), each(0, 1)
    return pick(
        [
            *[convolution] * 6,
            lambda: kind("MaxPool")(*window, ceil_mode=pick([True, False])),
            lambda: kind("MaxPool")(2),
            lambda: kind("AvgPool")(*window, ceil_mode=pick([True, False]), count_include_pad=pick([True, False])),
            lambda: kind(pick(["AdaptiveAvgPool", "AdaptiveMaxPool"]))(each(2, 3, 5)),
            lambda: nn.Upsample(scale_factor=1.5, mode=pick(["nearest", "linear" if len(sizes) == 1 else "bilinear"])),
            lambda: kind("BatchNorm")(channels, eps=0.01),
            lambda: kind("InstanceNorm")(channels, eps=0.01, affine=True),
            lambda: nn.GroupNorm(pick([1, channels]), channels, eps=0.01),
            lambda: nn.LayerNorm(sizes[-1], eps=0.01),
            *[lambda: pick([nn.ReLU(), nn.ReLU(), nn.GELU(), nn.Tanh(), nn.SiLU(), nn.PReLU(channels), nn.ReLU6()])]
            * 4,
            lambda: nn.Linear(sizes[-1], pick([4, 7])),
            lambda: Gate(channels, channels),
            lambda: Residual(kind("Conv")(channels, channels, 3, padding=1), nn.ReLU(inplace=True)),
            lambda: Branches([nn.Identity(), kind("Conv")(channels, 3, 1), kind("MaxPool")(3, 1, 1)]),
            lambda: OverTokens(nn.TransformerEncoderLayer(channels, 1, 8, 0.0, layer_norm_eps=0.01, batch_first=True)),
            lambda: OverTokens(
                pick([nn.GRU, nn.LSTM])(channels, 3, batch_first=True, bidirectional=pick([True, False]))
                if math.prod(sizes) <= 12
                else nn.Linear(channels, 5)
            ),
        ]
    )()


def random_network(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    sizes = pick([[pick([16, 23, 40])], [pick([7, 8, 12]), pick([6, 9, 12])]])
    x = y = torch.randn(pick([1, 2, 5, 16]), pick([1, 3, 4]), *sizes)
    network = nn.Sequential()
    while len(network) < 7:
        layer = random_layer(pick, y.shape[1], y.shape[2:])
        try:
            with torch.no_grad():
                following = layer(y)
        except (RuntimeError, ValueError):  # The window does not fit.
            continue
        if following.shape[1] <= 64 and 2 <= following[0, 0].numel() <= 200:
            network.append(layer.requires_grad_(pick([True, True, True, False])))
            y = following
    return network.extend([nn.Flatten(), nn.Linear(y[0].numel(), 3)]).train(pick([True, True, False])), x


@pytest.mark.parametrize("seed", range(80))
def test_a_random_networks_gradients_match_torch(seed, assert_matches_torch):
    assert_matches_torch(*random_network(seed), tolerance=1e-3)
