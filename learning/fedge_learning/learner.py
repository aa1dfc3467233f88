"""A job's two halves: the routines that devices run, and the coordinator's answer to each."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedge_core.job import Job
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import GLOBAL, START, PlanName, Split
from fedge_core.tensors import Tensors
from fedge_learning import (
    odd_units,
    outline,
    personal_scores,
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


def routines(network: Network, job: Job, small: Routine | None = None) -> dict[PlanName, Routine]:
    """`small` is the training of a board that lacks the memory for the job's own, and so to fit a model too."""
    personal, adapted = (personal_scores.device(network, job, kind, fits=not small) for kind in (PERSONAL, ADAPTED))
    training, scoring = small or rounds.device(network, job), _scoring(network)
    if job.privacy.per_device:
        return {
            "survey": private_survey.device(network, job.data),
            "train": training,
            "validate": private_score.device(scoring, job.data),
            "test": scoring.over("all") + adapted,
        }
    if job.privacy.per_sample:
        return {
            "survey": sample_survey.device(job.data),
            "train": training,
            "validate": scoring,  # whose split is empty
            "test": scoring.over("all") + adapted,
        }
    # An outline is of use only if the coordinator may see each device's own.
    outlined = Routine() if job.privacy.secure_aggregation else outline.device(network, job.data)
    return {
        "survey": survey.device(network, job.data) + outlined,
        "train": _validated(network, job, scoring, training),
        "validate": scoring + outlined + personal,
        "test": (scoring + outlined).over("all") + adapted,
        **_probing(network, job, scoring),
    }


def _probing(network: Network, job: Job, scoring: Routine) -> dict[PlanName, Routine]:
    """In a run with several models: the loss by which a device chooses its cluster, or its prototypes."""
    if job.clusters.count == 1:
        return {"probe": prototypes.device(network)} if job.teaching.share else {}
    split: Split = "validation" if job.data.unlabelled else "train"  # which could have under ten labels
    return {"probe": scoring.over(split).staged(most=CHOSEN_BY)}


def _validated(network: Network, job: Job, scoring: Routine, training: Routine) -> Routine:
    """Scoring the model that a device was sent to train costs no download of its own."""
    if not job.privacy.secure_aggregation:
        return scoring + training
    summable.require(job, training)
    return summable.briefly(scoring, network.task) + summable.measured(training)


def _scoring(network: Network) -> Routine:
    def score(tensors: Named) -> dict[str, Tensor]:
        outputs, _ = network(tensors, tensors["batch/x"], train=False)
        return network.task.score(tensors, outputs)

    return summed("score", score, network.task.sums(), "validation")


def example_batch(job: Job, model: Named) -> dict[str, Tensor]:
    """A batch such as devices have, to trace and check graphs with."""
    size, random = job.training.batch_size, torch.Generator().manual_seed(0)
    return {
        "batch/x": front_of(job).examples(model, size, random),
        "batch/y": task_of(job.data).example_labels(model, size, random),
        "batch/mask": (torch.arange(size) < max(1, size - 1)).float(),
    }


def examples_for(job: Job, tensors: Named) -> dict[str, Tensor]:
    """All that a plan's functions may read, but for its hyperparameters."""
    starts = {START + name: value.clone() for name, value in tensors.items() if name.startswith(GLOBAL)}
    return {**tensors, **starts, **example_batch(job, tensors)}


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
        return brief or own.metrics(task, totals) | personal_scores.metrics(task, totals)

    def verdict(self, model: Tensors, totals: Tensors) -> dict[str, float]:
        return private_score.metrics(self.job.data, model, totals)
