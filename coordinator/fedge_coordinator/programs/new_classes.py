"""A trained model's last layer for other classes, and the methods that keep it from forgetting those that stay."""

from collections.abc import Mapping

import torch
from msgspec.structs import replace
from torch import Tensor

from fedge_coordinator.records import RunState
from fedge_core.errors import listed
from fedge_core.job import Data, Job
from fedge_core.job.continual import REPLAY
from fedge_core.job.own_method import entries
from fedge_core.names import fold
from fedge_learning.choice import DEFAULT
from fedge_learning.methods.distill import DISTILL
from fedge_learning.network import Network
from fedge_learning.recipe import recipe_for


def origins(old: Data, new: Data) -> list[int | None]:
    """For each class, its place among the old ones. `data.label_values` can give it an old one's name."""
    places = {fold(name): place for place, name in enumerate(old.class_names)}
    found: list[int | None] = [None] * len(new.classes)
    for label, number in new.labels if found else ():  # labels of normal running are no classes
        found[number] = places.get(fold(label)) if found[number] is None else found[number]
    return found


def added(old: Data, new: Data) -> list[str]:
    """Nothing if no class stays."""
    found = origins(old, new) if old.task == new.task else []
    names = [name for name, origin in zip(new.class_names, found, strict=False) if origin is None]
    return names if len(names) < len(found) else []


def last_layer(network: Network) -> str | None:
    """The name of the one that has a row for each class. A built-in segmenter's or detector's is no linear layer."""
    return getattr(network.module, "BY_CLASS", network.head)


def rearranged(network: Network, weights: Mapping[str, Tensor], old: Data, new: Data) -> dict[str, Tensor]:
    """The tensors that have a row for each class, in the new order; empty if they cannot be told.

    A new class starts as the mean of those that stay. Its score is then never the highest, so the model answers as it
    did, and yet it is near enough to theirs to be learnt at once.
    """
    found, held, last = origins(old, new), network.module.state_dict(), last_layer(network)
    staying, rows = [origin for origin in found if origin is not None], {}
    for name, value in weights.items():
        fits = name in held and value.shape[:1] == (len(old.classes),) and value.is_floating_point()
        if staying and fits and held[name].shape == (len(found), *value.shape[1:]):
            is_last = last is not None and name.startswith(f"{last}.".lstrip("."))
            if is_last or len(found) != len(old.classes):
                mean = value[staying].mean(0)
                rows[name] = torch.stack([mean if origin is None else value[origin] for origin in found])
    return rows


def still_known(parent: RunState, job: Job) -> set[str]:
    old, names = parent.job.data, job.data.class_names
    found = zip(names, origins(old, job.data), strict=True)
    return {name for name, origin in found if origin is not None and old.class_names[origin] in parent.known}


def change_in(old: Data, new: Data) -> str:
    staying = set(origins(old, new))
    gone = [name for place, name in enumerate(old.class_names) if place not in staying]
    parts = {"new": added(old, new), "dropped": gone}
    return "; ".join(f"{fate}: {listed(names, 12)}" for fate, names in parts.items() if names)


def against_forgetting(job: Job, before: Job | None) -> Job:
    """The default recipe replays where a job stands or adds classes, and in the latter case distills too."""
    new = added(before.data, job.data) if before else []
    names = list(entries(job.training.method or DEFAULT))
    if DEFAULT in names and not job.privacy.per_sample:
        distills = new and job.data.task == "classification" and not (job.model.task or _has_closed_form(job, names))
        more = [REPLAY] * bool(new or job.continual.stands) + [DISTILL.name] * bool(distills)
        if more := [name for name in more if name not in names]:
            job = replace(job, training=replace(job.training, method="+".join(names := names + more)))
    if new and DISTILL.name in names:
        job = replace(job, methods=job.methods | {DISTILL.name: {"new": new} | job.methods.get(DISTILL.name, {})})
    return job


def _has_closed_form(job: Job, names: list[str]) -> bool:
    return "ridge" in (*names, *recipe_for(job).methods)
