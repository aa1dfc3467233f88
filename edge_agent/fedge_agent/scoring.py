"""Scores a release beside the one that is served, on the same samples wherever both can take them."""

from dataclasses import dataclass
from math import hypot, sqrt
from time import monotonic, perf_counter

import numpy as np
from msgspec.structs import replace

from fedge_agent.data.samples import Floats, Samples, Targets
from fedge_agent.origins import Source
from fedge_agent.prediction import Errors
from fedge_agent.tasks import Outputs, Presuming, answers_for
from fedge_core.errors import DataError, FedgeError
from fedge_core.job import Data
from fedge_core.plan import MIN_SAMPLES
from fedge_core.release import Evidence, Gap, Manifest
from fedge_core.runtime import open_session
from fedge_core.tasks import TASKS
from fedge_core.verdict import overlap_of, same_input

MOST_SAMPLES = 2000
SECONDS, ENOUGH = 30.0, 200  # a slow board stops after so long, once it has scored so many samples
LARGEST = 1e30
LEAST_STEP = 0.25  # by which one image's error is taken to be able to differ


class NoEvidence(Exception):
    """The board has nothing to score with. The message quotes no data."""


class Predictor:
    def __init__(self, model: bytes, manifest: Manifest, unseen: bool, threads: int) -> None:
        self.manifest, self.spec, self.unseen = manifest, manifest.data, unseen
        self._session = open_session(model, threads)
        self.task, self._input = answers_for(self.spec), self._session.get_inputs()[0].name
        self._seconds: list[float] = []

    def __call__(self, x: Floats) -> Outputs:
        """The task's outputs, one sample at a time, as it is served."""
        names, answers = TASKS[self.spec.task].answers, []
        for sample in x:
            began = perf_counter()
            answers.append(self._session.run(None, {self._input: sample[None]})[: len(names)])
            self._seconds.append(perf_counter() - began)
        whole = (np.concatenate(parts, dtype=np.float32) for parts in zip(*answers, strict=True))
        return dict(zip(names, whole, strict=True))

    @property
    def milliseconds(self) -> float:
        return 1000 * float(np.median(self._seconds)) if self._seconds else 0.0


@dataclass(frozen=True)
class _Marks:
    """A model's answers and their truths, in the task's own terms."""

    spec: Data
    answers: Targets
    truths: Targets
    overlap: float  # how many samples go to an independent one

    def errors(self) -> Errors:
        return answers_for(self.spec).errors(self.answers, self.truths)


def evidence(new: Predictor, old: Predictor | None, source: Source) -> Evidence:
    rival = old if old and old.spec.task == new.spec.task and new.task.rivals(old.spec) else None
    paired = bool(rival and same_input(new.spec, rival.spec))
    both = [new, rival] if rival else [new]
    try:
        samples, trained = _fresh(source, new.spec, both)
    except DataError as error:
        if old and not same_input(new.spec, old.spec) and _loads(source, old):
            raise
        raise NoEvidence(error.public) from None
    ours, *theirs = _marked(samples, both if paired else [new])
    if theirs and isinstance(new.task, Presuming):
        truths = new.task.presumed(ours.truths, theirs[0].answers)
        ours, *theirs = (_Marks(each.spec, each.answers, truths, each.overlap) for each in (ours, *theirs))
    if rival and not paired:
        try:
            theirs = _marked(_fresh(source, rival.spec, both)[0], [rival])
        except (DataError, NoEvidence):
            theirs = []

    times = new.milliseconds, rival.milliseconds if rival else 0.0
    # The served release is not blamed for a class that it never knew, so a new class cannot hide a loss on the old.
    shared = [_within(marks, new, rival) for marks in (ours, *theirs)] if rival and theirs else []
    if shared and min(len(marks.truths) for marks in shared) >= MIN_SAMPLES:
        gaps = _gaps(shared[0], shared[1], paired)
        return Evidence("served", len(shared[0].truths), *gaps, new.spec.task, trained, *times)
    gap = _gap(ours.errors(), new.task.by_chance(ours.answers, ours.truths), ours, None)
    return Evidence("chance", len(ours.truths), gap, None, new.spec.task, trained, *times)


def _loads(source: Source, predictor: Predictor) -> bool:
    try:
        return bool(len(source.dataset(predictor.spec, predictor.manifest.validation).all))
    except DataError:
        return False


def _fresh(source: Source, spec: Data, models: list[Predictor]) -> tuple[Samples, bool]:
    """What none of the models trained on; or, failing that, everything and True."""
    shares = [model.manifest.validation for model in models if not model.unseen]
    data = source.dataset(spec, min(shares, default=0.0))
    if shares and len(data.validation) >= MIN_SAMPLES:
        return data.validation, False
    if len(data.all) < MIN_SAMPLES:
        raise NoEvidence(f"it has fewer than {MIN_SAMPLES} labelled samples")
    return data.all, bool(shares)


def _marked(samples: Samples, models: list[Predictor]) -> list[_Marks]:
    """The labels are in the terms of the first model."""
    order, end = np.random.default_rng(0).permutation(len(samples))[:MOST_SAMPLES], monotonic() + SECONDS
    found, labels = [list[Floats]() for _ in models], []
    for at in range(0, len(order), 4):
        x, y = samples.take(order[at : at + 4])
        labels.append(models[0].task.truths(y))
        for model, answers in zip(models, found, strict=True):
            answers.append(_decided(model, x, strict=model is models[0]))
        if at >= ENOUGH and monotonic() > end:
            break
    spec, truths = models[0].spec, np.concatenate(labels)
    overlap = 1 + (overlap_of(spec) - 1) * len(truths) / len(samples)
    return [_Marks(spec, np.concatenate(answers), truths, overlap) for answers in found]


def _decided(model: Predictor, x: Floats, *, strict: bool) -> Targets:
    outputs = model(x)
    if strict and not all(np.isfinite(each).all() for each in outputs.values()):
        raise FedgeError("its answers on this board's data are not all finite")
    return model.task.decided(outputs)


def _within(marks: _Marks, new: Predictor, rival: Predictor) -> _Marks:
    known = new.task.shared(rival.spec, marks.truths)
    return _Marks(marks.spec, marks.answers[known], marks.truths[known], marks.overlap)


def _gaps(ours: _Marks, theirs: _Marks, paired: bool) -> tuple[Gap, Gap | None]:
    new, old = ours.errors(), theirs.errors()
    if not paired:
        one, other = _gap(new, 0 * new, ours, None), _gap(old, 0 * old, theirs, None, unit_of=ours)
        return replace(one, old=other.new, noise=hypot(one.noise, other.noise)), None
    if (strata := answers_for(ours.spec).strata(ours.truths)) is None:
        return _gap(new, old, ours, None), None
    _, which, counts = np.unique(strata, return_inverse=True, return_counts=True)
    weights = (counts >= MIN_SAMPLES)[which] / counts[which]  # a smaller class would show through
    return _gap(new, old, ours, None), _gap(new, old, ours, weights) if weights.any() else None


def _gap(new: Errors, old: Errors, marks: _Marks, weights: Errors | None, unit_of: _Marks | None = None) -> Gap:
    weights = np.ones(len(new)) if weights is None else weights
    weights, floor, unit = weights / weights.sum(), 0.0, 1.0
    if not TASKS[marks.spec.task].measure:
        truths = (unit_of or marks).truths
        # A board whose target hardly moves goes by the error that it is used to.
        unit = max(float(truths.std()), float(np.median(old)) if not unit_of else 0.0) or 1.0
    else:
        # As if one more sample had differed: agreement on a few proves little. An image's mark is not all or nothing.
        step = max(float(np.ptp([new, old])), LEAST_STEP) if TASKS[marks.spec.task].placed else 1.0
        floor = (step * float(np.max(weights))) ** 2
    differences = (new - old) / unit
    variance = float(np.sum((weights * (differences - weights @ differences)) ** 2)) + floor
    means = float(weights @ new) / unit, float(weights @ old) / unit, sqrt(variance * marks.overlap)
    return Gap(*(min(value, LARGEST) for value in means))
