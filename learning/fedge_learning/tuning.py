"""What fine-tuning and adaptation share: a short run of steps on one board, from the global model."""

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from math import pi

import torch
from msgspec.structs import replace
from torch import Tensor

from fedge_core.errors import JobError, nearest
from fedge_core.job import Job
from fedge_core.plan import START, Stage
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.optimizers import STEPS, clipped, optimized, state_for
from fedge_learning.routine import Routine

MOMENTUM, CLIP = 0.9, 5.0
RESTATING = 30  # batches, over which running statistics forget the fleet's


def obstacle(job: Job) -> str | None:
    """Why boards cannot train a release of this job further, in words that follow the key that asks for it."""
    if job.model.backbone:
        return "cannot go with model.backbone: a release holds the backbone in a form that boards cannot train behind"
    if job.model.engine == "torch":
        return 'cannot go with model.engine = "torch": boards fit a release with ONNX Runtime'
    return "cannot go with anomaly detection, where each board fits its threshold" if job.data.watches else None


def usual_lr(job: Job) -> float:
    """With `MOMENTUM`, this goes twice as far in a step as the job's first round does; under AdamW, half as far."""
    lr, momentum = job.training.lr or 0.0, job.training.momentum or 0.0
    return lr / 2 if job.training.optimizer == "adamw" else 2 * lr * (1 - MOMENTUM) / (1 - momentum * MOMENTUM)


def within(network: Network, layers: Collection[str], key: str) -> list[str]:
    """The model's tensors in these layers, which the job's `key` names."""
    known = [name for name, _ in network.module.named_modules() if name]
    for layer in layers:
        if layer not in known:
            raise JobError(f'{key}: the model has no layer "{layer}"; {nearest(layer, known)}')
    starts = tuple(f"{MODEL}{layer}." for layer in layers)
    return [name for name in network.tensors() if name.startswith(starts)]


def as_it_came(tensors: Named, names: Collection[str]) -> Named:
    """With these tensors as they were before the plan."""
    return ChainMap({name: tensors[START + name] for name in names}, tensors)  # type: ignore[arg-type]


def descent(
    name: str, network: Network, job: Job, names: Sequence[str], loss: Callable[[Named], Tensor], steps: int, lr: float
) -> Routine:
    """So many steps on the tensors `names`, with the job's kind of optimizer and a cosine decay."""
    training, model = replace(job.training, momentum=MOMENTUM, weight_decay=0.0), network.tensors()

    def step(tensors: Named) -> dict[str, Tensor]:
        weights = {name: tensors[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            value = loss(ChainMap(weights, tensors))  # type: ignore[arg-type]
            found = torch.autograd.grad(value, [*weights.values()], materialize_grads=True)
        taken = tensors[STEPS]
        hyper = {"hyper/lr": lr * (1 + (pi / steps * taken).cos()) / 2, "hyper/momentum": 0 * taken + MOMENTUM}
        gradients = clipped(dict(zip(weights, found, strict=True)), 0 * taken + CLIP)
        return optimized(ChainMap(hyper, tensors), gradients, training)  # type: ignore[arg-type]

    state = state_for({name: model[name] for name in names}, training)
    return Routine({name: step}, state, (Stage(name, "train", trains=True, steps=steps),))


def restating(name: str, network: Network, statistics: Collection[str]) -> Routine:
    """Makes these running statistics the board's own (AdaBN; Li et al., 2016). Batches are shuffled, as in training."""

    def step(tensors: Named) -> dict[str, Tensor]:
        _, found = network(tensors, tensors["batch/x"], train=True)
        return {name: found[name] for name in statistics}

    return Routine({name: step}, {}, (Stage(name, "train", trains=True, steps=RESTATING),)) if statistics else Routine()
