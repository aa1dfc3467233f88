"""MOON (Li, He and Song, 2021): model-contrastive learning.

A sample's features z are drawn to those that the round's model gives it, and away from those of the model that this
device last trained. With s the cosine similarity to z over the temperature, the loss gains
-mu log(exp(s_global) / (exp(s_global) + exp(s_previous))).
"""

import torch
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Job, Section
from fedge_core.job.section import Positive
from fedge_core.plan import START
from fedge_learning.alignment import directions
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.passes import Pass, forward, head_of
from fedge_learning.routine import once

PREVIOUS = "kept/previous/"


class Settings(Section, frozen=True):
    mu: Positive = 0.1
    temperature: Positive = 0.5


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    head = set(head_of(network, "moon").parameters())
    body = {MODEL + name for name, p in network.module.named_parameters() if p.requires_grad and p not in head}
    if not body:
        raise JobError('training.method "moon" shapes the input of the last layer, but nothing before that is trained')
    if body.isdisjoint(network.trained):  # on a small board that trains only the last layer
        return Hooks()
    names, model = [name for name in network.trained if name in body] + network.statistics, network.tensors()

    def recall(tensors: Named) -> dict[str, Tensor]:
        """What this device has never trained is still zero. The round's model stands in, so that the pulls cancel."""
        kept = {name: tensors[PREVIOUS + name] for name in names}
        return {PREVIOUS + name: torch.where(value == 0, tensors[name], value) for name, value in kept.items()}

    def penalty(tensors: State, seen: Pass) -> Tensor:
        def similarity(kind: str) -> Tensor:
            with torch.no_grad():
                other = {**tensors, **{name: tensors[kind + name] for name in names}}
                theirs = directions(forward(network, other, seen.x, train=False).features)
            return (ours * theirs).sum(1) / tensors["hyper/moon_temperature"]

        ours = directions(seen.features)
        return tensors["hyper/moon"] * torch.nn.functional.softplus(similarity(PREVIOUS) - similarity(START)).mean()

    def remember(tensors: Named) -> dict[str, Tensor]:
        return {PREVIOUS + name: tensors[name].clone() for name in names}

    previous = {PREVIOUS + name: torch.zeros_like(model[name]) for name in names}
    return Hooks(
        before=once("recall_previous", recall, previous),
        penalty=penalty,
        after=once("remember_previous", remember),
    )


MOON = Method(
    "moon",
    Settings,
    device,
    hyper=lambda job, settings, round: {"moon": settings.mu, "moon_temperature": settings.temperature},
    grid={"methods.moon.mu": (0.1, 1, 5)},
)
