"""What the methods that shape a model's features have in common."""

import torch
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_learning.network import Named, Network
from fedge_learning.passes import head_of


def feature_count(network: Network, method: str) -> int:
    """How many inputs the last layer has. Refuses a model in which training cannot change them."""
    head = head_of(network, method)
    if not any(weight.requires_grad for weight in set(network.module.parameters()) - set(head.parameters())):
        raise JobError(f'training.method "{method}" shapes the features, and this model trains only its last layer')
    return head.in_features


def directions(features: Tensor, floor: float = 1e-8) -> Tensor:
    """Each row at a length of 1. `floor` is for a sample whose features are all zero."""
    return features * ((features * features).sum(1, keepdim=True) + floor).rsqrt()


def condition_count(network: Network, job: Job) -> int:
    return network.task.outputs if job.data.task == "classification" else 2


def conditions(network: Network, job: Job, tensors: Named) -> Tensor:
    """The labels, as a distribution of features is conditioned on them: one-hot, or a one and the scaled target."""
    targets = network.task.targets(tensors)
    return targets if job.data.task == "classification" else torch.cat([torch.ones_like(targets), targets], 1)
