"""FedSR (Nguyen, Torr and Lim, 2022): a simple representation, which holds little but the label.

The last layer is given z ~ N(mu(x), sigma(x)), where mu is the model's features. The loss gains

    l2 * E|z|^2  +  cmi * KL[ p(z|x) || r(z|y) ]

where r is a Gaussian for each class, which the fleet trains together. The paper doubles the last hidden layer to get
sigma. Here each feature's is softplus(a mu + b), so that any model will do, and is scored and exported as it stands.
"""

from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import softplus

from fedge_core.job import Job, Section
from fedge_learning.alignment import condition_count, conditions
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Network
from fedge_learning.passes import Pass, head_of

SLOPE, OFFSET = "shared/fedsr/slope", "shared/fedsr/offset"  # a and b
MEAN, SPREAD = "shared/fedsr/mean", "shared/fedsr/spread"  # of r
# Added to b and to the spread of r, as all four start at zero. More noise would drown a new model's features.
QUIET, WIDE = -3.0, 1.0
FLOOR = 1e-6  # under each deviation, whose logarithm is taken


class Settings(Section, frozen=True):
    l2: Annotated[float, Meta(ge=0, le=100)] = 0.001
    cmi: Annotated[float, Meta(ge=0, le=100)] = 0.001


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    size, labels = head_of(network, "fedsr").in_features, condition_count(network, job)

    def deviation(tensors: State, features: Tensor) -> Tensor:
        return softplus(tensors[SLOPE] * features + tensors[OFFSET] + QUIET) + FLOOR

    def sample(tensors: State, features: Tensor) -> Tensor:
        return features + deviation(tensors, features) * torch.randn_like(features)

    def penalty(tensors: State, seen: Pass) -> Tensor:
        mu, sigma, given = seen.features, deviation(tensors, seen.features), conditions(network, job, tensors)
        mean, spread = given @ tensors[MEAN], softplus(given @ tensors[SPREAD] + WIDE) + FLOOR
        divergence = (spread / sigma).log() + (sigma**2 + (mu - mean) ** 2) / (2 * spread**2)
        return (settings.l2 * (mu**2 + sigma**2) + settings.cmi * divergence).sum(1).mean()

    shapes = {SLOPE: (size,), OFFSET: (size,), MEAN: (labels, size), SPREAD: (labels, size)}
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    return Hooks(weights=weights, into={network.head or "": sample}, penalty=penalty)


GRID = {"methods.fedsr.l2": (0.001, 0.0001, 0.01), "methods.fedsr.cmi": (0.001, 0.01, 0.1)}
FEDSR = Method("fedsr", Settings, device, grid=GRID, unlabelled=False)
