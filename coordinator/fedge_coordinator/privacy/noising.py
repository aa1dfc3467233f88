"""Under device-level privacy, the one way from a phase's sums to anything that is kept: noise for what was charged."""

from dataclasses import replace
from math import sqrt

import numpy as np
from msgspec.structs import replace as changed

from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.privacy import accounts, bounds
from fedge_coordinator.privacy.budget import BLURRED
from fedge_coordinator.records import Entry, RunState, Score
from fedge_core.learner import CLIPPED, VERDICT, Learner, Tally
from fedge_core.noise import noised
from fedge_core.tensors import Tensors

SLACK = 1.002  # on every bound, for the rounding of sums
COUNT = 0.05  # the most of a round's cost that goes to the count of clipped updates
PRECISE = 0.05  # the noise on their share that is good enough (Andrew et al., 2021)
DOUBTFUL = 0.2  # and that at which it is only half believed


def released(state: RunState, tally: Tally, answers: int, learner: Learner) -> Tally:
    """With no exact figure left in it."""
    if not (budget := state.budget):
        return (
            accounts.surveyed(state, tally) if state.job.privacy.per_sample and state.phase.kind == "survey" else tally
        )
    tally = replace(tally, each={}, domains={}, voters=answers)
    if state.phase.kind == "survey":
        noise = SLACK / sqrt(budget.open) if budget.open else 0.0
        votes = {name: noised(total, noise) for name, total in tally.totals.items() if noise}
        return replace(tally, totals=votes, noise=noise)

    # The divisor was fixed before anyone was asked. A device that drops out counts as an update of zero.
    cohort, bound = budget.cohort, bounds.of_round(state, learner, state.phase.round)
    assert bound
    counting = min((0.5 / (PRECISE * cohort)) ** 2, COUNT * budget.open)
    noise, blur = SLACK * bound / sqrt(budget.open - counting), SLACK * 0.5 / sqrt(counting)
    totals = {name: noised(total, noise) / cohort for name, total in tally.totals.items() if name != CLIPPED}
    lean = noised(tally.totals[CLIPPED] - answers / 2, blur) / cohort  # each device has moved it by a half
    totals[CLIPPED] = answers * (0.5 + lean / (1 + (blur / cohort / DOUBTFUL) ** 2))
    uploads = tuple(changed(each, reduce="mean") if each.privacy == "update" else each for each in tally.uploads)
    return replace(tally, totals=totals, uploads=uploads, noise=noise / cohort)


def scored(state: RunState, entry: Entry, ledger: Ledger, learner: Learner, model: Tensors) -> Entry:
    """With the validation score, if enough devices gave one for it to stand out from its noise."""
    if not state.budget or not state.budget.open or entry.kind != "score":
        return entry
    noise = SLACK / sqrt(state.budget.open)
    verdicts = noised(ledger.totals("validate").get(VERDICT, np.zeros(2)), noise)
    if verdicts.sum() >= BLURRED * noise:
        state.validation = Score(entry.round, learner.verdict(model, {VERDICT: verdicts}), 0)
    return changed(entry, validation=state.validation)
