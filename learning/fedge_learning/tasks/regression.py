"""Regression: the model gives the target in deviations from the fleet's mean, and the exported model in its own unit.

The loss is Huber's: half the squared error up to `BEND` deviations, and straight from there. So a wild target, or a
device that records it in another unit, pulls no harder than an ordinary large error does.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, Tensors
from fedge_learning.front import LIMIT

TARGET_MEAN, TARGET_STD = "input/target/mean", "input/target/std"
BASELINE = "input/target/baseline"  # the mean of this run's training data, even where the scale is inherited or unused
ERRORS = "local/errors"

BEND = 1.0


class Regression:
    outputs = group_count = 1
    shape: tuple[int, ...] = (1,)
    names = TASKS["regression"].answers
    wanted = "one value"

    def __init__(self, data: Data) -> None:
        self.metadata = {"target": data.label}

    def tensors(self) -> dict[str, Tensor]:
        return {TARGET_MEAN: torch.zeros(1), TARGET_STD: torch.ones(1), BASELINE: torch.zeros(1)}

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        scaled = (tensors["batch/y"][:, None] - tensors[TARGET_MEAN]) / tensors[TARGET_STD]
        return scaled.clamp(-tensors[LIMIT], tensors[LIMIT])

    def groups(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels[:, None])

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        error = outputs - self.targets(tensors)
        slope = error.detach().clamp(-BEND, BEND)
        return (slope * (error - slope / 2)).sum(1)

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return (outputs - self.targets(tensors)).clamp(-BEND, BEND)

    def sums(self) -> dict[str, Tensor]:
        return {ERRORS: torch.zeros(7, dtype=torch.float64)}

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        y, loss = tensors["batch/y"].double(), self.losses(tensors, outputs).double()
        error, trivial = self.answers(tensors, outputs)[0][:, 0].double() - y, tensors[BASELINE].double() - y
        terms = torch.ones_like(y), loss, error.abs(), error * error, trivial.abs(), trivial, trivial * trivial
        return {ERRORS: (torch.stack(terms) * tensors["batch/mask"].double()).sum(1)}

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        means = sums[ERRORS] / sums[ERRORS][0].clamp(min=1)
        return {"mae": means[2], "loss": means[1]}

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """R² is against the scored data's own mean, and is left out if its targets are all the same."""
        if ERRORS not in totals or not totals[ERRORS][0]:
            return {}
        loss, mae, mse, baseline, shift, squares = (totals[ERRORS][1:] / totals[ERRORS][0]).tolist()
        variance = squares - shift**2
        r2 = {"r2": 1 - mse / variance} if variance > 1e-12 * squares else {}
        return {"mae": mae, "rmse": float(np.sqrt(mse)), **r2, "baseline_mae": baseline, "loss": loss}

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        return (outputs * tensors[TARGET_STD] + tensors[TARGET_MEAN],)

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        return float(tensors[TARGET_STD])

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        return ((answers[0][:, 0] - tensors["batch/y"]).abs() * tensors["batch/mask"]).sum(0, keepdim=True).double()

    def error(self, marks: Array, samples: float) -> float:
        return float(marks[0]) / samples

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        gap = (one[0] - other[0])[:, 0]
        return torch.stack([gap.abs(), gap.square()])

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        return self.answers(tensors, torch.randn(size, generator=random))[0]
