"""The bound to which devices clip their own updates, where the coordinator may not do it for them.

It follows a quantile of the updates' norms, which it learns from the count of those that were clipped (Andrew et al.,
2021). It is kept in units of the first round's learning rate, so it needs no rounds to follow that rate's decay.

Under masks the bound also sets the step of the rounding, so one that is far off is dear. Where no noise is called for,
it goes straight to the norms' geometric mean.
"""

from math import exp, sqrt

from fedge_coordinator.aggregation.contribution import Contribution
from fedge_coordinator.records import RunState
from fedge_core.errors import PeerError
from fedge_core.learner import CLIPPED, LENGTH, Learner
from fedge_core.tensors import Tensors

FIRST = 1.0
LEAST, MOST = 1e-4, 1e4
CLIPPED_SHARE = 0.5  # of the updates, that it aims at
STEP = 0.5
HEADROOM = 1.2  # over that mean
LEEWAY = 1.001  # for the rounding of a norm
TOLERATED = 0.08  # the deviation of all the privacy noise that a run leaves in a weight


def of_round(state: RunState, learner: Learner, round: int) -> float | None:
    if not state.job.privacy.clips:
        return None
    first, now = (learner.hyper(each).get("lr") for each in (1, round))
    return max(_current(state) * (now / first if first and now else 1.0), LEAST)


def adapt(state: RunState, totals: Tensors, updates: int) -> None:
    if LENGTH in totals:
        state.bound = min(max(_current(state) * HEADROOM * exp(min(float(totals[LENGTH][0]), 9)), LEAST), MOST)
    elif CLIPPED in totals:
        share = min(max(float(totals[CLIPPED][0]) / updates, 0.0), 1.0)
        state.bound = min(max(_current(state) * exp(STEP * (share - CLIPPED_SHARE)), LEAST), MOST)


def require_kept(contribution: Contribution, bound: float | None) -> None:
    """The noise is sized for an update within its bound, and for anything else within 1."""
    for kind, limit in ("update", bound or 0), ("aggregate", 1):
        size = sqrt(sum(each.change.square for each in contribution.addends if each.upload.privacy == kind))
        if not size <= LEEWAY * limit:
            raise PeerError(f"it has a norm of {size:.3g}, and the bound is {limit:.3g}")


def _current(state: RunState) -> float:
    """Noise grows with the bound, and noisy weights make updates longer. A ceiling keeps the two from running away."""
    bound, budget, training = state.bound or FIRST, state.budget, state.job.training
    if not budget or not budget.round:
        return bound
    gain = (training.server_lr or 1) / (1 - (training.server_momentum or 0))
    rounds = training.rounds * (3 / 8 if training.lr_decay == "cosine" else 1)  # the sum of the decay's squares
    return min(bound, TOLERATED * budget.cohort * sqrt(budget.round / rounds) / gain)
