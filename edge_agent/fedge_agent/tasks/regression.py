"""A regression's answers, in its target's own unit."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedge_agent.data.samples import Flags, Floats, Targets
from fedge_agent.prediction import Errors, Prediction
from fedge_agent.tasks.chance import shuffled_errors
from fedge_core.job import Data
from fedge_core.names import fold

LARGEST = 1e30
SHUFFLES = 20


class Regression:
    def __init__(self, spec: Data) -> None:
        self._target = spec.label
        self.shapes: dict[str, tuple[int, ...]] = {"value": (1,)}

    def fill(self, found: list[Prediction], outputs: Mapping[str, Floats]) -> None:
        for prediction, value in zip(found, outputs["value"][:, 0].tolist(), strict=True):
            prediction.value = value

    def withheld(self, prediction: Prediction) -> Prediction:
        return replace(prediction, value=None)

    def guess(self, prediction: Prediction) -> float | None:
        return prediction.value

    def apart(self, one: float, other: float) -> float:
        return abs(one - other)

    def decided(self, outputs: Mapping[str, Floats]) -> Targets:
        return np.nan_to_num(outputs["value"][:, 0], nan=LARGEST)

    def truths(self, labels: Targets) -> Targets:
        return labels.astype(np.float64)

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        return np.asarray(np.abs(answers - truths), np.float64)

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        return shuffled_errors(self.errors, answers, truths, SHUFFLES)

    def rivals(self, other: Data) -> bool:
        return fold(self._target) == fold(other.label)

    def shared(self, other: Data, truths: Targets) -> Flags:
        return np.ones(len(truths), bool)

    def strata(self, truths: Targets) -> None:
        return None
