"""Keeps a real fleet's standing job going: judges a cycle, has it deployed, counts new samples, and begins the next."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from math import inf
from time import time

from fedge_coordinator.continual import cycles as cycling
from fedge_coordinator.continual.census import Census
from fedge_coordinator.continual.delivery import deliver
from fedge_coordinator.continual.record import Cycles, save, stored
from fedge_coordinator.machine import Coordinator
from fedge_coordinator.releases.rollout_status import rollout_status
from fedge_coordinator.store import Store
from fedge_core.job import Data, Job
from fedge_core.plan import unpack_program

log = logging.getLogger(__name__)

LOOK = 1.0  # seconds between looks at the job, and as many again for each thousand devices
RECOUNT = 900.0  # seconds between counts of new samples, unless `continual.every` is less
RATE = 20  # devices that are asked to count in a second, at most on average


class Steward:
    def __init__(self, store: Store, machine: Coordinator, census: Census) -> None:
        self._store, self._machine, self._census = store, machine, census
        self._looked = self._counted = -inf
        self._delivery: tuple[int, Future[str]] | None = None
        self._known: tuple[int, Job, Data] | None = None
        cycles = stored(store)
        # What `--once` waits for: the cycle that is in hand, or else the next.
        self._once = (cycles.latest, cycles.count + self._is_settled(cycles)) if cycles and not cycles.stopped else None

    def holds(self, number: int) -> bool:
        """Whether this was the standing job's latest run at the start, and no cycle has been seen through since."""
        return bool(self._once and self._once[0] == number)

    def attend(self, now: float) -> bool:
        """True if it may have written what the coordinator has to act on."""
        if now < self._looked + LOOK * (1 + len(self._machine.devices) // 1000):
            return False
        self._looked, store = now, self._store
        if not (cycles := stored(store)):
            return False
        if not cycles.verdict and cycles.latest not in store.queue():
            cycling.judge(store)
            if (cycles := stored(store) or cycles).verdict and not cycles.stopped:
                new, every = f"{cycles.settings.new_samples:,}", cycles.settings.every
                log.info("the next cycle waits for %s new samples, and until %s after the last began", new, every)
        if cycles.undeployed and not cycles.stopped:
            self._deploy(cycles)
        if self._once and (cycles.stopped or (cycles.count >= self._once[1] and self._is_settled(cycles))):
            self._once = None
            return False
        if cycles.began > time():  # the clock has been set back
            with self._editing() as latest:
                latest.began = time()
        if cycles.stopped or not cycles.verdict or self._delivery or store.queue() or time() < cycles.due:
            asked = bool(self._census.asked)
            self._census.forget()
            return asked
        return self._count(cycles, now)

    def _count(self, cycles: Cycles, now: float) -> bool:
        (job, data), census, machine = self._job(cycles), self._census, self._machine
        trainers = {name for name in machine.online if job.trains(name, machine.devices[name].domain)}
        again = now >= self._counted + max(min(cycles.settings.seconds, RECOUNT), len(trainers) / RATE)
        self._counted = now if again else self._counted
        census.collect()
        if (found := (census.total(trainers), census.trouble(trainers))) != (cycles.gained, cycles.uncounted):
            with self._editing() as latest:
                latest.gained, latest.uncounted = found
        if (found[0] or 0) >= (cycles.settings.new_samples or 1):
            census.forget()
            cycling.begin(self._store)
            return True
        awake = (name for name in trainers if not machine.online[name].condition.resting)
        census.ask(names := sorted(name for name in awake if again or name not in census.asked), data)
        return bool(names)

    def _job(self, cycles: Cycles) -> tuple[Job, Data]:
        """With the data that its devices read, which under a backbone is not the job's own."""
        if not self._known or self._known[0] != cycles.latest:
            job = self._store.run(cycles.latest).state.job
            self._known = cycles.latest, job, data_of(self._store, job)
        return self._known[1:]

    def _deploy(self, cycles: Cycles) -> None:
        rollout = self._store.rollout()
        if self._delivery:
            number, outcome = self._delivery
            if outcome.done():
                self._delivery = None
                if problem := outcome.result() and f"run {number} was not deployed: {outcome.result()}":
                    log.warning(problem)
                with self._editing() as latest:
                    latest.undeployed, latest.delivery = latest.undeployed and latest.base != number, problem
        elif rollout and rollout.stage == "rollback":
            with self._editing() as latest:
                latest.undeployed, latest.delivery = (
                    False,
                    "since `fedge rollback`, none is deployed until `fedge deploy`",
                )
        elif not (rollout and rollout.trial) and cycles.base:
            self._delivery = cycles.base, deliver(self._store.folder, cycles.base, cycles.settings.int8)

    def _is_settled(self, cycles: Cycles) -> bool:
        if not cycles.verdict or cycles.undeployed:
            return False
        store = self._store
        rollout = rollout_status(store, store.roll(True), store.standings()) if cycles.settings.deploy else None
        return not rollout or rollout.over

    @contextmanager
    def _editing(self) -> Iterator[Cycles]:
        """A command may have changed the record since it was read."""
        with self._store.transaction():
            cycles = stored(self._store)
            assert cycles
            yield cycles
            save(self._store, cycles)


def data_of(store: Store, job: Job) -> Data:
    backbone = unpack_program(store.blobs(cycling.PATTERN)["program"]).backbone if job.model.backbone else None
    return backbone.data if backbone else job.data
