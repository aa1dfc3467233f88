"""Builds what a run with several models starts with, from what each of them would start with alone."""

from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path

from msgspec.structs import replace

from fedge_coordinator.programs.sources import stored_source
from fedge_coordinator.records import RunState
from fedge_coordinator.several.parts import Part, in_use, stored_as
from fedge_coordinator.several.run import digest_of
from fedge_coordinator.store import Store
from fedge_core.errors import JobError, listed
from fedge_core.job import Job
from fedge_core.job.several import MAIN, Teaching
from fedge_core.job_file import RUN_PREFIX, model_named
from fedge_core.plan import unpack_program
from fedge_learning.teaching import JobTeacher

SHARE = 0.5  # of teaching, by default
MOST_VALUES = 1 << 14  # in a sample

Earlier = tuple[Path, int] | None  # the folder and the run that `model.weights` names


def prepare_several(asked: Job, earlier: Earlier, prepare: Callable[[Job, Earlier], Part]) -> Part:
    parts: dict[str, Part] = {}
    asked, notes = _with_teaching(asked)
    for name, (job, start) in _starts(asked, earlier).items():
        try:
            parts[name] = prepare(job, start)
        except JobError as error:
            raise JobError(f"models.{name}: {error}" if name in asked.models else str(error)) from None
    first, _ = next(iter(parts.values()))
    for state, blobs in parts.values():
        if not any(stage.trains for stage in unpack_program(blobs["program"]).plans["train"].stages):
            raise JobError(
                f'training.method "{state.job.training.method}" takes no training steps, which a run with several '
                'models needs; set training.method = "fedavgm"'
            )
        state.series, state.notes = first.series, (*notes, *state.notes)
    models = {name: state for name, (state, _) in parts.items()}
    whole = RunState(
        job=replace(first.job, models=asked.models),
        parameters=first.parameters,
        normalizes=first.normalizes,
        notes=tuple(dict.fromkeys(note for state in models.values() for note in state.notes)),
        taught=set[str]().union(*(state.taught for state in models.values())),
        series=first.series,
        model=digest_of(models),
        chain=[],
        models=models,
    )
    return whole, {key: data for name, (_, blobs) in parts.items() for key, data in stored_as(name, blobs).items()}


def teacher_of(state: RunState, blobs: Mapping[str, bytes]) -> JobTeacher:
    return JobTeacher(state.job, stored_source(state.job, blobs))


def _with_teaching(job: Job) -> tuple[Job, tuple[str, ...]]:
    """With its share spelt out, and a note if its models have to train apart."""
    if not job.models or job.teaching.share == 0:
        return job, ()
    why = ""
    if job.data.task != "classification" or job.data.kind == "table":
        why = "examples can be made only for classes of signals, images or arrays"
    elif not job.model.backbone and prod(job.data.sample_shape) > MOST_VALUES:
        why = f"examples of over {MOST_VALUES:,} values would take the coordinator too long to make"
    elif job.model.unfreeze:
        why = "examples cannot be made for the blocks of model.unfreeze"
    if why and job.teaching.share:
        raise JobError(f"teaching.share cannot be met: {why}")
    share = 0.0 if why else job.teaching.share or SHARE
    return replace(job, teaching=Teaching(share=share)), (f"the models do not teach each other: {why}",) * bool(why)


def _starts(asked: Job, earlier: Earlier) -> dict[str, tuple[Job, Earlier]]:
    """Clusters start as one model. But from a run with several, each model goes on from the one of its name."""
    jobs = asked.parts if asked.models else {asked.clusters.names[0]: asked}
    starts: dict[str, tuple[Job, Earlier]] = {name: (job, None) for name, job in jobs.items()}
    if not earlier:
        return starts
    with Store(earlier[0]) as store:
        before = store.run(earlier[1]).state
    if not before.models or model_named(asked):
        return starts | {(first := next(iter(jobs))): (jobs[first], earlier)}
    known = [MAIN, *asked.models] if asked.models else asked.clusters.names
    if strays := [name for name in in_use(before) if name not in known]:
        raise JobError(
            f"model.weights: run {earlier[1]} has models that this job has not ({listed(strays)}); "
            f'to start from one of its models, name it, as in "{RUN_PREFIX}{earlier[1]}/{strays[0]}"'
        )
    starts = starts if asked.models else {}
    for name in in_use(before):
        job = jobs.get(name, asked)
        if name not in asked.models or not asked.models[name].weights:
            weights = f"{RUN_PREFIX}{earlier[1]}/{name}"
            starts[name] = replace(job, model=replace(job.model, weights=weights)), earlier
    return starts
