"""FPL (Huang et al., 2023): features are drawn to prototypes of their class, in which each kind of domain counts once.

After training, a device sends its mean features for each class. The coordinator clusters each class's by FINCH. The
clusters' means are its cluster prototypes c, and the mean of those is its unbiased prototype u. The loss gains

    -log( sum over the class's c of exp(cos(z, c) / temperature) / that sum over all c )  +  mean of (z - u)^2

Devices are sent u, and each c less u, as changes: these are much smaller than the prototypes themselves.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.codings import Adaptive, Exact
from fedge_core.job import Job, Section
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import MIN_SAMPLES, Stage
from fedge_learning.alignment import directions, feature_count
from fedge_learning.bank import Bank
from fedge_learning.finch import cluster_means
from fedge_learning.method import Hooks, Method, State, needs_classes
from fedge_learning.network import Named, Network
from fedge_learning.passes import Pass, forward
from fedge_learning.routine import Routine

UNBIASED, OFFSETS, PRESENT = "shared/fpl/unbiased", "shared/fpl/offsets", "shared/fpl/present"
SUMS, COUNTS = "local/fpl/sums", "local/fpl/counts"
BANK = Bank("fpl", slots=16, writers=8, public=False)
UP_BITS, DOWN = 5, Adaptive(bits=0.5, error=0.05)
TINY = 1e-12  # under a length's square
NEVER = -1e4  # the logit of a prototype that does not count


class Settings(Section, frozen=True):
    temperature: Annotated[float, Meta(ge=0.001, le=100)] = 0.02
    # Of both terms. The paper has 1, at a tenth of our learning rate.
    weight: Annotated[float, Meta(ge=0, le=100)] = 0.1
    clusters: Annotated[int, Meta(ge=1, le=BANK.slots // 2)] = 3  # for each class, at most


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    size, classes = feature_count(network, "fpl"), network.task.outputs

    def penalty(tensors: State, seen: Pass) -> Tensor:
        z, labels, present = seen.features, network.task.targets(tensors), tensors[PRESENT]
        prototypes = (tensors[UNBIASED][:, None] + tensors[OFFSETS]).flatten(0, 1)
        logits = directions(z, TINY) @ directions(prototypes, TINY).T / settings.temperature
        own = (labels[:, :, None] * present).flatten(1)
        every, same = (torch.where(mask > 0, logits, NEVER).logsumexp(1) for mask in (present.flatten(), own))
        distance = ((z - labels @ tensors[UNBIASED]) ** 2).mean(1)
        return settings.weight * (own.amax(1) * (every - same + distance)).mean()

    def add_features(tensors: Named) -> dict[str, Tensor]:
        features = forward(network, tensors, tensors["batch/x"], train=False).features
        labels = (network.task.targets(tensors) * tensors["batch/mask"][:, None]).T
        return {SUMS: tensors[SUMS] + labels @ features, COUNTS: tensors[COUNTS] + labels.sum(1, keepdim=True)}

    def prototypes(tensors: Named) -> tuple[Tensor, Tensor]:
        return tensors[SUMS] / tensors[COUNTS].clamp(min=1), tensors[COUNTS] >= MIN_SAMPLES

    shapes = {UNBIASED: (size,), OFFSETS: (settings.clusters, size), PRESENT: (settings.clusters,)}
    shapes |= {SUMS: (size,), COUNTS: (1,)}
    coding = Exact() if job.wire.compression == "none" else DOWN
    means = Routine(
        functions={"fpl_features": add_features},
        tensors={name: torch.zeros(classes, *shape) for name, shape in shapes.items()},
        stages=(Stage("fpl_features", "train"),),
        downlink={UNBIASED: coding, OFFSETS: coding, PRESENT: Exact()},
    )
    return Hooks(penalty=penalty, after=means + BANK.deposit(job, (classes, size), prototypes, bits=UP_BITS))


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    entries, writers, proposal = BANK.collect(tally, proposal)
    # The model's own copies are rounded, and so the prototypes are kept in memory.
    old = {name: tally.memory.get(name, tally.model[name]) for name in (UNBIASED, OFFSETS)}
    new, present = {name: value.copy() for name, value in old.items()}, tally.model[PRESENT].copy()
    # A narrower model's entries are shorter, and are of other features.
    whole = (writers[..., -1] > 0) & (writers[..., -1] == writers[..., 0])
    for label in np.flatnonzero(whole.any(0)):
        clusters = cluster_means(entries[whole[:, label], label], settings.clusters)
        new[UNBIASED][label] = clusters.mean(0)
        new[OFFSETS][label, : len(clusters)] = clusters - clusters.mean(0)
        present[label] = np.arange(settings.clusters) < len(clusters)
    changes = proposal.changes | {name: new[name] - old[name] for name in new}
    return replace(proposal, changes=changes, values=proposal.values | {PRESENT: present}, memory=proposal.memory | new)


GRID = {"methods.fpl.weight": (0.1, 0.03, 1.0), "methods.fpl.temperature": (0.02, 0.1, 0.5)}
# A cosine over a low temperature is steep where features are small.
FPL = Method(
    "fpl", Settings, device, server, defaults={"clip": 5.0}, grid=GRID, obstacle=needs_classes, unlabelled=False
)
