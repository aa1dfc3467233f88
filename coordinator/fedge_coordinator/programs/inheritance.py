"""Starts a run from the model of an earlier one."""

from pathlib import Path

import torch
from torch import Tensor

from fedge_coordinator.lineage import stored_model
from fedge_coordinator.programs import new_classes
from fedge_coordinator.records import RunState
from fedge_coordinator.several.parts import parts_of
from fedge_coordinator.store import Store
from fedge_core.backbone import function_digest
from fedge_core.errors import JobError, listed
from fedge_core.job import Data, Job
from fedge_core.job_file import RUN_PREFIX, model_named
from fedge_core.plan import Backbone, unpack_program
from fedge_learning.front import USED
from fedge_learning.methods import METHODS
from fedge_learning.network import MODEL, Network
from fedge_learning.weights import matching


def job_of(folder: Path, number: int) -> Job:
    with Store(folder) as store:
        return store.run(number).state.job


def from_run(
    network: Network, job: Job, backbone: Backbone | None, folder: Path, number: int
) -> tuple[dict[str, Tensor], list[str], RunState]:
    """An earlier run's model with its normalization, what does not match, and that run."""
    with Store(folder) as store, store.transaction(writes=False):
        state, blobs = store.run(number).state, store.blobs(number)
    (state, blobs), *others = (parts := parts_of(state, blobs, model_named(job) or None)).values()
    if others:
        example = f'"{RUN_PREFIX}{number}/{min(parts)}"'
        raise JobError(f"model.weights: run {number} has the models {listed([*parts])}; name one, as in {example}")
    if not state.round and state.state != "done":
        raise JobError(f"model.weights: run {number} has not finished a round")
    program = unpack_program(blobs["program"])
    before, now = (each and function_digest(each) for each in (program.backbone, backbone))
    if before != now:
        had = "no backbone" if not before else "another backbone, or another data.shape or model.unfreeze"
        raise JobError(f"model.weights: run {number} had {had if now else 'a backbone'}")
    _require_same_input(state.job, job, number)
    _require_same_layers(state.job, job, number)
    grouped = (name for domain in job.evaluation.holdout for name in job.simulation.domains.get(domain, ()))
    if seen := sorted(state.taught & {*job.evaluation.holdout, *grouped}):
        raise JobError(f"model.weights: run {number} trained on {', '.join(seen)}, which this job holds out")

    model = stored_model(state, program, blobs)
    if USED in model and USED not in network.front.tensors() and not model[USED].all():
        absent = [name for name, used in zip(job.data.channels, model[USED], strict=True) if not used]
        raise JobError(
            f"model.weights: no device of run {number} had {listed(absent)}, so its model has no scale for that; "
            "keep data.optional for one run on devices that do"
        )
    weights = {name.removeprefix(MODEL): torch.tensor(value) for name, value in model.items() if name.startswith(MODEL)}
    inputs, notes = network.front.tensors(), []
    old, change = state.job.data, _other_outputs(state.job.data, job.data)
    if change and old.task == job.data.task and (rows := new_classes.rearranged(network, weights, old, job.data)):
        weights |= rows
        if classes := new_classes.change_in(old, job.data):
            notes.append(
                f"model.weights: run {number} had other classes, and those that stay keep their weights; {classes}"
            )
    elif change:
        if (last := new_classes.last_layer(network)) is None:
            raise JobError(f"model.weights: run {number} had {change}")
        notes.append(f"model.weights: run {number} had {change.partition(',')[0]}, so its last layer is not used")
        weights = {name: value for name, value in weights.items() if name.rpartition(".")[0] != last}
    else:
        inputs |= network.task.tensors()
    found, mismatches = matching(network, weights)
    found |= {name: torch.tensor(model[name]).reshape(value.shape) for name, value in inputs.items() if name in model}
    return found, notes + mismatches, state


def _require_same_layers(before: Job, job: Job, number: int) -> None:
    for name in sorted(before.methods.keys() - job.methods.keys()):
        if name in METHODS and METHODS[name].model:
            raise JobError(f'model.weights: the model of run {number} needs "{name}" in training.method')


def _require_same_input(before: Job, job: Job, number: int) -> None:
    old, new = before.data, job.data
    if old.features != new.features or old.sample_shape[0] != new.sample_shape[0]:
        raise JobError(
            f"model.weights: run {number} had other channels, or another order: {list(old.features or old.shape)}"
        )
    if (old.kind == "table") != (new.kind == "table"):
        raise JobError(f'model.weights: run {number} had data.kind = "{old.kind}"')
    for column in sorted(old.categories.keys() | new.categories.keys()):
        if (values := old.categories.get(column, ())) != new.categories.get(column, ()):
            raise JobError(f"model.weights: run {number} had other categories of {column}: {list(values)}")
    if (spectrum := _spectrum(before)) != _spectrum(job):
        raise JobError(f"model.weights: run {number} had {spectrum}, and this job has {_spectrum(job)}")


def _spectrum(job: Job) -> str:
    if not job.model.mel_bands:
        return "no mel bands"
    return f"{job.model.mel_bands} mel bands of frames of {job.model.mel_frame} rows at {job.data.rate} a second"


def _other_outputs(old: Data, new: Data) -> str:
    if old.task != new.task:
        return f"another task, {old.task}"
    if old.task == "regression" and old.label.casefold() != new.label.casefold():
        return f'another target, "{old.label}"'
    return f"other classes, or another order: {list(old.class_names)}" if old.class_names != new.class_names else ""
