"""The table of tasks, as a board knows them: how an exported model's outputs are read, and how they are marked."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from fedge_agent.data.samples import Flags, Floats, Targets
from fedge_agent.prediction import Errors, Prediction
from fedge_agent.tasks.anomaly import Anomaly
from fedge_agent.tasks.classification import Classification
from fedge_agent.tasks.detection import Detection
from fedge_agent.tasks.regression import Regression
from fedge_agent.tasks.segmentation import Segmentation
from fedge_core.job import Data
from fedge_core.tasks import TaskName

Outputs = Mapping[str, Floats]  # by name, each with a batch axis


class Answers(Protocol):
    """Errors and disagreements run from 0 to 1 in a task that has a `measure`, and are else in the target's unit."""

    shapes: dict[str, tuple[int, ...]]  # of one sample's outputs

    def fill(self, found: list[Prediction], outputs: Outputs) -> None:
        """Gives each prediction its answer. The outputs are all numbers."""

    def withheld(self, prediction: Prediction) -> Prediction:
        """With no answer, or with "unknown" for one."""

    def guess(self, prediction: Prediction) -> Any:
        """Its answer in a few bytes, for a shadow to keep. None if it has none of this task."""

    def apart(self, one: Any, other: Any) -> float:
        """How far two guesses disagree."""

    def decided(self, outputs: Outputs) -> Targets:
        """Each sample's answer, in terms that hold from one release to the next, such as a class's name."""

    def truths(self, labels: Targets) -> Targets:
        """Labels in those terms."""

    def errors(self, answers: Targets, truths: Targets) -> Errors:
        """Each sample's."""

    def by_chance(self, answers: Targets, truths: Targets) -> Errors:
        """The errors of the same answers, given to other samples. So a constant answer gains nothing."""

    def rivals(self, other: Data) -> bool:
        """Whether a model for `other`, of this task, answers the same question."""

    def shared(self, other: Data, truths: Targets) -> Flags:
        """The samples that such a model can be blamed for."""

    def strata(self, truths: Targets) -> Targets | None:
        """Each sample's group, if groups should also count equally."""


@runtime_checkable
class Presuming(Protocol):
    """A task whose labels leave much unsaid."""

    def presumed(self, truths: Targets, served: Targets) -> Targets:
        """The truths, with what the served release's answers to the same samples add to them."""


ANSWERS: dict[TaskName, Callable[[Data], Answers]] = {
    "classification": Classification,
    "regression": Regression,
    "anomaly": Anomaly,
    "detection": Detection,
    "segmentation": Segmentation,
}


def answers_for(spec: Data) -> Answers:
    return ANSWERS[spec.task](spec)
