"""What a run with several models needs that takes torch, a disk or a thread, and so is handed to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedge_coordinator.calibration import Judge
from fedge_coordinator.programs.variants import Variants
from fedge_coordinator.records import RunState
from fedge_core.learner import Learner
from fedge_core.tensors import Tensors


class Teacher(Protocol):
    def examples(self, model: Tensors, devices: Sequence[Tensors], round: int) -> Tensors:
        """Samples `x` and labels `y` that match the prototypes in these devices' sums; empty if there are none."""

    def credible(self, model: Tensors, examples: Tensors, known: Collection[int]) -> Tensors:
        """Those that do not contradict what the model has learnt of the `known` classes."""

    def lesson(self, model: Tensors, examples: Tensors, hyper: Mapping[str, float], round: int, count: int) -> Tensors:
        """The change in the model's weights over so many steps on the examples."""


@dataclass(frozen=True)
class Outfit:
    variants: Callable[[RunState, Mapping[str, bytes]], Variants]
    learner: Callable[[RunState], Learner]
    teacher: Callable[[RunState, Mapping[str, bytes]], Teacher]
    judge: Judge
    waits: bool  # for slow work, as a simulation does, where it takes no virtual time
