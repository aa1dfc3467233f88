"""FedADG (Zhang et al., 2021): each device aligns its features h with a reference h' that the fleet generates.

The generator is shared, and each device keeps its own discriminator D. Both are given the label. They minimize

    discriminator    -(1 - D(h))^2 - D(h')^2
    generator        (1 - D(h'))^2
    model            the task's loss + weight * (1 - D(h))^2

D sees features only through a fixed random projection, so the generator makes h' in that projection's space, and its
size does not depend on the model's. All three step together, from one forward pass.
"""

from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import leaky_relu

from fedge_core.job import Job, Section
from fedge_learning.alignment import condition_count, conditions, feature_count
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Named, Network
from fedge_learning.passes import Pass
from fedge_learning.routine import Routine

FIXED, GENERATOR, DISCRIMINATOR = "shared/fedadg/projection/", "shared/fedadg/generator/", "kept/fedadg/"
WIDTH, NOISE = 32, 16  # of the projection and both hidden layers, and of the generator's input


class Settings(Section, frozen=True):
    weight: Annotated[float, Meta(ge=0, le=100)] = 0.18  # the authors' 0.15 to the task's 0.85


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    size, labels = feature_count(network, "fedadg"), condition_count(network, job)

    def drawn(prefix: str, **inputs: int) -> dict[str, Tensor]:
        return {prefix + key: network.draws.uniform(prefix + key, (n, WIDTH), n**-0.5) for key, n in inputs.items()}

    generator = drawn(GENERATOR, noise=NOISE, label=labels, output=WIDTH) | {GENERATOR + "bias": torch.zeros(WIDTH)}
    shapes = {"hidden": (WIDTH, WIDTH), "hidden_bias": (WIDTH,), "output": (WIDTH, 1), "bias": (1,)}
    discriminator = {DISCRIMINATOR + key: torch.zeros(shape) for key, shape in shapes.items()}

    def penalty(tensors: State, seen: Pass) -> Tensor:
        given = conditions(network, job, tensors)
        noise = torch.rand(len(given), NOISE, device=given.device)
        hidden = leaky_relu(noise @ tensors[GENERATOR + "noise"] + given @ tensors[GENERATOR + "label"])
        made = hidden @ tensors[GENERATOR + "output"] + tensors[GENERATOR + "bias"]
        both = torch.stack([seen.features @ tensors[FIXED + "features"], made]) + given @ tensors[FIXED + "label"]

        # Each loss reaches only its own network's weights.
        own, reference = _verdicts(tensors, both.detach())
        judging = -((1 - own) ** 2) - reference**2
        own, reference = _verdicts({name: tensors[name].detach() for name in discriminator}, both)
        return torch.mean(judging + (1 - reference) ** 2 + settings.weight * (1 - own) ** 2)

    projection = Routine(tensors=drawn(FIXED, features=size, label=labels))
    return Hooks(before=projection, weights=generator | discriminator, penalty=penalty)


def _verdicts(tensors: Named, projected: Tensor) -> Tensor:
    """The hidden layer's weights are kept less the identity, since what a device keeps starts as zero."""
    hidden = projected + projected @ tensors[DISCRIMINATOR + "hidden"] + tensors[DISCRIMINATOR + "hidden_bias"]
    return (leaky_relu(hidden) @ tensors[DISCRIMINATOR + "output"] + tensors[DISCRIMINATOR + "bias"]).sigmoid()


FEDADG = Method("fedadg", Settings, device, grid={"methods.fedadg.weight": (0.18, 0.05, 1.0)}, unlabelled=False)
