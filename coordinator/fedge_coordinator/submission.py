"""Turns a job into a run in the store, or finds the run that the same job already has."""

import logging
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from fedge_coordinator.continual import cycles
from fedge_coordinator.database import FILE
from fedge_coordinator.programs.sources import imports_in
from fedge_coordinator.several.parts import blobs_of
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, JobError
from fedge_core.job import Job
from fedge_core.job.continual import Continual
from fedge_core.job.own_method import files_of
from fedge_core.job_file import RUN_PREFIX, model_named
from fedge_learning.backbones.files import backbone_files

log = logging.getLogger(__name__)


def submit(store: Store, job: Job, *, again: bool = False, context: bytes = b"") -> int:
    """The number of the job's run, queued unless it is done. `context` is anything else that makes a run what it is."""
    earlier = earlier_run(store.folder, job)
    digest = digest_of(job, earlier, b"" if (stands := job.continual.stands) else context)
    number = cycles.latest_of(store, digest) if stands else store.find_run(digest)
    if not again and number and are_unchanged(imported(store, number, job)):
        if stands:
            return cycles.resume(store, job.continual)
        _resume(store, number)
        return number

    log.info('preparing "%s"', job.name)
    from fedge_coordinator.programs.preparation import prepare  # loads torch

    state, blobs = prepare(job, earlier, store.folder / "graphs")
    for note in state.notes:
        log.warning(note)
    return cycles.found(store, digest, state, blobs) if stands else store.add_run(digest, state, blobs)


def take_over(store: Store, number: int) -> None:
    """Stop whatever is queued ahead of a run. A job named on the command line is the one that its user wants now."""
    queue = store.queue()
    for other in queue[: queue.index(number)] if number in queue else []:
        cycles.stop(store, other)
        store.set_stopped(other, True)
        log.warning("run %d is stopped to make way for this job; submit its job again to resume it", other)


def stop(store: Store, number: int | None) -> int:
    """By default the run that is going, or else the standing job. To stop a cycle is to stop its job."""
    with store.transaction():
        if latest := cycles.stop(store, number):
            return latest
        queue = store.queue()
        if number is None and not queue:
            raise FedgeError(f"no run is going in {store.folder}")
        number = store.run(queue[0] if number is None else number).state.number
        if number not in queue:
            raise FedgeError(f"run {number} has already ended")
        store.set_stopped(number, True)
    return number


def earlier_run(folder: Path, job: Job) -> tuple[Path, int] | None:
    """The fleet's folder and the run that `model.weights` names, if it names a run."""
    weights = job.model.weights or ""
    if weights.startswith(RUN_PREFIX):
        if not (number := weights.removeprefix(RUN_PREFIX).partition("/")[0]).isdecimal() or len(number) > 9:
            raise JobError(f'model.weights: "{weights}" needs a run\'s number, as in "{RUN_PREFIX}1"')
        with Store(folder) as store:
            return folder, store.run(int(number)).state.number
    if not weights or not (Path(weights) / FILE).exists():
        return None
    with Store(Path(weights)) as other:
        if not (done := [number for number in other.runs() if other.run(number).state.state == "done"]):
            raise JobError(f"model.weights: {weights} has no finished run")
    return Path(weights), done[-1]


def digest_of(job: Job, earlier: tuple[Path, int] | None, context: bytes) -> bytes:
    """Files count by their content, so that a job is the same wherever it is started from."""
    model = job.model
    files = {"model.name": model.file, "model.weights": None if earlier else model.weights}
    contents, models = [context], dict(job.models)
    for name, entry in models.items():
        own, _, maker = (entry.name or "").rpartition(":")
        files |= {f"models.{name}.name": own, f"models.{name}.weights": entry.weights}
        models[name] = replace(entry, name=maker or None, weights=None)
    for key, file in files.items():
        try:
            contents.append(sha256(Path(file).read_bytes()).digest() if file else b"")
        except OSError as error:
            raise JobError(f"{key}: cannot read {file}: {error.strerror}") from None
    if model.backbone_folder:  # one on the hub counts by its name, so that a run resumes without the hub
        contents.append(backbone_files(model).digest())
        model = replace(model, backbone="a folder")
    if earlier:
        with Store(earlier[0]) as other:
            contents.append(other.run(earlier[1]).state.model + model_named(job).encode())
    files_named = files_of(job.training.method, job.own_methods).items()
    method = "+".join(f"{own.sha256}:{own.variable}" if own else entry for entry, own in files_named)
    job = replace(job, training=replace(job.training, method=method or None), own_methods=(), models=models)
    if job.continual.stands:  # its settings can be changed as it goes
        job = replace(job, continual=Continual(new_samples=1))
    placeless = replace(job, model=replace(model, name=model.name.removeprefix(model.file), weights=None))
    return sha256(json.encode([placeless, contents], order="deterministic")).digest()


def imported(store: Store, number: int, job: Job) -> dict[str, str]:
    """The paths of the files that a run's model imports, and the SHA-256 of each as the run has it."""
    state, blobs, found = store.run(number).state, store.blobs(number), dict[str, str]()
    for model in state.models or [""]:
        folder = Path(job.parts.get(model, job).model.file).parent
        own = imports_in(blobs_of(model, blobs) if model else blobs)
        found |= {str(folder / name): sha256(text).hexdigest() for name, text in own.items()}
    return found


def are_unchanged(files: Mapping[str, str]) -> bool:
    paths = {Path(name): digest for name, digest in files.items()}
    return all(path.is_file() and sha256(path.read_bytes()).hexdigest() == digest for path, digest in paths.items())


def _resume(store: Store, number: int) -> None:
    with store.transaction():
        state, queue = store.run(number).state, store.queue()
        if state.state == "done":
            log.info("run %d has already done this job; add --again to start afresh", number)
        else:
            log.info("resuming run %d after round %d", number, state.round)
        if state.state == "failed":
            state.state, state.detail = "waiting", ""
            for member in state.members.values():
                member.problem = ""
            store.save_run(state, {})
        store.set_stopped(number, False)
        if number not in queue and not (queue and state.state == "done"):
            store.make_latest(number)
