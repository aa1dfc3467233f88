"""Tells one sample from another, whatever file it is in and whatever has been added or deleted around it."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.samples import Integers, Samples
from fedge_core.job import Data
from fedge_core.job.data import ANOMALOUS, NORMAL
from fedge_core.names import fold

VALUES = 1 << 18  # that are read at a time


@dataclass(frozen=True)
class Marks:
    keys: Integers
    labels: Integers  # a hash of each one's, which for a class goes by its name
    reach: int  # keys that are no further apart are one sample's: a ring store's windows shift as it drops old rows

    def among(self, keys: Integers) -> Integers:
        """Where each sample is among these keys, or -1."""
        return located(self.keys, keys, self.reach)


def marks_of(samples: Samples, spec: Data) -> Marks:
    """A store's samples go by where it has them, and any others by their values."""
    named = (NORMAL, ANOMALOUS) if spec.watches else map(name_mark, spec.class_names)
    names = np.array([*named, 0], np.int64)  # the last is for those with no label
    labels = samples.labels[:]
    labels = names[labels] if labels.dtype.kind == "i" else labels.view(np.int32).astype(np.int64)
    if placed := samples.places():
        return Marks(placed[0], labels, placed[1])
    keys = np.empty(len(samples), np.int64)
    for indices in portions(len(samples), spec):
        x, y = samples.take(indices)
        keys[indices] = _hashes(x)
        if y.ndim > 1:
            labels[indices] = _hashes(y)
    if spec.kind == "table":  # where equal rows are common, and each is a sample of its own
        order = np.argsort(keys, kind="stable")
        keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return Marks(keys, labels, 0)


def name_mark(name: str) -> int:
    return _hash(fold(name).encode(errors="replace"))


def located(keys: Integers, known: Integers, reach: int) -> Integers:
    """For each key, the index of a known one within `reach`, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    order = np.argsort(known, kind="stable")
    nearest = order[np.searchsorted(known[order], keys - reach).clip(max=len(known) - 1)]
    return np.where(np.abs(known[nearest] - keys) <= reach, nearest, -1)


def portions(count: int, spec: Data) -> Iterator[Integers]:
    size = max(1, VALUES // prod(spec.sample_shape))
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def _hashes(samples: NDArray[Any]) -> list[int]:
    return [_hash(sample.tobytes()) for sample in samples]


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little") >> 3
