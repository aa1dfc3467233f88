"""Fits a site's round into what the coordinator allows its gateway."""

from dataclasses import replace as changed
from math import inf

import numpy as np
from msgspec.structs import replace

from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling.pacing import MAX_WORK, MIN_WORK, SLACK, Slot
from fedge_coordinator.scheduling.planner import Agenda
from fedge_core.job import Job
from fedge_core.messages import Allowance

SHARE = 0.8  # of the gateway's time that its devices get; the rest is for adding up, and for the way there and back


def site_job(job: Job) -> Job:
    """The coordinator chooses among sites, and a site that is chosen asks all of its devices."""
    training = replace(
        job.training,
        schedule="sync" if job.training.schedule == "sync" else "paced",
        selection="turns",
        devices_per_round=None,
        min_devices=None,
        buffer=None,
        deadline=SHARE * job.training.deadline,
    )
    return replace(job, training=training)


def within(agenda: Agenda, allowance: Allowance, state: RunState, spent: float) -> Agenda:
    """Quick devices still do more than slow ones, but their mean, by samples, is the work that was asked for.

    `spent` is the seconds since the gateway got its task.
    """
    timetable, slots = agenda.timetable, agenda.slots
    samples = [max(1, state.members[name].samples) if name in state.members else 1 for name in slots]
    planned = np.average([slot.allowance.work for slot in slots.values()], weights=samples) if slots else 1.0
    scale = allowance.work / float(planned)
    longer, limit = max(scale, 1.0), inf if allowance.milliseconds is None else allowance.milliseconds / 1000

    def fitted(slot: Slot) -> Slot:
        work, own = min(max(scale * slot.allowance.work, MIN_WORK), MAX_WORK), slot.allowance.milliseconds
        stop = min(inf if own is None else longer * own, inf if slot.late else 1000 * SHARE * limit)
        given = Allowance(round(work, 2), None if stop == inf else round(stop), slot.allowance.size)
        return Slot(given, slot.seconds and longer * slot.seconds, slot.late)

    timetable = changed(
        timetable,
        deadline=min(longer * timetable.deadline, limit + SLACK, max(state.job.training.deadline - spent, 1e-3)),
        earliest=min(timetable.earliest, limit),
        planned=timetable.planned and min(longer * timetable.planned, limit),
    )
    return Agenda(timetable, {name: fitted(slot) for name, slot in slots.items()})
