"""Generalization adjustment (Zhang et al., 2023), by domain.

A domain's gap is the global model's loss on its data, less that of the models that its devices last trained. Weight
moves to the domains whose gap is above the mean, by a step that falls to nothing over the run. Weights start equal, and
are kept here with a mean of 1.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.job import Job, Section
from fedge_core.learner import BY_DOMAIN, Proposal, Tally
from fedge_core.plan import Stage
from fedge_core.tensors import Tensors
from fedge_learning.method import DOMAIN_WEIGHTS, Hooks, Method
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine

LOSS, GAP = "local/ga/loss", BY_DOMAIN + "ga/gap"  # each a sum over validation samples, and their number
LAST = "kept/ga/loss"  # the same, for the model that this device last trained
WEIGHT = "ga/"  # in the coordinator's memory, before a domain's name


class Settings(Section, frozen=True):
    step: Annotated[float, Meta(gt=0, le=1)] = 0.2  # the most that a weight moves in a round, in equal shares


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    def ga_loss(tensors: Named) -> dict[str, Tensor]:
        scores, mask = network(tensors, tensors["batch/x"], train=False)[0], tensors["batch/mask"]
        return {LOSS: tensors[LOSS] + torch.stack([(network.task.losses(tensors, scores) * mask).sum(), mask.sum()])}

    def ga_gap(tensors: Named) -> dict[str, Tensor]:
        (loss, count), (last, counted) = tensors[LOSS], tensors[LAST]
        gap = torch.stack([loss - count * last / counted.clamp(min=1), count])
        return {GAP: gap * counted.clamp(max=1), LOSS: torch.zeros_like(tensors[LOSS])}

    def ga_keep(tensors: Named) -> dict[str, Tensor]:
        return {LAST: tensors[LOSS].clone()}

    score = Stage("ga_loss", "validation")
    before = Routine(
        functions={"ga_loss": ga_loss, "ga_gap": ga_gap},
        tensors={name: torch.zeros(2) for name in (LOSS, GAP, LAST)},
        stages=(score, Stage("ga_gap")),
    ).sending([GAP], "validation")
    return Hooks(before=before, after=Routine({"ga_keep": ga_keep}, stages=(score, Stage("ga_keep"))))


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    weights = {name: float(weight) for name, weight in tally.memory.items() if name.startswith(WEIGHT)}
    sums = {WEIGHT + domain: own[GAP] for domain, own in tally.domains.items() if GAP in own and own[GAP][1] > 0}
    gaps = np.array([total / count for total, count in sums.values()])
    if len(gaps) and np.ptp(gaps):
        gaps -= gaps.mean()
        step = settings.step * (1 - tally.round / job.training.rounds) / np.abs(gaps).max()
        weights |= {name: max(0.0, weights.get(name, 1) + step * gap) for name, gap in zip(sums, gaps, strict=True)}
    mean = sum(sorted(weights.values())) / max(len(weights), 1)
    return replace(proposal, memory=proposal.memory | {name: np.array(w / mean) for name, w in weights.items()})


def weigh(job: Job, settings: Settings, memory: Tensors, weights: Mapping[str, float]) -> dict[str, float]:
    return {domain: float(memory.get(WEIGHT + domain, 1)) for domain in weights}


def obstacle(job: Job) -> str | None:
    return None if job.evaluation.validation else "measures its gaps on validation data, and evaluation.validation is 0"


GA = Method(
    "ga",
    Settings,
    device,
    server,
    weigh=weigh,
    grid={"methods.ga.step": (0.2, 0.05, 0.5)},
    roles=(DOMAIN_WEIGHTS,),
    obstacle=obstacle,
)
