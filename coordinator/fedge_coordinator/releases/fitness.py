"""Whether a run's model can be exported, and what int8 costs it, in figures and in words."""

import logging

from fedge_coordinator.continual.record import meant
from fedge_coordinator.records import Candidate, RunState
from fedge_coordinator.several.parts import parts_of
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, counted, listed
from fedge_core.job import Job
from fedge_core.tasks import METRICS, TASKS, Metric

log = logging.getLogger(__name__)


def headline(job: Job) -> Metric:
    kind = TASKS[job.data.task]
    return METRICS[kind.int8 or kind.headline]


def cost(candidate: Candidate, job: Job) -> float:
    """In points of a share, such as accuracy, or in percent of the float model's error."""
    unit = 1 if headline(job).share else candidate.float_error or 1e-30
    return 100 * (candidate.error - candidate.float_error) / unit


def figures(candidate: Candidate, job: Job) -> str:
    metric = headline(job)
    rounded, exact = (metric.shown(metric.error(each)) for each in (candidate.error, candidate.float_error))
    return f"{metric.title} {rounded} against {exact} in float32"


def ground(state: RunState) -> str:
    """What the last candidate was scored on."""
    last, which = state.calibration.candidates[-1], "validation " * (state.calibration.over == "validation")
    return f"{last.samples:,} {which}samples of {counted(last.devices, 'training device')}"


def described(state: RunState, candidate: Candidate) -> str:
    names = [state.calibration.layers[layer] for layer in candidate.in_float]
    layers = f"{listed(names)} left in float" if names else "every layer in int8"
    return f"{figures(candidate, state.job)}, with {layers}"


def outcome(state: RunState) -> str:
    """Empty unless devices have scored int8."""
    if state.models:
        return "\n".join(f"model {name}, {own}" for name, part in state.models.items() if (own := outcome(part)))
    calibration = state.calibration
    if not calibration.candidates or calibration.problem:
        return ""
    if not calibration.passed:
        return "int8 costs this model too much; `fedge export --int8` gives the figures"
    return f"int8: {described(state, calibration.candidates[-1])}, on {ground(state)}"


def exportable(
    store: Store, number: int | None, *, int8: bool, model: str | None = None
) -> tuple[RunState, dict[str, bytes]]:
    """A run and its blobs, or the reason that it has no such model. This is quick, since it needs no torch."""
    with store.transaction(writes=False):
        state = store.run(number or meant(store)).state
        blobs = store.blobs(state.number)
    if state.state != "done" and not state.round:
        raise FedgeError(f"run {state.number} has not finished a round, so it has no model; --run names another")
    for name, (part, _) in parts_of(state, blobs, model).items():
        if int8 and not part.calibration.passed:
            raise FedgeError(f"model {name} of " * bool(name) + _refusal(part))
    if state.state != "done":
        log.warning("run %d is not done; this is its model after round %d", state.number, state.round)
    return state, blobs


def _refusal(state: RunState) -> str:
    """Why a run has no int8 model."""
    job, calibration, start = state.job, state.calibration, f"run {state.number} cannot be exported in int8"
    rerun = f"run its job with --set model.weights=run:{state.number} --set training.rounds=0"
    again = f"to calibrate it, {rerun}"
    if job.privacy.epsilon:
        return f"{start}: calibration measures the devices' data without noise, which privacy.epsilon rules out"
    if not job.export.calibrate:
        return f"{start}, as it ran with export.calibrate = false; {again} --set export.calibrate=true"
    if not calibration.layers:
        return f"{start}: {calibration.problem}"
    if state.state != "done":
        return f"{start}, as it is not done, and int8 is calibrated at the end of a run"
    if calibration.problem:
        return f"{start}: {calibration.problem}; {again}"
    limit = f"{job.export.tolerance:g}{' in points of' if headline(job).share else '% of its'} {headline(job).title}"
    tried = "".join(f"\n  {described(state, candidate)}" for candidate in calibration.candidates)
    remedy = f"Leave --int8 out, or to allow more, {rerun} --set export.tolerance=N"
    return f"{start}, which costs more than export.tolerance, {limit}. On {ground(state)}:{tried}\n{remedy}"
