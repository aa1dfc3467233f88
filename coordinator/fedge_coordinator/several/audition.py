"""Between two phases, some devices run a model's "probe" plan: for its loss on their data, or for class prototypes."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from fedge_coordinator.aggregation.ledger import Answer
from fedge_coordinator.records import Device, Phase, RunState
from fedge_coordinator.run import Checkpoint, Run
from fedge_coordinator.scheduling.closing import Closing
from fedge_coordinator.scheduling.pacing import Slot, Timetable, for_most
from fedge_coordinator.several.outfit import Outfit
from fedge_coordinator.several.strand import Strand
from fedge_core.errors import printable
from fedge_core.messages import Failure, Hello


class Audition(Run):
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
        phase = Phase("score", whole.phase.round, cohort=dict.fromkeys(names, "probe"))
        state = replace(strand.state, members=members, phase=phase, state="running", detail="")
        super().__init__(state, strand.blobs, outfit.variants(state, strand.blobs), outfit.learner(state), 0, now)
        self.answers: dict[str, Answer] = {}
        self.unable: dict[str, str] = {}  # and why, such as for lack of labels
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
            self.unable[name] = printable(failure.reason)
            self.assignments.end(name)

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        phase, training = self.state.phase, self.state.job.training
        self._whole.phase.serial = phase.serial = self._whole.phase.serial + 1
        self._timetable, self._closing = Timetable(training.deadline), Closing(phase, self.assignments, now)
        if training.schedule != "sync" and not self._awaited:
            self._timetable = for_most(len(phase.cohort), training.deadline)
        self._lookout.looked(now, len(phase.cohort))
        for name in phase.cohort:
            self._give(name, "probe", Slot(), now)

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        self._settle_tasks()
        self.answers, self.unable = self._others.answers, self.unable | self._others.diverged
        self._timetable, self.state.state = None, "done"
