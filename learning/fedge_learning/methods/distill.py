"""Learning without Forgetting (Li and Hoiem, 2017): the model that the run began with teaches the one in training.

With p and q the softmax at temperature T of the teacher's and the model's scores, over the classes that the teacher
knew, the loss gains weight T^2 H(p, q). For a regression it gains weight times the squared gap between their answers.
"""

import torch
from torch import Tensor

from fedge_core.errors import nearest
from fedge_core.firsts import FIRST
from fedge_core.job import Job, Section
from fedge_core.job.section import Positive, Text
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Network
from fedge_learning.passes import Pass, forward
from fedge_learning.routine import Routine


class Settings(Section, frozen=True):
    weight: Positive = 1.0
    temperature: Positive = 2.0
    new: tuple[Text, ...] = ()  # classes of which the teacher knows nothing


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    model, names = network.tensors(), [*network.trained, *network.statistics]
    old = torch.tensor([name not in settings.new for name in job.data.class_names])

    def penalty(tensors: State, seen: Pass) -> Tensor:
        with torch.no_grad():
            teacher = {**tensors, **{name: tensors[FIRST + name] for name in names}}
            taught = forward(network, teacher, seen.x, train=False).scores
        if not job.data.classes:
            return tensors["hyper/distill"] * (seen.scores - taught).square().mean()
        heat, barred = tensors["hyper/distill_temperature"], -1e4 * (~old).to(taught)
        wanted, given = (taught / heat + barred).softmax(1), (seen.scores / heat + barred).log_softmax(1)
        return -tensors["hyper/distill"] * heat * heat * (wanted * given).sum(1).mean()

    return Hooks(before=Routine(tensors={FIRST + name: model[name].clone() for name in names}), penalty=penalty)


def obstacle(job: Job) -> str | None:
    classes = job.data.class_names
    if job.data.task not in ("classification", "regression"):
        return f'needs classes or a target, and data.task is "{job.data.task}"'
    for name in job.methods["distill"]["new"]:
        if name not in classes:
            return f'has "{name}" in methods.distill.new, which is not a class; {nearest(name, classes)}'
    return None if job.model.weights else "needs a model to learn from; name one in model.weights"


DISTILL = Method(
    "distill",
    Settings,
    device,
    hyper=lambda job, settings, round: {"distill": settings.weight, "distill_temperature": settings.temperature},
    grid={"methods.distill.weight": (1, 0.3, 3)},
    obstacle=obstacle,
)
