"""What the coordinator's state machine asks of the learning code, which it cannot import because of torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fedge_core.codings import Adaptive
from fedge_core.plan import PlanName, Upload
from fedge_core.tensors import Tensors

OUTLINE = "local/outline/"  # the uploads by which devices are compared
BY_DOMAIN = "local/domain/"  # small sums that are also added up for each domain
CLIPPED = "local/clipped"  # 1 if the update was over its task's bound; the agent sets it, and no graph
LENGTH = "local/length"  # as that, but the logarithm of the update's norm over the bound
VOTES, VERDICT = "local/votes", "local/verdict"  # a private survey's and score's one upload, of norm at most 1
CONFUSION = "local/confusion"  # a classifier's counts, [true class, answer]


@dataclass(frozen=True)
class Tally:
    """A phase's uploads, reduced, with what the coordinator held when the phase began."""

    totals: Tensors
    uploads: tuple[Upload, ...]
    model: Tensors
    memory: Tensors  # as the last proposal left it
    devices: int  # training devices in the run, chosen for this phase or not
    each: dict[str, Tensors] = field(default_factory=dict)  # in a survey: every device's own sums
    lag: float = 0.0  # rounds by which the updates were late, on average
    round: int = 0
    domains: dict[str, Tensors] = field(default_factory=dict)  # each one's sums under BY_DOMAIN
    upset: bool = False  # some device's kept tensors have been lost, or are not those that it had when it last counted
    noise: float = 0.0  # the deviation of the privacy noise on each element of the totals
    voters: int = 0  # whose votes are in them


@dataclass(frozen=True)
class Proposal:
    """What should become of the model. Changes are compressed, and values reach the devices exactly."""

    changes: Tensors = field(default_factory=dict)
    values: Tensors = field(default_factory=dict)
    memory: Tensors = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # for the operator
    remarks: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for the operator, on single devices
    # Changes that no later patch will make up for: each is rounded like this, and what was owed on it is dropped.
    afresh: Mapping[str, Adaptive] = field(default_factory=dict)
    forget: bool = False  # every device starts its next update with its kept tensors as at the start of the run
    again: bool = False  # a survey needs another pass
    classes: frozenset[str] | None = None  # of which a survey has found samples, if it can tell


class Learner(Protocol):
    @property
    def weighs(self) -> bool:
        """Whether `weigh` is to be asked. If not, updates count by their samples."""

    def weigh(self, memory: Tensors, samples: Mapping[str, float]) -> Mapping[str, float]:
        """The training domains' weights for the next round, on any scale, given their samples."""

    def hyper(self, round: int) -> dict[str, float]:
        """The hyperparameters of a round, counted from 1."""

    def propose(self, plan: PlanName, tally: Tally) -> Proposal:
        """The coordinator's half of a plan."""

    def compare(self, each: Mapping[str, Tensors]) -> dict[str, tuple[str, ...]]:
        """For each device that scored a model, remarks on how its data differs grossly from the others'."""

    def metrics(self, totals: Tensors) -> dict[str, float]:
        """What summed scores say about a model; empty if `totals` holds none."""

    def verdict(self, model: Tensors, totals: Tensors) -> dict[str, float]:
        """The same, for the noised sum of devices' verdicts."""
