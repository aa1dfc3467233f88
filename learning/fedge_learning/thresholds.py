"""The threshold on anomaly scores: the fleet's, or one board's own.

Some of the data that passes for normal is not, so its highest scores say nothing. The scores' logarithms are taken to
have a Gaussian tail, and the threshold is where that would reach `data.alarms.deviations`: it is carried on from a high
quantile, by the slope just below that.
"""

from collections.abc import Callable
from math import log
from statistics import NormalDist

import torch
from torch import Tensor

from fedge_core.fitting import ANSWER, DOUBT
from fedge_core.job import Data, Job
from fedge_learning.histograms import BINS, HIGHEST, binned, quantile
from fedge_learning.network import Named
from fedge_learning.routine import Routine, once, summed
from fedge_learning.tasks.anomaly import SPREAD, THRESHOLD

TRAINED, FRESH, EARLY = "local/scores/train", "local/scores/validation", "local/scores/early"
SCORE = ANSWER + "score"

TAIL = 0.05  # the least share of the scores that lies above the high quantile
LEAST = 0.3  # a threshold; data that never varies has scores near zero, and a trifle should not be an anomaly
MOST_OPTIMISM = 2.0  # the factor by which scores are taken to be higher on data that the model has not seen
LEAST_SPREAD = 0.04
OWN_RANGE = 2.5  # a board's high quantile, times its median, at most
OWN_SPREAD = 0.5, 1.5  # bounds on a board's, times the fleet's
TIGHTEST = 0.7  # a board's threshold, times the fleet's, since it may not yet have met every way of running normally
FARTHEST = 3.0  # a board's median score, beyond which it fits no threshold
FIRST, RISE = 32, 1.5  # samples that show how a board began; and the factor on their median that is a lasting change
FAR = "most of its data is far from normal running: the machine may be faulty already, or its sensor unlike the others"
RISEN = "its data began as normal running, and has been anomalous since: the machine may have become faulty"
DOUBTS = FAR, RISEN
FEWEST = 200  # samples, for a threshold of a board's own


def counting(distances: Callable[[Named], Tensor]) -> Routine:
    """Histograms of a device's normal samples, in each split."""

    def over(name: str) -> Callable[[Named], dict[str, Tensor]]:
        def count(tensors: Named) -> dict[str, Tensor]:
            return {name: (binned(distances(tensors)) * _normal(tensors)[:, None]).sum(0)}

        return count

    trained = summed("scores", over(TRAINED), {TRAINED: torch.zeros(BINS, dtype=torch.int64)}, "train")
    return trained + summed("fresh", over(FRESH), {FRESH: torch.zeros(BINS, dtype=torch.int64)}, "validation")


def fitted(data: Data, trained: Tensor, fresh: Tensor, usual: Tensor | None = None) -> dict[str, Tensor]:
    """From the histograms of `counting`. `usual` is the fleet's spread, if these are one board's.

    A board's is bounded, so that a long fault in under half of its data cannot pass for its normal range.
    """
    tail, normal = max(data.contamination, TAIL), NormalDist().inv_cdf
    shares = 1 - tail, max(1 - 3 * tail, 0.5), 0.5
    high, lower, median = (quantile(trained, share).log() for share in shares)
    # Ways of running that score differently widen the whole, and say nothing of the highest one's tail.
    near, whole = (high - lower) / (normal(shares[0]) - normal(shares[1])), (high - median) / normal(shares[0])
    spread = near.minimum(whole).clamp(min=LEAST_SPREAD)
    if usual is not None:
        high = high.minimum(median + log(OWN_RANGE))
        spread = spread.clamp(OWN_SPREAD[0] * usual, OWN_SPREAD[1] * usual)
    # By the lower quartiles, since one fault can fill much of the validation data. With none, this is 1.
    optimism = (quantile(fresh, 0.25) / quantile(trained, 0.25)).clamp(1, MOST_OPTIMISM)
    threshold = (optimism * (high + (data.alarms.deviations - normal(shares[0])) * spread).exp()).clamp(LEAST, HIGHEST)
    return {THRESHOLD: threshold.reshape(1), SPREAD: spread.reshape(1)}


def own(job: Job) -> Routine:
    """Rewrites the threshold for one board, from the scores that the release itself gives there, in its precision.

    A site that is merely unlike the others scores high from its start, or now and then. One that began low and has
    stayed high has a fault, and a threshold of its own would end the alarm.
    """

    def distances(tensors: Named) -> Tensor:
        return tensors[SCORE] * tensors[THRESHOLD]

    def earliest(tensors: Named) -> dict[str, Tensor]:
        normal = _normal(tensors)
        first = normal * (tensors[EARLY].sum() + normal.cumsum(0) <= FIRST)
        return {EARLY: (binned(distances(tensors)) * first[:, None]).sum(0)}

    def refit(tensors: Named) -> dict[str, Tensor]:
        fleets = tensors[THRESHOLD]
        found = fitted(job.data, tensors[TRAINED], tensors[FRESH], tensors[SPREAD][0])[THRESHOLD]
        began, median = (quantile(tensors[name], 0.5) / fleets[0] for name in (EARLY, TRAINED))
        lately = quantile(tensors[FRESH], TAIL) / fleets[0]
        risen = (began < 1) & (median.minimum(lately) > (RISE * began).clamp(min=1))
        return {THRESHOLD: found.maximum(TIGHTEST * fleets), DOUBT: torch.where(median > FARTHEST, 1.0, 2.0 * risen)}

    passes = counting(distances) + summed("early", earliest, {EARLY: torch.zeros(BINS)}, "train")
    tensors = {SCORE: torch.ones(job.training.batch_size, 1), DOUBT: torch.zeros(())}
    return passes.unsent + once("own_threshold", refit, tensors)


def _normal(tensors: Named) -> Tensor:
    return tensors["batch/mask"] * (tensors["batch/y"] == 0)
