"""One run, phase by phase. It sees devices' names and messages, but no frames, no disk and no clock of its own.

A phase opens by choosing a cohort, and that choice is checkpointed before anyone is asked. It closes as its timetable
says. Answers are not checkpointed: after a restart the same devices are asked again, and send the same bytes. A device
gets no new task until its update is checkpointed, since that task tells it whether the update counted.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from msgspec.structs import replace as changed

from fedge_coordinator import books, divergence, forgetting, tasks
from fedge_coordinator.aggregation.aggregate import BlewUp
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.delivery import Delivery
from fedge_coordinator.lineage import WORKING, Blobs, Diverged, Lineage
from fedge_coordinator.privacy import bounds, budget, consent, noising
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.records import Device, Entry, Member, RunState
from fedge_coordinator.scheduling import pacing, schedule
from fedge_coordinator.scheduling.assignments import Assignment, Assignments
from fedge_coordinator.scheduling.closing import Closing
from fedge_coordinator.scheduling.lookout import Lookout
from fedge_coordinator.scheduling.pacing import Slot, Timetable
from fedge_coordinator.scheduling.planner import Agenda, Planner
from fedge_core.errors import FedgeError, PeerError, listed, printable
from fedge_core.learner import Learner, Proposal, Tally
from fedge_core.messages import Failure, Hello, Part, Patches, Result, Task, Trouble
from fedge_core.plan import PlanName

log = logging.getLogger(__name__)

MISSED = "missed the deadline"


@dataclass
class Checkpoint:
    """To be stored in one transaction, before any frame that follows it is sent."""

    state: RunState
    blobs: Blobs = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    members: set[str] = field(default_factory=set)  # whose records have changed


class Run:
    def __init__(
        self, state: RunState, blobs: dict[str, bytes], variants: Variants, learner: Learner, serial: int, now: float
    ) -> None:
        """`serial` is the highest that the fleet has used."""
        self.state = state
        self.assignments = Assignments()
        self._learner, self._variants, self._program = learner, variants, variants.main.program
        self._lineage = Lineage(state, self._program, blobs)
        self._delivery = Delivery(self._program.backbone, blobs)
        self._serial, self._given = serial, b""
        self._updates, self._others = self._ledger(), self._ledger()  # late updates may come while a model is scored
        self._timetable: Timetable | None = None  # of the open phase
        self._reserve: dict[str, Slot] = {}
        self.head_starts: list[tuple[str, Patches, list[bytes]]] = []  # to be sent
        self._touched: set[str] = set()
        self._unfitted: set[str] = set()  # whose tasks wait for their variants
        self._clock, self._closing = now, Closing(state.phase, self.assignments, now)
        self._lookout = Lookout()
        if state.phase.serial != serial:
            state.phase.cohort = {}

    def heard(self, device: Device, hello: Hello) -> None:
        state, name, labelled = self.state, device.name, hello.condition.counts.get("labelled")
        if not (member := state.members.get(name)):
            member = state.members[name] = Member(device.domain, away=True, turn=state.turn, entered=state.fair_share)
            if not state.started:
                self._lookout.wait_afresh()
        forgetting.note_board(state, member, device)
        resting, self._lookout.news = printable(hello.condition.resting), True
        if (member.boot, member.labelled, member.domain, member.away) != (hello.boot, labelled, device.domain, False):
            if (member.boot, member.labelled) != (hello.boot, labelled):
                member.problem, member.setbacks = "", 0
            member.boot, member.labelled, member.domain, member.away = hello.boot, labelled, device.domain, False
            self._touched.add(name)
        if not budget.heard(state, name, hello.charge):
            self._withdraw(name, budget.SPENT)
        if device.domain in state.job.evaluation.holdout and name in state.taught:
            self.expel(name, "it cannot be held out, because its data has shaped this model")
        elif resting and not hello.working:
            self.lost(name, resting)
            member.away = True

    def lost(self, name: str, reason: str = "went offline") -> None:
        """A device fell silent or said goodbye. `sync` still holds its place until the deadline."""
        state = self.state
        if assignment := self.assignments.held.get(name):
            assignment.sent = None
        if name not in state.members or (state.started and state.job.training.schedule == "sync"):
            return
        if not state.members[name].away:
            state.members[name].away = self._lookout.news = True
            self._touched.add(name)
        if name in self.assignments.live and not (schedule.is_last(state) and state.phase.cohort.get(name) == "test"):
            self._leave_out(name, reason)

    def expel(self, name: str, reason: str = "revoked") -> None:
        if member := self.state.members.get(name):
            member.problem = reason
            self._touched.add(name)
        self._withdraw(name, reason)

    def task(self, name: str, hello: Hello, now: float) -> tuple[Task | Part, list[bytes]] | None:
        """A device's task, with whatever its hello says that it lacks. None if the task is no longer worth sending."""
        state, assignment, member = self.state, self.assignments.held[name], self.state.members[name]
        part = self._delivery.next_for(hello)
        if assignment.serial != state.phase.serial and not part:
            wanted = name in self.assignments.live or assignment.is_under_way(state.job.training.deadline, now)
            if again := assignment.again(hello, wanted):
                return again
            self._withdraw(name, "had no variant yet" if name in self._unfitted else member.lapse or "lost its task")
            return None
        condition, trains = hello.condition, member.domain not in state.job.evaluation.holdout
        try:
            variant = self._variants.fitting(
                condition.memory, member.setbacks, trains, condition.engine, condition.cores
            )
        except FedgeError as error:
            self.fail(name, Failure(assignment.serial, str(error)))
            return None
        if not variant:
            self._unfitted.add(name)
            return None
        if member.variant != variant.change and not self._program.calibrates:
            member.variant, member.speed = variant.change, None
        base, patches = self._lineage.catch_up(hello.model)
        if not assignment.task:
            assignment.sent = now
        assignment.variant, assignment.task = variant, None if part else assignment.task
        program = b"" if hello.program == variant.digest else variant.packed
        assignment.attached = part[1] if part else [program, *patches]
        if (left := hello.condition.bytes_left) is not None and (size := sum(map(len, assignment.attached))) > left:
            self._withdraw(name, f"its task takes {size} bytes, and it has {left} left for today")
            member.away = True
            return None
        if part:
            return part
        task = tasks.full(state, name, assignment, hello, variant.digest, self._learner)
        assignment.task = changed(task, base=base, given=self._given)
        return assignment.task, assignment.attached

    def expected(self, name: str, serial: int) -> Task | None:
        """The task that a device's answer with this serial would be to."""
        assignment = self.assignments.held.get(name)
        return assignment.task if assignment and assignment.serial == serial else None

    def limit(self, name: str) -> int:
        """The most bytes that a device may send now."""
        assignment = self.assignments.held.get(name)
        return self._ledger_of(assignment.plan).aggregate(assignment.plan).limit if assignment else 0

    def transit(self, name: str) -> float:
        """The seconds that a device's task and its answer should take on its link."""
        member, assignment = self.state.members.get(name), self.assignments.held[name]
        size = sum(map(len, assignment.attached)) + self.state.update_bytes
        return member.link.transit(size) if member and member.link else inf

    def accept(self, name: str, result: Result, uploads: bytes, now: float) -> None:
        state, assignment, member = self.state, self.assignments.held[name], self.state.members[name]
        if assignment.void:
            self.assignments.end(name)
            return
        try:
            (ledger := self._ledger_of(assignment.plan)).add(name, assignment, result, uploads)
        except PeerError as error:
            trouble: Trouble = "diverged" if isinstance(error, BlewUp) else "error"
            self.fail(name, Failure(result.serial, f"its update was refused: {error}", trouble))
            return
        ledger.timings[name] = books.note_pace(state, name, assignment, result, len(uploads), now, self._clock)
        member.lapse, member.devices = "", result.devices
        self._delivery.settled.add(name)
        self._touched.add(name)
        self.assignments.end(name)
        self._call_up(now)

    def fail(self, name: str, failure: Failure) -> None:
        member, assignment, reason = self.state.members[name], self.assignments.held[name], printable(failure.reason)
        self._touched.add(name)
        if failure.trouble == "resting":
            self.lost(name, reason)
        elif failure.trouble == "memory":
            member.setbacks += 1
            self._withdraw(name, reason)
            if assignment.serial == self.state.phase.serial:  # it tries again at once, with less
                assignment.task = None
                self.assignments.give(name, assignment)
        else:
            if failure.trouble == "error":
                member.problem = reason
            else:
                self._ledger_of(assignment.plan).diverged[name] = reason
            if not member.lapse.endswith(reason):
                log.warning("%s is left out of this %s: %s", name, "run" if member.problem else "round", reason)
            self._withdraw(name, reason)

    @property
    def wake_at(self) -> float:
        """Before this time, and with no news, `advance` does nothing."""
        if not self._timetable:
            return min(self.assignments.next_due, self._lookout.next_look)
        times = *self._closing.times(self._timetable), self._next_notice
        return min(self.assignments.next_due, *(time for time in times if time > self._clock), inf)

    def advance(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> Checkpoint | None:
        """Close the open phase if it is over, and open the next if it can start. None if nothing changed."""
        state = self.state
        if state.started:
            state.seconds += now - self._clock
        self._clock = now
        before = state.state, state.detail, state.phase.serial
        if self._variants.arrived():
            for waiting in sorted(self._unfitted & self.assignments.live):
                self.assignments.give(waiting, self.assignments.held[waiting])
            self._unfitted.clear()
        checkpoint = Checkpoint(state, dict(self._variants.unsaved()))
        while name := self.assignments.overdue(now):
            self._miss(name)
            self._call_up(now)
        try:
            settling = self._delivery.is_settling
            answers, coming = self._ledger_of(state.phase.kind).answers, partial(schedule.will_answer, state, online)
            if self._timetable and self._closing.is_over(self._timetable, answers, coming, settling, now):
                self._close(checkpoint, devices)
            if not self._timetable and not state.finished and now >= self._lookout.next_look:
                self._open(now, devices, online)
        except FedgeError as error:
            state.state, state.detail, state.phase.cohort = "failed", str(error), {}
            if isinstance(error, Diverged):
                checkpoint.blobs |= self._lineage.go_back()
                state.detail = divergence.go_back(state, error)
        if self._timetable and not state.finished and now >= self._next_notice:
            self._lookout.looked(now, len(devices))
            state.detail = schedule.absences(self.assignments.awaited, online)
            if small := listed(sorted(self._unfitted & self.assignments.awaited)):
                state.detail = f"compiling a variant that fits {small}"
        if not (checkpoint.entries or checkpoint.blobs or before != (state.state, state.detail, state.phase.serial)):
            return None
        checkpoint.members, self._touched = self._touched & state.members.keys(), set()
        return checkpoint

    @property
    def _next_notice(self) -> float:
        return self._lookout.next_notice(named=bool(self.state.detail))

    def _ledger(self) -> Ledger:
        return Ledger(self.state, self._program, self._lineage.model, self._learner)

    def _ledger_of(self, plan: str) -> Ledger:
        return self._updates if plan == "train" else self._others

    def _leave_out(self, name: str, reason: str) -> None:
        assignment = self.assignments.held[name]
        self.assignments.give_up_on(name)
        self._ledger_of(assignment.plan).left_out[name] = reason
        if member := self.state.members.get(name):
            member.lapse = f"round {assignment.round}: {reason}"
            self._touched.add(name)

    def _withdraw(self, name: str, reason: str) -> None:
        if name in self.assignments.live:
            self._leave_out(name, reason)
        if name in self.assignments.held:
            self.assignments.end(name)

    def _miss(self, name: str) -> None:
        log.warning("%s missed the deadline of round %d", name, self.assignments.held[name].round)
        self._leave_out(name, MISSED)
        if name in self.state.members:
            self.state.members[name].away = True

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        budget.review(self.state)
        state, phase, held, live = self.state, self.state.phase, self.assignments.held, self.assignments.live
        self._lookout.looked(now, len(devices))
        self.assignments.expire(state.job.training.deadline, now)
        if state.round < state.job.training.rounds:  # a method that raises does so here, where that fails only the run
            self._learner.hyper(state.round + 1)
            self._updates.weigh(self._lineage.memory)
        able = schedule.trainers(state)
        fleet = sorted(name for name in able if name in live or not (state.members[name].away or name in held))
        free = [name for name in divergence.to_ask(state, fleet) if not (name in held or name in self._updates.answers)]
        planner, reserve = Planner(state, self._lineage, online, self.assignments), list[str]()
        if not phase.cohort:  # or else it was open when the coordinator stopped
            obstacle, patience = schedule.obstacle(state, devices, online, held.keys() - live)
            if obstacle and self._lookout.waited(now) < patience:
                state.state, state.detail = "waiting", obstacle
                return
            if phase.kind == "train":
                chosen, reserve = planner.choose(budget.affording(state, free))
                phase.cohort = dict.fromkeys(chosen, "train")
            else:
                phase.cohort = schedule.respondents(state, devices, free, held)
            if not phase.cohort and not (phase.kind != "survey" and (live or self._updates.answers)):
                state.state, state.detail = "waiting", schedule.why_nobody(state)
                return
            if phase.kind == "survey" or (phase.kind == "train" and not obstacle):  # one absence costs one pause
                self._lookout.wait_afresh()
            self._serial = phase.serial = self._serial + 1
            self._touched |= budget.charge(state, self._program)

        agenda = Agenda(Timetable(state.job.training.deadline), dict.fromkeys(phase.cohort, Slot()))
        if phase.kind == "train":
            agenda = planner.agenda(list(phase.cohort), fleet, now)
            self.head_starts = [*planner.head_starts([name for name in free if name not in phase.cohort], fleet)]
        self._timetable, self._closing = agenda.timetable, Closing(phase, self.assignments, now)
        self._reserve = {name: planner.full_slot(name) for name in reversed(reserve)}
        state.state, state.detail, phase.deadline = "running", "", agenda.timetable.deadline
        for name, slot in agenda.slots.items():
            self._give(name, phase.cohort[name], slot, now)
        for name in phase.cohort:
            if name in devices and devices[name].revoked:
                self.expel(name)

    def _give(self, name: str, plan: PlanName, slot: Slot, now: float) -> None:
        phase, due = self.state.phase, now + pacing.overdue_after(slot.seconds or inf)
        self.assignments.give(name, Assignment(phase.serial, phase.round, plan, self._lineage.model, slot, now, due))

    def _call_up(self, now: float) -> None:
        while self._reserve:
            name, slot = self._reserve.popitem()
            if not (member := self.state.members[name]).away and not member.problem:
                self.state.phase.cohort[name] = "train"
                self._give(name, "train", slot, now)
                return

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        state, phase, ledger = self.state, self.state.phase, self._ledger_of(self.state.phase.kind)
        self._settle_tasks()
        self._timetable, self._reserve, self._others = None, {}, self._ledger()
        self._lookout.look_at_once()
        divergence.review(state, ledger, devices)
        if not ledger.answers and phase.kind != "score":
            # Devices that left, or that cannot do the work, make way for others.
            phase.cohort, ledger.diverged = {}, {}
            return

        trainers = len(schedule.trainers(state))
        each = {name: answer.own for name, answer in ledger.answers.items() if answer.own}
        if phase.kind == "score":
            proposal = Proposal(remarks=self._learner.compare(each))
        else:
            lineage, uploads = self._lineage, self._program.plans[phase.kind].uploads
            fleet = sum(state.members[name].devices for name in schedule.trainers(state))
            totals, domains = ledger.totals(phase.kind), ledger.by_domain()
            tally = Tally(totals, uploads, lineage.model, lineage.memory, fleet, each, ledger.lag, phase.round, domains)
            tally = noising.released(state, replace(tally, upset=state.upset), len(ledger.answers), self._learner)
            proposal = self._learner.propose(phase.kind, tally)
            checkpoint.blobs |= lineage.advance(proposal)
            bounds.adapt(state, tally.totals, len(ledger.answers))
            self._updates, self._others = self._ledger(), self._ledger()
        books.take_note(state, proposal)
        books.credit(state, ledger, trainers)
        consent.review(state, self._program)
        if phase.kind == "train":
            books.note_coverage(state, self._variants)
            self._touched |= forgetting.settle(state, proposal.forget, self.assignments)
        self._touched |= phase.cohort.keys() | ledger.answers.keys()
        entry = books.record(state, ledger, devices)
        checkpoint.entries.append(noising.scored(state, entry, ledger, self._learner, self._lineage.model))
        phase.cohort = {}
        if upcoming := phase if proposal.again else schedule.following(phase, state.job):
            state.phase = upcoming
        else:
            books.require_holdout(state, ledger)
            consent.require_some(state)
            checkpoint.blobs |= dict.fromkeys(WORKING)
            self._finish(ledger)

    def _finish(self, last: Ledger) -> None:
        self.state.state, self.state.detail = "done", ""

    def _settle_tasks(self) -> None:
        self._closing.settle(self.state, self._clock, self._miss)
        self._ledger_of(self.state.phase.kind).close()
