"""A board's own model from its labelled samples: its local layers, and fine-tuning (FedHealth; Chen et al., 2020).

A board's validation data cannot show what it forgets of a class that it has never seen. So the targets leave to each
such class the probability that the global model gives it (as in Lee et al., 2022).
"""

import torch
from torch import Tensor

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.plan import OWN
from fedge_learning import tuning
from fedge_learning.choice import methods_of
from fedge_learning.method import needs_classes
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine, once, summed

COUNTS = "local/finetune/counts"
PRESENT = 3  # samples of a class, below which the global model speaks for it
COUNTED = 5000  # samples


def local_tensors(network: Network, job: Job) -> list[str]:
    found = (method.local(network, job, settings) for method, settings in methods_of(job) if method.local)
    return list(dict.fromkeys(name for names in found for name in names))


def finetuning(network: Network, job: Job) -> tuple[Routine, list[str]]:
    """The routine, and the tensors that it rewrites."""
    settings, local, model = job.personal, local_tensors(network, job), network.tensors()
    chosen = tuning.within(network, settings.layers, "personal.layers") if settings.layers else network.trained
    names = [name for name in network.trained if name in local or (settings.finetune and name in chosen)]
    if not names and not local:
        raise JobError("personal.finetune finds no parameter to train; see personal.layers")
    statistics = [name for name in network.statistics if name in local]
    task, classes = network.task, len(job.data.classes)
    smoothing = job.methods.get("smoothing", {}).get("share", 0.0)  # as in the run, or the logits would change size
    offsets = {OWN + name: torch.zeros_like(model[name]) for name in names if name in local}

    def own(tensors: Named) -> dict[str, Tensor]:
        return {name: tensors[name] + tensors[OWN + name] for name in names if name in local}

    def counts(tensors: Named) -> dict[str, Tensor]:
        return {COUNTS: tensors["batch/mask"] @ task.targets(tensors)}

    def loss(tensors: Named) -> Tensor:
        """Running statistics stay as they are, since a board's batches may lack classes."""
        scores, _ = network(tensors, tensors["batch/x"], train=False)
        if needs_classes(job):
            return task.losses(tensors, scores).mean()
        with torch.no_grad():
            before, _ = network(tuning.as_it_came(tensors, [*names, *statistics]), tensors["batch/x"], train=False)
        present = (tensors[COUNTS] >= PRESENT).float()
        if job.model.task:
            logs, losses = task.answers(tensors, scores)[0].clamp(min=1e-12).log(), task.losses(tensors, scores)
        else:
            logs, aims = scores.log_softmax(1), (1 - smoothing) * task.targets(tensors) + smoothing * present / classes
            losses = -(aims * logs).sum(1) / aims.sum(1)
        left = task.answers(tensors, before)[0] * (1 - present)
        return torch.mean((1 - left.sum(1)) * losses - (left * logs).sum(1))

    routine = once("own_layers", own, offsets) if offsets else Routine()
    routine += tuning.restating("own_statistics", network, statistics)
    if names and not needs_classes(job):
        routine += summed("own_classes", counts, {COUNTS: torch.zeros(classes)}, "train").unsent.staged(most=COUNTED)
    if names:
        lr = settings.lr or tuning.usual_lr(job)
        routine += tuning.descent("finetune", network, job, names, loss, settings.steps, lr)
    return routine, [*names, *statistics]
