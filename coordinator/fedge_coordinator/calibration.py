"""A run's last phases, in which the training devices calibrate int8 and score it.

calibrate, assess; and if int8 costs too much: rank, assess, assess, ...

The model is trained by then, and these phases leave it as it is. Whatever goes wrong in them, the run ends as done.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.programs.variants import Variants, only
from fedge_coordinator.records import Device, Phase, RunState
from fedge_coordinator.run import Checkpoint, Run
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.closing import Closing
from fedge_coordinator.scheduling.pacing import Slot, for_most
from fedge_coordinator.scheduling.selection import drawn
from fedge_core import tensors
from fedge_core.errors import printable
from fedge_core.learner import Learner
from fedge_core.messages import Failure, Hello, Result
from fedge_core.packing import compress
from fedge_core.plan import CALIBRATING, Calibrating, Plan, Program, Split, pack_program, unpack_program
from fedge_core.tensors import Tensors

log = logging.getLogger(__name__)

TEMPLATE, PROGRAM, GIVEN = "calibration/template", "calibration/program", "calibration/given"  # blobs
DEVICES = 200  # that are enough
FEWEST = 100  # validation samples, below which a point of accuracy is less than one of them


@dataclass(frozen=True)
class Finding:
    totals: Tensors
    devices: int
    given: Tensors  # for the next tasks, to be changed in place


# Takes note of a phase's sums, and names the next phase.
Judge = Callable[[RunState, Finding], Calibrating | None]


class CalibratedRun(Run):
    def __init__(
        self,
        state: RunState,
        blobs: dict[str, bytes],
        variants: Variants,
        learner: Learner,
        judge: Judge,
        serial: int,
        now: float,
    ) -> None:
        super().__init__(state, blobs, variants, learner, serial, now)
        self._judge, self._packed = judge, blobs.get(PROGRAM)
        self._tensors = tensors.load(blobs[GIVEN]) if GIVEN in blobs else {}
        self._gone: dict[str, str] = {}
        self._counted = state.bytes_up + state.bytes_down
        if self._calibrating:
            self._change_program()

    @property
    def _calibrating(self) -> bool:
        return self.state.phase.kind in CALIBRATING

    def heard(self, device: Device, hello: Hello) -> None:
        self._gone.pop(device.name, None)
        super().heard(device, hello)

    def lost(self, name: str, reason: str = "went offline") -> None:
        """Until one device has answered, the absent keep their places: it may be the coordinator that is cut off."""
        if not self._calibrating:
            super().lost(name, reason)
        elif self._others.answers:
            self._withdraw(name, reason)
        else:
            self._gone[name] = reason

    def accept(self, name: str, result: Result, uploads: bytes, now: float) -> None:
        super().accept(name, result, uploads, now)
        while self._gone and self._others.answers:
            self._withdraw(*self._gone.popitem())

    def fail(self, name: str, failure: Failure) -> None:
        if not self._calibrating or failure.trouble == "resting":
            super().fail(name, failure)
            return
        log.warning("%s is left out of the calibration: %s", name, reason := printable(failure.reason))
        self._withdraw(name, reason)

    def _finish(self, last: Ledger) -> None:
        state, calibration = self.state, self.state.calibration
        if not self._packed:
            super()._finish(last)
            return
        scored = [name for name in last.answers if state.job.trains(name, state.members[name].domain)]
        calibration.devices = tuple(sorted(drawn(state, scored, DEVICES)))
        calibration.over = "validation" if state.validation and state.validation.samples >= FEWEST else "all"
        log.info("calibrating for int8")
        state.phase, self._counted = Phase("calibrate", state.round), state.bytes_up + state.bytes_down
        self._change_program()

    def _change_program(self) -> None:
        assert self._packed
        self._variants = only(pack_program(_scoring_on(unpack_program(self._packed), self.state.calibration.over)))
        self._program = self._variants.main.program
        self._others = self._ledger()

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        state, phase = self.state, self.state.phase
        if not self._calibrating:
            super()._open(now, devices, online)
            return
        self._lookout.looked(now, len(devices))
        if not phase.cohort:
            self._serial = phase.serial = self._serial + 1
            phase.cohort = dict.fromkeys(state.calibration.devices, phase.kind)  # type: ignore[arg-type]
        able = [name for name in phase.cohort if not state.members[name].problem]
        state.state, state.detail, phase.deadline = "running", "", state.job.training.deadline
        self._given = compress(tensors.dump(self._tensors)) if self._tensors else b""
        self._timetable = for_most(len(able), phase.deadline)
        self._closing = Closing(phase, self.assignments, now)
        for name in able:
            self._give(name, phase.cohort[name], Slot(), now)
        if not able:
            self._give_up("no training device was there to calibrate it")

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        state, phase, ledger = self.state, self.state.phase, self._others
        if not self._calibrating:
            super()._close(checkpoint, devices)
            return
        self._settle_tasks()
        self._timetable, self._others, self._gone = None, self._ledger(), {}
        self._lookout.look_at_once()
        self._touched |= phase.cohort.keys()
        spent, self._counted = self._counted, state.bytes_up + state.bytes_down
        state.calibration.bytes += self._counted - spent
        if not ledger.answers:
            self._give_up(f"no device could calibrate it; {schedule.first(ledger.left_out)}")
            return
        state.calibration.devices = tuple(sorted(ledger.answers))
        state.taught |= {each for name in ledger.answers for each in (name, state.members[name].domain)}
        totals = ledger.totals(phase.cohort[state.calibration.devices[0]])
        try:
            upcoming, phase.cohort = self._judge(state, Finding(totals, len(ledger.answers), self._tensors)), {}
        except (ArithmeticError, ValueError) as error:
            self._give_up(f"the devices' sums make no sense ({error})")
            return
        checkpoint.blobs[GIVEN] = tensors.dump(self._tensors)
        if upcoming:
            state.phase = Phase(upcoming, state.round)
        else:
            super()._finish(ledger)

    def _give_up(self, why: str) -> None:
        self.state.calibration.problem = self.state.calibration.problem or why
        log.warning("the model is trained, but cannot be exported in int8: %s", self.state.calibration.problem)
        self.state.phase.cohort = {}
        super()._finish(self._others)


def _scoring_on(program: Program, split: Split) -> Program:
    plan = program.plans["assess"]
    stages = tuple(replace(stage, over=split) if stage.over == "validation" else stage for stage in plan.stages)
    uploads = tuple(replace(upload, over=split) if upload.over == "validation" else upload for upload in plan.uploads)
    return replace(program, plans=program.plans | {"assess": Plan(stages, uploads)})
