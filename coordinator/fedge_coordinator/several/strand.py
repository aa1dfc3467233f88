"""One model of a run with several: an ordinary run over its own devices, which opens a phase only when cleared to."""

from collections.abc import Mapping
from math import inf

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator.calibration import CalibratedRun
from fedge_coordinator.lineage import WORKING
from fedge_coordinator.records import Device, Phase, RunState
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.several.outfit import Outfit
from fedge_coordinator.several.pooling import Share
from fedge_core.learner import Learner
from fedge_core.messages import Hello
from fedge_core.plan import CALIBRATING
from fedge_core.tensors import Tensors

SHARE = "share"  # a blob: of the last phase that it closed
ABSENT = "none of its devices was there for some rounds, which the other models went through"

Place = tuple[float, int]  # of a phase, in the order of a run's


def place_of(phase: Phase) -> Place:
    return (inf, 0) if phase.kind in CALIBRATING else (phase.round, ("survey", "train", "score").index(phase.kind))


class Strand(CalibratedRun):
    def __init__(
        self, whole: RunState, state: RunState, blobs: dict[str, bytes], outfit: Outfit, learner: Learner, now: float
    ) -> None:
        """The serial of the `whole` run's phase is the highest that the fleet has used."""
        super().__init__(state, blobs, outfit.variants(state, blobs), learner, outfit.judge, state.phase.serial, now)
        self.blobs, self.cleared = blobs, False
        self.idle_since = inf  # when it was first cleared, and found nobody to ask
        self._whole = whole

    @property
    def place(self) -> Place:
        return (inf, 0) if self.state.state == "done" else place_of(self.state.phase)

    @property
    def model(self) -> Tensors:
        return self._lineage.model

    @property
    def share(self) -> Share | None:
        return msgpack.decode(self.blobs[SHARE], type=Share) if SHARE in self.blobs else None

    @property
    def is_open(self) -> bool:
        return self._timetable is not None

    @property
    def wake_at(self) -> float:
        if self.state.finished:
            return inf
        return super().wake_at if self.cleared or self._calibrating else self.assignments.next_due

    def is_busy(self, name: str) -> bool:
        """With a task, or with an update that is yet to count."""
        return name in self.assignments.held or name in self._updates.answers

    def clear(self) -> None:
        self.cleared = True
        self._lookout.look_at_once()

    def advance(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> Checkpoint | None:
        self.state.seconds, self._clock = self._whole.seconds, now
        if checkpoint := super().advance(now, devices, online):
            self.keep(checkpoint.blobs)
        return checkpoint

    def keep(self, blobs: Mapping[str, bytes | None]) -> None:
        for name, data in blobs.items():
            if data is None:
                self.blobs.pop(name, None)
            else:
                self.blobs[name] = data

    def sit_out(self) -> dict[str, None]:
        """Let its phase pass. Returns the blobs to delete."""
        state, self.cleared = self.state, False
        state.round, state.state, state.detail = state.phase.round, "running", ""
        if state.phase.kind == "train" and schedule.trainers(state) and ABSENT not in state.notes:
            state.notes += (ABSENT,)
        if upcoming := schedule.following(state.phase, state.job):
            state.phase = upcoming
            return {}
        state.state, state.calibration.problem = "done", "none of its training devices was there at the end"
        return dict.fromkeys(WORKING)

    def take(self, cohort: int | None, buffer: int | None) -> None:
        """Its part of the job's devices for each round."""
        training = replace(self.state.job.training, devices_per_round=cohort, buffer=buffer)
        self.state.job = replace(self.state.job, training=training)

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        if self.cleared or self._calibrating:
            self._serial = self._whole.phase.serial
            super()._open(now, devices, online)
            self._whole.phase.serial = self._serial
            self.idle_since = inf if self.is_open else min(self.idle_since, now)

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        place, ledger = self.place, self._ledger_of(self.state.phase.kind)
        if self.state.phase.kind == "score":  # it is for the whole run to miss held-out devices, and to fail for that
            absent = set(schedule.held_out(self.state.job, devices)) - ledger.answers.keys()
            devices = {name: device for name, device in devices.items() if name not in absent}
        super()._close(checkpoint, devices)
        self.cleared &= self.place == place
        if checkpoint.entries:
            checkpoint.blobs[SHARE] = msgpack.encode(Share.of(checkpoint.entries.pop(), ledger))
