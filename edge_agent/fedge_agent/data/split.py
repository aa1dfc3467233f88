"""The split into training and validation. It goes by time, because overlapping windows leak across a random one."""

from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path

import numpy as np

from fedge_agent.data.samples import Flags, Integers, Samples, Targets, entries, entry_type
from fedge_agent.data.spool import Spool

FEWEST_TO_SPLIT = 5


def split(samples: Samples, share: float, span: int, folder: Path | None = None) -> tuple[Samples, Samples]:
    """Training samples, and the last `share` of each class, or of all if they have targets or annotations.

    Each sample covers `span` positions from its own. Long lists of samples are kept in `folder`.
    """
    sizes = np.zeros(1, np.int64)
    for _, labels in samples.chunks():
        counts = np.bincount(_groups(samples, labels), minlength=len(sizes))
        counts[: len(sizes)] += sizes
        sizes = counts
    cuts = np.where(sizes < FEWEST_TO_SPLIT, sizes, sizes - (sizes * share + 0.5).astype(np.int64))

    # Where each class's validation starts. Training windows that reach past that are used for neither.
    edges, overlaps = np.full(len(sizes), -1), np.zeros(len(sizes), np.int64)
    if span > 1:
        for positions, _, groups, ranks in _ranked(samples, len(sizes)):
            first = ranks == cuts[groups]
            edges[groups[first]] = positions[first]
        for positions, labels in samples.chunks():
            before = edges[groups := _groups(samples, labels)] - positions
            overlaps += np.bincount(groups[(before > 0) & (before < span)], minlength=len(sizes))
        # At a small stride the overlap can swallow most of a class, which validating it is not worth.
        swallowed = 2 * overlaps > cuts
        cuts[swallowed], edges[swallowed] = sizes[swallowed], -1

    train, validation = (Spool(entry_type(samples.labels[:0].dtype), folder) for _ in range(2))
    for positions, labels, groups, ranks in _ranked(samples, len(sizes)):
        late, before = ranks >= cuts[groups], edges[groups] - positions
        for spool, chosen in (train, ~late & ((before <= 0) | (before >= span))), (validation, late):
            spool.add(entries(positions[chosen], labels[chosen]))
    first_part, last_part = (
        Samples(samples.parts, index["position"], index["label"], samples.annotations)
        for index in (train.array(), validation.array())
    )
    return first_part, last_part


def kept(folder: Path | None, *selections: tuple[Samples, Callable[[Integers, Targets], Flags]]) -> Samples:
    """One selection after another, from samples of the same parts."""
    found = copy(selections[0][0])
    spool = Spool(entry_type(found.labels[:0].dtype), folder)
    for samples, choose in selections:
        for positions, labels in samples.chunks():
            chosen = choose(positions, labels)
            spool.add(entries(positions[chosen], labels[chosen]))
    index = spool.array()
    found.positions, found.labels = index["position"], index["label"]
    return found


def _groups(samples: Samples, labels: Targets) -> Integers:
    return np.zeros(len(labels), np.int64) if labels.dtype.kind == "f" or samples.annotations else labels


def _ranked(samples: Samples, count: int) -> Iterator[tuple[Integers, Targets, Integers, Integers]]:
    """Positions, labels, groups, and how many of its group come before each sample."""
    met = np.zeros(count, np.int64)
    for positions, labels in samples.chunks():
        groups = _groups(samples, labels)
        sizes, order = np.bincount(groups, minlength=count), np.argsort(groups.astype(np.int16), kind="stable")
        ranks = np.empty(len(groups), np.int64)
        ranks[order] = np.arange(len(groups)) + np.repeat(met - np.cumsum(sizes) + sizes, sizes)
        met += sizes
        yield positions, labels, groups, ranks
