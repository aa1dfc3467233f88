"""Limits what one device can do to a round: by its claim of samples, and by the length of its update.

An update that is far longer than the last round's median is held back. When the round closes, it is cut to that
median, or to its own round's if that is higher: if most updates have grown, training has changed and no device is at
fault. All others are added up at once and untouched, so a sound fleet gets exactly the plain mean.

A site that is new to the model has as much to teach as all had at the start, however settled the others are by now.
So an update also passes if it is not far beyond the highest median that the run has had, and one that is too long but
still credible is cut only to that median. Cut to the settled one, the site would never be learnt, and so always be cut.
"""

from collections.abc import Iterable, Iterator
from math import sqrt
from statistics import median_high, median_low

from fedge_coordinator.aggregation.contribution import WEIGHTS, Contribution
from fedge_coordinator.records import Norms, RunState
from fedge_core.messages import MAX_SAMPLES

WITNESSES = 15  # the fewest devices that a median is over; a smaller round's are joined by those of the rounds before
LENIENCE = 10  # statistics and sums differ more between sites than weights' changes do
HELD_BYTES, FEWEST_HELD = 32 << 20, 3  # past both, what is held is judged by the updates that have come so far

Cuts = dict[str, float]  # for each group of a device's uploads that is too long, what it may be over what it is


class Clipping:
    """Of one round."""

    def __init__(self, state: RunState, lr: float) -> None:
        self._settings, self._earlier = state.job.aggregation, state.norms
        self._medians, self._units = self._earlier.medians, {WEIGHTS: lr}
        trainers = [member for name, member in state.members.items() if state.job.trains(name, member.domain)]
        self._usual = median_low([member.samples for member in trainers if member.samples] or [0])
        self._quorum = min(len(trainers), WITNESSES) // 2 + 1
        self._norms: dict[str, dict[str, float]] = {}
        self._held: dict[str, Contribution] = {}
        self._bytes = 0

    @property
    def most_samples(self) -> int:
        return min(round(self._settings.weight * self._usual) or MAX_SAMPLES, MAX_SAMPLES)

    def take(self, name: str, contribution: Contribution) -> Iterable[tuple[str, Contribution, Cuts]]:
        """Returns the updates that can be added up now."""
        # A device with more samples takes more steps, and has more to add up.
        ample = max(1, contribution.samples.get("train", 0) / self._usual) if self._usual else 1
        norms = contribution.norms().items()
        self._norms[name] = {group: norm / (ample if group.startswith("sum") else sqrt(ample)) for group, norm in norms}
        if not self._cuts(name):
            return [(name, contribution, {})]
        self._held[name], self._bytes = contribution, self._bytes + contribution.nbytes
        return self.release() if self._bytes > HELD_BYTES and len(self._norms) >= FEWEST_HELD else ()

    def release(self) -> Iterator[tuple[str, Contribution, Cuts]]:
        if self._held:
            own, self._bytes = self.norms().medians, 0
            self._medians = own | {group: max(norm, own.get(group, 0)) for group, norm in self._earlier.medians.items()}
        while self._held:
            name, contribution = self._held.popitem()
            yield name, contribution, self._cuts(name)

    def norms(self) -> Norms:
        """What the next round is to be judged by."""
        earlier = {name: norms for name, norms in self._earlier.latest.items() if name not in self._norms}
        pool = [*earlier.items(), *sorted(self._norms.items())][-max(WITNESSES, len(self._norms)) :]
        groups = sorted({group for _, norms in pool for group in norms})
        # Zeros are left out: a method may have something to send from only a few devices.
        found = {group: [norms[group] for _, norms in pool if norms.get(group)] for group in groups}
        medians, peaks = {group: median_high(each) for group, each in found.items() if each}, self._earlier.peaks
        # The pool's earlier norms were made at higher learning rates, so the round's own median may have to serve.
        own = {group: median_high(norms.get(group, 0) for norms in self._norms.values()) for group in medians}
        highs = {group: min(norm, own[group]) / self._units.get(group, 1) for group, norm in medians.items()}
        if len(pool) >= self._quorum:  # a peak stands for the whole run, so a few bad devices must not set it
            peaks = peaks | {group: max(high, peaks.get(group, 0)) for group, high in highs.items()}
        return Norms(medians, peaks, dict(pool[-WITNESSES:]))

    def _cuts(self, name: str) -> Cuts:
        norms = {group: norm for group, norm in self._norms[name].items() if norm and self._settings.clip}
        medians = self._medians
        if norms.get(WEIGHTS, 0) <= LENIENCE * self._limit(WEIGHTS):  # or else nothing that it sent is to be believed
            norms = {group: norm for group, norm in norms.items() if norm > self._limit(group)}
            highest = max(medians.get(WEIGHTS, 0), self._peak(WEIGHTS))
            medians = medians | {WEIGHTS: min(highest, self._limit(WEIGHTS))}
        return {group: medians.get(group, 0) / norm for group, norm in norms.items()}

    def _peak(self, group: str) -> float:
        return self._earlier.peaks.get(group, 0) * self._units.get(group, 1)

    def _limit(self, group: str) -> float:
        clip, median = self._settings.clip, self._medians.get(group, 0)
        return max(clip * median * (1 if group == WEIGHTS else LENIENCE), (clip - 1) * self._peak(group))
