"""The training step that gradient methods share: forward pass, loss, backward pass and optimizer, as one function."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from fedge_core.job import Training
from fedge_core.plan import Stage
from fedge_learning.method import Hooks, Rewrite, State
from fedge_learning.network import Function, Named, Network
from fedge_learning.optimizers import clipped, optimized, state_for
from fedge_learning.passes import forward
from fedge_learning.routine import Routine

GATHERED, GATHERING = "local/gathered/", "local/gathering"


def trained(network: Network, hooks: Sequence[Hooks] = ()) -> dict[str, Tensor]:
    """The model's weights that a step moves, and the methods' own."""
    model = network.tensors()
    return {name: model[name] for name in network.trained} | {n: w for each in hooks for n, w in each.weights.items()}


def training_step(network: Network, training: Training, hooks: Sequence[Hooks] = ()) -> Function:
    def step(tensors: Named) -> dict[str, Tensor]:
        gradients, written = backward(network, tensors, hooks)
        return written | descend(_over(tensors, written), gradients, training, hooks)

    return step


def steps(network: Network, training: Training, hooks: Sequence[Hooks], parts: int) -> Routine:
    """A round's training. With several `parts`, each step follows the mean gradient of that many batches."""
    weights = trained(network, hooks)
    state = state_for(weights, training) | {name: weights[name] for each in hooks for name in each.weights}
    if parts == 1:
        return Routine({"step": training_step(network, training, hooks)}, state, (Stage("step", "train", True),))

    def gather(tensors: Named) -> dict[str, Tensor]:
        gradients, written = backward(network, tensors, hooks, 1 / parts)
        sums = {GATHERED + name: tensors[GATHERED + name] * tensors[GATHERING] + g for name, g in gradients.items()}
        return written | sums | {GATHERING: torch.ones_like(tensors[GATHERING])}

    def apply(tensors: Named) -> dict[str, Tensor]:
        gradients = {name: tensors[GATHERED + name] for name in weights}
        return descend(tensors, gradients, training, hooks) | {GATHERING: torch.zeros_like(tensors[GATHERING])}

    state |= {GATHERED + name: torch.zeros_like(weight) for name, weight in weights.items()}
    state |= {GATHERING: torch.zeros(())}
    return Routine({"gather": gather, "apply": apply}, state, (Stage("gather", "train", True, parts, "apply"),))


def backward(
    network: Network, tensors: Named, hooks: Sequence[Hooks] = (), share: float = 1.0
) -> tuple[Named, dict[str, Tensor]]:
    """The gradients of `share` times the batch's loss, and the tensors that the batch rewrites.

    Where a method takes the slope several times, only the first pass leaves its mark on running statistics.
    """
    names = [*network.trained, *(name for each in hooks for name in each.weights)]
    written: dict[str, Tensor] = {}
    marks: list[dict[str, Tensor]] = []
    state, x = _over(tensors, written), tensors["batch/x"]
    for each in hooks:
        x = each.augment(state, x) if each.augment else x

    def slope(instead: Named) -> dict[str, Tensor]:
        marks.append({})
        at = _over(state, dict(instead))
        weights = {name: at[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            loss = loss_of(network, _over(_over(at, weights), marks[-1]), x, hooks)
            loss = loss if share == 1 else loss * share
            found = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        return dict(zip(weights, found, strict=True))

    seek = next((each.gradients for each in hooks if each.gradients), None)
    gradients = seek(state, slope) if seek else slope({})
    written.pop("batch/y", None)  # as an augmentation moved them, for this step alone
    return gradients, {name: value.detach() for name, value in (written | marks[0]).items()}


def descend(tensors: Named, gradients: Named, training: Training, hooks: Sequence[Hooks]) -> dict[str, Tensor]:
    if training.clip:
        gradients = clipped(gradients, tensors["hyper/clip"])
    written: dict[str, Tensor] = {}
    for each in hooks:
        if each.correct:
            gradients = {**gradients, **each.correct(_over(tensors, written), gradients)}
    written |= optimized(tensors, gradients, training)
    for each in hooks:
        written |= each.constrain(tensors, written) if each.constrain else {}
    return written


def loss_of(network: Network, state: State, x: Tensor, hooks: Sequence[Hooks]) -> Tensor:
    layer = network.module.get_submodule
    with ExitStack() as placed:
        for each in hooks:
            for name, rewrite in each.into.items():
                placed.enter_context(layer(name).register_forward_pre_hook(partial(_into, rewrite, state)))
            for name, rewrite in each.out_of.items():
                placed.enter_context(layer(name).register_forward_hook(partial(_out_of, rewrite, state)))
        seen = forward(network, state, x, train=True)
    scores = seen.scores
    for each in hooks:
        scores = each.adjust(state, scores) if each.adjust else scores
    losses = network.task.losses(state, scores)
    loss = (losses * state["batch/mask"] if network.paired else losses).mean()
    for each in hooks:
        loss = loss + each.penalty(state, seen) if each.penalty else loss
    state.update(seen.statistics)
    return loss


def _into(rewrite: Rewrite, state: State, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return rewrite(state, inputs[0]), *inputs[1:]


def _out_of(rewrite: Rewrite, state: State, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return rewrite(state, output)


def _over(tensors: Named, written: dict[str, Tensor]) -> State:
    """Reads `written` first, and writes only there."""
    return ChainMap(written, cast(State, tensors))
