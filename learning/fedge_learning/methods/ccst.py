"""Cross-client style transfer (Chen et al., 2023), with overall styles: samples take on other devices' styles.

A device's overall style is each channel's mean and deviation over all its samples and positions. The paper measures
it in a pretrained encoder and decodes the restyled features to images. Here the model's own first stage is the
encoder, and its restyled features go straight on to the next layer.
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fedge_core.job import Job
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import Stage
from fedge_learning.bank import Bank, restocked
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Named, Network, hooked
from fedge_learning.routine import Routine
from fedge_learning.styles import EPSILON, Placed, needs_positions, restyled, style_of, styled_layers

SUMS = "local/ccst/"  # for each channel: of 1, of the samples' means, and of their mean squares
SLOTS, WRITERS = 16, 4
MAX_GAIN = 4  # a channel that was silent on this device when it was measured may wake during the round


class Settings(Placed, frozen=True):
    replaces: Literal["device", "sample"] = "device"  # whose style is taken out, before the other is put in


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    layers = styled_layers(network, "ccst", settings.layers, most=1)
    banks = {layer: Bank(f"ccst/{layer}", SLOTS, WRITERS) for layer in layers}

    def measure(tensors: Named) -> dict[str, Tensor]:
        sums = {}

        def add(layer: str, module: object, inputs: object, x: Tensor) -> None:
            mean, deviation = style_of(x).unbind(1)
            terms = torch.stack([torch.ones_like(mean), mean, mean**2 + deviation**2], 1)
            sums[SUMS + layer] = tensors[SUMS + layer] + (terms * tensors["batch/mask"][:, None, None]).sum(0)

        with hooked(network.module.get_submodule(each).register_forward_hook(partial(add, each)) for each in layers):
            network(tensors, tensors["batch/x"], train=False)
        return sums

    def overall(layer: str, tensors: Named) -> tuple[Tensor, Tensor]:
        count, total, squares = tensors[SUMS + layer]
        mean = total / count
        return torch.stack([mean, (squares / count - mean**2).clamp(min=EPSILON).sqrt()]), count > 0

    def transfer(layer: str, state: State, x: Tensor) -> Tensor:
        own = style_of(x.detach()) if settings.replaces == "sample" else overall(layer, state)[0].expand(len(x), -1, -1)
        new = banks[layer].draw(state, own)
        if settings.replaces == "device":
            new = torch.stack([new[:, 0], new[:, 1].minimum(MAX_GAIN * own[:, 1])], 1)
        return restyled(x, own, new, torch.rand(len(x), device=x.device) < settings.chance)

    sums = {SUMS + layer: torch.zeros(3, channels) for layer, channels in layers.items()}
    before = Routine({"overall_style": measure}, sums, (Stage("overall_style", "train"),))
    for layer, channels in layers.items():
        before += banks[layer].deposit(job, (2, channels), partial(overall, layer))
    return Hooks(before=before, out_of={layer: partial(transfer, layer) for layer in layers})


def server(job: Job, settings: Settings, tally: Tally, proposal: Proposal) -> Proposal:
    return restocked("ccst", tally, proposal)


GRID = {"methods.ccst.chance": (0.5, 0.2, 1.0)}
CCST = Method("ccst", Settings, device, server, grid=GRID, obstacle=needs_positions)
