"""The table of tasks. A task says what a model's outputs mean: their loss, their scores, and the exported answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedge_core.job import Data
from fedge_core.tasks import TaskName
from fedge_core.tensors import Array, Tensors
from fedge_learning.tasks.anomaly import Anomaly
from fedge_learning.tasks.classification import Classification
from fedge_learning.tasks.detection import Detection
from fedge_learning.tasks.regression import Regression
from fedge_learning.tasks.segmentation import Segmentation


class Task(Protocol):
    """Where a method takes `tensors`, they are the model's and the batch's."""

    shape: tuple[int, ...]  # of what the model returns for one sample
    outputs: int  # the first axis of that, as it is without `model.task`
    wanted: str  # those outputs in words
    names: tuple[str, ...]  # of what `answers` gives
    metadata: dict[str, str]  # for the exported model
    group_count: int

    def tensors(self) -> dict[str, Tensor]:
        """What the task adds to the model, as it is before the survey."""

    def targets(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The outputs that a least-squares fit aims at, [batch, outputs]."""

    def groups(self, labels: Tensor) -> Tensor:
        """One-hot, [batch, group_count]: which samples are alike, and so can be compared from device to device."""

    def losses(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """Each sample's."""

    def slopes(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """The gradient of each sample's loss by its outputs, in a form that can itself be differentiated."""

    def sums(self) -> dict[str, Tensor]:
        """Zeros for what `score` gives."""

    def score(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> dict[str, Tensor]:
        """A batch's part of the sums that `metrics` needs."""

    def brief(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From one device's sums, those of its metrics that depend on the model, and so tell no fixed count."""

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """Empty if `totals` holds no scores."""

    def answers(self, tensors: Mapping[str, Tensor], outputs: Tensor) -> tuple[Tensor, ...]:
        """What the exported model returns. Boards check a release by the first, so it should move smoothly."""

    def spread(self, tensors: Mapping[str, Tensor]) -> float:
        """The usual size of the first answer's changes from sample to sample."""

    def marks(self, tensors: Mapping[str, Tensor], answers: Sequence[Tensor]) -> Tensor:
        """A batch's part of the sums that `error` needs, as one short float64 vector. int8 is judged by them."""

    def error(self, marks: Array, samples: float) -> float:
        """Of the headline metric: 1 less a share, or else the metric itself."""

    def apart(self, one: Sequence[Tensor], other: Sequence[Tensor]) -> Tensor:
        """[2, batch]: how far two answers disagree, as the model card reports it; and a smooth squared distance."""

    def example_labels(self, tensors: Mapping[str, Tensor], size: int, random: torch.Generator) -> Tensor: ...


TASKS: dict[TaskName, Callable[[Data], Task]] = {
    "classification": Classification,
    "regression": Regression,
    "anomaly": Anomaly,
    "detection": Detection,
    "segmentation": Segmentation,
}


def task_of(data: Data) -> Task:
    return TASKS[data.task](data)
