"""An anomaly detector's answers. A sample is normal unless its label says otherwise, so canaries need no labels."""

from collections.abc import Mapping

import numpy as np

from fedge_agent.data.samples import Flags, Floats, Targets
from fedge_agent.prediction import Errors, Prediction
from fedge_core.job import Data

CLEAR = 2.0  # a score that normal running does not reach by chance


class Anomaly:
    def __init__(self, spec: Data) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {"score": (1,), "anomalous": (1,)}

    def fill(self, found: list[Prediction], outputs: Mapping[str, Floats]) -> None:
        scores, flags = outputs["score"][:, 0].tolist(), (outputs["anomalous"][:, 0] != 0).tolist()
        for prediction, score, anomalous in zip(found, scores, flags, strict=True):
            prediction.score, prediction.anomalous = score, anomalous

    def withheld(self, prediction: Prediction) -> Prediction:
        """An input that overflows the model is not normal."""
        prediction.anomalous = True
        return prediction

    def guess(self, prediction: Prediction) -> bool | None:
        return None if prediction.score is None else prediction.anomalous

    def apart(self, one: bool, other: bool) -> float:
        return float(one != other)

    def decided(self, outputs: Mapping[str, Floats]) -> Targets:
        return np.nan_to_num(outputs["score"][:, 0], nan=CLEAR)

    def truths(self, labels: Targets) -> Targets:
        return np.asarray(labels != 0)

    def presumed(self, truths: Targets, served: Targets) -> Targets:
        """Or a release that had learnt a fault as normal would pass for a better one."""
        return np.asarray(truths | (served > CLEAR))

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        return np.asarray((answers > 1) != truths, np.float64)

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        """Where no anomaly is known, the same answers would do as well anywhere, so chance is a coin."""
        flagged = np.mean(answers > 1) if truths.any() else 0.5
        return np.where(truths, 1 - flagged, flagged)

    def rivals(self, other: Data) -> bool:
        return True

    def shared(self, other: Data, truths: Targets) -> Flags:
        return np.ones(len(truths), bool)

    def strata(self, truths: Targets) -> Targets:
        return truths
