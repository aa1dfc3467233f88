"""What a plan may upload under secure aggregation, where the coordinator sees only sums, and may compare them."""

from dataclasses import replace

import torch
from torch import Tensor

from fedge_core.codings import Exact
from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.learner import BY_DOMAIN, CLIPPED, LENGTH
from fedge_core.plan import Stage, Upload
from fedge_learning.choice import methods_of
from fedge_learning.network import Named
from fedge_learning.routine import Routine
from fedge_learning.tasks import Task

BRIEF = "local/brief/"  # and a metric's name


def briefly(scoring: Routine, task: Task) -> Routine:
    """Each device's own metrics, to be averaged, in place of its counts.

    Its counts of each class never change, so their sums over changing cohorts could be solved for each device.
    """

    def brief(tensors: Named) -> dict[str, Tensor]:
        return {BRIEF + name: value for name, value in task.brief(tensors).items()}

    zeros = {name: torch.zeros_like(value) for name, value in brief(scoring.tensors).items()}
    uploads = tuple(Upload(name, Exact(), "mean", "aggregate", "validation") for name in zeros)
    return scoring.unsent + Routine({"brief": brief}, zeros, (Stage("brief"),), uploads)


def measured(training: Routine) -> Routine:
    """With the update's length, in place of whether it was clipped."""
    uploads = tuple(upload for upload in training.uploads if upload.tensor != CLIPPED)
    length = Routine({}, {LENGTH: torch.zeros(1)}, (), (Upload(LENGTH, Exact(), "mean", "aggregate", "train"),))
    return training if uploads == training.uploads else replace(training, uploads=uploads) + length


def require(job: Job, training: Routine) -> None:
    if any(upload.privacy == "sample" for upload in training.uploads):
        raise refusal(job, "it shares data of single samples")
    if any(upload.tensor.startswith(BY_DOMAIN) for upload in training.uploads):
        raise refusal(job, "it needs each domain's own statistics")
    if any(method.weigh for method, _ in methods_of(job)):
        raise refusal(job, "it weighs each update, and in a masked sum every device counts the same")


def refusal(job: Job, why: str) -> JobError:
    return JobError(f'training.method "{job.training.method}" cannot go with privacy.secure_aggregation: {why}')
