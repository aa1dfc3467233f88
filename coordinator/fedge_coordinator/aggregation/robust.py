"""Rules that outvote bad updates, in place of the mean. Each needs all of a round's updates at once.

Median and trimmed mean are element by element (Yin et al., 2018); Multi-Krum chooses whole updates (Blanchard et al.,
2017). Every device has one vote, since its samples are only its own word.
"""

from collections.abc import Mapping

import numpy as np

from fedge_coordinator.aggregation.clipping import Cuts
from fedge_coordinator.aggregation.contribution import WEIGHTS, Contribution
from fedge_coordinator.records import Member
from fedge_core.job.aggregation import Aggregation
from fedge_core.pieces import TINY
from fedge_core.plan import corner
from fedge_core.tensors import Array, Layout, Tensors

MEMORY = 0.95  # the share of a device's doubt that is carried to its next round


class Ballot:
    def __init__(self, settings: Aggregation, layout: Layout, members: Mapping[str, Member]) -> None:
        self._settings, self._layout, self._members = settings, layout, members
        self._cut: set[str] = set()
        self._votes: dict[str, Tensors] = {}  # NaN where a small board sent nothing
        self._weights: set[str] = set()

    def add(self, name: str, contribution: Contribution, cuts: Cuts) -> None:
        votes = self._votes[name] = {}
        if cuts:
            self._cut.add(name)
        for addend in contribution.addends:
            if addend.upload.reduce == "mean":
                tensor, spec = addend.upload.tensor, addend.spec
                change = addend.change.dense(spec.size).reshape(spec.shape)
                votes[tensor] = np.full(self._layout[tensor].shape, np.nan, change.dtype)
                votes[tensor][corner(spec.shape)] = change * addend.scale(cuts)
                self._weights |= {tensor} if addend.group == WEIGHTS else set()

    def close(self) -> None:
        """Multi-Krum strikes out the worst updates."""
        if self._settings.rule != "multi_krum":
            return
        names, bad = sorted(self._votes), int(self._settings.bad * len(self._votes) + 1e-9)
        scores = krum_scores(self._distances([self._votes[name] for name in names]), bad)
        if self._settings.clip:
            # Late in a run sound updates hardly agree, and one round no longer shows who pushes the wrong way.
            for name, excess in zip(names, (scores - np.median(scores)).tolist(), strict=True):
                self._members[name].doubt = MEMORY * self._members[name].doubt + excess
            scores = np.array([self._members[name].doubt for name in names])
        for place in np.lexsort([scores, np.isin(names, list(self._cut))])[len(names) - bad :]:
            del self._votes[names[place]]

    def totals(self) -> Tensors:
        votes, rule = [votes for _, votes in sorted(self._votes.items())], self._settings.rule
        trim = {"median": 0.5, "trimmed_mean": self._settings.bad}.get(rule, 0)
        tensors = sorted({tensor for each in votes for tensor in each})
        return {name: trimmed_mean(np.stack([each[name] for each in votes if name in each]), trim) for name in tensors}

    def _distances(self, votes: list[Tensors]) -> Array:
        """Squared, between every two updates' weights. What a device did not train, it did not change."""
        products = np.zeros((len(votes), len(votes)))
        for tensor in sorted(self._weights):
            none = np.zeros(self._layout[tensor].shape, np.float32)
            rows = np.nan_to_num(np.stack([each.get(tensor, none).ravel() for each in votes]), copy=False)
            products += rows @ rows.T
        if self._settings.clip:
            # Lengths are limited already. Left in, they have the sites with most to teach taken for the bad ones.
            lengths = np.sqrt(np.diag(products)) + TINY
            products /= np.outer(lengths, lengths)
        return np.asarray(np.diag(products)[:, None] + np.diag(products) - 2 * products)


def trimmed_mean(rows: Array, trim: float) -> Array:
    """Over the first axis, without NaN, and without the share `trim` at each end. At a half it is the median."""
    rows = np.sort(rows, axis=0)  # NaN comes last
    count = np.count_nonzero(rows == rows, axis=0)
    ends = np.minimum((trim * count + 1e-9).astype(int), (count - 1) // 2)
    place = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    total = rows.sum(0, where=(place >= ends) & (place < count - ends) & (count > 0))
    return np.asarray(total / np.maximum(count - 2 * ends, 1), rows.dtype)


def krum_scores(distances: Array, bad: int) -> Array:
    """Each update's squared distances to its n - bad - 2 nearest, added up."""
    nearest = max(1, len(distances) - bad - 2)
    return np.asarray(np.sort(distances, axis=1)[:, 1 : 1 + nearest].sum(1))
