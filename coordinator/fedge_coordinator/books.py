"""Writes a finished phase into the run's records: each device's credit, and the entry in its history."""

import logging
from collections.abc import Mapping

from fedge_coordinator.aggregation.ledger import Ledger, freshness
from fedge_coordinator.privacy import consent
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.records import Device, Entry, Member, RunState, Timing
from fedge_coordinator.scheduling import schedule, timings
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.pace import learn_link, learn_speed
from fedge_coordinator.scheduling.planner import HEADERS
from fedge_coordinator.scheduling.selection import take_turns
from fedge_core.errors import FedgeError, listed, printable
from fedge_core.learner import Proposal
from fedge_core.messages import Result
from fedge_core.plan import CALIBRATING

log = logging.getLogger(__name__)

PARTIAL = (
    "no device has had the memory to train the whole model, so some of it keeps its starting values; "
    "a smaller model may score better"
)


def take_note(state: RunState, proposal: Proposal) -> None:
    if proposal.classes is not None:
        _note_classes(state, proposal.classes)
    state.notes += proposal.notes
    for note in proposal.notes:
        log.warning(note)
    for name, remarks in proposal.remarks.items():
        if bool(remarks) != bool(state.members[name].remarks):  # the first finding is the most exact
            state.members[name].remarks = remarks
            for remark in remarks:
                log.warning("%s: %s", name, remark)


def _note_classes(state: RunState, met: frozenset[str]) -> None:
    """Validation could not show that a class with no samples has been lost, and neither could a canary."""
    if state.job.replays and state.job.training.rounds and (lacking := sorted(state.known - met)):
        raise FedgeError(
            f"the model would forget {listed(lacking)}, of which no training device has or remembers a sample; "
            "put some back, or take them out of data.classes. Boards remember under `fedge agent --remember 4MB`"
        )
    state.known |= met


def note_pace(
    state: RunState, name: str, assignment: Assignment, result: Result, size: int, now: float, clock: float
) -> Timing:
    """`size` is that of the result's uploads, and `clock` is when the run's seconds were last counted."""
    member = state.members[name]
    if assignment.sent is not None:
        both_ways = HEADERS + sum(map(len, assignment.attached)) + size
        member.link = learn_link(member.link, now - assignment.sent - result.effort.total / 1000, both_ways)
    if result.effort.steps:
        member.speed = learn_speed(member.speed, result.effort)
    if assignment.plan == "train" and not assignment.slot.allowance.size:
        state.update_bytes += (size - state.update_bytes) * (0.1 if state.update_bytes else 1)
    return timings.timing(name, assignment, result.effort, size, now, clock - state.seconds)


def require_holdout(state: RunState, last: Ledger) -> None:
    if state.holdout and not state.holdout.metrics:
        reasons = {name: member.problem for name, member in state.members.items()} | last.left_out
        missing = {name: reasons.get(name) or "it came too late" for name in state.holdout.missing}
        raise FedgeError(f"the model is trained, but no held-out domain could be scored; {schedule.first(missing)}")


def note_coverage(state: RunState, variants: Variants) -> None:
    partial = variants.all_partial(member.variant for member in state.members.values() if member.updates)
    state.notes = tuple(note for note in state.notes if note != PARTIAL) + (PARTIAL,) * partial


def credit(state: RunState, ledger: Ledger, trainers: int) -> None:
    phase = state.phase
    for name, answer in ledger.answers.items():
        member, result = state.members[name], answer.result
        member.samples = result.samples.get("train") or result.samples.get("all") or member.samples
        if phase.kind not in CALIBRATING:
            consent.heard(state, name, result)
        if phase.kind != "score":
            state.taught |= {name, member.domain}
        if phase.kind == "train":
            member.counted, member.updates = answer.serial, member.updates + 1
            member.credit += freshness(answer.late)
            _note_limits(name, member, ledger, phase.round)
        elif member.notes != (notes := tuple(map(printable, result.notes))):
            member.notes = notes
            for note in notes:
                log.warning("%s: %s", name, note)
    if phase.kind == "train":
        take_turns(state, list(phase.cohort))
        state.round = phase.round
        state.fair_share += sum(freshness(answer.late) for answer in ledger.answers.values()) / max(trainers, 1)


def _note_limits(name: str, member: Member, ledger: Ledger, round: int) -> None:
    before, member.capped = member.capped, ledger.capped.get(name, 0)
    if name in ledger.cut:
        times = float(f"{ledger.cut[name]:.2g}")
        member.cuts, member.cut = member.cuts + 1, f"in round {round}, when it was {times:,g} times as long"
    if (member.capped and not before) or (name in ledger.cut and member.cuts == 1):
        log.warning("%s: %s", name, "; ".join(member.limits))


def record(state: RunState, ledger: Ledger, devices: Mapping[str, Device]) -> Entry:
    phase, answers = state.phase, dict(sorted(ledger.answers.items()))
    validation = holdout = None
    if phase.kind == "train":
        validation = ledger.score("train", "validation", phase.round - 1)
    elif phase.kind == "score":
        validation = ledger.score("validate", "validation", phase.round)
        missing = [name for name in schedule.held_out(state.job, devices) if name not in answers]
        holdout = state.holdout = ledger.score("test", "all", phase.round, missing)
    state.validation = validation if phase.kind == "score" else validation or state.validation
    return Entry(
        kind=phase.kind,
        round=phase.round,
        counted=tuple(answers),
        left_out=ledger.left_out,
        validation=validation,
        holdout=holdout,
        model=state.model,
        bytes_up=state.bytes_up,
        bytes_down=state.bytes_down,
        seconds=state.seconds,
        late={name: answer.late for name, answer in answers.items() if answer.late},
        work={name: answer.result.effort.work for name, answer in answers.items() if answer.result.effort.work != 1},
        cut=tuple(sorted(ledger.cut)),
        timings=timings.kept(ledger.timings),
    )
