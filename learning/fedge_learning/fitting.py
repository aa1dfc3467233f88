"""The ways in which a board can fit tensors of a release for itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.plan import MIN_SAMPLES, Split
from fedge_learning import adaptation, finetuning, thresholds, tuning
from fedge_learning.method import needs_classes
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
    scored: str = ""  # the name under which a run's last score has its result


def _threshold(network: Network, job: Job) -> list[Way]:
    """It is fitted only once for each release, or a fault that grows slowly would carry it along."""
    if not job.data.watches:
        return []
    least: dict[Split, int] = {"train": thresholds.FEWEST}
    return [Way("threshold", thresholds.own(job), (THRESHOLD,), least, doubts=thresholds.DOUBTS, again=0)]


def _personal(network: Network, job: Job) -> list[Way]:
    if job.personal.finetune and (reason := tuning.obstacle(job)):
        raise JobError(f"personal.finetune {reason}")
    if not job.personal.finetune and not finetuning.local_tensors(network, job):
        return []
    routine, fitted = finetuning.finetuning(network, job)
    least: dict[Split, int] = {"train": MIN_SAMPLES, "validation": MIN_SAMPLES}
    name = "fine-tuned" if job.personal.finetune else "local layers"
    return [Way(name, routine, tuple(fitted), least, checked=True, scored=PERSONAL)]


def _adapted(network: Network, job: Job) -> list[Way]:
    if not job.personal.adapt:
        return []
    if reason := tuning.obstacle(job) or needs_classes(job):
        raise JobError(f"personal.adapt {reason}")
    if job.model.task:
        raise JobError("personal.adapt relies on the built-in loss, which model.task changes")
    routine, fitted = adaptation.adaptation(network, job)
    least: dict[Split, int] = {"train": adaptation.fewest(job)}
    return [Way("adapted", routine, tuple(fitted), least, unlabelled=True, doubts=adaptation.DOUBTS, scored=ADAPTED)]


def ways_of(network: Network, job: Job) -> list[Way]:
    """The best first."""
    return [*_threshold(network, job), *_personal(network, job), *_adapted(network, job)]
