"""What the methods that change style share: where in a model style is, how it is measured, and how it is replaced.

A style is each channel's mean and deviation over a feature map's positions (Huang and Belongie, 2017).
"""

from functools import partial
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from fedge_core.errors import JobError, nearest
from fedge_core.job import Job, Section
from fedge_core.job.section import Text
from fedge_learning.network import Network, hooked

Chance = Annotated[float, Meta(ge=0, le=1)]

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
EARLY = 3  # stages
EPSILON = 1e-6


class Placed(Section, frozen=True):
    chance: Chance = 0.5
    layers: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()  # whose outputs change; by default the early ones


def needs_positions(job: Job) -> str | None:
    if len(job.data.sample_shape) > 1:
        return None
    return "needs signals or images, and these samples are rows of single values"


def style_of(x: Tensor) -> Tensor:
    """Of shape [batch, 2, channels]: the means, then the deviations."""
    positions = list(range(2, x.ndim))
    mean = x.mean(positions, keepdim=True)
    return torch.stack([mean.flatten(1), (((x - mean) ** 2).mean(positions) + EPSILON).sqrt()], 1)


def restyled(x: Tensor, old: Tensor, new: Tensor, where: Tensor) -> Tensor:
    """Adaptive instance normalization from the `old` style to the `new`, `where` it is true of a sample or of all."""
    where = where.reshape(-1, 1)
    scale = torch.where(where, new[:, 1] / old[:, 1], 1)
    shift = torch.where(where, new[:, 0] - old[:, 0] * scale, 0)
    positions = (..., *(None,) * (x.ndim - 2))
    return x * scale[positions] + shift[positions]


def styled_layers(network: Network, method: str, named: tuple[str, ...], most: int = EARLY) -> dict[str, int]:
    """The layers that are named, or else the `most` earliest, each with its number of channels."""
    maps, key = _feature_maps(network), f"methods.{method}.layers"
    layers = dict(network.module.named_modules())
    for name in named:
        if name not in layers:
            raise JobError(f'{key}: the model has no layer "{name}"; {nearest(name, maps or layers)}')
        if name not in maps:
            raise JobError(f'{key}: "{name}" must run once in a pass, and give [batch, channels, positions, ...]')
    if not (chosen := named or _early(maps, [name for name in maps if isinstance(layers[name], CONVOLUTIONS)])[:most]):
        raise JobError(
            f'training.method "{method}" finds no convolution in the model; use a convolutional one, '
            f"or name layers that give [batch, channels, positions] in {key}"
        )
    return {name: maps[name][0] for name in chosen}


def _early(maps: dict[str, torch.Size], convolutions: list[str]) -> list[str]:
    """The end of each stage but the last, whose statistics tell the class. A stage is all that works at one size."""
    shapes = {maps[name] for name in convolutions}
    ends = [
        # The outermost layer is past any residual sum, and of those the last is past the activation.
        min((name for name in reversed(maps) if maps[name] in shapes and maps[name][1:] == size), key=_depth)
        for size in dict.fromkeys(maps[name][1:] for name in convolutions)
    ]
    return ends[:-1] or convolutions[:1]


def _depth(name: str) -> int:
    return name.count(".")


def _feature_maps(network: Network) -> dict[str, torch.Size]:
    """A sample's shape after each layer that runs once and gives channels of several positions, as they finish."""
    outputs: dict[str, torch.Size | None] = {}
    size = 2

    def see(name: str, layer: nn.Module, inputs: object, out: object) -> None:
        fits = isinstance(out, Tensor) and out.is_floating_point() and out.ndim > 2 and len(out) == size
        outputs[name] = out.shape[1:] if isinstance(out, Tensor) and fits and name not in outputs else None

    module = network.module
    hooks = [layer.register_forward_hook(partial(see, name)) for name, layer in module.named_modules()]
    module.eval()
    with torch.no_grad(), hooked(hooks):
        module(torch.zeros(size, *network.front.shape, device=next(module.parameters(), torch.zeros(())).device))
    return {name: shape for name, shape in outputs.items() if shape and shape[1:].numel() > 1}
