"""Turns a site's sums into one device's answer.

A mean is sent with the site's samples, by which the coordinator weighs it, so the mean of the sites' means is the mean
of their devices'. It leaves through `let_out`, with error feedback of its own.

Which devices' updates were in it is part of the gateway's memory, like its residuals. So the agent's commit rule keeps
or drops both on the coordinator's verdict, and each device's next task passes that verdict on.
"""

import numpy as np
from msgspec import Struct, field, msgpack

from fedge_agent.carried import recalled
from fedge_agent.shelf import Shelf, shelved
from fedge_agent.stopwatch import Stopwatch
from fedge_agent.uploads import Diverged, let_out
from fedge_agent.work import Done, Failed, Outcome, Work
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.pacing import MIN_WORK
from fedge_core import tensors
from fedge_core.errors import FedgeError, listed
from fedge_core.messages import MAX_NOTES, MAX_SAMPLES, MAX_TEXT, Effort, Result, Trouble
from fedge_core.tensors import Tensors
from fedge_gateway.relay import Report
from fedge_learning import odd_units
from fedge_learning.figures import LEVELS, MOMENTS, SIZES


class Carried(Struct, frozen=True):
    counted: dict[str, tuple[int, int]] = field(default_factory=dict)  # as an `Errand`'s
    residuals: bytes = tensors.dump({})


def carried_by(work: Work, shelf: Shelf) -> Carried:
    return msgpack.decode(shelved(shelf, work.memory), type=Carried) if work.memory else Carried()


def outcome(report: Report, work: Work, carried: Carried, shelf: Shelf, now: float, stopwatch: Stopwatch) -> Outcome:
    """`stopwatch` was started at `now`."""
    task, ledger, program = work.task, report.ledger, report.program
    if not ledger.answers:
        reason, trouble = _excuse(report)
        return Failed(task.serial, reason, reason, trouble)

    plan, counts = program.plans[task.plan], ledger.aggregate(task.plan).samples
    layout, trains = plan.upload_layout(program.layout), task.plan == "train"
    samples = {upload.over: min(counts.get(upload.over, 0), MAX_SAMPLES) for upload in plan.uploads}
    model = report.model | recalled(report.model, plan.corners)
    residuals = recalled(tensors.load(carried.residuals), layout) if trains else {}
    random = tensors.generator("rounding", task.seed, work.device, task.round)
    # The sums hold only what the devices' owners let out.
    consent, wish = any(answer.result.shares_samples for answer in ledger.answers.values()), task.allowance.size
    try:
        values = _values(_sifted(report), model, layout)
        uploads, residuals = let_out(program, plan, values, samples, model, residuals, random, wish, consent=consent)
    except Diverged as tensor:
        reason = f"the numbers blew up ({tensor} is not finite)"
        return Failed(task.serial, reason, reason, "diverged")
    except FedgeError as error:
        return Failed(task.serial, str(error), str(error))

    memory = None
    if trains:
        members = report.state.members
        counted = carried.counted | {name: (members[name].counted, members[name].updates) for name in ledger.answers}
        memory = shelf.put(msgpack.encode(Carried(counted, tensors.dump(residuals))))
    result = Result(
        serial=task.serial,
        samples={split: count for split, count in samples.items() if count},
        notes=() if trains else tuple(note[:MAX_TEXT] for note in _notes(report)[:MAX_NOTES]),
        effort=_effort(ledger, round(1000 * (now - report.errand.began + stopwatch.seconds()))),
        devices=max(1, len(schedule.trainers(report.state))),
        shares_samples=consent,
        withheld=listed(sorted(filter(None, (member.withheld for member in report.state.members.values()))))[:MAX_TEXT],
        forgot=trains and (work.forgot or any(answer.result.forgot for answer in ledger.answers.values())),
    )
    return Done(task.serial, result, uploads, memory)


def _sifted(report: Report) -> Tensors:
    """The site's totals, less what a device with odd units would spoil. The coordinator could not take it out."""
    job, ledger = report.program.job, report.ledger
    totals, each = ledger.totals(report.errand.task.plan), {name: answer.own for name, answer in ledger.answers.items()}
    if not (odd := odd_units.compare(job.data, each)[1]):
        return totals
    for name in LEVELS, SIZES:
        totals[name] = np.asarray(sum(own[name] for device, own in sorted(each.items()) if device not in odd))
    if MOMENTS in totals:
        # The others stand in for it: values that were missing from the count would be taken for glitches.
        for name, sums in odd_units.sifted(job, totals, each)[1].items():
            totals[name] = sums * (totals[name][0] / np.maximum(sums[0], 1))
    return totals


def _values(totals: Tensors, model: Tensors, layout: tensors.Layout) -> Tensors:
    """As a device that had all the site's samples would hold them. A global tensor's total is a change."""
    values = {}
    for name, spec in layout.items():
        value = totals.pop(name, np.float32(0)) + model.get(name, np.zeros(spec.shape, np.float32))
        with np.errstate(over="ignore"):
            values[name] = np.asarray(value if spec.dtype.startswith("float") else np.rint(value), spec.dtype)
    return values


def _effort(ledger: Ledger, total: int) -> Effort:
    """The mean device's, weighted as its update was. The coordinator undoes `Ledger.totals`' scaling by this work."""
    answers = ledger.answers.values()
    if not any(answer.result.effort.steps for answer in answers):
        return Effort(total=total)
    efforts = [answer.result.effort for answer in answers]
    each = [(max(effort.work, MIN_WORK), effort.steps, effort.training) for effort in efforts]
    work, steps, training = map(float, np.average(each, 0, [answer.weight for answer in answers]))
    return Effort(round(work, 12), max(1, round(steps)), min(round(training), total), total)


def _excuse(report: Report) -> tuple[str, Trouble]:
    members = report.state.members
    if report.ledger.diverged:
        return schedule.first(report.ledger.diverged), "diverged"
    if members and all(member.problem for member in members.values()):
        why = schedule.first({name: member.problem for name, member in members.items()})
        short = any(member.setbacks for member in members.values())
        return f"none of its devices can do the work; {why}", "memory" if short else "error"
    return "none of its devices answered", "resting"


def _notes(report: Report) -> list[str]:
    """The coordinator sees no device behind a gateway, so it is told what an operator would want to know of them."""
    state, members = report.state, sorted(report.state.members.items())
    notes = [
        f"{name} is left out: {member.problem}" for name, member in members if member.problem not in ("", "revoked")
    ]
    notes += [f"{name}: {note}" for name, member in members for note in (*member.remarks, *member.notes)]
    if state.holdout and (missing := state.holdout.missing):
        everyone = len(missing) + len(report.ledger.answers)
        notes.insert(0, f"its score leaves out {len(missing)} of its {everyone} devices: {listed(missing)}")
    return notes
