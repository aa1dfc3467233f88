"""The ways in which a board can fit tensors of a release for itself, and the table of what offers them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedge_core.job import Job
from fedge_core.plan import Split
from fedge_learning import thresholds
from fedge_learning.network import Network
from fedge_learning.routine import Routine
from fedge_learning.tasks.anomaly import THRESHOLD


@dataclass(frozen=True)
class Way:
    """A `FitPlan` before it is compiled, where the other fields are explained."""

    name: str  # as `status` shows it
    routine: Routine  # with no uploads. Its kept/ tensors last from one fit of a release to the next
    fitted: tuple[str, ...]  # the global tensors that it rewrites
    least: Mapping[Split, int]
    unlabelled: bool = False
    checked: bool = False
    doubts: tuple[str, ...] = ()
    again: float = 0.25
    hyper: Mapping[str, float] = field(default_factory=dict)


def _threshold(network: Network, job: Job) -> list[Way]:
    """It is fitted only once for each release, or a fault that grows slowly would carry it along."""
    if not job.data.watches:
        return []
    least: dict[Split, int] = {"train": thresholds.FEWEST}
    return [Way("threshold", thresholds.own(job), (THRESHOLD,), least, doubts=(thresholds.FAR,), again=0)]


FITTERS: list[Callable[[Network, Job], list[Way]]] = [_threshold]


def ways_of(network: Network, job: Job) -> list[Way]:
    """The best first."""
    return [way for fitter in FITTERS for way in fitter(network, job)]
