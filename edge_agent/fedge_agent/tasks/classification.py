"""A classifier's answers. Classes are matched by name, so releases may list them in any order."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedge_agent.data.samples import Flags, Floats, Targets
from fedge_agent.prediction import UNKNOWN, Errors, Prediction
from fedge_core.job import Data
from fedge_core.names import fold


def names_of(spec: Data) -> list[str]:
    return [fold(name) for name in spec.class_names]


class Classification:
    def __init__(self, spec: Data) -> None:
        self._spec, self._classes = spec, spec.class_names
        self.shapes: dict[str, tuple[int, ...]] = {"probabilities": (len(self._classes),)}

    def fill(self, found: list[Prediction], outputs: Mapping[str, Floats]) -> None:
        answers, classes = outputs["probabilities"], self._classes
        for prediction, best, each in zip(found, answers.argmax(1).tolist(), answers.tolist(), strict=True):
            prediction.label, prediction.probabilities = classes[best], dict(zip(classes, each, strict=True))

    def withheld(self, prediction: Prediction) -> Prediction:
        return replace(prediction, label=UNKNOWN)

    def guess(self, prediction: Prediction) -> str | None:
        return prediction.label if prediction.probabilities else None

    def apart(self, one: str, other: str) -> float:
        return float(one != other)

    def decided(self, outputs: Mapping[str, Floats]) -> Targets:
        return self.truths(outputs["probabilities"].argmax(1))

    def truths(self, labels: Targets) -> Targets:
        return np.asarray(np.array(names_of(self._spec))[labels])

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        return np.asarray(answers != truths, np.float64)

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        names, which = np.unique(truths, return_inverse=True)
        shares = [np.mean(answers == name) for name in names] if len(names) > 1 else [1 / len(self._classes)]
        return np.asarray(1 - np.array(shares)[which])

    def rivals(self, other: Data) -> bool:
        return bool(self._common(other))

    def shared(self, other: Data, truths: Targets) -> Flags:
        return np.isin(truths, self._common(other))

    def strata(self, truths: Targets) -> Targets:
        return truths

    def _common(self, other: Data) -> list[str]:
        return [*set(names_of(self._spec)) & set(names_of(other))]
