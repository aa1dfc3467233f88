"""Samples as the plan runner sees them, whatever they were read from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Targets = NDArray[Any]  # int64 classes, the float32 targets of a regression, or annotations

CHUNK = 1 << 15  # samples


class Part(Protocol):
    """An array, or something on disk that is indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, at: Any, /) -> Any: ...


class Samples:
    """A selection from parts of shape [n, *sample_shape], which are copied only a batch at a time.

    `positions` count along the first axis of `parts`, as if these were laid end to end. Labels that have a shape, such
    as masks, are `annotations`, one beside each part. `labels` then holds only each sample's main class.
    """

    def __init__(self, parts: Sequence[Part], positions: Part, labels: Part, annotations: Sequence[Part] = ()) -> None:
        self.parts = parts
        self.positions = positions
        self.labels = labels
        self.annotations = annotations

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indices: NDArray[np.integer[Any]]) -> tuple[Floats, Targets]:
        """The values and labels of these samples, in the order asked for."""
        positions = self.positions[indices]
        labels = _taken(self.annotations, positions, None) if self.annotations else self.labels[indices]
        return _taken(self.parts, positions, np.float32), labels

    def where(self, chosen: Flags | Integers) -> "Samples":
        indices = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Samples(self.parts, self.positions[indices], self.labels[indices], self.annotations)

    def places(self) -> tuple[Integers, int] | None:
        """If they lie in a store: each one's place there, and by how much that can shift while it stays one sample."""
        return None

    def chunks(self) -> Iterator[tuple[Integers, Targets]]:
        """The positions and labels, some at a time."""
        for start in range(0, len(self), CHUNK):
            yield self.positions[start : start + CHUNK], self.labels[start : start + CHUNK]


@dataclass(frozen=True)
class Dataset:
    """`all` is every labelled sample, including those that lie between the splits. `notes` quote no data."""

    train: Samples
    validation: Samples
    all: Samples
    notes: tuple[str, ...]
    cache: Path | None = None  # a folder for what is worked out from the samples
    practice: Integers | None = None  # the indices in `train` that make an epoch, if not each once


def joined(each: Sequence[Samples]) -> Samples:
    offsets = np.cumsum([0, *(sum(map(len, samples.parts)) for samples in each)])
    return Samples(
        [part for samples in each for part in samples.parts],
        np.concatenate([samples.positions[:] + offset for samples, offset in zip(each, offsets, strict=False)]),
        np.concatenate([samples.labels[:] for samples in each]),
        [part for samples in each for part in samples.annotations],
    )


def _taken(parts: Sequence[Part], positions: Integers, type: Any) -> NDArray[Any]:
    if len(parts) == 1:
        return np.ascontiguousarray(parts[0][positions], type)
    offsets = np.cumsum([0, *map(len, parts)])
    owners = np.searchsorted(offsets, positions, side="right") - 1
    found = np.empty((len(positions), *parts[0].shape[1:]), type or parts[0][:0].dtype)
    for owner in set(owners.tolist()):
        owned = owners == owner
        found[owned] = parts[owner][positions[owned] - offsets[owner]]
    return found


def in_bytes(pixels: Floats) -> NDArray[Any]:
    """Unless that would change them: a user's reader may give any floats."""
    whole = pixels.clip(0, 255).astype(np.uint8)
    return whole if np.array_equal(whole, pixels) else pixels


def entry_type(labels: Any) -> np.dtype[Any]:
    """How a sample's position and label are stored."""
    return np.dtype([("position", np.int64), ("label", labels)])


def entries(positions: Integers, labels: Targets) -> NDArray[Any]:
    made = np.empty(len(positions), entry_type(labels.dtype))
    made["position"], made["label"] = positions, labels
    return made
