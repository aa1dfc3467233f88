"""Begins a standing job, judges each of its cycles, and begins the next. None of it needs torch or the job's files.

The first cycle is also stored as it was prepared, and each later one is a copy of that with the last good model.
"""

import logging
from collections.abc import Mapping
from hashlib import sha256
from math import ceil
from time import time

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator.continual.record import Cycles, save, stored
from fedge_coordinator.records import RunState, Score, new_series
from fedge_coordinator.store import Store
from fedge_core.job.continual import Continual
from fedge_core.job_file import RUN_PREFIX
from fedge_core.release import manifest_of
from fedge_core.tasks import metric, scored_as

log = logging.getLogger(__name__)

PATTERN, STATE = -1, "state"  # the number under which the first cycle's blobs are stored, and that of its record
SHARE, ROUNDS = 3, 10  # a later cycle has a third of the first one's rounds; or so many, if that had none


def found(store: Store, digest: bytes, state: RunState, blobs: Mapping[str, bytes]) -> int:
    """In place of any standing job before it. Returns the run of its first cycle."""
    with store.transaction():
        if (before := stored(store)) and not before.stopped:
            store.set_stopped(before.latest, True)
            onward = before.base and not state.job.model.weights
            model = f'; model.weights = "{RUN_PREFIX}{before.base}" would go on from its model' if onward else ""
            log.warning('this takes the place of the standing job "%s"%s', before.name, model)
        store.drop_run(PATTERN)
        store.save_run(replace(state, number=PATTERN), {**blobs, STATE: msgpack.encode(state)})
        number = store.add_run(digest, state, blobs)
        save(store, Cycles(name=state.job.name, digest=digest, settings=state.job.continual, runs=[number]))
    return number


def latest_of(store: Store, digest: bytes) -> int | None:
    return cycles.latest if (cycles := stored(store)) and cycles.digest == digest else None


def resume(store: Store, settings: Continual) -> int:
    """Returns the latest cycle's run. If every cycle has been dropped, that is a new one."""
    with store.transaction():
        judge(store)
        cycles = stored(store)
        assert cycles
        cycles.stopped, cycles.settings = False, settings
        unreleased = cycles.base is not None and cycles.base not in _runs_of_releases(store)
        cycles.undeployed = settings.deploy and (cycles.undeployed or unreleased)
        store.set_stopped(cycles.latest, False)
        if cycles.latest not in store.queue() and not store.queue():
            store.make_latest(cycles.latest)
        save(store, cycles)
        log.info("resuming the standing job at cycle %d", cycles.count)
        return (not cycles.base and begin(store)) or cycles.latest


def stop(store: Store, number: int | None) -> int | None:
    """The latest cycle's run, if that is what `number` names; with None, if no other run is going."""
    cycles, queue = stored(store), store.queue()
    if not cycles or cycles.stopped or (number or next(iter(queue), cycles.latest)) != cycles.latest:
        return None
    cycles.stopped = True
    store.set_stopped(cycles.latest, True)
    save(store, cycles)
    return cycles.latest


def judge(store: Store) -> None:
    """The latest cycle, if it has ended and has no verdict. Held-out domains have no say."""
    with store.transaction():
        if not (cycles := stored(store)) or cycles.verdict or not (run := store.run(cycles.latest).state).finished:
            return
        kept, how = False, run.detail
        if run.state == "done":
            first = next((entry.validation for entry in store.history(run.number) if entry.kind == "score"), None)
            kept, how = _compared(first, run.validation, cycles.settings.tolerance)
            kept |= not run.job.model.weights  # there is nothing to go back to
        if kept:
            cycles.base, cycles.undeployed, cycles.delivery = run.number, cycles.settings.deploy, ""
        elif run.state == "done":
            run.state, run.detail = "failed", f"it is worse than the model that it began with: {how}"
            store.save_run(run, {}, members=())
        cycles.verdict = f"cycle {cycles.count:,} is {'kept' if kept else 'dropped'}: {how}"
        _prune(store, cycles)
        save(store, cycles)
    log.log(logging.INFO if kept else logging.WARNING, cycles.verdict)


def begin(store: Store) -> int | None:
    """The next cycle's run, unless the job has been stopped meanwhile."""
    with store.transaction():
        if not (cycles := stored(store)) or cycles.stopped or not cycles.verdict:
            return None
        blobs = store.blobs(PATTERN)
        state = msgpack.decode(blobs.pop(STATE), type=RunState)
        state.series, state.cycle = new_series(), cycles.count
        state.job = replace(state.job, continual=cycles.settings)
        if cycles.base:
            _go_on_from(store.run(cycles.base).state, store.blobs(cycles.base), state, blobs)
        cycles.runs.append(store.add_run(cycles.digest, state, blobs))
        log.info(
            "cycle %d begins%s", cycles.count + 1, f", with {cycles.gained:,} new samples" if cycles.gained else ""
        )
        cycles.count, cycles.began, cycles.verdict = cycles.count + 1, time(), ""
        cycles.gained, cycles.uncounted = None, ""
        save(store, cycles)
    return cycles.latest


def _go_on_from(base: RunState, theirs: dict[str, bytes], state: RunState, blobs: dict[str, bytes]) -> None:
    """Methods' own tensors start afresh, as their halves on the devices do."""
    from fedge_coordinator.lineage import patch_name, stored_model  # NumPy, which `fedge stop` can do without
    from fedge_coordinator.programs.variants import LADDER, VARIANT
    from fedge_core import tensors
    from fedge_core.codec import encode_pieces
    from fedge_core.firsts import SHARED, with_firsts
    from fedge_core.pieces import Whole
    from fedge_core.plan import GLOBAL, unpack_program

    program, job = unpack_program(blobs["program"]), state.job
    layout, trained = program.tensors(GLOBAL), stored_model(base, program, theirs)
    fresh = stored_model(state, program, blobs)
    model = with_firsts({name: (fresh if name.startswith(SHARED) else trained)[name] for name in layout})
    blobs["model"] = tensors.to_bytes(model, layout)
    blobs[patch_name(0)] = encode_pieces({name: Whole(value) for name, value in model.items()}, layout)
    blobs |= {name: data for name, data in theirs.items() if name.startswith((LADDER, VARIANT))}

    rounds = job.continual.rounds or ceil(job.training.rounds / SHARE) or ROUNDS
    if any(stage.first_round > 1 or stage.last_round for plan in program.plans.values() for stage in plan.stages):
        rounds = job.training.rounds  # for which its periods were compiled
        if job.continual.rounds not in (None, rounds):
            state.notes += (f"continual.rounds is ignored: this job's graphs were compiled for {rounds} rounds",)
    state.job = replace(
        job,
        model=replace(job.model, weights=f"{RUN_PREFIX}{base.number}"),
        training=replace(job.training, rounds=rounds),
    )
    state.model, state.normalizes, state.taught = sha256(blobs["model"]).digest(), False, base.taught
    state.known = base.known
    own = base.stints[len(state.earlier) :]  # as one, or a year's would be written with every checkpoint
    shared = any(stint.samples_shared for stint in own)
    state.earlier += (replace(own[-1], rounds=sum(stint.rounds for stint in own), samples_shared=shared),)


def _compared(before: Score | None, after: Score | None, tolerance: float) -> tuple[bool, str]:
    """On the devices that scored both models, each of which had the same samples both times."""
    kind = scored_as(after.metrics) if after else None
    name = kind.headline if kind else "loss"
    first, last = (
        {d: each for d, each in (s.devices if s else {}).items() if name in each[1]} for s in (before, after)
    )
    if not (before and after and (both := sorted(first.keys() & last.keys()))):
        return True, "no device had the validation samples to judge it by"
    old, new = before.metrics.get(name), after.metrics[name]
    if old is None or first.keys() != last.keys():
        sizes = [max(last[device][0], 1) for device in both]
        old, new = (
            sum(each[d][1][name] * n for d, n in zip(both, sizes, strict=True)) / sum(sizes) for each in (first, last)
        )
    how = metric(name)
    lost, unit = (old - new, 1.0) if how.share else (new - old, abs(old))
    return (
        lost <= unit * tolerance / 100 + 1e-12,
        f"validation {how.title} went from {how.shown(old)} to {how.shown(new)}",
    )


def _runs_of_releases(store: Store) -> set[int]:
    return {manifest_of(signed).run for signed in store.releases().values()}


def _prune(store: Store, cycles: Cycles) -> None:
    """A release that can be rolled back to keeps its run, so that a job can start from it."""
    needed = {cycles.base, *_runs_of_releases(store), *cycles.runs[-cycles.settings.keep :]}
    for number in set(cycles.runs) - needed:
        store.drop_run(number)
    cycles.runs = [number for number in cycles.runs if number in needed]
