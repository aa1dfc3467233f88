"""Boards with different architectures: the job says which devices get which model, and the models teach each other.

At a few sittings, some devices of each model send class prototypes, and the coordinator makes examples to match them.
From then on it is one more device to each model, whose data is the examples of all the others.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from math import ceil
from statistics import median_low
from typing import Any, cast

import numpy as np

from fedge_coordinator.aside import aside
from fedge_coordinator.records import Chosen, Device, RunState
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.selection import drawn
from fedge_coordinator.several.outfit import Outfit, Teacher
from fedge_coordinator.several.parts import stored_as
from fedge_coordinator.several.run import Devices, Online, SeveralRun
from fedge_coordinator.several.strand import Strand
from fedge_core import tensors
from fedge_core.job.several import named_for
from fedge_core.learner import Learner, Proposal, Tally
from fedge_core.plan import PlanName
from fedge_core.tensors import Tensors

log = logging.getLogger(__name__)

EXAMPLES = "examples"  # a blob of each model's: those that were made with it
SITTINGS, SITTERS = (0.2, 0.5), 10  # shares of the rounds; and each model's devices at one
FEWEST_STEPS, MOST_STEPS = 4, 32  # in a lesson, which is otherwise as long as a device's training
LOOK = 0.1  # seconds between looks at whether the examples are made


class _Taught:
    """A `Learner` that adds a share of a lesson to each round's mean update."""

    def __init__(self, learner: Learner, share: float, lesson: Callable[[Tally], Tensors]) -> None:
        self._learner, self._share, self._lesson = learner, np.float32(share), lesson

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def propose(self, plan: PlanName, tally: Tally) -> Proposal:
        changes = self._lesson(tally) if plan == "train" else {}
        totals = {
            name: total + self._share * changes[name] if name in changes else total
            for name, total in tally.totals.items()
        }
        return self._learner.propose(plan, replace(tally, totals=totals))


class MixedRun(SeveralRun):
    def __init__(self, state: RunState, blobs: dict[str, bytes], outfit: Outfit, serial: int, now: float) -> None:
        self._making: Future[dict[str, Tensors]] | None = None
        self._teacher: Callable[[str], Teacher] = cache(
            lambda model: outfit.teacher(self._strands[model].state, self._strands[model].blobs)
        )
        super().__init__(state, blobs, outfit, serial, now)

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._clock + LOOK) if self._making else super().wake_at

    def _strand(self, name: str, part: RunState, blobs: dict[str, bytes], now: float) -> Strand:
        taught = _Taught(self._outfit.learner(part), self.state.job.teaching.share or 0, partial(self._lesson, name))
        return Strand(self.state, part, blobs, self._outfit, cast(Learner, taught), now)

    def _model_for(self, device: Device) -> str:
        return self.state.job.model_for(device.name, device.domain)

    def _obstacle(self, devices: Devices, online: Online) -> str:
        state = self.state
        ready = {self._model_for(devices[name]) for name in online if state.job.trains(name, devices[name].domain)}
        if lacking := [name for name in self._strands if name not in ready]:
            return f"waiting for a training device of the model {lacking[0]}"
        for name, entry in state.job.models.items():
            for pattern in entry.devices:
                if not any(named_for({name: (pattern,)}, one.name, one.domain) for one in devices.values()):
                    log.warning(note := f'models.{name}.devices: no device or domain is called "{pattern}"')
                    self._strands[name].state.notes += (note,)
        return ""

    def _is_prepared(self, checkpoint: Checkpoint, now: float, devices: Devices, online: Online) -> bool:
        state, job = self.state, self.state.job
        due = state.round in {ceil(share * job.training.rounds) for share in SITTINGS} - {state.chosen.round}
        if state.phase.kind != "train" or not (due and job.teaching.share):
            return True
        if not self._making:
            if not self._auditions:
                self._audition({name: self._sitters(strand) for name, strand in self._strands.items()}, (), now)
            if not self._have_auditioned(checkpoint, now, devices, online):
                return False
            orders = {
                name: partial(self._teacher(name).examples, self._strands[name].model, sums, state.round)
                for name, audition in self._auditions.items()
                if (sums := [audition.answers[device].own for device in sorted(audition.answers)])
            }
            self._auditions = {}
            self._making = aside(lambda: {name: make() for name, make in orders.items()}, waits=self._outfit.waits)
        if not self._making.done():
            return False
        made, self._making, state.chosen = self._making.result(), None, Chosen(state.round)
        for name, examples in made.items():
            if both := _joined([self._examples(name), examples]):
                self._strands[name].keep(blobs := {EXAMPLES: tensors.dump(both)})
                checkpoint.blobs |= stored_as(name, blobs)
        return True

    def _sitters(self, strand: Strand) -> list[str]:
        members = strand.state.members
        free = [name for name in schedule.trainers(strand.state) if not members[name].away and not strand.is_busy(name)]
        return sorted(drawn(strand.state, free, SITTERS))

    def _examples(self, model: str) -> Tensors:
        return tensors.load(stored) if (stored := self._strands[model].blobs.get(EXAMPLES)) else {}

    def _lesson(self, model: str, tally: Tally) -> Tensors:
        others = [each for other in sorted(self._strands) if other != model and (each := self._examples(other))]
        known = set(map(int, self._examples(model).get("y", ())))
        if not (examples := _joined([self._teacher(model).credible(tally.model, each, known) for each in others])):
            return {}
        part = self._strands[model].state
        samples = median_low([member.samples for member in part.members.values() if member.updates] or [0])
        training = part.job.training
        count = min(max(training.epochs * ceil(samples / training.batch_size), FEWEST_STEPS), MOST_STEPS)
        hyper = self._outfit.learner(part).hyper(tally.round)
        return self._teacher(model).lesson(tally.model, examples, hyper, tally.round, count)

    def _pool(self, checkpoint: Checkpoint, devices: Devices) -> None:
        super()._pool(checkpoint, devices)
        if self.state.phase.kind == "calibrate":
            checkpoint.blobs |= {key: None for name in self._strands for key in stored_as(name, {EXAMPLES: None})}


def _joined(each: list[Tensors]) -> Tensors:
    some = [examples for examples in each if len(examples.get("y", ()))]
    return {name: np.concatenate([examples[name] for examples in some]) for name in "xy"} if some else {}
