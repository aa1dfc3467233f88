"""FedIIR (Guo et al., 2023): features on which every device would move the last layer the same way.

The loss gains  penalty * |g - G|^2,  where g is the batch's gradient for the last layer, and G a moving average over
rounds of the devices' mean gradient at the global model. The paper gathers those gradients in an exchange of their
own before each round. Here they ride on the updates, so G is one round older.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from fedge_core.codings import Adaptive, Exact
from fedge_core.job import Job, Section
from fedge_core.job.section import Fraction
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import Stage, Upload
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Named, Network
from fedge_learning.passes import Pass, forward, head_of
from fedge_learning.routine import Routine

# Gradients are [outputs, 1 + features]. The bias comes first, so that a narrower model's is a corner.
FLEET, OWN = "shared/fediir/gradient", "local/fediir/gradient"
SAMPLES, SENDERS = "local/fediir/samples", "local/fediir/senders"  # the second for each column
COARSE = Adaptive(bits=0.5, error=0.1)  # the moving average takes many rounds, in which what was left out follows


class Settings(Section, frozen=True):
    penalty: Annotated[float, Meta(ge=0, le=100)] = 0.001
    ema: Fraction = 0.95


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    head = head_of(network, "fediir")

    def gradient(tensors: Named, seen: Pass, shares: Tensor) -> Tensor:
        bias = torch.full_like(seen.features[:, :1], head.bias is not None)
        return (network.task.slopes(tensors, seen.scores) * shares).T @ torch.cat([bias, seen.features], 1)

    def add_gradient(tensors: Named) -> dict[str, Tensor]:
        seen, mask = forward(network, tensors, tensors["batch/x"], train=False), tensors["batch/mask"][:, None]
        samples = tensors[SAMPLES] + mask.sum()
        mean = tensors[OWN] * (tensors[SAMPLES] / samples) + gradient(tensors, seen, mask / samples)
        return {OWN: mean, SAMPLES: samples, SENDERS: torch.ones_like(tensors[SENDERS])}

    def penalty(tensors: State, seen: Pass) -> Tensor:
        shares = torch.full_like(seen.scores[:, :1], 1 / len(seen.scores))
        return settings.penalty * ((gradient(tensors, seen, shares) - tensors[FLEET]) ** 2).sum()

    zeros = torch.zeros(head.out_features, 1 + head.in_features)
    coding = Exact() if job.wire.compression == "none" else COARSE
    before = Routine(
        functions={"fediir_gradient": add_gradient},
        tensors={FLEET: zeros, OWN: zeros.clone(), SAMPLES: torch.zeros(()), SENDERS: zeros[0].clone()},
        stages=(Stage("fediir_gradient", "train"),),
        uploads=(Upload(OWN, coding, "sum", "update", "train"), Upload(SENDERS, Exact(), "sum", "aggregate", "train")),
        downlink={FLEET: coding},
    )
    return Hooks(before=before, penalty=penalty)


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    # The model's own copy is rounded, and so the average is kept in memory.
    average, senders = tally.memory.get(FLEET, tally.model[FLEET]), tally.totals[SENDERS]
    change = (1 - settings.ema) * (tally.totals[OWN] - senders * average) / np.maximum(senders, 1)
    change = change.astype(np.float32)
    memory = proposal.memory | {FLEET: average + change}
    return replace(proposal, changes=proposal.changes | {FLEET: change}, memory=memory)


FEDIIR = Method(
    "fediir", Settings, device, server, grid={"methods.fediir.penalty": (0.001, 0.01, 0.1)}, unlabelled=False
)
