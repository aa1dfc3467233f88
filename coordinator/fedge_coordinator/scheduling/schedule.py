"""Which phase comes next in a run, and which devices are asked.

survey, score, train 1, train 2, ... (score every `evaluation.every` rounds) ..., train N, score

The phases of `calibration.py` may follow.
"""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from fedge_coordinator.records import Device, Phase, RunState
from fedge_coordinator.scheduling.selection import drawn
from fedge_core.errors import FedgeError, listed, nearest
from fedge_core.job import Job
from fedge_core.messages import Hello
from fedge_core.plan import CALIBRATING, PlanName

GATHERING = 10.0  # seconds after the latest arrival that a run gives the other enrolled devices
SAMPLE = 1000  # training devices that are enough for a survey or a score, unless a round takes more


def following(phase: Phase, job: Job) -> Phase | None:
    every, last = job.evaluation.every, phase.round == job.training.rounds
    if job.privacy.scores_once and phase.kind != "train":  # its one score ends it, even if that comes early
        return None if phase.kind == "score" else Phase("score", 0) if last else Phase("train", 1)
    if phase.kind == "survey" or (phase.kind == "train" and (last or (every and phase.round % every == 0))):
        return Phase("score", phase.round)
    return None if last else Phase("train", phase.round + 1)


def is_last(state: RunState) -> bool:
    return following(state.phase, state.job) is None


def is_final_round(state: RunState) -> bool:
    return state.phase.kind == "train" and state.phase.round == state.job.training.rounds


def trainers(state: RunState) -> list[str]:
    """The members that may train, whether or not they are there just now."""
    trains = state.job.trains
    return [name for name, member in state.members.items() if trains(name, member.domain) and not member.problem]


def unheard(state: RunState, devices: Mapping[str, Device]) -> list[str]:
    """Training devices that have joined the fleet, and have yet to show up in this run."""
    joined = (device for device in devices.values() if device.key and not device.revoked)
    return [one.name for one in joined if one.name not in state.members and state.job.trains(one.name, one.domain)]


def held_out(job: Job, devices: Mapping[str, Device]) -> list[str]:
    return [name for name, device in devices.items() if device.domain in job.evaluation.holdout and not device.revoked]


def obstacle(
    state: RunState, devices: Mapping[str, Device], online: Collection[str], overdue: Collection[str]
) -> tuple[str, float]:
    """What the current phase should wait for before it opens, if anything, and for how many seconds at most."""
    training, holdout, trains = state.job.training, state.job.evaluation.holdout, state.job.trains
    if state.started and state.vigil.blown.issuperset(trainers(state)) and (others := unheard(state, devices)):
        return f"no device that is here can train; waiting until the deadline for {listed(others)}", training.deadline
    if state.phase.kind == "train":
        # Rounds with a few devices are quick, and would use the run up on their data while the rest are cut off.
        able = trainers(state)
        present = sum(not state.members[name].away and name not in overdue for name in able)
        if 2 * present < training.cohort_among(len(able)):
            return (
                f"waiting until the deadline for devices to come back: {present} of {len(able)} are here",
                training.deadline,
            )
    if state.started:
        return "", 0

    enrolled = [device for device in devices.values() if not device.revoked]
    domains = {device.domain for device in enrolled}
    # A misspelt name here would let the domain that was meant train.
    if unknown := [domain for domain in holdout if domain not in domains]:
        others = sorted(domains.difference(holdout))
        hint = f" (if it is misspelt, {nearest(unknown[0], others)})" if others else ""
        return f'waiting for a device to be enrolled in the held-out domain "{unknown[0]}"{hint}', inf
    if unknown := sorted(training.only - devices.keys()):
        return f'waiting for "{unknown[0]}", which training.only names, to be enrolled', inf
    if (ready := sum(trains(name, devices[name].domain) for name in online)) < training.devices_needed:
        return f"waiting for training devices: {ready} of the {training.devices_needed} needed are online", inf
    wanted = (device for device in enrolled if device.domain in holdout or trains(device.name, device.domain))
    absent = [device for device in wanted if device.name not in online]
    # One that has never joined is being set up. And `sync` must not start with whoever happens to be quick.
    expected = any(
        device.domain not in holdout and (not device.key or training.schedule == "sync") for device in absent
    )
    patience = training.deadline if expected and not training.min_devices else GATHERING
    names = listed([device.name for device in absent])
    return (f"waiting up to {patience:g} s for other devices: {names}" if absent else ""), patience


def respondents(
    state: RunState, devices: Mapping[str, Device], free: Sequence[str], busy: Collection[str]
) -> dict[str, PlanName]:
    """The cohort of a survey or a score. It depends on who is in the run, and not on when they came."""
    job, members = state.job, state.members
    sample = sorted(drawn(state, free, max(SAMPLE, job.training.devices_per_round or len(free))))
    if state.phase.kind == "survey":
        return dict.fromkeys(sample, "survey")
    cohort: dict[str, PlanName] = dict.fromkeys(sample, "validate")
    for name in held_out(job, devices):
        member = members.get(name)
        # The final figure is worth waiting for a device that is not there yet.
        there = member and not member.away and name not in busy
        if (there or is_last(state)) and not (member and member.problem):
            cohort[name] = "test"
    return cohort


def will_answer(state: RunState, online: Mapping[str, Hello], name: str) -> bool:
    """A rest may last for hours, and only the final figure is worth that. A trained run waits for no straggler."""
    if state.phase.kind in CALIBRATING:
        return False
    return name in online and (not _rests(online[name]) or is_last(state))


def absences(awaited: Collection[str], online: Mapping[str, Hello]) -> str:
    """Names those of an open phase's devices that cannot be at work on it."""
    if offline := sorted(name for name in awaited if name not in online):
        return f"waiting until the deadline for devices that are offline: {listed(offline)}"
    if resting := sorted(name for name in awaited if _rests(online[name])):
        return f"waiting for devices that are resting: {listed(resting)}"
    return ""


def _rests(hello: Hello) -> bool:
    return bool(hello.condition.resting) and not hello.working


def why_nobody(state: RunState) -> str:
    """What a run with nobody to ask is waiting for. A `FedgeError` if there is nothing that could come."""
    if trainers(state) and (blown := listed(sorted(state.vigil.blown))):
        return f"waiting for other devices to show whether training has diverged; the numbers blew up on {blown}"
    if trainers(state):
        return "waiting for a training device to come back"
    trains = state.job.trains
    problems = {name: member.problem for name, member in state.members.items() if trains(name, member.domain)}
    if live := {name: why for name, why in problems.items() if state.members[name].labelled is not None}:
        return f"waiting for labelled samples; {first(live)}"
    raise FedgeError(f"no device can train; {first(problems)}")


def first(reasons: Mapping[str, str]) -> str:
    name = min(reasons)
    return f"{name}: {reasons[name]}"
