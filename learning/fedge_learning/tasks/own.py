"""The user's own task: a class in the model file that changes the loss, metrics and answers of a built-in one.

It still gives the built-in task's answer, so int8, canaries, serving and comparisons need to know nothing of it.
"""

import re
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedge_core.errors import JobError, nearest
from fedge_core.job import Job
from fedge_core.serving import NOVELTY
from fedge_core.tasks import is_own
from fedge_core.tensors import Tensors
from fedge_learning.front import front_of
from fedge_learning.source import Source, blamed_on_model, importing
from fedge_learning.tasks import Task, task_of
from fedge_learning.tasks.classification import Classification
from fedge_learning.tasks.regression import TARGET_MEAN, TARGET_STD, Regression

OWN = "local/own/"  # and a metric's name: the sum of its values, and their number
NAME, MOST = re.compile(r"[a-z][a-z0-9_]{0,39}"), 16
LARGEST = 1e12  # a value beyond this, as after a division by zero, is left out of its metric
PARTS = "outputs", "loss", "scores", "answers", "metrics"
PROBE = 3  # samples

Named = Mapping[str, Tensor]


class Scale(NamedTuple):
    """Of a regression's target over the training devices. For other tasks they are 0 and 1."""

    mean: Tensor
    std: Tensor


def changed(base: Task, job: Job, source: Source | None) -> Task:
    if not (job.model.task and source):
        return base
    own = _Own(base, _made(job.model.task, source), job, source)
    task = copy(base)
    vars(task).update({name: getattr(own, name) for name in own.REPLACED})
    return task


def metrics(base: Task, totals: Tensors) -> dict[str, float]:
    """The built-in ones, and any of the user's own."""
    sums = {name.removeprefix(OWN): value for name, value in totals.items() if name.startswith(OWN)}
    return base.metrics(totals) | {name: float(total / count) for name, (total, count) in sums.items() if count}


def metrics_of(job: Job) -> list[str]:
    """The names of its own."""
    source = Source.read(Path(job.model.file)) if job.model.task else None
    with importing(source):
        sums = changed(task_of(job.data), job, source).sums()
    return [name.removeprefix(OWN) for name in sums if name.startswith(OWN)]


def _made(name: str, source: Source) -> Any:
    names = vars(source.run())
    if not callable(make := names.get(name)):
        classes = [key for key, value in names.items() if isinstance(value, type)]
        raise JobError(f'model.task: {source.path.name} does not define "{name}"; {nearest(name, classes)}')
    with blamed_on_model(f'model.task "{name}" cannot be made without arguments', source):
        made = make()
    if not any(hasattr(made, part) for part in PARTS):
        raise JobError(f'model.task "{name}" has none of {", ".join(PARTS)}')
    if isinstance(made, torch.nn.Module) and list(made.parameters()):
        raise JobError(f'model.task "{name}" has parameters, which would never be trained; put them in the model')
    return made


class _Own:
    REPLACED = "shape", "wanted", "names", "losses", "sums", "score", "brief", "answers"

    def __init__(self, base: Task, made: Any, job: Job, source: Source) -> None:
        self._base, self._made, self._title = base, made, f'model.task "{job.model.task}"'
        self.shape, self.wanted = base.shape, base.wanted
        if hasattr(made, "outputs"):
            flat = job.data.task in ("classification", "regression")
            if type(made.outputs) is not int or made.outputs < 1 or not flat:
                raise JobError(f"{self._title}: outputs must be a count, and goes with classification or regression")
            self.shape, self.wanted = (made.outputs,), f"the outputs of {self._title}"
        random = torch.Generator().manual_seed(0)
        tensors = front_of(job).tensors() | base.tensors()
        tensors["batch/y"] = base.example_labels(tensors, PROBE, random)
        with blamed_on_model(f"{self._title} fails on a batch of shape {[PROBE, *self.shape]}", source):
            self._check(tensors, torch.randn(PROBE, *self.shape, generator=random).requires_grad_())

    def _check(self, tensors: Named, outputs: Tensor) -> None:
        """Also finds the names of its answers and metrics."""
        self._require("scores", self._scores(outputs), (PROBE, *self._base.shape), self._base.wanted)
        self._require("loss", losses := self.losses(tensors, outputs), (PROBE,), "a loss for each sample")
        if not losses.requires_grad:
            raise JobError(f"{self._title}: loss has no gradient by the model's outputs")
        taken = *self._base.names, NOVELTY, "x"
        more = self._named("answers", self._more(tensors, outputs), lambda name: name not in taken)
        for name, value in more.items():
            self._require(f'answers["{name}"]', value, (PROBE, *getattr(value, "shape", ())[1:]), "a row a sample")
        self.names = (*self._base.names, *more)
        found = self._named("metrics", self._measured(tensors, outputs), is_own)
        for name, value in found.items():
            self._require(f'metrics["{name}"]', value, (PROBE,), "a value for each sample")
        self._metrics = (*found, "loss")

    def _require(self, part: str, value: object, shape: tuple[int, ...], wanted: str) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise JobError(f"{self._title}: {part} must give {wanted}, shape {list(shape)}, and gives {found}")

    def _named(self, part: str, found: object, is_free: Callable[[str], bool]) -> Named:
        if not isinstance(found, Mapping) or len(found) > MOST:
            raise JobError(f"{self._title}: {part} must give a dictionary of at most {MOST} names to tensors")
        for name in found:
            if not is_free(name):
                raise JobError(f'{self._title}: {part} gives "{name}", which is built in; rename it')
            if not (isinstance(name, str) and NAME.fullmatch(name)):
                raise JobError(f"{self._title}: {part} gives {name!r}; a name is up to 40 of a-z, 0-9 and _")
        return found

    def _part(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return getattr(self._made, name, default)

    def _scores(self, outputs: Tensor) -> Tensor:
        scores: Tensor = self._part("scores", lambda same: same)(outputs)
        return scores

    def _more(self, tensors: Named, outputs: Tensor) -> Named:
        scale = Scale(tensors.get(TARGET_MEAN, outputs.new_zeros(1)), tensors.get(TARGET_STD, outputs.new_ones(1)))
        more: Named = self._part("answers", lambda *_: {})(outputs, scale)
        return more

    def _measured(self, tensors: Named, outputs: Tensor) -> Named:
        answers = dict(zip(self.names, self.answers(tensors, outputs), strict=True))
        found: Named = self._part("metrics", lambda *_: {})(answers, tensors["batch/y"])
        return found

    def losses(self, tensors: Named, outputs: Tensor) -> Tensor:
        if not hasattr(self._made, "loss"):
            return self._base.losses(tensors, self._scores(outputs))
        y = self._base.targets(tensors)[:, 0] if isinstance(self._base, Regression) else tensors["batch/y"]
        y = y.clamp(min=0) if isinstance(self._base, Classification) else y  # a sample with no label is masked out
        losses: Tensor = self._made.loss(outputs, y)
        return losses

    def answers(self, tensors: Named, outputs: Tensor) -> tuple[Tensor, ...]:
        more = (value.float() for value in self._more(tensors, outputs).values())
        return *self._base.answers(tensors, self._scores(outputs)), *more

    def sums(self) -> dict[str, Tensor]:
        return self._base.sums() | {OWN + name: torch.zeros(2, dtype=torch.float64) for name in self._metrics}

    def score(self, tensors: Named, outputs: Tensor) -> dict[str, Tensor]:
        sums, real = self._base.score(tensors, self._scores(outputs)), tensors["batch/mask"] > 0
        for name, values in {**self._measured(tensors, outputs), "loss": self.losses(tensors, outputs)}.items():
            # A loss that is no number must show, or divergence would go unseen.
            counted = real if name == "loss" else real & (values.float().abs() < LARGEST)
            sums[OWN + name] = torch.stack([values.float().masked_fill(~counted, 0), counted.float()]).double().sum(1)
        return sums

    def brief(self, sums: Named) -> dict[str, Tensor]:
        own = {name: sums[OWN + name][0] / sums[OWN + name][1].clamp(min=1) for name in self._metrics}
        return self._base.brief(sums) | own
