"""What a method is: changes to FedAvg's round on the device, and to its step on the coordinator."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from fedge_core.job import Job, Section
from fedge_core.learner import Proposal, Tally
from fedge_core.tensors import Tensors
from fedge_learning.network import Named, Network
from fedge_learning.passes import Pass
from fedge_learning.routine import Routine

S = TypeVar("S", bound=Section)

# A step's tensors. Whatever a hook assigns is that tensor's value in the next step.
State = MutableMapping[str, Tensor]
Rewrite = Callable[[State, Tensor], Tensor]
# The gradients of the batch's loss, with the given tensors in place of the step's own.
Slope = Callable[[Named], dict[str, Tensor]]
# Makes a job's model, as the methods before this one have changed it.
Build = Callable[[Job], nn.Module]

SERVER_OPTIMIZER = "the coordinator's optimizer"
DOMAIN_WEIGHTS = "what weighs the domains"
DRIFT_CORRECTION = "the correction for drift"
GRADIENT = "the way in which a step finds its gradient"  # the role of any method with a `gradients` hook


@dataclass(frozen=True)
class Hooks:
    """What a method adds to a device's round, in the order in which it happens."""

    before: Routine = field(default_factory=Routine)  # the steps; either may declare tensors and uploads
    # Trained beside the model's, from these values. Those under shared/ are averaged as its are.
    weights: dict[str, Tensor] = field(default_factory=dict)
    augment: Rewrite | None = None  # raw samples
    into: Mapping[str, Rewrite] = field(default_factory=dict)  # by a layer's name: its input
    out_of: Mapping[str, Rewrite] = field(default_factory=dict)  # and its output
    adjust: Rewrite | None = None  # scores, for the task's loss alone
    penalty: Callable[[State, Pass], Tensor] | None = None  # added to the batch's mean loss
    gradients: Callable[[State, Slope], dict[str, Tensor]] | None = None  # in place of one call of the slope
    correct: Callable[[State, Named], Named] | None = None  # after clipping; gives the gradients that it changes
    # Given the step's tensors and those that the optimizer rewrote; gives the weights that it overrules.
    constrain: Callable[[Named, Named], Named] | None = None
    after: Routine = field(default_factory=Routine)
    first_round: int = 0  # before this one, and after the last, the steps go without these hooks
    last_round: int | None = None


@dataclass(frozen=True)
class Method(Generic[S]):
    name: str
    settings: type[S]  # the job's table `methods.NAME`, with its defaults
    device: Callable[[Network, Job, S], Hooks] | None = None
    # Given what FedAvg and the methods before this one propose. Memory that it does not pass on is forgotten.
    server: Callable[[Job, S, Tally, Proposal], Proposal] | None = None
    hyper: Callable[[Job, S, int], dict[str, float]] | None = None  # for a round; graphs read them under hyper/
    model: Callable[[Build, S, Job], nn.Module] | None = None  # builds it, for training, scoring and export alike
    # The domains' weights for the next round, from the memory and the weights so far, which begin as their samples.
    weigh: Callable[[Job, S, Tensors, Mapping[str, float]], Mapping[str, float]] | None = None
    local: Callable[[Network, Job, S], list[str]] | None = None  # the tensors that each board has its own of
    settle: Callable[[Job, S], S] | None = None  # fills in the settings whose defaults depend on the job
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for `training` keys that the job leaves out
    fixed: Mapping[str, Any] = field(default_factory=dict)  # `training` keys that the method decides
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # job keys worth tuning, and values to try
    roles: tuple[str, ...] = ()  # each of which only one of a job's methods can have
    obstacle: Callable[[Job], str | None] | None = None  # why it cannot do a job, in words that follow its name
    steps: bool = True  # or else `before` is all of the round, and it goes with no other method
    unlabelled: bool | None = None  # true if it learns from `batch/u`, and false if every sample needs a label
    beside_any: bool = False  # it changes only the data, so it goes even with one that takes no steps
    order: int = 0  # methods apply from the lowest on, and otherwise as the table lists them


def needs_classes(job: Job) -> str | None:
    task = job.data.task
    return None if task == "classification" else f'needs classes, one to a sample, and data.task is "{task}"'
