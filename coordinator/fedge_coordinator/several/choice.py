"""Devices score each of a run's models on their own data, so as to be given the one that fits them best.

A board holds one model at a time, so this takes a step for each. In a step, each model is with some of the devices, and
every device ends with the model that it had. Nothing of a choice is stored until it is made.
"""

from collections.abc import Collection, Mapping, Sequence
from zlib import crc32

from msgspec.structs import replace

from fedge_coordinator.closing import Closing
from fedge_coordinator.pacing import Slot, Timetable
from fedge_coordinator.records import Device, Member, Phase, RunState
from fedge_coordinator.run import Checkpoint, Run
from fedge_coordinator.several.strand import Outfit, Strand
from fedge_core.messages import Failure, Hello

QUORUM, PATIENCE = 0.8, 30.0  # unless the schedule is `sync`: once this share has answered, the rest have so long


class Audition(Run):
    """One model, scored by some devices."""

    def __init__(
        self,
        whole: RunState,
        strand: Strand,
        outfit: Outfit,
        names: Sequence[str],
        awaited: Collection[str],
        now: float,
    ) -> None:
        """The `awaited` devices have until the deadline, even if they are not there."""
        members = {name: whole.members[name] for name in names if name in whole.members}
        phase = Phase("score", whole.phase.round, cohort=dict.fromkeys(names, "choose"))
        state = replace(strand.state, members=members, phase=phase, state="running", detail="")
        super().__init__(state, strand.blobs, outfit.variants(state, strand.blobs), outfit.learner(state), 0, now)
        self.losses: dict[str, float] = {}
        self.unable: set[str] = set()  # such as for lack of labels
        self._whole, self._awaited = whole, awaited

    def heard(self, device: Device, hello: Hello) -> None:
        self.state.members[device.name] = self._whole.members[device.name]
        super().heard(device, hello)

    def lost(self, name: str, reason: str = "went offline") -> None:
        if name not in self._awaited:
            super().lost(name, reason)

    def fail(self, name: str, failure: Failure) -> None:
        if failure.trouble in ("resting", "memory"):
            super().fail(name, failure)
        else:
            self.unable.add(name)
            self.assignments.end(name)

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        phase, training = self.state.phase, self.state.job.training
        self._whole.phase.serial = phase.serial = self._whole.phase.serial + 1
        self._timetable, self._closing = Timetable(training.deadline), Closing(phase, self.assignments, now)
        if training.schedule != "sync" and not self._awaited:
            self._timetable = Timetable(training.deadline, max(1, int(QUORUM * len(phase.cohort))), PATIENCE, None)
        self._lookout.looked(now, len(phase.cohort))
        for name in phase.cohort:
            self._give(name, "choose", Slot(), now)

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        self._settle_tasks()
        answers = self._others.answers
        self.losses = {name: answer.metrics["loss"] for name, answer in answers.items() if "loss" in answer.metrics}
        self.unable |= (answers.keys() - self.losses.keys()) | self._others.diverged.keys()
        self._timetable, self.state.state = None, "done"


class Choice:
    def __init__(self, models: Sequence[str], choosers: Mapping[str, Member | None], awaited: Collection[str]) -> None:
        self.losses: dict[str, dict[str, float]] = {name: {} for name in choosers}  # of those who have kept up
        self.unable: set[str] = set()
        self.auditions: dict[str, Audition] = {}  # of the step that is under way, by model
        self.awaited = awaited
        self._models, self._steps = models, 0
        self._homes = {
            name: models.index(member.model) if member and member.model in models else crc32(name.encode())
            for name, member in choosers.items()
        }

    def next_step(self) -> dict[str, list[str]]:
        """Takes note of the step that has ended, and says who is to score which model. Empty after the last."""
        for model, audition in self.auditions.items():
            self.unable |= audition.unable
            for name in audition.state.phase.cohort:
                if name in audition.losses:
                    self.losses[name][model] = audition.losses[name]
                else:
                    del self.losses[name]
        self.auditions, self._steps = {}, self._steps + 1
        step: dict[str, list[str]] = {}
        for name in sorted(self.losses) if self._steps <= len(self._models) else ():
            step.setdefault(self._models[(self._homes[name] + self._steps) % len(self._models)], []).append(name)
        return step
