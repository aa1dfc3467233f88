"""A run as a gateway's devices see it. Each task from upstream opens a phase, whose sums go up and not into the model.

Within a phase it is a `Run` like any other: it paces its devices, gives up on silent ones, and refuses bad updates. A
slow device keeps its task from one phase to the next, and its update goes up with a later round's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat

from msgspec.structs import replace

from fedge_coordinator import books
from fedge_coordinator.aggregation.ledger import Answer, Ledger
from fedge_coordinator.lineage import MAX_PATCHES, Lineage, patch_name
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.records import Device, Phase, PhaseKind, RunState, Score
from fedge_coordinator.run import Checkpoint, Run
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.pacing import Timetable
from fedge_coordinator.scheduling.planner import Agenda
from fedge_core.errors import PeerError
from fedge_core.job import Data
from fedge_core.learner import Proposal, Tally
from fedge_core.messages import Hello, Result, Task
from fedge_core.plan import CALIBRATING, PlanName, Program
from fedge_core.tensors import Tensors
from fedge_gateway.allowance import site_job, within
from fedge_learning import odd_units

KINDS: dict[PlanName, PhaseKind] = {"survey": "survey", "train": "train", "validate": "score", "test": "score"}
KINDS |= {"probe": "score"}
KINDS |= {plan: plan for plan in CALIBRATING}
AT_ONCE = Timetable(1e-3)


@dataclass(frozen=True)
class Errand:
    """A task from upstream, with what it takes to pass it on."""

    task: Task
    patches: list[bytes]
    model: bytes  # its content
    counted: Mapping[str, tuple[int, int]]  # of each device's updates that counted upstream: the last, and how many
    began: float


@dataclass(frozen=True)
class Report:
    """How an errand's phase ended."""

    errand: Errand
    program: Program
    model: Tensors
    ledger: Ledger
    state: RunState


class _Told:
    """The `Learner` of a run that is decided elsewhere: all that it knows is what came with the tasks."""

    weighs = False  # a site is within one domain

    def __init__(self, data: Data) -> None:
        self._data = data
        self.hypers: dict[int, dict[str, float]] = {}

    def hyper(self, round: int) -> dict[str, float]:
        return self.hypers.get(round, {})

    def weigh(self, memory: Tensors, samples: Mapping[str, float]) -> Mapping[str, float]:
        return samples

    def propose(self, plan: PlanName, tally: Tally) -> Proposal:
        return Proposal()

    def compare(self, each: Mapping[str, Tensors]) -> dict[str, tuple[str, ...]]:
        return odd_units.compare(self._data, each)[0]

    def metrics(self, totals: Tensors) -> dict[str, float]:
        return {}

    def verdict(self, model: Tensors, totals: Tensors) -> dict[str, float]:
        return {}


class _Tray(Ledger):
    """Holds updates that come between rounds. How late they are is not known until the site is next asked to train."""

    def __init__(self, state: RunState, program: Program, model: Tensors, learner: _Told) -> None:
        super().__init__(state, program, model, learner)
        self.held: dict[str, tuple[Assignment, Result, bytes]] = {}

    def add(self, name: str, assignment: Assignment, result: Result, uploads: bytes) -> None:
        self.held[name] = assignment, result, uploads
        self.answers[name] = Answer(assignment.serial, result, 0, 0.0, {})


class Relay(Run):
    def __init__(
        self, state: RunState, variants: Variants, serial: int, errand: Errand, parts: dict[str, bytes]
    ) -> None:
        """`errand` is the first, which has yet to be begun. `parts` are the blobs of its backbone."""
        task = errand.task
        if (state.phase.kind, state.phase.round, state.model) != (KINDS[task.plan], task.round, task.model):
            state.phase.cohort = {}
        state.job, state.model, state.chain = site_job(variants.main.program.job), task.model, []
        for member in state.members.values():
            member.problem, member.setbacks = "", 0
        self._told = _Told(state.job.data)
        super().__init__(state, parts | {"model": errand.model}, variants, self._told, serial, errand.began)
        self.variant = variants.main
        self.report: Report | None = None  # for the caller to take
        self._errand: Errand | None = None
        self._tip: bytes | None = None  # the model that the trail leads to
        self._trail: list[tuple[bytes | None, bytes]] = []  # patches, each with the model that it applies to
        self._updates = self._tray = self._empty_tray()

    def begin(self, errand: Errand) -> None:
        state, task, self._errand = self.state, errand.task, errand
        self._given = task.given
        self._follow(errand)
        for name, member in state.members.items():
            member.counted, member.updates = errand.counted.get(name, (0, 0))
        if not state.phase.cohort:  # or else it was open when the gateway stopped, and its devices have their answers
            state.phase = Phase(KINDS[task.plan], task.round)
        state.state, state.round = "running", task.round - (task.plan == "train")
        self._others = self._ledger()
        self._lookout.look_at_once()
        self._lookout.wait_afresh()
        if task.plan == "train":
            self._told.hypers[task.round], self._updates = task.hyper, self._ledger()
            self._updates.left_out = self._tray.left_out
            for name, answer in self._tray.held.items():
                try:
                    self._updates.add(name, *answer)
                except PeerError as error:
                    state.members[name].lapse = self._updates.left_out[name] = f"its update was refused: {error}"

    def abandon(self) -> None:
        """Upstream no longer wants the errand's answer."""
        for name, assignment in list(self.assignments.held.items()):
            if assignment.serial == self.state.phase.serial:
                self.assignments.end(name)
        self._stand_by()

    def _follow(self, errand: Errand) -> None:
        """Devices get the patches that the gateway got. It never offered them the models in between."""
        state, task = self.state, errand.task
        if task.model != self._tip:
            trail = self._trail if task.base and task.base == self._tip else []
            trail += zip(chain([task.base], repeat(b"")), errand.patches, strict=False)
            while trail[1:] and (len(trail) > MAX_PATCHES or sum(len(patch) for _, patch in trail) > len(errand.model)):
                del trail[0]
            self._tip, self._trail = task.model, trail
            state.model, state.chain = task.model, [base for base, _ in trail]
            patches = {patch_name(number): patch for number, (_, patch) in enumerate(trail)}
            self._lineage = Lineage(state, self._program, patches | {"model": errand.model})

    def _open(self, now: float, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        state, phase, held = self.state, self.state.phase, self.assignments.held
        self._lookout.looked(now, len(devices))
        if not (errand := self._errand):
            return
        job, plan, spent = state.job, errand.task.plan, now - errand.began
        if plan == "test":
            domains = tuple(device.domain for device in devices.values())
            state.job = replace(job, evaluation=replace(job.evaluation, holdout=domains))
        # A run waits for its devices before its survey. Later, it is for the coordinator to decide on a pause.
        if not (patient := plan == "survey" and spent < job.training.deadline / 2):
            self._lookout.wait_no_more()
        if able := any(not member.problem and not member.away for member in state.members.values()):
            super()._open(now, devices, online)
        if not self._timetable:
            if not (patient and able):
                self._hand_in()
            return

        slots = {name: held[name].slot for name in phase.cohort if name in held}
        agenda = within(Agenda(self._timetable, slots), errand.task.allowance, state, spent)
        for name, slot in agenda.slots.items():
            self._give(name, plan, slot, now)
        awaited = self.assignments.live if plan == "train" else self.assignments.awaited
        self._timetable, phase.deadline = agenda.timetable if awaited else AT_ONCE, agenda.timetable.deadline

    def _close(self, checkpoint: Checkpoint, devices: Mapping[str, Device]) -> None:
        state, ledger = self.state, self._ledger_of(self.state.phase.kind)
        self._settle_tasks()
        if answered := bool(ledger.answers):
            each = {name: answer.own for name, answer in ledger.answers.items()}
            books.take_note(state, Proposal(remarks=self._told.compare(each)))
            books.credit(state, ledger, len(schedule.trainers(state)))
            checkpoint.entries.append(books.record(state, ledger, devices))
            if state.holdout:  # only the coordinator can make metrics of the sums
                state.holdout = Score(state.holdout.round, {}, 0, missing=state.holdout.missing)
        self._touched |= state.phase.cohort.keys() | ledger.answers.keys()
        self._hand_in()
        if answered and schedule.is_last(state):
            for name in sorted(self.assignments.live):
                self._miss(name)
            state.state, state.detail = "done", ""

    def _hand_in(self) -> None:
        assert self._errand
        ledger = self._ledger_of(self.state.phase.kind)
        self.report = Report(self._errand, self._program, self._lineage.model, ledger, self.state)
        self._stand_by()

    def _stand_by(self) -> None:
        state = self.state
        if state.phase.kind == "train":
            self._updates = self._tray = self._empty_tray()
        self._errand, self._timetable, self._others, state.phase.cohort = None, None, self._ledger(), {}
        state.state, state.detail = "waiting", "waiting for the coordinator's next task"

    def _empty_tray(self) -> _Tray:
        return _Tray(self.state, self._program, self._lineage.model, self._told)
