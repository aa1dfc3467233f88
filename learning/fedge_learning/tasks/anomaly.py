"""Anomaly detection: the model gives a sample's distance from normal, and the exported model that over a threshold.

A label is 0 for a sample that is taken for normal, and 1 for a known anomaly, which is only ever scored.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, Tensors
from fedge_learning.histograms import BINS, auroc, binned

THRESHOLD, SPREAD = "input/threshold", "input/spread"  # of the model's distances; the deviation of their logarithms
HISTOGRAMS, FLAGGED, LOSS = "local/histograms", "local/flagged", "local/loss"  # the first two by label

FIRST_THRESHOLD, FIRST_SPREAD = 2.0, 0.2  # until a run's last round has measured them


class Anomaly:
    outputs = group_count = 1
    shape: tuple[int, ...] = (1,)
    names = TASKS["anomaly"].answers
    wanted = "one distance"

    def __init__(self, data: Data) -> None:
        self.metadata: dict[str, str] = {}

    def tensors(self) -> dict[str, Tensor]:
        return {THRESHOLD: torch.tensor([FIRST_THRESHOLD]), SPREAD: torch.tensor([FIRST_SPREAD])}

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.zeros_like(tensors["batch/mask"][:, None])

    def groups(self, labels: Tensor) -> Tensor:
        """Known anomalies are in none, so that they do not make a device's data look odd."""
        return (labels[:, None] == 0).float()

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return outputs[:, 0].log1p()

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return 1 / (1 + outputs)

    def sums(self) -> dict[str, Tensor]:
        return {
            HISTOGRAMS: torch.zeros(2, BINS, dtype=torch.int64),
            FLAGGED: torch.zeros(2, dtype=torch.int64),
            LOSS: torch.zeros((), dtype=torch.float64),
        }

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        members = _by_label(tensors)
        return {
            HISTOGRAMS: members @ binned(outputs),
            FLAGGED: (members @ self.answers(tensors, outputs)[1])[:, 0],
            LOSS: (members[0] * self.losses(tensors, outputs)).sum(),
        }

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        normal = sums[HISTOGRAMS][0].sum().double().clamp(min=1)
        return {"passed": 1 - sums[FLAGGED][0].double() / normal, "loss": sums[LOSS] / normal}

    def metrics(self, totals: Tensors) -> dict[str, float]:
        if HISTOGRAMS not in totals or not totals[HISTOGRAMS][0].any():
            return {}
        (normal, anomalous), (false, caught) = totals[HISTOGRAMS].sum(1).tolist(), totals[FLAGGED].tolist()
        found = {"passed": 1 - false / normal, "loss": float(totals[LOSS]) / normal}
        if anomalous:
            found |= {"auroc": auroc(*totals[HISTOGRAMS]), "caught": caught / anomalous, "chance": 0.5}
        return found

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        score = outputs / tensors[THRESHOLD]
        return score, (score > 1).float()

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        return 1.0

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        """By label, the samples and those that are flagged. Most fleets have no anomalies to give an AUROC."""
        return (_by_label(tensors) @ torch.cat([torch.ones_like(answers[1]), answers[1]], 1)).flatten().double()

    def error(self, marks: Array, samples: float) -> float:
        """Normal and anomalous samples count the same, however rare the second are."""
        normal, false, anomalous, caught = marks.tolist()
        return float(np.mean([false / max(normal, 1), *([1 - caught / anomalous] if anomalous else [])]))

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        gap = (one[0].log1p() - other[0].log1p())[:, 0]
        return torch.stack([(one[1] - other[1])[:, 0].abs(), gap.square()])

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        return torch.randint(2, (size,), generator=random)


def _by_label(tensors: Mapping[str, Tensor]) -> Tensor:
    """[2, batch]."""
    labels = tensors["batch/y"]
    return (labels == torch.arange(2, device=labels.device)[:, None]) * tensors["batch/mask"]
