"""What the methods that learn from unlabelled samples share: strongly changed views of a batch."""

from collections import ChainMap
from typing import Annotated

import torch
from msgspec import Meta
from msgspec.structs import asdict, replace
from torch import Tensor

from fedge_core.job import Job
from fedge_core.job_file import parse_section
from fedge_learning.method import Rewrite, State
from fedge_learning.methods import randomize
from fedge_learning.network import Network

Strength = Annotated[float, Meta(gt=0, le=3)]

# Speed moves resonances, and a flip is all or nothing.
SCALED = "rotation", "gain", "channel_gain", "noise", "zoom", "shift", "light", "colour"


def obstacle(job: Job) -> str | None:
    if job.data.task not in ("classification", "regression"):
        return f'is for classification and regression, and data.task is "{job.data.task}"'
    if job.model.backbone:
        return "changes images, and model.backbone leaves only features"
    return randomize.obstacle(replace(job, methods={"randomize": asdict(_usual(job))}))


def viewer(network: Network, job: Job, strength: float, erase: float) -> Rewrite:
    """The job's randomization, of every sample and `strength` times as far, with a part erased."""
    usual = _usual(job)
    scaled = {key: strength * reach for key in SCALED if (reach := getattr(usual, key))}
    change = randomize.device(network, job, replace(usual, untouched=0.0, **scaled)).augment
    assert change

    def view(tensors: State, x: Tensor) -> Tensor:
        x = change(ChainMap({}, tensors), x)
        return erased(x, erase) if erase else x

    return view


def erased(x: Tensor, share: float) -> Tensor:
    """Cutout (DeVries and Taylor, 2017): about a random place, `share` of each side becomes its channel's mean."""
    axes, inside = list(range(2, x.ndim)), torch.ones((), device=x.device)
    for axis in axes:
        size = x.shape[axis]
        distance = (torch.arange(size, device=x.device) + 0.5) / size - torch.rand(len(x), 1, device=x.device)
        shape = [length if at in (0, axis) else 1 for at, length in enumerate(x.shape)]
        inside = inside * (distance.abs() < share / 2).float().view(shape)
    return x + inside * (x.mean(axes, keepdim=True) - x)


def _usual(job: Job) -> randomize.Settings:
    given = parse_section(job.methods.get("randomize", {}), randomize.Settings, "methods.randomize.")
    return randomize.settle(job, given)
