"""Validation under differential privacy. Each device splits one vote between right and wrong, by its own error."""

import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.learner import VERDICT
from fedge_core.tasks import TASKS
from fedge_core.tensors import Tensors
from fedge_learning.network import Named
from fedge_learning.routine import Routine, once
from fedge_learning.tasks import task_of
from fedge_learning.tasks.regression import ERRORS, TARGET_STD

WORST = 2  # deviations of the target: a device's mean error counts as no more


def device(scoring: Routine, data: Data) -> Routine:
    def verdict(tensors: Named) -> dict[str, Tensor]:
        if data.classes:
            wrong = 1 - task_of(data).brief(tensors)[TASKS[data.task].headline]
        else:
            samples, _, errors = tensors[ERRORS][:3]
            wrong = (errors / samples.clamp(min=1) / (WORST * tensors[TARGET_STD][0].double())).clamp(max=1)
        return {VERDICT: torch.stack([1 - wrong, wrong])}

    zeros = {VERDICT: torch.zeros(2, dtype=torch.float64)}
    return scoring.unsent + once("verdict", verdict, zeros).sending(zeros, "validation")


def metrics(data: Data, model: Tensors, verdicts: Tensors) -> dict[str, float]:
    """Of the mean device."""
    right, wrong = verdicts[VERDICT].clip(0)
    error = float(wrong / (right + wrong))
    return {TASKS[data.task].headline: 1 - error if data.classes else error * WORST * model[TARGET_STD].item()}
