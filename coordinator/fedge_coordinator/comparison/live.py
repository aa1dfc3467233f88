"""Trials on a real fleet. Each is queued as a run for the fleet's coordinator, and dropped when it has been read.

They are queued one at a time, so a job that is submitted meanwhile waits for one trial at most.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from time import monotonic, sleep

from msgspec import json
from msgspec.structs import replace

from fedge_coordinator import enrolment
from fedge_coordinator.comparison.ground import Ground, prepared, result_of
from fedge_coordinator.comparison.records import Result, Trial
from fedge_coordinator.database import FILE
from fedge_coordinator.scheduling.schedule import first
from fedge_coordinator.status import status
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, JobError, nearest
from fedge_core.job import Job, Training

log = logging.getLogger(__name__)

POLL, PATIENCE = 0.05, 2.0  # seconds between looks at the store, and before a wait is mentioned


def require_fleet(folder: Path) -> None:
    hint = "to compare in simulation, give --data"
    if not (folder / FILE).exists():
        raise FedgeError(f"there is no fleet in {folder}; {hint}")
    with Store(folder) as store:
        enrolment.refuse_gateway(store)
        if store.get("simulated"):
            raise FedgeError(f"{folder} holds a simulation; {hint}")
        if not store.attended():
            raise FedgeError(f"no coordinator is running on {folder}; start `fedge coordinator --dir {folder}`")


@contextmanager
def on_fleet(folder: Path, job: Job, aside: Sequence[str]) -> Iterator[Ground]:
    with Store(folder) as store:
        for number in store.runs(trials=True):  # of a comparison that was killed
            store.set_stopped(number, True)
        yield _Fleet(store, job, aside)


class _Fleet:
    simulated, slots = False, 1
    devices: Mapping[str, str]
    unlabelled: Mapping[str, str]
    left_out: Mapping[str, str]

    def __init__(self, store: Store, job: Job, aside: Sequence[str]) -> None:
        """It starts with a run of no rounds, whose counts and scores tell which devices have data, and which data."""
        from fedge_learning.choice import methods_of  # loads torch

        self._store, self.unlabelled = store, {}
        enrolled = {name: device.domain for name, device in store.devices().items() if not device.revoked}
        for domain in job.evaluation.holdout:
            if domain not in (domains := sorted(set(enrolled.values()))):
                raise JobError(f'evaluation.holdout: no device is in the domain "{domain}"; {nearest(domain, domains)}')
        self.devices = {name: domain for name, domain in enrolled.items() if domain not in aside}
        holdout = tuple(domain for domain in job.evaluation.holdout if domain not in aside)
        if not (trainers := sum(domain not in holdout for domain in self.devices.values())):
            raise FedgeError(f"no device that could train is enrolled in {store.folder}")
        training = Training(
            method=None if all(method.steps for method, _ in methods_of(job)) else job.training.method,
            schedule="sync",
            rounds=0,
            min_devices=job.training.min_devices and min(job.training.min_devices, trainers),
            deadline=job.training.deadline,
        )
        evaluation = replace(job.evaluation, holdout=holdout)
        log.info("looking at the fleet's data")
        number = self._run(Job(name=job.name, data=job.data, model=job.model, training=training, evaluation=evaluation))
        state, answered = store.run(number).state, {name for entry in store.history(number) for name in entry.counted}
        for over in store.runs(trials=True):  # the coordinator has moved on from them all
            store.drop_run(over)
        if state.state != "done":
            raise FedgeError(f"the fleet cannot run this job: {state.detail}")
        problems = {name: member.problem for name, member in state.members.items()}
        self.left_out = {name: problems.get(name) or "it is not there" for name in self.devices if name not in answered}
        self.devices = {name: domain for name, domain in self.devices.items() if name in answered}
        counts = [(name, domain, state.members[name].samples) for name, domain in self.devices.items()]
        scores = [f"{score.metrics.get('loss', 0):.6g}" for score in (state.validation, state.holdout) if score]
        self.context = sha256(json.encode([sha256(store.get("key")).digest(), counts, state.model, scores])).digest()

    def trainers(self, job: Job) -> Mapping[str, str]:
        return {name: domain for name, domain in self.devices.items() if job.trains(name, domain)}

    def check(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            prepared(self._store.folder, trial.job)

    def start(self, trial: Trial) -> Future[Result]:
        began, future = monotonic(), Future[Result]()
        number = self._run(trial.job)
        result = result_of(self._store, number, trial.job, monotonic() - began, self.devices)
        members = self._store.run(number).state.members
        # Such as for want of their owners' consent. The method has not had the same data as the others.
        idle = {name: members[name].problem for name in self.trainers(trial.job) if name in members}
        if result.state == "done" and (idle := {name: problem for name, problem in idle.items() if problem}):
            result = replace(result, state="failed", reason=f"not every device could train; {first(idle)}")
        future.set_result(result)
        self._store.drop_run(number)
        return future

    def require_same_data(self) -> None:
        """Boards' data can be seen to change only by the trials' counts of samples, which the standings compare."""

    def _run(self, job: Job) -> int:
        """To its end. Naming the trainers keeps out the domains that are set aside, and devices that are new."""
        store, training = self._store, replace(job.training, only=frozenset(self.trainers(job)))
        job = replace(job, name=f"trial of {job.name}"[:100], training=training)
        number = store.add_run(b"", *prepared(store.folder, job), trial=True)
        said, since = "", monotonic()
        try:
            while number in store.queue():
                sleep(POLL)
                if monotonic() > since + PATIENCE:
                    detail, since = status(store, number, most=0).detail, monotonic()
                    if detail and detail != said and number in store.queue():
                        log.info(said := detail)
        except KeyboardInterrupt:
            store.set_stopped(number, True)
            raise
        if not store.run(number).state.finished:
            raise FedgeError(f"the trial in run {number} was stopped; run the same command to go on")
        return number
