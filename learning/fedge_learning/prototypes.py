"""Class prototypes, and examples made to match them.

A device's prototype of a class is the mean, over its samples of that class, of what each layer is given: every
channel's level, and its swing over time or space. As in FedProto (Tan et al., 2022) that is all that it sends. But
features mean nothing to another architecture, so the coordinator turns them back into inputs, by descending from noise
until the model gives the same prototypes for those (distribution matching; Zhao and Bilen, 2023).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedge_core.plan import MIN_SAMPLES, Stage
from fedge_core.tensors import Tensors
from fedge_learning.front import MEAN, STD, Front
from fedge_learning.network import MIXING, Named, Network, hooked
from fedge_learning.routine import Routine

SUMS, COUNTS = "local/prototypes/sums", "local/prototypes/counts"
WIDEST, MOST_SAMPLES = 512, 1024  # channels of a layer that is looked at; and samples of a device
FAINT = 1e-4  # a variance, in those of the fleet's data
EACH, MOST_EXAMPLES = 4, 256  # for a prototype; and made at a time
STEPS, RATE = 60, 0.15


def device(network: Network) -> Routine:
    def add(tensors: Named) -> dict[str, Tensor]:
        x = tensors["batch/x"]
        plain = _plain(Front.scaled(network.front, tensors, network.front.filled(tensors, x)))
        figures = torch.cat([plain, plain * plain, *_layers(network, tensors, x)], 1)
        labels = (network.task.targets(tensors) * tensors["batch/mask"][:, None]).T
        return {SUMS: tensors[SUMS] + labels @ figures, COUNTS: tensors[COUNTS] + labels.sum(1, keepdim=True)}

    def withhold(tensors: Named) -> dict[str, Tensor]:
        enough = (tensors[COUNTS] >= MIN_SAMPLES).float()
        return {SUMS: tensors[SUMS] * enough, COUNTS: tensors[COUNTS] * enough}

    x = torch.zeros(3, *network.shape)
    with torch.no_grad():
        width = 2 * _plain(x).shape[1] + sum(block.shape[1] for block in _layers(network, network.tensors(), x))
    sums = {SUMS: torch.zeros(network.task.outputs, width), COUNTS: torch.zeros(network.task.outputs, 1)}
    return Routine(
        {"prototypes": add, "prototypes_withheld": withhold},
        sums,
        (Stage("prototypes", "train", most=MOST_SAMPLES), Stage("prototypes_withheld")),
    ).sending(sums)


def examples(network: Network, model: Named, devices: Sequence[Tensors], seed: int) -> Tensors:
    """Raw samples `x` and their classes `y`, for the prototypes in these devices' sums."""
    random = torch.Generator().manual_seed(seed)
    counts = torch.tensor(np.concatenate([own[COUNTS] for own in devices]))
    means = torch.tensor(np.concatenate([own[SUMS] for own in devices])) / counts.clamp(min=1)
    usable = (counts[:, 0] >= MIN_SAMPLES).nonzero()[:, 0]
    chosen = usable[torch.randperm(len(usable), generator=random)[: MOST_EXAMPLES // EACH]]
    if not len(chosen):
        return {}
    free = torch.randn(EACH * len(chosen), *network.shape, generator=random)
    width = _plain(free).shape[1]
    first, second, wanted = means[chosen].tensor_split((width, 2 * width), 1)
    middle, spread = (each.repeat_interleave(EACH, 0) for each in (first, (second - first * first).clamp(min=0).sqrt()))
    plain = middle + spread * torch.randn(middle.shape, generator=random)
    if free.ndim == 2:
        free = plain.clone()
    else:  # signals and images are smooth
        free = (free + free.roll(1, -1) + free.roll(-1, -1) + free.roll(2, -1) + free.roll(-2, -1)) / 5

    def raw() -> Tensor:
        if free.ndim == 2:
            return free * model[STD] + model[MEAN]
        (level, swing), shape = plain[..., None].chunk(2, 1), free.flatten(2)
        shape = (shape - shape.mean(2, keepdim=True)) / (shape.var(2, correction=0, keepdim=True) + FAINT).sqrt()
        return (level + swing.exp() * shape).view(free.shape) * model[STD] + model[MEAN]

    optimizer = _Adam(free)
    for step in range(STEPS if wanted.shape[1] else 0):
        with torch.enable_grad():
            free.requires_grad_()
            found = _layers(network, model, raw())
            targets = wanted.split([block.shape[1] for block in found], 1)
            loss = sum(map(_distance, found, targets), torch.zeros(()))
            (slope,) = torch.autograd.grad(loss, free)
        free = free.detach() - RATE * (1 - step / STEPS) * optimizer.direction(slope)
    x, y = raw(), (chosen % network.task.outputs).repeat_interleave(EACH)
    sound = x.flatten(1).isfinite().all(1)
    return {"x": x[sound].numpy(), "y": y[sound].numpy()}


class _Adam:
    """torch.optim would load torch's compiler, which takes as long as the descent."""

    def __init__(self, like: Tensor) -> None:
        self._mean, self._square = torch.zeros_like(like), torch.zeros_like(like)
        self._steps = 0

    def direction(self, slope: Tensor) -> Tensor:
        self._mean, self._square = self._mean.lerp(slope, 0.2), self._square.lerp(slope * slope, 0.05)
        self._steps += 1
        return torch.div(self._mean / (1 - 0.8**self._steps), (self._square / (1 - 0.95**self._steps)).sqrt() + 1e-8)


def _distance(found: Tensor, wanted: Tensor) -> Tensor:
    """Each layer counts the same, in units of how much its prototypes differ."""
    unit = wanted.var(0, correction=0).mean() + 0.01 * wanted.square().mean() + FAINT
    return (found.reshape(len(wanted), EACH, -1).mean(1) - wanted).square().mean(1).sum() / unit


def _plain(x: Tensor) -> Tensor:
    """Of normalized samples: each channel's level, and the logarithm of its swing."""
    if x.ndim == 2:
        return x
    level, swing = _level_and_swing(x)
    return torch.cat([level, swing.log()], 1)


def _level_and_swing(value: Tensor) -> tuple[Tensor, Tensor]:
    value = value.flatten(2)
    level = value.mean(2, keepdim=True)
    return level[..., 0], (((value - level) * (value - level)).mean(2) + FAINT).sqrt()


def _layers(network: Network, tensors: Named, x: Tensor) -> list[Tensor]:
    """For each sample, the figures of what every convolution and linear layer is first given."""
    given: dict[nn.Module, Tensor] = {}

    def see(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        given.setdefault(layer, inputs[0].movedim(-1, 1) if isinstance(layer, nn.Linear) else inputs[0])

    with hooked(
        layer.register_forward_pre_hook(see) for layer in network.module.modules() if isinstance(layer, MIXING)
    ):
        network(tensors, x, train=False)
    usable = (value for value in given.values() if len(value) == len(x) and value.shape[1] <= WIDEST)
    return [block for value in usable for block in (_level_and_swing(value) if value.ndim > 2 else (value,))]
