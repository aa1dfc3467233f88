"""Cuts a split into batches of one fixed size, since graphs have static shapes."""

from collections.abc import Iterator

import numpy as np

from fedge_agent.data.samples import Integers, Samples
from fedge_agent.data.unlabelled import has_label, labelled
from fedge_core.job.data import UNLABELLED, Data
from fedge_core.plan import MIN_SAMPLES, PAIRED, UNMET
from fedge_core.tensors import Tensors

MOST_PERMUTED = 1 << 18  # samples; more are drawn with replacement, so that memory does not grow with the data


def shuffled(samples: Samples, size: int, parts: int, order: np.random.Generator) -> Iterator[Tensors]:
    """For training, `parts` batches a step. The last step of an epoch is filled from that epoch's first samples."""
    mask = np.ones(size, np.float32)
    for indices in _drawn(len(samples), size, parts, order):
        x, y = samples.take(indices)
        yield {"batch/x": x, "batch/y": y, "batch/mask": mask}


def paired(samples: Samples, size: int, others: int, parts: int, order: np.random.Generator) -> Iterator[Tensors]:
    """Labelled batches of `size`, each beside `others` of all the samples."""
    known = labelled(samples)
    enough = len(known) >= MIN_SAMPLES  # or else an update could come of those few alone
    picks = _drawn(len(known), size, parts, order)
    for number, indices in enumerate(_drawn(len(samples), others, parts, order)):
        x, y = samples.take(known[next(picks)] if enough else np.resize(indices, size))
        mask = has_label(y) & enough  # the store may have put an unlabelled sample in the place of a lost one
        y = np.where(mask, y, 0 if y.dtype.kind == "f" else UNLABELLED)
        unmet = (number * others + np.arange(others) < len(samples)).astype(np.float32)
        beside = {PAIRED: samples.take(indices)[0], UNMET: unmet}
        yield {"batch/x": x, "batch/y": y, "batch/mask": mask.astype(np.float32)} | beside


def remarks(train: Samples, spec: Data) -> tuple[str, ...]:
    if not spec.unlabelled or not 0 < len(labelled(train)) < MIN_SAMPLES:
        return ()
    return (f"fewer than {MIN_SAMPLES} training samples have a label, so it trains as if none had",)


def _drawn(count: int, size: int, parts: int, order: np.random.Generator) -> Iterator[Integers]:
    steps = -(-count // (size * parts))
    while True:
        if count > MOST_PERMUTED:
            yield from order.integers(count, size=(parts, size))
        else:
            yield from np.resize(order.permutation(count), (steps * parts, size))


def in_order(samples: Samples, size: int, most: int | None = None) -> Iterator[Tensors]:
    """For sums."""
    if most and len(samples) > most:
        samples = samples.where(np.arange(most) * len(samples) // most)
    for start in range(0, len(samples), size):
        yield padded(samples, np.arange(start, min(start + size, len(samples))), size)


def padded(samples: Samples, indices: Integers, size: int) -> Tensors:
    """A batch of these samples, filled with copies of the last, which the mask takes out."""
    x, y = samples.take(indices[np.minimum(np.arange(size), len(indices) - 1)])
    return {"batch/x": x, "batch/y": y, "batch/mask": (np.arange(size) < len(indices)).astype(np.float32)}
