"""Builds the module that a job names: a built-in one, a backbone's last blocks, or `file.py:Class`."""

from collections.abc import Callable
from functools import partial
from inspect import signature

from torch import nn

from fedge_core.errors import JobError, nearest
from fedge_core.job import Job
from fedge_core.job.model import DETECTOR
from fedge_learning.backbones.halves import last_blocks
from fedge_learning.front import front_of
from fedge_learning.models.cnn import cnn1d, cnn2d
from fedge_learning.models.detector import detector
from fedge_learning.models.group_norm import regrouped
from fedge_learning.models.mixture import mixture
from fedge_learning.models.mlp import mlp
from fedge_learning.models.summary import summary
from fedge_learning.models.unet import UNet
from fedge_learning.source import Source, blamed_on_model
from fedge_learning.tasks import task_of

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "mlp": mlp,
    "cnn1d": cnn1d,
    "cnn2d": cnn2d,
    "summary": summary,
    "detector": detector,
    "unet": UNet,
}


def build(job: Job, source: Source | None) -> nn.Module:
    name = job.model.settled(job.data).name
    if source:
        names, name = vars(source.run()), job.model.title
        makers = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        if not callable(make := names.get(name)):
            raise JobError(f'model.name: {source.path.name} does not define "{name}"; {nearest(name, makers)}')
    elif job.model.unfreeze:
        make = partial(last_blocks, task_of(job.data).outputs)
    elif name == DETECTOR:
        make = partial(mixture, job)
    elif name in BUILT_IN:
        make = partial(BUILT_IN[name], front_of(job).shape, task_of(job.data).outputs)
        if name == "cnn1d" and job.model.mel_bands:  # a band less its mean is little but noise
            make = partial(make, level=False)
    else:
        raise JobError(f'model.name: "{name}" is neither built in nor "file.py:Class"; {nearest(name, BUILT_IN)}')

    accepted = signature(make).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in sorted(job.model.args.keys() - accepted.keys()):
            hint = nearest(key, accepted) if accepted else "it takes none"
            raise JobError(f'model.args.{key}: "{name}" has no such argument; {hint}')
    with blamed_on_model(f'model "{name}" cannot be built from model.args', source):
        module = make(**job.model.args)
    if not isinstance(module, nn.Module):
        raise JobError(f'model.name: "{name}" gives a {type(module).__name__}, not a torch.nn.Module')
    return regrouped(module) if job.privacy.epsilon and name in BUILT_IN and not source else module.float()
