"""Consistency training: FixMatch (Sohn et al., 2020), with thresholds by class as in FreeMatch (Wang et al., 2023).

The round's global model labels an unlabelled sample as it is. Where it is sure enough, the device's model learns that
label from a strongly changed view. A device's own model would drift to its own classes, and then confirm them.

A class's threshold is a share of the fleet's mean confidence in the samples that the model gives that class. So it
rises as the model learns, a hard class is not crowded out by easy ones, and a rare one is held to the same standard.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace as changed
from torch import Tensor

from fedge_core.codings import Exact
from fedge_core.job import Job, Section
from fedge_core.job.section import Fraction, Positive
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import MIN_SAMPLES, PAIRED, START, UNMET, Stage, Upload
from fedge_learning import views
from fedge_learning.method import Hooks, Method, State, needs_classes
from fedge_learning.methods import pretrain
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.passes import Pass
from fedge_learning.routine import Routine

CONFIDENCE = "shared/consistency/confidence"  # by class; 0 until a device has reported it
SUMS = "local/consistency/sums"  # [2, classes]: the samples given each class, and their confidence
SHARES = "local/consistency/shares"  # the same, over all of the device's

PRIVATE_THRESHOLD = 0.8
MEMORY = 0.5  # of a class's confidence, from round to round


class Settings(Section, frozen=True):
    weight: Positive = 1.0
    relative: Annotated[float, Meta(ge=0, le=2)] = 0.9
    threshold: Fraction | None = None  # one for all classes, as in FixMatch
    strength: views.Strength = 1.0
    erase: Fraction = 0.0
    start: Fraction | None = None  # share of the rounds


def settle(job: Job, settings: Settings) -> Settings:
    """No noise would cover the fleet's confidence."""
    threshold = PRIVATE_THRESHOLD if settings.threshold is None and job.privacy.epsilon else settings.threshold
    return changed(settings, threshold=threshold)


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    view, task, fixed = views.viewer(network, job, settings.strength, settings.erase), network.task, settings.threshold
    names = [name for name in network.tensors() if name.startswith(MODEL)]

    def penalty(tensors: State, seen: Pass) -> Tensor:
        with torch.no_grad():
            teacher = {name: tensors[START + name] for name in names}
            chances = network(tensors, tensors[PAIRED], train=False, weights=teacher)[0].softmax(1)
            labels = task.groups(chances.argmax(1))
            confidence = chances * labels
            if fixed is None:
                # Each sample once, or a single one that is drawn often would pass for ten.
                tensors[SUMS] = tensors[SUMS] + (torch.stack([labels, confidence]) * tensors[UNMET][:, None]).sum(1)
                usual = tensors[CONFIDENCE]
                sure = confidence > torch.where(usual > 0, tensors["hyper/consistency/relative"] * usual, 1.0)
            else:
                sure = confidence > fixed
        scores, _ = network(tensors, view(tensors, tensors[PAIRED]), train=True)
        return -tensors["hyper/consistency/weight"] * (scores.log_softmax(1) * sure.float()).sum(1).mean()

    def conclude(tensors: Named) -> dict[str, Tensor]:
        sums = tensors[SUMS]
        return {SHARES: sums * (sums[0] >= MIN_SAMPLES) / sums[0].sum().clamp(min=1)}

    hooks = Hooks(penalty=penalty, first_round=_first_round(job, settings))
    if fixed is not None:
        return hooks
    zeros = {CONFIDENCE: torch.zeros(task.outputs)} | {name: torch.zeros(2, task.outputs) for name in (SUMS, SHARES)}
    upload = Upload(SHARES, Exact(), "mean", "aggregate", "train")
    after = Routine({"confidence": conclude}, zeros, (Stage("confidence"),), (upload,), {CONFIDENCE: Exact()})
    return replace(hooks, after=after)


def _first_round(job: Job, settings: Settings) -> int:
    if settings.start is not None:
        return int(settings.start * job.training.rounds) + 1
    return pretrain.last_round(job) % max(job.training.rounds, 1) + 1 if "pretrain" in job.methods else 1


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    if SHARES not in tally.totals:
        return proposal
    (share, summed), old = tally.totals[SHARES], tally.model[CONFIDENCE]
    found = np.clip(summed / np.maximum(share, 1e-12), 0, 1)
    new = np.where(share > 1e-4, np.where(old > 0, MEMORY * old + (1 - MEMORY) * found, found), old)
    return replace(proposal, values=proposal.values | {CONFIDENCE: new.astype(np.float32)})


def hyper(job: Job, settings: Settings, round: int) -> dict[str, float]:
    """The weight rises over a third of the rounds, since the first labels are little better than guesses."""
    ramp = min(max(round - _first_round(job, settings), 0) / max(job.training.rounds / 3, 1), 1)
    return {"consistency/weight": settings.weight * ramp, "consistency/relative": settings.relative}


CONSISTENCY = Method(
    "consistency",
    Settings,
    device,
    server,
    hyper,
    settle=settle,
    defaults={"clip": 5.0},
    grid={"methods.consistency.relative": (0.9, 0.7, 1.0), "methods.consistency.strength": (1.0, 2.0)},
    obstacle=lambda job: needs_classes(job) or views.obstacle(job),
    unlabelled=True,
)
