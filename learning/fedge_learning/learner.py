"""A job's two halves: the routines that devices run, and the coordinator's answer to each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from msgspec.structs import replace as changed
from torch import Tensor

from fedge_core.job import Job
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import PlanName, Split
from fedge_core.tensors import Tensors
from fedge_learning import (
    odd_units,
    outline,
    own_scores,
    private_score,
    private_survey,
    prototypes,
    rounds,
    sample_survey,
    scales,
    summable,
    survey,
)
from fedge_learning.choice import methods_of
from fedge_learning.front import front_of
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, summed
from fedge_learning.summable import BRIEF
from fedge_learning.tasks import own, task_of

CHOSEN_BY = 256  # samples, at most


def routines(network: Network, job: Job, *, fits: bool = True) -> dict[PlanName, Routine]:
    """`fits` is whether a device has the memory to fit a model of its own."""
    personal, adapted = (own_scores.device(network, job, kind, fits=fits) for kind in (PERSONAL, ADAPTED))

    def outlined(over: Split) -> Routine:
        """An outline is of use only if the coordinator may see each device's own."""
        return Routine() if job.privacy.secure_aggregation else outline.device(network, job.data, over)

    if job.privacy.per_device:
        return {
            "survey": private_survey.device(network, job.data),
            "train": rounds.device(network, job),
            "validate": private_score.device(scoring(network, "validation"), job.data),
            "test": scoring(network, "all") + adapted,
        }
    if job.privacy.per_sample:
        return {
            "survey": sample_survey.device(job.data),
            "train": rounds.device(network, job),
            "validate": scoring(network, "validation"),  # which is empty
            "test": scoring(network, "all") + adapted,
        }
    return {
        "survey": survey.device(network, job.data) + outlined("train"),
        "train": validated(network, job, rounds.device(network, job)),
        "validate": scoring(network, "validation") + outlined("train") + personal,
        "test": scoring(network, "all") + outlined("all") + adapted,
        **probing(network, job),
    }


def probing(network: Network, job: Job) -> dict[PlanName, Routine]:
    """In a run with several models: the loss by which a device chooses its cluster, or its prototypes."""
    if job.clusters.count == 1:
        return {"probe": prototypes.device(network)} if job.teaching.share else {}
    routine = scoring(network, "validation" if job.data.unlabelled else "train")  # which could have under ten labels
    return {"probe": replace(routine, stages=tuple(changed(stage, most=CHOSEN_BY) for stage in routine.stages))}


def validated(network: Network, job: Job, training: Routine) -> Routine:
    """Scoring the model that a device was sent to train costs no download of its own."""
    if job.privacy.epsilon:
        return training
    if not job.privacy.secure_aggregation:
        return scoring(network, "validation") + training
    summable.require(job, training)
    return summable.briefly(scoring(network, "validation"), network.task) + summable.measured(training)


def scoring(network: Network, over: Split) -> Routine:
    def score(tensors: Named) -> dict[str, Tensor]:
        outputs, _ = network(tensors, tensors["batch/x"], train=False)
        return network.task.score(tensors, outputs)

    return summed("score", score, network.task.sums(), over)


def example_batch(job: Job, model: Named) -> dict[str, Tensor]:
    """A batch such as devices have, to trace and check graphs with."""
    size, random = job.training.batch_size, torch.Generator().manual_seed(0)
    return {
        "batch/x": front_of(job).examples(model, size, random),
        "batch/y": task_of(job.data).example_labels(model, size, random),
        "batch/mask": (torch.arange(size) < max(1, size - 1)).float(),
    }


@dataclass(frozen=True)
class JobLearner:
    """The `Learner` of a settled job."""

    job: Job
    normalizes: bool  # false if the job says so, or if the model came from a run that has normalized it

    def hyper(self, round: int) -> dict[str, float]:
        return rounds.hyper(self.job, round)

    @property
    def weighs(self) -> bool:
        return any(method.weigh for method, _ in methods_of(self.job))

    def weigh(self, memory: Tensors, samples: Mapping[str, float]) -> Mapping[str, float]:
        weights = samples
        for method, settings in methods_of(self.job):
            weights = method.weigh(self.job, settings, memory, weights) if method.weigh else weights
        return weights

    def propose(self, plan: PlanName, tally: Tally) -> Proposal:
        if plan == "train":
            return rounds.server(self.job, tally)
        if self.job.privacy.per_sample:
            return sample_survey.server(self.job, tally, self.normalizes)
        server = private_survey.server if self.job.privacy.epsilon else scales.server
        return server(self.job, tally, self.normalizes)

    def compare(self, each: Mapping[str, Tensors]) -> dict[str, tuple[str, ...]]:
        return odd_units.compare(self.job.data, each)[0]

    def metrics(self, totals: Tensors) -> dict[str, float]:
        brief = {name.removeprefix(BRIEF): float(value) for name, value in totals.items() if name.startswith(BRIEF)}
        task = task_of(self.job.data)
        return brief or own.metrics(task, totals) | own_scores.metrics(task, totals)

    def verdict(self, model: Tensors, totals: Tensors) -> dict[str, float]:
        return private_score.metrics(self.job.data, model, totals)
