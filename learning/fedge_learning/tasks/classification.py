"""Classification: the model gives a logit for each class, and the exported model their probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from msgspec import json
from torch import Tensor

from fedge_core.job import Data
from fedge_core.learner import CONFUSION
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, Tensors

LOSS = "local/loss"


class Classification:
    names = TASKS["classification"].answers
    wanted = "one score for each of data.classes"

    def __init__(self, data: Data) -> None:
        self.outputs = self.group_count = len(data.classes)
        self.shape: tuple[int, ...] = (self.outputs,)
        self.metadata = {"classes": json.encode(data.class_names).decode()}

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.groups(tensors["batch/y"])

    def groups(self, labels: Tensor) -> Tensor:
        return (labels[:, None] == torch.arange(self.outputs, device=labels.device)).float()

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """Cross-entropy."""
        return -(outputs.log_softmax(1) * self.targets(tensors)).sum(1)

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        return outputs.softmax(1) - self.targets(tensors)

    def sums(self) -> dict[str, Tensor]:
        return {
            LOSS: torch.zeros((), dtype=torch.float64),
            CONFUSION: torch.zeros(self.outputs, self.outputs, dtype=torch.int64),
        }

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        mask = tensors["batch/mask"]
        return {
            LOSS: (self.losses(tensors, outputs) * mask).sum(),
            CONFUSION: (self.targets(tensors) * mask[:, None]).T @ self.groups(outputs.argmax(1)),
        }

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        confusion = sums[CONFUSION].double()
        hits, samples = confusion.flatten()[:: self.outputs + 1].sum(), confusion.sum().clamp(min=1)
        return {"accuracy": hits / samples, "loss": sums[LOSS] / samples}

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """Macro F1 is over the classes that occur or are predicted."""
        if CONFUSION not in totals or not (samples := totals[CONFUSION].sum()):
            return {}
        confusion = totals[CONFUSION]
        hits, cases = np.diag(confusion), confusion.sum(0) + confusion.sum(1)
        return {
            "accuracy": float(hits.sum() / samples),
            "macro_f1": float(np.mean(2 * hits[cases > 0] / cases[cases > 0])),
            "majority": float(confusion.sum(1).max() / samples),  # the accuracy of always answering the commonest class
            "loss": float(totals[LOSS] / samples),
        }

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        return (outputs.softmax(1),)

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        return 1.0

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        return ((answers[0].argmax(1) != tensors["batch/y"]) * tensors["batch/mask"]).sum(0, keepdim=True).double()

    def error(self, marks: Array, samples: float) -> float:
        return float(marks[0]) / samples

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        return torch.stack([(one[0].argmax(1) != other[0].argmax(1)).float(), (one[0] - other[0]).square().sum(1)])

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor:
        return torch.randint(self.outputs, (size,), generator=random)
