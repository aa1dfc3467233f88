"""Runs a candidate beside the current release, on the same live input, and sums up how they differ."""

from bisect import bisect_left
from collections.abc import Callable
from statistics import median
from threading import Lock, Timer
from typing import Any

import numpy as np
from msgspec import Struct

from fedge_agent.prediction import Prediction
from fedge_agent.serving.hosted import Served
from fedge_agent.serving.lane import Lane
from fedge_agent.tasks import answers_for
from fedge_core.job import Data

MOST = 10_000  # of either model's answers that are kept


class Shadow(Struct, frozen=True):
    compared: int  # windows that both answered
    gap: float = 0.0  # their mean disagreement, as the task measures it
    latency_ms: float = 0.0  # the median for a window
    latency_before_ms: float = 0.0
    failure: str = ""  # quotes no data


class _Side:
    def __init__(self) -> None:
        self.spec: Data | None = None
        self.answers: list[tuple[int, Any]] = []
        self.times: list[float] = []
        self.rows: list[int] = []  # of all its windows, answered with numbers or not

    def add(self, spec: Data, found: list[Prediction], seconds: float) -> None:
        if len(self.rows) < MOST:
            self.spec, task = spec, answers_for(spec)
            self.rows += [each.row for each in found]
            self.times.append(1000 * seconds / len(found))
            self.answers += [(each.row, guess) for each in found if (guess := task.guess(each)) is not None]


class Shadowing:
    """Reports once, on another thread: after so many windows or seconds, or at the candidate's first failure."""

    def __init__(
        self, current: Lane, candidate: Served, windows: int, seconds: float, report: Callable[[Shadow], None]
    ) -> None:
        self._windows, self._report, self._current = min(windows, MOST), report, current
        self._before, self._after, self._lock = _Side(), _Side(), Lock()
        self.over = False
        self._timer = Timer(seconds, self._end)
        self._timer.daemon = True
        self.lane = current.beside(self._answered, lambda _, reason: self._end(reason))
        self.lane.switch(candidate)
        self._timer.start()

    def answered_before(self, spec: Data, found: list[Prediction], seconds: float) -> None:
        self._before.add(spec, found, seconds)

    def drop(self) -> bool:
        """False if it was over already."""
        with self._lock:
            over, self.over = self.over, True
        self._timer.cancel()
        self.lane.close()
        return not over

    def _answered(self, spec: Data, found: list[Prediction], seconds: float) -> None:
        # The current release may be behind, or still loading.
        sides = (self._before, self._after) if self._current.wanted else (self._after,)
        start = max(side.rows[0] if side.rows else 0 for side in sides)
        if all(len(side.rows) - bisect_left(side.rows, start) >= self._windows for side in sides):
            self._end()
        elif any(guess is None for guess in map(answers_for(spec).guess, found)):
            self._end("its answers are not numbers")
        else:
            self._after.add(spec, found, seconds)

    def _end(self, failure: str = "") -> None:
        if self.drop():
            self._report(_summed(self._before, self._after, failure))


def _summed(before: _Side, after: _Side, failure: str) -> Shadow:
    """Models that cut differently are compared on the windows that start nearest each other, within half a stride."""
    old, gaps = list(before.answers), []
    if old and before.spec and after.spec and before.spec.task == after.spec.task:
        task = answers_for(after.spec)
        rows = np.array([row for row, _ in old])
        reach = np.median(np.diff(rows)) / 2 if len(old) > 1 else 0
        for row, guess in list(after.answers):
            if abs(rows[nearest := int(np.abs(rows - row).argmin())] - row) <= reach:
                gaps.append(task.apart(old[nearest][1], guess))
    return Shadow(
        compared=len(gaps),
        gap=sum(gaps) / max(1, len(gaps)),
        latency_ms=median(after.times or [0.0]),
        latency_before_ms=median(before.times or [0.0]),
        failure=failure,
    )
