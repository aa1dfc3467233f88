"""A run under secure aggregation. Each phase takes the three steps of `fedge_core.masking`, and closes as usual.

Each step has a serial of its own, and is checkpointed before anyone is asked. So a coordinator that is killed asks the
same devices the same question, and never names two sets of inputs for one circle.
"""

import logging
from collections.abc import Mapping

from msgspec import Struct, msgpack
from msgspec.structs import replace

from fedge_coordinator import books, tasks
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.calibration import CalibratedRun, Judge
from fedge_coordinator.masking import rules
from fedge_coordinator.masking.census import TOO_CLOSE, Census
from fedge_coordinator.masking.circle import Abandoned, Circle, Record, drawn
from fedge_coordinator.masking.ledger import MaskedLedger
from fedge_coordinator.privacy import bounds
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.records import Device, RunState
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.closing import Closing
from fedge_coordinator.scheduling.pacing import Slot, Timetable
from fedge_core.errors import FedgeError, PeerError, printable
from fedge_core.learner import Learner
from fedge_core.masking import Step
from fedge_core.masking.contents import Contents, Sums
from fedge_core.messages import Failure, Hello, Part, Result, Task
from fedge_core.plan import PlanName

log = logging.getLogger(__name__)

BLOB, CENSUS = "masking/session", "masking/census"


class Session(Struct):
    """An open phase. A score has two circles: the training devices, and those that are held out."""

    first: int  # the serial of its first step, by which devices know their updates
    serial: int
    step: Step
    circles: dict[PlanName, Record]
    programs: dict[str, bytes]  # that each device ran
    left_out: dict[str, str]


class MaskedRun(CalibratedRun):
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
        super().__init__(state, blobs, variants, learner, judge, serial, now)
        self._session = msgpack.decode(blobs[BLOB], type=Session) if BLOB in blobs else None
        self._circles: dict[PlanName, Circle] = {}
        self._census = Census(state, blobs.get(CENSUS))
        self._changed, self._attempts, self._retry_at, self._why = False, 0, now, ""
        self._stalled = self._detail = ""  # whose shares it cannot go on without, and the detail that this stands for
        session, phase = self._session, state.phase
        stale = not session or not phase.cohort or session.serial != phase.serial
        # A backup's circle may since have been opened, over other inputs than would come now.
        if stale or (session and state.upset and session.step != "shares"):
            self._session, phase.cohort = None, {}

    def task(self, name: str, hello: Hello, now: float) -> tuple[Task | Part, list[bytes]] | None:
        session, assignment = self._session, self.assignments.held[name]
        if not session or not (circle := self._circles.get(assignment.plan)):
            return None
        terms, attached = circle.question(name)
        if session.step == "keys":
            if not (found := super().task(name, hello, now)) or isinstance(found[0], Part):
                return found
            assignment.task = replace(found[0], masking=terms)
            return assignment.task, found[1]
        assignment.attached = [attached]
        assignment.task = replace(
            tasks.bare(self.state, name, assignment, hello, session.programs[name]), masking=terms
        )
        return assignment.task, assignment.attached

    def limit(self, name: str) -> int:
        assignment = self.assignments.held.get(name)
        return self._circles[assignment.plan].limit if assignment and assignment.plan in self._circles else 0

    def accept(self, name: str, result: Result, uploads: bytes, now: float) -> None:
        session, assignment, usual = self._session, self.assignments.held[name], self.state.update_bytes
        assert session and assignment.task
        circle = self._circles[assignment.plan]
        try:
            circle.take(name, uploads)
        except PeerError as error:
            self.fail(name, Failure(result.serial, f"its answer was refused: {error}"))
            return
        if session.step == "keys":
            session.programs[name] = assignment.task.program
            super().accept(name, result, uploads, now)
            self.state.update_bytes = circle.limit if assignment.plan == "train" else usual
            return
        self.assignments.end(name)
        if circle.can_open:  # more shares would change nothing
            for other in self.assignments.held.keys() & circle.owing:
                self.assignments.end(other)

    def fail(self, name: str, failure: Failure) -> None:
        if not self._session or self._session.step == "keys" or failure.trouble == "resting":
            super().fail(name, failure)
            return
        log.warning("%s is left out of this sum: %s", name, reason := printable(failure.reason))
        self._withdraw(name, reason)

    def advance(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> Checkpoint | None:
        self.state.detail = self._detail if self._stalled else self.state.detail
        checkpoint = super().advance(now, devices, online)
        if self._stalled and not self.state.finished:
            self._detail, self.state.detail = self.state.detail, self._stalled
        if self._changed or (checkpoint and self.state.finished):
            checkpoint, session = checkpoint or Checkpoint(self.state), None if self.state.finished else self._session
            checkpoint.blobs[BLOB], self._changed = msgpack.encode(session) if session else None, False
            checkpoint.blobs[CENSUS] = self._census.dump()
        return checkpoint

    def _ledger(self) -> Ledger:
        return MaskedLedger(self.state, self._program, self._lineage.model, self._learner)

    @property
    def _open_ledger(self) -> MaskedLedger:
        ledger = self._ledger_of(self.state.phase.kind)
        assert isinstance(ledger, MaskedLedger)
        return ledger

    def _contents(self, plan: PlanName, size: int) -> Contents:
        round = self.state.phase.round
        bound = bounds.of_round(self.state, self._learner, round) if plan == "train" else None
        return Contents(self._program, plan, size, round, bound)

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        state = self.state
        if not self._session and not self._calibrating:
            pausing = f"{rules.title(state)} was abandoned, and will be tried again: {self._why}"
            if obstacle := pausing if now < self._retry_at else rules.obstacle(state, devices):
                self._lookout.looked(now, len(devices))
                state.state, state.detail = "waiting", obstacle
                return
        if not self._session or self._session.step == "keys":
            super()._open(now, devices, online)
            if not self._timetable or state.finished:
                return
        if not (session := self._session) or session.serial != state.phase.serial:
            session = self._session = self._gathered(devices)
        self._circles = {
            plan: Circle(record, self._contents(plan, len(record.names)).sections)
            for plan, record in session.circles.items()
        }
        if session.step != "keys":
            self._open_ledger.left_out, state.state, state.detail = session.left_out, "running", ""
            self._ask(now)
            return
        members = {name for circle in self._circles.values() for name in circle.members}
        for name in sorted(self.assignments.held.keys() - members):
            self._withdraw(name, self._why if devices[name].key else "it has not joined")

    def _gathered(self, devices: Mapping[str, Device]) -> Session:
        phase, crowd, circles = self.state.phase, self.state.job.privacy.min_crowd, {}
        for plan in sorted(set(phase.cohort.values())):
            asked = [name for name in sorted(self.assignments.live) if phase.cohort[name] == plan and devices[name].key]
            kept = self._census.thinned(self._program, plan, asked)
            keys = {name: key for name in kept if (key := devices[name].key)}
            self._why = TOO_CLOSE if len(kept) < len(asked) else self._why
            rules.require_size(len(keys))
            if len(keys) >= crowd:
                circles[plan] = drawn(keys, crowd)
            elif len(kept) == len(asked):
                self._why = f"only {len(keys)} devices could take part, and a masked sum needs {crowd}"
        self._changed = True
        return Session(phase.serial, phase.serial, "keys", circles, {}, {})

    def _ask(self, now: float) -> None:
        """Those who owe an answer to the second step or the third."""
        self._timetable = Timetable(self.state.job.training.deadline)
        self._closing, ledger = Closing(self.state.phase, self.assignments, now), self._open_ledger
        for plan, circle in self._circles.items():
            for name in circle.owing:
                self._give(name, plan, Slot(), now)
                if problem := self.state.members[name].problem:
                    self._withdraw(name, problem)
        # A step is over at its deadline only if each plan has had some answer.
        assert self._session
        ledger.settle(self._session.first, {}, {plan: circle.members for plan, circle in self._circles.items()})

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        state, session, ledger = self.state, self._session, self._open_ledger
        assert session
        silent, self._stalled = set(self.assignments.live), ""
        self._settle_tasks()
        if session.step == "shares" and rules.cannot_go_without(state) and self._waits_on(silent):
            return
        sums: dict[PlanName, Sums] = {}
        stayed = tuple(name for circle in self._circles.values() for name in circle.answered)
        for plan, circle in list(self._circles.items()):
            try:
                if session.step == "shares":
                    sums[plan] = self._opened(plan, circle)
                else:
                    self._go_on(plan, circle)
            except Abandoned as why:
                self._abandon(plan, str(why))
        self._changed = True
        if self._circles and session.step != "shares":
            self._serial = state.phase.serial = session.serial = self._serial + 1
            session.step, session.left_out = "input" if session.step == "keys" else "shares", ledger.left_out
            self._ask(self._clock)
            return

        ledger.settle(session.first, sums, {plan: self._circles[plan].members for plan in sums})
        self._session, self._circles = None, {}
        if self._calibrating and session.step != "shares" and len(stayed) >= state.job.privacy.min_crowd:
            state.calibration.devices, state.phase.cohort = stayed, {}  # it is tried again, with those
            self._timetable, self._others = None, self._ledger()
            self._lookout.look_at_once()
            return
        if sums or self._calibrating or state.phase.kind == "score":
            self._attempts = 0
            super()._close(checkpoint, devices)
            return
        super()._close(checkpoint, devices)
        if session.step == "shares":
            self._go_without(checkpoint, ledger, devices)
        else:
            self._attempts += 1
            self._retry_at = self._clock + rules.pause(state, self._attempts, self._why)

    def _waits_on(self, silent: set[str]) -> bool:
        """For a sum that could still be opened, however long that takes."""
        [circle] = self._circles.values()
        if circle.can_open or not circle.could_open(silent.union(circle.answered)):
            return False
        self._stalled, self._changed = rules.waiting_for_shares(sorted(silent)), True
        log.warning(self._stalled)
        self._ask(self._clock)
        return True

    def _opened(self, plan: PlanName, circle: Circle) -> Sums:
        sums = self._contents(plan, circle.size).decode(circle.open(), self._lineage.model)
        if not all(0 <= count <= len(circle.members) for count in sums.devices.values()):
            raise Abandoned("the masks did not cancel: some device does not keep to the protocol")
        return sums

    def _go_on(self, plan: PlanName, circle: Circle) -> None:
        if not self._census.allows(self._program, plan, circle.answered):
            raise Abandoned(TOO_CLOSE)
        circle.go_on()
        if circle.record.step == "shares":
            self._census.note(self._program, plan, circle.members)

    def _abandon(self, plan: PlanName, why: str) -> None:
        assert self._session
        ledger, circle = self._open_ledger, self._circles.pop(plan)
        del self._session.circles[plan]
        reasons = {name: ledger.left_out[name] for name in circle.record.names if name in ledger.left_out}
        self._why = f"{why}; {schedule.first(reasons)}" if reasons else why
        log.warning("%s is abandoned, with nothing revealed: %s", rules.title(self.state), self._why)
        ledger.left_out |= dict.fromkeys(circle.record.names, why) | reasons
        # A few that blew up are no sign that the model has. The next attempt does without them.
        if 2 * len(ledger.diverged) <= circle.size:
            self.state.vigil.blown |= ledger.diverged.keys()
            ledger.diverged = {}

    def _go_without(self, checkpoint: Checkpoint, ledger: Ledger, devices: Mapping[str, Device]) -> None:
        """Late shares could still open the sum, so a second one of the same inputs would give the difference away."""
        state = self.state
        upcoming = schedule.following(state.phase, state.job)
        nothing = schedule.is_final_round(state) and not any(member.updates for member in state.members.values())
        if rules.cannot_go_without(state) or nothing or not upcoming:
            raise FedgeError(f"{rules.title(state)} was abandoned, and is not safe to repeat in this run; {self._why}")
        checkpoint.entries.append(books.record(state, ledger, devices))
        state.round, state.phase, self._updates = state.phase.round, upcoming, self._ledger()
