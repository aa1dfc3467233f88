"""Runs a job on a virtual fleet, such as one made of a folder's subfolders."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from pathlib import Path

from fedge_agent.data.annotated_survey import are_apart
from fedge_agent.data.own import Reader
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.continual import cycles
from fedge_coordinator.enrolment import require_kind
from fedge_coordinator.records import Watcher
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit, take_over
from fedge_core.engine import Engine
from fedge_core.errors import DataError, FedgeError, JobError, listed, nearest
from fedge_core.job import Job
from fedge_core.job.own_method import files_of
from fedge_core.tenancy import require_vacant
from fedge_sim.cycling import keeping, next_cycle
from fedge_sim.fleet import Board, VirtualFleet
from fedge_sim.folders import Folder, close_all, subfolders
from fedge_sim.pool import Deal
from fedge_sim.population import kinds_of
from fedge_sim.workers import Workers, on_dask, on_this_machine

log = logging.getLogger(__name__)

MOST_NOTES = 10


def folders_in(data: Path | Reader, job: Job, caches: Path | None) -> dict[str, tuple[str, Folder]]:
    """Each with its domain."""
    paths, reader = paths_in(Path(data), job), data if isinstance(data, Reader) else None
    domains = _domains(paths, job)
    _check_holdout(domains.values(), job)
    return {name: (domains[name], Folder.at(path, caches, reader)) for name, path in paths.items()}


def boards_in(data: Path | Reader, job: Job, caches: Path | None = None) -> tuple[Mapping[str, Board], bytes]:
    """The fleet that the job makes of the data, and a digest that changes when their files do."""
    folders = folders_in(data, job, caches)
    boards: Mapping[str, Board] = {name: Board(*found) for name, found in folders.items()}
    if job.simulation.partition:
        boards = deal = Deal(boards, job)
        for note in deal.notes[:MOST_NOTES]:
            log.warning(note)
    check_fleet(boards, job)
    return boards, sha256(repr([(name, folder.stamp) for name, (_, folder) in folders.items()]).encode()).digest()


def check_fleet(boards: Mapping[str, Board], job: Job) -> None:
    """What a real coordinator would wait for can never come in a simulation."""
    domains = [board.domain for board in boards.values()]
    _check_holdout(domains, job)
    require_known(job.training.only, boards)
    training = sum(map(job.trains, boards, domains))
    if training < job.training.devices_needed:
        key = "min_devices" if job.training.min_devices else "devices_per_round"
        need = f"training.{key} is {job.training.devices_needed}" if training else "the job needs one"
        raise JobError(f"the data has {training} training devices, and {need}")
    used = {
        job.model_for(name, board.domain)
        for name, board in boards.items()
        if job.models and job.trains(name, board.domain)
    }
    if job.models and (idle := [name for name in job.parts if name not in used]):
        key = f"models.{idle[0]}.devices names none" if idle[0] in job.models else "[models] leave none for [model]"
        raise JobError(f"each model needs a training device, and {key}; the data has {listed(sorted(boards))}")


def require_known(only: frozenset[str], devices: Collection[str]) -> None:
    if unknown := sorted(name for name in only if name not in devices):
        raise JobError(f'training.only: there is no device "{unknown[0]}" in the data; {nearest(unknown[0], devices)}')


def simulate_data(
    folder: Path,
    job: Job,
    data: Path | Reader,
    again: bool,
    watcher: Watcher | None,
    processes: int | None,
    dask: str | None,
) -> int:
    if dask is not None and processes is not None:
        raise FedgeError("--processes is for this machine, so it cannot go with --dask")
    if job.continual.stands and (dask is not None or job.simulation.partition or job.simulation.labels < 1):
        raise JobError(
            "a standing job's devices keep their own data and state, "
            "so it cannot go with simulation.partition, simulation.labels or --dask"
        )
    paths_in(Path(data), job)  # so that a wrong path leaves no new fleet behind
    require_vacant(folder, "give --dir another folder")
    with ExitStack() as stack:
        workers = stack.enter_context(on_this_machine(processes) if dask is None else on_dask(dask, Path(data)))
        store = stack.enter_context(Store(folder, create=True))
        stack.callback(close_all)
        boards, digest = boards_in(data, job, folder.absolute() / "cache" if dask is None else None)
        if dask is None and not isinstance(boards, Deal):
            boards = keeping(boards, job, folder)
        return simulate(store, job, boards, digest, again, watcher, workers)


def simulate(
    store: Store,
    job: Job,
    boards: Mapping[str, Board],
    data: bytes,
    again: bool,
    watcher: Watcher | None,
    workers: Workers | None = None,
) -> int:
    """Returns the number of the run. The same job resumes its run only if `data`, a digest, is the same too."""
    profiles = {kind.board for kind in kinds_of({name: board.domain for name, board in boards.items()}, job).values()}
    require_kind(store, simulated=True)
    with store.claim("a simulation"):
        number = submit(store, job, again=again, context=data + repr(sorted(map(repr, profiles))).encode())
        number = next_cycle(store, boards) if job.continual.stands else number
        take_over(store, number)
        if number in store.queue():
            if isinstance(boards, Deal):
                _note_teachers(store, number, boards.pooled)
            VirtualFleet(store, boards, engine_for(job), workers=workers, watcher=watcher).run(number)
        cycles.judge(store)
    return number


def _note_teachers(store: Store, number: int, names: set[str]) -> None:
    """The coordinator sees only the new devices, and must not let a later run hold out what they were dealt from."""
    state = store.run(number).state
    state.taught |= names
    store.save_run(state, {}, members=())


def engine_for(job: Job) -> Callable[[], Engine]:
    if job.model.engine == "onnx":
        return OnnxEngine
    from fedge_learning.source import Source
    from fedge_sim.torch_turns import TorchInTurns

    methods = [own.text for own in files_of(job.training.method, job.own_methods).values() if own]
    if len(files := {part.model.file for part in job.parts.values()} - {""}) > 1:
        raise JobError('to simulate several models with model.engine = "torch", define them all in one file')
    return partial(TorchInTurns, Source.read(Path(files.pop())) if files else None, methods=methods)


def paths_in(data: Path, job: Job) -> dict[str, Path]:
    pooled = job.simulation.partition
    if not data.exists() or not (pooled or data.is_dir()):
        raise DataError(f"there is no folder {data}; --data takes one with a subfolder for each device")
    folders = subfolders(data) if data.is_dir() and not are_apart(data, job.data) else {}
    labels = {label.casefold() for label, _ in job.data.labels}
    if pooled and (not folders or (_by_folder(job) and labels & {name.casefold() for name in folders})):
        return {data.absolute().name: data}
    if not folders:
        raise DataError(
            f"{data} has no subfolders for devices; put each device's files in a subfolder named after it, "
            "or set simulation.partition to deal the samples out"
        )
    return folders


def _by_folder(job: Job) -> bool:
    return job.data.label_from == "folder" or job.data.kind == "images"


def _check_holdout(domains: Collection[str], job: Job) -> None:
    for domain in job.evaluation.holdout:
        if domain not in domains:
            hint = nearest(domain, sorted(set(domains)))
            raise JobError(f'evaluation.holdout: there is no domain "{domain}" in the data; {hint}')


def _domains(folders: Collection[str], job: Job) -> dict[str, str]:
    grouped: dict[str, str] = {}
    for domain, names in job.simulation.domains.items():
        for name in names:
            if name not in folders:
                raise JobError(f'simulation.domains.{domain}: there is no folder "{name}"; {nearest(name, folders)}')
            if grouped.setdefault(name, domain) != domain:
                raise JobError(f'simulation.domains: "{name}" is in both {grouped[name]} and {domain}')
    return {name: grouped.get(name, name) for name in folders}
