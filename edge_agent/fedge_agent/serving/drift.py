"""Sums up how far a release's inputs are from its training data, a spell at a time."""

from collections.abc import Iterable
from math import exp, log

from fedge_agent.prediction import Prediction
from fedge_core.plan import MIN_SAMPLES
from fedge_core.serving import Drift

FEWEST, SHORTEST = 100, 30.0  # inputs and seconds in a spell
LEAST, MOST = 0.01, 100.0  # novelty is clipped, so that no single input decides the mean


class Spells:
    """`drift` is that of the last whole spell, and stays as it is until the next is whole."""

    def __init__(self) -> None:
        self.drift: Drift | None = None
        self._release: int | None = None
        self._watches = False
        self._begin(0.0)

    def add(self, found: Iterable[Prediction], now: float) -> None:
        for prediction in found:
            if prediction.release != self._release:
                self._release, self.drift = prediction.release, None
                self._begin(now)
            watches = self._watches = prediction.anomalous is not None
            odd, size = (
                (prediction.anomalous, prediction.score) if watches else (prediction.unknown, prediction.novelty)
            )
            if odd is not None:
                self._inputs += 1
                self._unknown += odd
                self._alarmed += prediction.alarm is not None
                self._logarithms += log(MOST if size is None else min(max(size, LEAST), MOST))
        if self._inputs >= FEWEST and now - self._began >= SHORTEST:
            typical = float(f"{exp(self._logarithms / self._inputs):.2g}")
            alarms = int(self._alarmed >= MIN_SAMPLES) if self._watches else None
            self.drift = Drift(self._inputs, round(100 * self._unknown / self._inputs), typical, alarms)
            self._begin(now)

    def of(self, release: int | None) -> Drift | None:
        return self.drift if release == self._release else None

    def _begin(self, now: float) -> None:
        self._began, self._inputs, self._unknown, self._alarmed, self._logarithms = now, 0, 0, 0, 0.0
