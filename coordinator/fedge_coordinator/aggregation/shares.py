"""Turns the weights that a method gives to domains into weights for single updates, before any of them has come.

A domain's weight is split by samples among all its devices, chosen for this round or not. Each takes part about as
often as any other, so the domain gets its weight over the rounds, even where each round has only some of its devices.
"""

from collections import Counter
from collections.abc import Mapping

from fedge_coordinator.records import Member
from fedge_core.learner import Learner
from fedge_core.tensors import Tensors

SAMPLES = 1024  # that a domain of mean weight counts as; far from both ends of the sums' range
LEAST = 1e-4  # of the mean weight, since a round may have none but domains that weigh nothing


class Shares:
    def __init__(self, members: Mapping[str, Member], learner: Learner, memory: Tensors, most: int) -> None:
        """`members` are those that train. None counts for more than `most` samples."""
        self._samples = {name: min(member.samples, most) for name, member in members.items()}
        self._devices, self._known, self._total = Counter[str](), Counter[str](), Counter[str]()
        for name, member in members.items():
            self._devices[member.domain] += 1
            self._known[member.domain] += bool(member.samples)
            self._total[member.domain] += self._samples[name]
        typical = self._total.total() / self._known.total() if self._known.total() else 1
        weights = learner.weigh(memory, {d: self._size(d, typical) for d in sorted(self._devices)})
        mean = sum(weights.values()) / max(len(weights), 1) or 1
        self._weights = {domain: max(weight / mean, LEAST) for domain, weight in weights.items()}

    def each_sample(self, name: str, domain: str, samples: int) -> float:
        """The weight of each of the samples that a device has now."""
        size = self._size(domain, samples) + samples
        if name in self._samples:
            size -= self._samples[name] or self._typical(domain, samples)
        return SAMPLES * self._weights.get(domain, 1) / max(size, samples, 1)

    def _size(self, domain: str, guess: float) -> float:
        return self._devices[domain] * self._typical(domain, guess)

    def _typical(self, domain: str, guess: float) -> float:
        """A device that has yet to tell its samples is taken to be like the others of its domain."""
        return self._total[domain] / self._known[domain] if self._known[domain] else guess
