"""The time that a task has taken. A simulated board reckons it from the graphs that were run."""

from time import monotonic
from typing import Protocol

from fedge_core.plan import Plan, Program


class Stopwatch(Protocol):
    def met(self, program: Program, images: int) -> None:
        """Told of how many images a device has, if it takes their features from a backbone."""

    def ran(self, program: Program, graph: str) -> None:
        """Told after each run of a graph."""

    def coded(self, program: Program, plan: Plan) -> None:
        """Told when the plan's uploads have been coded, and the device's state saved."""

    def seconds(self) -> float:
        """Since the task began."""


class RealStopwatch:
    def __init__(self) -> None:
        self._start = monotonic()

    def met(self, program: Program, images: int) -> None:
        pass

    def ran(self, program: Program, graph: str) -> None:
        pass

    def coded(self, program: Program, plan: Plan) -> None:
        pass

    def seconds(self) -> float:
        return monotonic() - self._start
