"""The coordinator's part in sample-level privacy. Devices add the noise and keep their own accounts.

It tells each how many rounds to spread its budget over, keeps a copy of its account, and stops asking when that is
spent. A run's epsilon is the largest of its devices'.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, sqrt

from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling import schedule
from fedge_core.account import PASS_SHARE, SPENT, Account, Budget, later
from fedge_core.accounting import affordable
from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.learner import Tally
from fedge_core.plan import PlanName


def require_public(job: Job, parent: RunState | None) -> None:
    if job.privacy.per_sample and parent and not job.privacy.public_weights:
        raise JobError(
            f"model.weights: this run's epsilon cannot cover what run {parent.number} put into its model; "
            "if that run's data needs no hiding, set privacy.public_weights = true"
        )


def budget_for(state: RunState, name: str, plan: PlanName) -> Budget | None:
    if not state.job.privacy.per_sample or plan == "test":
        return None
    account = state.members[name].account
    if plan != "train" or (account and account.planned):
        return Budget(1, account)
    fleet = max(len(schedule.trainers(state)), 1)
    return Budget(max(1, ceil((state.job.training.rounds - state.round) * _cohort(state, fleet) / fleet)), account)


def heard(state: RunState, name: str, account: Account | None) -> None:
    """Of any answer, even one that comes too late to be used."""
    if account and account.series == state.series and (member := state.members.get(name)):
        member.account = later(account, member.account)
        # A device that keeps to the protocol spends no more than the budget, and any other could claim anything.
        state.epsilon = max(state.epsilon or 0.0, min(account.epsilon, state.job.privacy.epsilon or 0.0))


def affording(state: RunState, names: Sequence[str]) -> list[str]:
    return [name for name in names if not ((account := state.members[name].account) and account.spent)]


def exhausted(state: RunState) -> bool:
    """Whether too few of the devices at hand can pay for another round."""
    for member in state.members.values():
        if member.problem == SPENT:  # it knew before we did
            member.problem = ""
    here = [name for name in schedule.trainers(state) if not state.members[name].away]
    return len(able := affording(state, here)) < len(here) and 2 * len(able) < _cohort(state, len(here))


def surveyed(state: RunState, tally: Tally) -> Tally:
    """With the samples that voted, and the noise that their devices have added between them."""
    privacy, accounts = state.job.privacy, [state.members[name].account for name in tally.each]
    noise = sqrt(len(accounts) / (PASS_SHARE * affordable(privacy.epsilon or 0.0, privacy.delta)))
    return replace(tally, noise=noise, voters=max(1, sum(account.samples for account in accounts if account)))


def _cohort(state: RunState, fleet: int) -> int:
    """The updates that a round counts."""
    training = state.job.training
    asked = training.cohort_among(fleet)
    return training.buffer_for(asked) if training.schedule == "async" else asked
