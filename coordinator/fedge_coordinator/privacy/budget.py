"""The books of device-level differential privacy: what each phase may cost, and what each device has been charged.

A device is charged for a phase when it is chosen, whether or not it then answers, in the checkpoint that is stored
before anyone is asked. Epsilon is that of the device with the most charges. So it holds against someone who knows every
cohort, and no gain from sampling is claimed. `accountant.py` says what a cost is, and `noising.py` spends it.
"""

import logging
import secrets
from collections.abc import Iterable
from math import ceil, sqrt

from fedge_coordinator.privacy import accountant, accounts
from fedge_coordinator.records import Budget, Member, Phase, RunState
from fedge_coordinator.scheduling import schedule
from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.learner import VOTES
from fedge_core.messages import Charge
from fedge_core.plan import Program

log = logging.getLogger(__name__)

SPENT = "its privacy budget is spent"
ALL = 0.99  # of a budget: what is left after that is not worth a round
ROUNDING = 1 + 1e-9  # well within the accountant's margin
# Shares of the budget: the least and the most for one pass of the survey, for all its passes, and for validation.
PASS, PASSES, SCORE = (0.005, 0.08), 0.45, 0.02
SHARP, BLURRED = 40, 12  # voters for each deviation of the noise on a count: as wanted, and as the fewest of any use
FEWEST = 30  # for any model: devices, times the root of what their part in the mean costs


def opened(job: Job, parent: RunState | None) -> Budget | None:
    """A model that starts from another run's has spent what that one did."""
    accounts.require_public(job, parent)
    if not (privacy := job.privacy).per_device:
        return None
    assert privacy.epsilon
    total, inherited = accountant.affordable(privacy.epsilon, privacy.delta), 0.0
    if parent and not privacy.public_weights:
        if not parent.budget:
            raise JobError(
                f"model.weights: run {parent.number} had no device-level privacy, so no epsilon holds for a model that "
                "starts from it; if its data was public, set privacy.public_weights = true"
            )
        inherited = parent.budget.inherited + parent.budget.most
        if inherited > ALL * total:
            raise JobError(
                f"model.weights: run {parent.number} has spent epsilon "
                f"{accountant.epsilon_of(inherited, privacy.delta):.3g}, and privacy.epsilon is for both runs; raise it"
            )
    return Budget(inherited, total - inherited)


def review(state: RunState) -> None:
    """Before a phase opens: training ends when too few of the devices at hand can pay for another round."""
    if state.phase.kind != "train" or state.phase.cohort:
        return
    if state.job.privacy.per_sample and accounts.exhausted(state):
        stop(state)
    if not (budget := state.budget):
        return
    if (fleet := schedule.trainers(state)) and not budget.round:
        budget.cohort = state.job.training.cohort_among(len(fleet))
        turns = ceil(state.job.training.rounds * budget.cohort / len(fleet))
        budget.round = (budget.total - budget.survey - budget.score) / turns
    here = [name for name in fleet if not state.members[name].away]
    if len(able := affording(state, here)) < len(here) and 2 * len(able) < budget.cohort:
        stop(state)


def stop(state: RunState) -> None:
    """Go on to the last score."""
    _note(state, f"the budget is spent, so training ended after round {state.round} of {state.job.training.rounds}")
    state.phase = Phase("score", state.round, state.phase.serial)


def affording(state: RunState, names: list[str]) -> list[str]:
    """Those that can pay for a round."""
    if not (budget := state.budget):
        return accounts.affording(state, names) if state.job.privacy.per_sample else names
    return [name for name in names if _fits(budget, state.members[name].charged + budget.round + budget.score)]


def charge(state: RunState, program: Program) -> set[str]:
    """For the phase that is opening. Returns the members that have changed."""
    if not (budget := state.budget):
        return set()
    phase, payers = state.phase, {name for name, plan in state.phase.cohort.items() if plan != "test"}
    if phase.kind == "survey":
        _warn_if_few(state, budget)
        budget.score = _score(state, budget)
        cost = _pass(state, budget, program.layout[VOTES].shape[0], len(payers))
        budget.survey += cost
    elif phase.kind == "train":
        budget.cohort, cost = max(budget.cohort, len(payers)), budget.round
    else:
        cost = budget.score
    if (short := {name for name in payers if not _fits(budget, state.members[name].charged + cost)}) == payers:
        cost = 0.0
    else:
        phase.cohort = {name: plan for name, plan in phase.cohort.items() if name not in short}
    members = [state.members[name] for name in payers & phase.cohort.keys()]
    budget.open, budget.ticket = cost, secrets.randbits(62) | 1 << 61
    for member in members:
        member.charged += cost
    _tot_up(state, budget, members)
    return payers


def of_task(state: RunState, name: str) -> Charge | None:
    if not state.budget or state.phase.cohort.get(name) == "test":
        return None
    return Charge(state.series, state.budget.ticket, state.members[name].charged)


def heard(state: RunState, name: str, told: Charge | None) -> bool:
    """A device quotes its latest charge, which a restored backup may lack. Whether it can still be in the phase."""
    budget, member = state.budget, state.members[name]
    if not budget or not told or told.series != state.series:
        return True
    asked = name in state.phase.cohort and told.ticket != budget.ticket
    owed = told.total + budget.open * asked
    if owed > member.charged * ROUNDING:
        member.charged = min(owed, budget.total)
        _tot_up(state, budget, [member])
    return not asked or _fits(budget, owed)


def catch_up(state: RunState, later: RunState | None) -> None:
    """For a run in a backup. Its open phase may have been released since, and `later` is the run as it last stood."""
    if not (budget := state.budget):
        return
    state.phase.cohort = {}
    if later:
        for name, member in later.members.items():
            own = state.members.setdefault(name, Member(member.domain, away=True))
            own.charged = max(own.charged, member.charged)
        _tot_up(state, budget, state.members.values())


def _tot_up(state: RunState, budget: Budget, members: Iterable[Member]) -> None:
    budget.most = max([budget.most, *(member.charged for member in members)])
    state.epsilon = accountant.epsilon_of(budget.inherited + budget.most, state.job.privacy.delta)


def _fits(budget: Budget, cost: float) -> bool:
    return cost <= budget.total * ROUNDING


def _pass(state: RunState, budget: Budget, channels: int, voters: int) -> float:
    least, most = (share * budget.total for share in PASS)
    cost = min(max(channels * (SHARP / voters) ** 2, least), most)
    needed = state.normalizes or state.job.data.task == "regression"
    worthwhile = cost >= channels * (BLURRED / voters) ** 2 and budget.survey + cost <= PASSES * budget.total
    return cost if needed and worthwhile else 0.0


def _score(state: RunState, budget: Budget) -> float:
    cost = SCORE * budget.total
    voters = min(len(state.members), max(schedule.SAMPLE, state.job.training.devices_per_round or len(state.members)))
    return cost if state.job.evaluation.validation and cost >= (2 * BLURRED / voters) ** 2 else 0.0


def _warn_if_few(state: RunState, budget: Budget) -> None:
    """By a rule of thumb: over all the rounds, the noise's norm should be under twice that of the updates."""
    cohort = state.job.training.cohort_among(fleet := len(schedule.trainers(state)))
    needed = max(FEWEST, sqrt(state.parameters) / 2) / sqrt(budget.total)
    if sqrt(fleet * cohort) < needed and state.job.training.rounds and not budget.ticket:
        _note(
            state,
            f"at epsilon {state.job.privacy.epsilon:g} this model needs about {float(f'{needed:.2g}'):,.0f} devices in "
            f"each round, and has {cohort:,}, so noise will drown most of what it learns; take more devices, a smaller "
            'model, a larger epsilon, or privacy.unit = "sample"',
        )


def _note(state: RunState, words: str) -> None:
    if (note := f"privacy: {words}") not in state.notes:
        log.warning(note)
        state.notes += (note,)
