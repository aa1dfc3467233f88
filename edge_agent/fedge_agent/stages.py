"""Runs a plan's stages over a device's data.

Whatever a plan says, no fold covers fewer than ten samples, and no batch outlasts its fold.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedge_agent import batches
from fedge_agent.data.samples import Dataset, Samples
from fedge_agent.data.unlabelled import labelled
from fedge_agent.origins import Source
from fedge_agent.private import Spending
from fedge_agent.stopwatch import Stopwatch
from fedge_agent.work import Work
from fedge_core import tensors
from fedge_core.account import CLIPPED_SUM, NOISY_MEAN
from fedge_core.engine import Engine
from fedge_core.errors import DataError, PeerError
from fedge_core.messages import Effort
from fedge_core.packing import expand
from fedge_core.plan import HYPER, MAX_PROGRAM, MIN_SAMPLES, PAIRED, START, UNMET, Plan, Program, Stage
from fedge_core.tensors import Array, Tensors, generator


class _State(dict[str, Any]):
    """A plan's tensors. Those that start as zero take no memory unless they are used."""

    def __init__(self, layout: tensors.Layout, given: Tensors) -> None:
        super().__init__(given)
        self._layout = layout

    def __missing__(self, name: str) -> Any:
        return np.zeros(self._layout[name].shape, self._layout[name].dtype)


class Stages:
    def __init__(self, engine: Engine, work: Work, program: Program, given: Tensors, stopwatch: Stopwatch) -> None:
        task = self._task = work.task
        self._engine, self._program, self._stopwatch = engine, program, stopwatch
        self._state = _State(program.layout, given)
        self._state |= {START + name: value for name, value in given.items()}
        self._state |= {HYPER + name: np.array(value, np.float32) for name, value in task.hyper.items()}
        self._state |= tensors.load(expand(task.given, MAX_PROGRAM)) if task.given else {}
        self._order, self._noise = (generator(use, task.seed, work.device, task.round) for use in ("order", "noise"))
        if task.budget:
            # Dropout and augmentation are dealt by place in the batch, and one sample more moves all that follow it.
            # Each sample's part in a sum is its own only to someone who cannot know those draws.
            self._noise = np.random.default_rng(secrets.randbits(128))

    def fetch(self, name: str) -> Array:
        return self._engine.fetch(self._state[name])

    def run(self, plan: Plan, data: Dataset, spending: Spending | None, source: Source | None = None) -> Effort:
        """`source` is for the stages that read unlabelled samples in a job that does not."""
        effort = Effort()
        for stage in plan.stages:
            if not stage.first_round <= self._task.round <= (stage.last_round or self._task.round):
                continue
            if stage.over is None:
                self._run(stage.graph, {})
            elif len(samples := self._samples(stage, data, source)) < MIN_SAMPLES:
                continue
            elif stage.steps and not spending:
                self._train(stage, samples, None)
            elif stage.trains:
                lessons = (
                    samples if data.practice is None or samples is not data.train else samples.where(data.practice)
                )
                effort = self._train(stage, lessons, spending)
            elif spending:
                self._survey(stage, plan, spending)
            else:
                for batch in batches.in_order(samples, self._program.job.training.batch_size, stage.most):
                    self._run(stage.graph, batch)
            for name in "batch/x", "batch/y", "batch/mask", PAIRED, UNMET:
                self._state.pop(name, None)
        return effort

    def _samples(self, stage: Stage, data: Dataset, source: Source | None) -> Samples:
        job = self._program.job
        samples: Samples = getattr(data, stage.over or "all")
        if job.data.unlabelled and stage.unlabelled is False:
            return samples.where(labelled(samples))
        if source and stage.unlabelled and stage.over == "train" and not job.data.unlabelled:
            with suppress(DataError):  # a file that only this reading opens must not cost the plain score
                return source.dataset(replace(job.data, unlabelled=True), job.evaluation.validation).train
        return samples

    def _run(self, graph: str, batch: Tensors) -> None:
        self._state.update(batch)
        self._state.update(self._engine.run(graph, self._state, self._noise))
        self._stopwatch.ran(self._program, graph)

    def _train(self, stage: Stage, samples: Samples, spending: Spending | None) -> Effort:
        training, allowance, began = self._program.job.training, self._task.allowance, self._stopwatch.seconds()
        size = (self._program.layout[PAIRED].shape[0] if stage.paired else training.batch_size) * stage.parts
        if spending:
            full, least = spending.full, 1
            wanted = max(least, round(min(allowance.work, 1) * full))  # more would use its budget up before the end
            gathered = self._private_steps(stage, spending, wanted)
        else:
            full, least = stage.steps or training.epochs * ceil(len(samples) / size), ceil(MIN_SAMPLES / size)
            gathered = self._steps(stage, samples, max(least, round(allowance.work * full)))
        steps = 0
        for steps, _ in enumerate(gathered, 1):
            if stage.then:
                self._run(stage.then, {})
            late = allowance.milliseconds is not None and 1000 * self._stopwatch.seconds() > allowance.milliseconds
            if late and steps >= least:
                break
        return Effort(steps / full, steps, round(1000 * (self._stopwatch.seconds() - began)))

    def _steps(self, stage: Stage, samples: Samples, wanted: int) -> Iterator[None]:
        size = self._program.job.training.batch_size
        if stage.paired:
            shuffled = batches.paired(samples, size, self._program.layout[PAIRED].shape[0], stage.parts, self._order)
        else:
            shuffled = batches.shuffled(samples, size, stage.parts, self._order)
        for _ in range(wanted):
            for batch in islice(shuffled, stage.parts):
                self._run(stage.graph, batch)
            yield

    def _private_steps(self, stage: Stage, spending: Spending, wanted: int) -> Iterator[None]:
        size = self._program.layout[CLIPPED_SUM].size
        for mean in spending.steps(lambda batch: self._gather(stage, batch), size, wanted):
            self._state[NOISY_MEAN] = mean
            yield

    def _survey(self, stage: Stage, plan: Plan, spending: Spending) -> None:
        if self._task.plan != "survey" or len(plan.uploads) != 1:
            raise PeerError("the plan reads the data in a way that sample-level privacy does not cover")
        spec = self._program.layout[name := plan.uploads[0].tensor]
        found = spending.survey(lambda batch: self._gather(stage, batch, name), spec.size)
        self._state[name] = found.astype(spec.dtype).reshape(spec.shape)

    def _gather(self, stage: Stage, batch: Tensors, name: str = CLIPPED_SUM) -> Array:
        """No sum stays among the plan's tensors before it has its noise."""
        self._run(stage.graph, batch)
        return self._engine.fetch(self._state.pop(name)).ravel()
