"""What a run under masks waits for, and what it does about a sum that it could not open."""

from collections.abc import Mapping

from fedge_coordinator.records import Device, RunState
from fedge_coordinator.scheduling import schedule
from fedge_core.errors import FedgeError, listed
from fedge_core.masking import MOST

ATTEMPTS = 20  # at one phase
LONGEST_PAUSE = 60.0  # seconds between two


def obstacle(state: RunState, devices: Mapping[str, Device]) -> str:
    """Why there is no crowd to hide in yet, if there is not."""
    job, crowd, able = state.job, state.job.privacy.min_crowd, schedule.trainers(state)
    enrolled = schedule.held_out(job, devices)
    joined = [name for name in enrolled if devices[name].key]
    if job.evaluation.holdout and not state.started and len(joined) < crowd:
        return (
            f"waiting for held-out devices: {len(joined)} have joined, and secure aggregation needs {crowd} to pool "
            "their scores" + "; hold more out, or none" * (len(enrolled) < crowd)
        )
    here = sum(not state.members[name].away for name in able)
    if not able or here >= crowd or state.phase.kind == "score":
        return ""
    unable = {name: member.problem for name, member in state.members.items() if member.problem}
    why = f"; {schedule.first(unable)}" if unable else ""
    return f"waiting for training devices: {here} are here, and secure aggregation needs {crowd} to hide among{why}"


def require_size(size: int) -> None:
    if size > MOST:
        raise FedgeError(f"a masked sum has at most {MOST:,} devices, not {size:,}; set training.devices_per_round")


def cannot_go_without(state: RunState) -> bool:
    """Whether the open phase's sum is needed. Once shares have been asked for, it is never asked for afresh."""
    return state.phase.kind == "survey" or (state.phase.kind == "train" and state.job.training.rounds == 1)


def waiting_for_shares(owing: list[str]) -> str:
    return f"waiting for the shares of {listed(owing)}: to ask again without them would give their data away"


def pause(state: RunState, attempts: int, why: str) -> float:
    """Seconds until the next attempt at a phase."""
    if attempts >= ATTEMPTS:
        raise FedgeError(f"{title(state)} was abandoned {attempts} times in a row; {why}")
    return min(2.0 ** (attempts - 1) - 1, LONGEST_PAUSE, state.job.training.deadline / 2)


def title(state: RunState) -> str:
    phase = state.phase
    return {"train": f"round {phase.round}", "survey": "the survey", "score": "a score"}.get(phase.kind, "calibration")
