"""A run's history, boiled down to its curves and its timeline. Each entry is read once, however often it is shown."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from math import ceil
from typing import TypeVar

from msgspec import Struct

from fedge_coordinator.dashboard.reader import Reader
from fedge_coordinator.records import Entry, Timing

MOST_POINTS, MOST_PHASES, MOST_ABSENT = 500, 60, 12

T = TypeVar("T")


class Point(Struct, frozen=True, gc=False):
    """The model of a round, with the time and traffic that it had taken."""

    round: int
    seconds: float
    up: int
    down: int
    metrics: dict[str, float] = {}


class Span(Struct, frozen=True):
    """A phase on the timeline."""

    kind: str
    round: int
    start: float
    end: float
    counted: int
    left_out: int
    timings: tuple[Timing, ...]
    absent: list[tuple[str, str]]  # some of those left out, and why


class Curves(Struct, frozen=True):
    rounds: list[Point]
    validation: list[Point]
    holdout: list[Point]


class Course:
    def __init__(self, run: int) -> None:
        self.run = run
        self._forget()

    def _forget(self) -> None:
        self.spans = deque[Span](maxlen=MOST_PHASES)
        self.last_round: Span | None = None
        self._rounds = {0: Point(0, 0.0, 0, 0)}
        self._validation: dict[int, Point] = {}
        self._holdout: dict[int, Point] = {}
        self._read = 0
        self._last: Entry | None = None

    def catch_up(self, reader: Reader) -> None:
        entries = reader.entries(self.run, max(self._read - 1, 0))
        if self._last and next(entries, None) != self._last:  # a backup has been restored
            self._forget()
            entries = reader.entries(self.run)
        for entry in entries:
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        absent, start = [*islice(entry.left_out.items(), MOST_ABSENT)], self._last.seconds if self._last else 0.0
        counts = len(entry.counted), len(entry.left_out)
        self.spans.append(span := Span(entry.kind, entry.round, start, entry.seconds, *counts, entry.timings, absent))
        now = Point(entry.round, round(entry.seconds, 3), entry.bytes_up, entry.bytes_down)
        if entry.kind in ("survey", "train"):
            self._rounds[entry.round] = now
        if entry.kind == "train":
            self.last_round = span
        for curve, score in (self._validation, entry.validation), (self._holdout, entry.holdout):
            if score and score.metrics:
                made = self._rounds.get(score.round, now)
                metrics = {name: float(f"{value:.6g}") for name, value in score.metrics.items()}
                curve[score.round] = Point(score.round, made.seconds, made.up, made.down, metrics)
        self._read, self._last = self._read + 1, entry

    def curves(self) -> Curves:
        each = self._rounds, self._validation, self._holdout
        return Curves(*(_thinned([curve[round] for round in sorted(curve)]) for curve in each))


def _thinned(points: Sequence[T]) -> list[T]:
    """With the first and the last."""
    return [*points[: -1 : ceil(len(points) / MOST_POINTS) or 1], *points[-1:]]
