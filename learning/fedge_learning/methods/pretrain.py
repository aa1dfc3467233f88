"""Contrastive pretraining: SimCLR (Chen et al., 2020), in a run's first rounds.

Two changed views of a sample are to have features that are closer than those of the batch's other samples. Whatever
labels a device has are learnt meanwhile, so the last layer keeps up, and the run's scores mean something.

There is no projection head, so nothing is trained or sent that the model does not keep.
"""

from math import ceil
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Job, Section
from fedge_core.job.section import Fraction, Positive
from fedge_core.job_file import parse_section
from fedge_core.plan import PAIRED
from fedge_learning import views
from fedge_learning.alignment import directions
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Network
from fedge_learning.passes import Pass, forward, head_of


class Settings(Section, frozen=True):
    share: Annotated[float, Meta(gt=0, le=1)] = 0.4  # of the rounds
    weight: Positive = 0.5
    temperature: Annotated[float, Meta(ge=0.01, le=10)] = 0.5  # lower ones also push a class's own samples apart
    strength: views.Strength = 1.0
    erase: Fraction = 0.0


def last_round(job: Job) -> int:
    settings = parse_section(job.methods.get("pretrain", {}), Settings, "methods.pretrain.")
    return max(1, ceil(settings.share * job.training.rounds))


def contrast(features: Tensor, temperature: float) -> Tensor:
    """NT-Xent, where the second half of `features` are other views of the first half's samples.

    Features that come of a ReLU all point much the same way, so the batch's mean is taken out.
    """
    size, units = len(features), directions(features - features.mean(0, keepdim=True))
    places = torch.arange(size, device=features.device)
    gaps = (places[:, None] - places).abs()
    likeness = (units @ units.T / temperature).masked_fill(gaps == 0, -1e4)
    return -(likeness.log_softmax(1) * (gaps == size // 2).float()).sum(1).mean()


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    head_of(network, "pretrain")
    if not any(name.removeprefix("model/").rpartition(".")[0] != network.head for name in network.trained):
        raise JobError('training.method "pretrain" needs a model that trains more than its last layer')
    view = views.viewer(network, job, settings.strength, settings.erase)

    def penalty(tensors: State, seen: Pass) -> Tensor:
        twice = view(tensors, torch.cat([tensors[PAIRED]] * 2))
        return settings.weight * contrast(forward(network, tensors, twice, train=True).features, settings.temperature)

    return Hooks(penalty=penalty, last_round=last_round(job))


PRETRAIN = Method(
    "pretrain",
    Settings,
    device,
    defaults={"clip": 5.0},
    grid={"methods.pretrain.share": (0.4, 0.2, 0.7)},
    obstacle=views.obstacle,
    unlabelled=True,
)
