"""A board's own layers: the last (FedPer; Arivazhagan et al., 2019), or its norms (FedBN; Li et al., 2021).

In the papers the coordinator has no such layers, and so no model for a new site. Here a board's layer is a shared
one plus an offset that never leaves it. Each step follows the mean of two losses, with the offsets and without, so the
shared layers stay a whole model.
"""

from collections import ChainMap

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedge_core.errors import JobError
from fedge_core.job import Job, Section
from fedge_core.job.section import Text
from fedge_core.plan import OWN
from fedge_learning import tuning
from fedge_learning.method import Hooks, Method, State
from fedge_learning.methods.bin import with_batch_norm
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.passes import Pass

LOCAL_LAYERS = "what keeps layers on the board"
NORMS = _NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm


class Layers(Section, frozen=True):
    layers: tuple[Text, ...] = ()


def last_layers(network: Network, job: Job, settings: Layers) -> list[str]:
    if not settings.layers and network.head is None:
        raise JobError('training.method "fedper" needs methods.fedper.layers, as the last layer is no torch.nn.Linear')
    if not settings.layers and not network.head:
        raise JobError('training.method "fedper" needs a model of more than one layer')
    if not (names := tuning.within(network, settings.layers or [network.head or ""], "methods.fedper.layers")):
        raise JobError("methods.fedper.layers: those layers have no weights")
    return names


def norms(network: Network, job: Job, settings: Section) -> list[str]:
    layers = [name for name, layer in network.module.named_modules() if isinstance(layer, NORMS)]
    if not (names := tuning.within(network, layers, "")):
        raise JobError('training.method "fedbn" needs a model with batch norm, or another norm with weights')
    return names


def hooks_for(network: Network, local: list[str]) -> Hooks:
    model, head = network.tensors(), f"{MODEL}{network.head}."
    if not (names := [name for name in network.trained if name in local]):
        return Hooks()

    def penalty(tensors: State, seen: Pass) -> Tensor:
        own = {name: tensors[name] + tensors[OWN + name] for name in names}
        mine = ChainMap(own, tensors)
        if all(name.startswith(head) for name in names):  # which spares a second pass
            scores = nn.functional.linear(seen.features, mine[head + "weight"], mine.get(head + "bias"))
        else:
            scores, _ = network(mine, seen.x, train=True)
        losses = network.task.losses(tensors, scores)
        return (losses * tensors["batch/mask"] if network.paired else losses).mean()

    def correct(tensors: State, gradients: Named) -> Named:
        return {name: gradient / 2 for name, gradient in gradients.items() if not name.startswith(OWN)}

    offsets = {OWN + name: torch.zeros_like(model[name]) for name in names}
    return Hooks(weights=offsets, penalty=penalty, correct=correct)


FEDPER = Method(
    "fedper",
    Layers,
    lambda network, job, settings: hooks_for(network, last_layers(network, job, settings)),
    local=last_layers,
    roles=(LOCAL_LAYERS,),
    obstacle=tuning.obstacle,
    order=-1,
)
FEDBN = Method(
    "fedbn",
    Section,
    lambda network, job, settings: hooks_for(network, norms(network, job, settings)),
    local=norms,
    model=lambda build, settings, job: build(with_batch_norm(job)),
    roles=(LOCAL_LAYERS,),
    obstacle=tuning.obstacle,
    order=-1,
)
