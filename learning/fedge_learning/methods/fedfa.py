"""FedFA (Zhou and Konukoglu, 2023): Gaussian noise on the styles of early layers, most where devices differ most.

The noise's variance is the style's variance over the batch, times 1 + gamma. The coordinator sets gamma from the
variance V of the devices' mean styles: in proportion to V / (1 + V), and 1 on average over a layer's channels.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedge_core.codings import fine_coding
from fedge_core.job import Job
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import MIN_SAMPLES
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, once
from fedge_learning.styles import EPSILON, Placed, needs_positions, restyled, style_of, styled_layers

GAMMA = "shared/fedfa/"
SUM, SEEN = "local/fedfa/sum/", "local/fedfa/seen/"  # over the round's samples
POWERS = "local/fedfa/powers/"  # 0, 1 and 2 of the device's mean style, whose sums give the variance
FLOOR = 1e-12  # of V, so that devices which are all alike give every channel the same weight


def device(network: Network, job: Job, settings: Placed) -> Hooks:
    layers = styled_layers(network, "fedfa", settings.layers)

    def perturb(layer: str, state: State, x: Tensor) -> Tensor:
        own = style_of(x)
        state[SUM + layer] = state[SUM + layer] + own.detach().sum(0)
        state[SEEN + layer] = state[SEEN + layer] + len(x)
        variance = ((own - own.mean(0)) ** 2).mean(0) * (1 + state[GAMMA + layer].clamp(min=0))
        new = own + torch.randn(own.shape, device=x.device) * (variance + EPSILON).sqrt()
        return restyled(x, own, new, torch.rand((), device=x.device) < settings.chance)

    def powers(tensors: Named) -> dict[str, Tensor]:
        found = {}
        for layer in layers:
            mean, enough = tensors[SUM + layer] / tensors[SEEN + layer], tensors[SEEN + layer] >= MIN_SAMPLES
            found[POWERS + layer] = torch.stack([torch.ones_like(mean), mean, mean * mean]) * enough
        return found

    tensors: dict[str, Tensor] = {}
    for layer, channels in layers.items():
        shapes = {GAMMA: (2, channels), SUM: (2, channels), SEEN: (), POWERS: (3, 2, channels)}
        tensors |= {kind + layer: torch.zeros(shape) for kind, shape in shapes.items()}
    after = once("style_powers", powers, tensors).sending(POWERS + layer for layer in layers)
    after += Routine(downlink={GAMMA + layer: fine_coding(job) for layer in layers})
    return Hooks(out_of={layer: partial(perturb, layer) for layer in layers}, after=after)


def server(job: Job, settings: Placed, tally: Tally, proposal: Proposal) -> Proposal:
    changes = dict(proposal.changes)
    for name, sums in tally.totals.items():
        # One device has no variance, so the weights stay as they are.
        if name.startswith(POWERS) and sums[0].max() > 1:
            _, mean, square = sums / np.maximum(sums[0], 1)
            variance = np.maximum(square - mean**2, FLOOR)
            weight, gamma = variance / (1 + variance), GAMMA + name.removeprefix(POWERS)
            changes[gamma] = (weight / weight.mean(1, keepdims=True) - tally.model[gamma]).astype(np.float32)
    return replace(proposal, changes=changes)


GRID = {"methods.fedfa.chance": (0.5, 0.2, 0.05)}
FEDFA = Method("fedfa", Placed, device, server, grid=GRID, obstacle=needs_positions)
