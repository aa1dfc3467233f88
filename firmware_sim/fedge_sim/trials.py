"""A comparison's trials in simulation. Each is a whole virtual fleet in one worker process, in a temporary folder.

A worker serves trial after trial, so it imports torch and loads each folder's samples once.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from fedge_agent.data.own import Reader
from fedge_coordinator.comparison.ground import Ground, prepared, result_of
from fedge_coordinator.comparison.records import Result, Trial
from fedge_coordinator.comparison.sheet import WORK
from fedge_coordinator.enrolment import check_names, require_kind
from fedge_coordinator.store import Store
from fedge_core.errors import DataError, FedgeError, JobError
from fedge_core.job import Job
from fedge_core.plan import MIN_SAMPLES
from fedge_learning.choice import settled
from fedge_sim.fleet import Board, VirtualFleet
from fedge_sim.folders import Folder, close_all
from fedge_sim.pool import Deal, Pooled, dealt_names
from fedge_sim.population import kinds_of, matching
from fedge_sim.scarcity import scarce
from fedge_sim.simulation import engine_for, folders_in, require_known
from fedge_sim.workers import Workers, cores, on_this_machine

log = logging.getLogger(__name__)

T = TypeVar("T")

WORKER_BYTES = 1 << 30  # of the machine's memory for each worker that is started by default


@contextmanager
def in_simulation(
    folder: Path, job: Job, data: Path | Reader, processes: int | None, aside: Sequence[str]
) -> Iterator[Ground]:
    if processes is None:
        processes = max(1, min(cores(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // WORKER_BYTES))
    scratch = folder.absolute() / WORK / "running"
    try:
        with on_this_machine(processes) as workers:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield _Simulator(folder.absolute(), scratch, job, data, aside, workers)
    finally:
        close_all()
        shutil.rmtree(scratch, ignore_errors=True)


class _Simulator:
    simulated = True
    devices: Mapping[str, str]
    unlabelled: Mapping[str, str]
    left_out: Mapping[str, str]

    def __init__(
        self, folder: Path, scratch: Path, job: Job, data: Path | Reader, aside: Sequence[str], workers: Workers
    ) -> None:
        self._job, self._data, self._aside, self._workers = job, data, aside, workers
        self.slots = max(workers.count, 1)
        self._found = found = self._folders()
        for name, (domain, _) in found.items():
            check_names(name, domain)
        sites = {name: _Site(folder, scratch, {name: found[name]}) for name in found}
        looks = {name: self._call(site.trouble, job) for name, site in sites.items()}
        troubles = {name: trouble for name, look in looks.items() if (trouble := look.result())}
        if len(troubles) == len(found) > 0:
            raise DataError(f"no device's data can be used; {': '.join(min(troubles.items()))}")
        again = {name: self._call(sites[name].has_unlabelled, job) for name in troubles if not job.simulation.partition}
        self.unlabelled = {name: found[name][0] for name, look in again.items() if look.result()}
        self.left_out = {name: trouble for name, trouble in troubles.items() if name not in self.unlabelled}
        self.devices = {name: domain for name, (domain, _) in found.items() if name not in troubles}
        usable = {name: each for name, each in found.items() if name not in self.left_out}
        self._site = _Site(folder, scratch, usable, frozenset(self.unlabelled))
        # Every device that a trial could have, so that a group which names none of them is refused now.
        names = {name: domain for name, (domain, _) in folders_in(data, job, None).items()}
        names |= self.trainers(replace(job, training=replace(job.training, only=frozenset())))
        kinds = kinds_of(names, job).values()
        require_known(job.training.only, names)
        stamps = [(name, domain, source.stamp) for name, (domain, source) in self._site.folders.items()]
        self.context = sha256(repr((stamps, sorted({repr(kind.board) for kind in kinds}))).encode()).digest()

    def trainers(self, job: Job) -> Mapping[str, str]:
        devices = {**self.devices, **self.unlabelled} if self.unlabelled and _takes_unlabelled(job) else self.devices
        if job.simulation.partition:
            pooled = {domain for domain in devices.values() if domain not in job.evaluation.holdout}
            devices = {name: name for name in dealt_names(job.simulation.devices or len(pooled)) if pooled}
        return {name: domain for name, domain in devices.items() if job.trains(name, domain)}

    def check(self, trials: Sequence[Trial]) -> None:
        for future in [self._call(self._site.check, trial) for trial in trials]:
            future.result()

    def start(self, trial: Trial) -> Future[Result]:
        return self._call(self._site.run, trial)

    def require_same_data(self) -> None:
        if self._folders() != self._found:
            raise FedgeError(f"{Path(self._data)} has changed during the comparison; run it again on the new data")

    def _folders(self) -> dict[str, tuple[str, Folder]]:
        found = folders_in(self._data, self._job, None)
        return {name: (domain, source) for name, (domain, source) in found.items() if domain not in self._aside}

    def _call(self, function: Callable[[Any], T], argument: object) -> Future[T]:
        return self._workers.submit(_quietly, function, argument)


def _quietly(function: Callable[[Any], T], argument: object) -> T:
    """What a trial has to say is in its result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return function(argument)
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class _Site:
    """What a worker is sent with each trial."""

    home: Path  # whose caches all trials share
    scratch: Path
    folders: Mapping[str, tuple[str, Folder]]  # each with its domain
    unlabelled: frozenset[str] = frozenset()  # those of them that have too few labels

    def trouble(self, job: Job) -> str:
        """Why its one folder cannot be used, if it cannot. This also fills the folder's cache."""
        [board] = self._whole(job).values()
        try:
            size = len(board.source.dataset(job.data, job.evaluation.validation).all)
        except DataError as error:
            return str(error)
        return "" if size >= MIN_SAMPLES else f"it has {size} usable samples, and a device needs {MIN_SAMPLES}"

    def has_unlabelled(self, job: Job) -> bool:
        """Whether its one folder would do for a method that learns without labels."""
        with suppress(DataError, ValueError):  # the latter for a task that takes no such samples
            [board] = self._whole(job := replace(job, data=replace(job.data, unlabelled=True))).values()
            return len(board.source.dataset(job.data, job.evaluation.validation).train) >= MIN_SAMPLES
        return False

    def check(self, trial: Trial) -> None:
        prepared(self.home, self._fleet(trial)[0])

    def run(self, trial: Trial) -> Result:
        began, (job, boards) = monotonic(), self._fleet(trial)
        with TemporaryDirectory(dir=self.scratch) as folder, Store(Path(folder), create=True, durable=False) as store:
            (self.home / "graphs").mkdir(exist_ok=True)
            (store.folder / "graphs").symlink_to(self.home / "graphs")
            require_kind(store, simulated=True)
            with store.claim():
                number = store.add_run(b"", *prepared(self.home, job))
                try:
                    VirtualFleet(store, boards, engine_for(job)).run(number)
                except FedgeError as error:
                    store.save_run(replace(store.run(number).state, state="failed", detail=str(error)), {})
                return result_of(store, number, job, monotonic() - began, boards)

    def _whole(self, job: Job) -> dict[str, Board]:
        """A cache holds one way of reading a folder, and a grid may try several."""
        caches = self.home / "cache" / sha256(msgpack.encode(job.data)).hexdigest()[:16]
        return {
            name: Board(domain, Folder(folder.path, folder.stamp, caches, folder.reader))
            for name, (domain, folder) in self.folders.items()
        }

    def _fleet(self, trial: Trial) -> tuple[Job, Mapping[str, Board]]:
        """Only the devices that train or score, and the job for them."""
        job, holdout = trial.job, trial.job.evaluation.holdout
        boards: Mapping[str, Board] = self._whole(job)
        takes = self.unlabelled and _takes_unlabelled(job)
        idle = {name for name in self.unlabelled if not (job.trains(name, boards[name].domain) and takes)}
        boards = {name: board for name, board in boards.items() if name not in idle}
        if job.simulation.partition:
            boards = Deal(boards, job)
        if job.training.only:
            boards = {name: b for name, b in boards.items() if b.domain in holdout or job.trains(name, b.domain)}
        if trial.pooled:
            job, boards = _pooled(job, boards)
        domains, groups = {name: board.domain for name, board in boards.items()}, []
        for group in job.simulation.groups:
            if (names := tuple(name for name in group.names if _names_any(name, domains))) or group.share:
                groups.append(replace(group, names=names))
        training, simulation = replace(job.training, only=frozenset()), replace(job.simulation, groups=tuple(groups))
        return replace(job, training=training, simulation=simulation), boards


def _pooled(job: Job, boards: Mapping[str, Board]) -> tuple[Job, Mapping[str, Board]]:
    """One device in place of those that train, with just the labels that each of them has."""
    held = {name: board for name, board in boards.items() if board.domain in job.evaluation.holdout}
    sources = [scarce(board.source, job, name) for name, board in boards.items() if name not in held]
    name = next(each for each in map("device{}".format, count()) if each not in {*held, *job.evaluation.holdout})
    return replace(job, simulation=replace(job.simulation, labels=1.0)), {name: Board(name, Pooled(sources))} | held


def _takes_unlabelled(job: Job) -> bool:
    return settled(job).data.unlabelled


def _names_any(pattern: str, domains: Mapping[str, str]) -> bool:
    with suppress(JobError):
        return bool(matching(pattern, domains))
    return False
