"""Batch-instance normalization (Nam and Kim, 2018): each channel learns whether to drop a sample's own style.

Each batch norm gives  (rho * batch-normalized + (1 - rho) * instance-normalized) * gamma + beta.  The gate rho starts
at 1, learns faster than the other weights, and is clipped to [0, 1] after each step.

A layer gains one parameter, 1 - rho, and keeps its class and its other names, so that saved weights still fit.
"""

from inspect import signature

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fedge_core.errors import JobError
from fedge_core.job import Job, Section
from fedge_core.job.section import Positive
from fedge_learning.method import Build, Hooks, Method
from fedge_learning.models import BUILT_IN
from fedge_learning.network import Named, Network

SHARE = "instance_share"  # 1 - rho
NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d  # and no subclass, which may do more, such as a ReLU


class Settings(Section, frozen=True):
    gate_lr: Positive = 10.0  # times training.lr


def with_batch_norm(job: Job) -> Job:
    """If its model is built in and can have it, and the job does not say otherwise."""
    built_in = BUILT_IN.get(job.model.settled(job.data).name)
    if built_in and not job.model.unfreeze and "batch_norm" in signature(built_in).parameters:
        return replace(job, model=replace(job.model, args={"batch_norm": True} | job.model.args))
    return job


def model(build: Build, settings: Settings, job: Job) -> nn.Module:
    module = build(with_batch_norm(job))
    for layer in module.modules():
        if type(layer) in NORMS and isinstance(layer, NORMS) and all(p.requires_grad for p in layer.parameters()):
            layer.register_parameter(SHARE, nn.Parameter(torch.zeros(layer.num_features)))
            layer.register_forward_hook(_mixed, prepend=True)
    return module


def _mixed(layer: nn.BatchNorm1d, inputs: tuple[Tensor], by_batch: Tensor) -> Tensor:
    [x] = inputs
    if x.shape[2:].numel() == 1:  # a single position has no spread of its own
        return by_batch
    vars(layer)["mixes"] = True
    positions, shape = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    # The coordinator's momentum and rounding can carry a gate out of range, from where it must still learn.
    share = getattr(layer, SHARE).view(shape)
    share = share + (share.clamp(0, 1) - share).detach()
    gain, bias = (share * layer.weight.view(shape), share * layer.bias.view(shape)) if layer.affine else (share, 0)
    centred = x - x.mean(positions, keepdim=True)
    scale = gain * ((centred * centred).mean(positions, keepdim=True) + layer.eps).rsqrt()
    mixed: Tensor = by_batch * (1 - share) + centred * scale + bias
    return mixed


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    if not any("mixes" in vars(layer) for layer in network.module.modules()):  # `Network` has run it
        raise JobError(
            'training.method "bin" needs a model with a BatchNorm1d, 2d or 3d over a signal or an image, not frozen; '
            "it gives cnn1d and cnn2d theirs, unless model.args has batch_norm = false"
        )
    gates = [name for name in network.trained if name.endswith(SHARE)]

    def constrain(before: Named, after: Named) -> Named:
        return {name: (before[name] + settings.gate_lr * (after[name] - before[name])).clamp(0, 1) for name in gates}

    return Hooks(constrain=constrain)


BIN = Method("bin", Settings, device, model=model, grid={"methods.bin.gate_lr": (10.0, 1.0, 100.0)})
