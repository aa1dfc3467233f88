"""Samples as the plan runner sees them, whatever they were read from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

UNLABELLED = -1


class Samples:
    """A selection from arrays of shape [n, *sample_shape], which are copied only a batch at a time.

    `positions` count along the first axis of `parts`, as if these were laid end to end.
    """

    def __init__(self, parts: Sequence[NDArray[Any]], positions: Integers, labels: Integers) -> None:
        self.parts = parts
        self.positions = positions
        self.labels = labels
        self._offsets = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indices: NDArray[np.integer[Any]]) -> tuple[Floats, Integers]:
        """The values and class numbers of these samples, in the order asked for."""
        positions = self.positions[indices]
        owners = np.searchsorted(self._offsets, positions, side="right") - 1
        x = np.empty((len(positions), *self.parts[0].shape[1:]), np.float32)
        for owner in set(owners.tolist()):
            owned = owners == owner
            x[owned] = self.parts[owner][positions[owned] - self._offsets[owner]]
        return x, self.labels[indices]

    def where(self, chosen: NDArray[np.bool_]) -> "Samples":
        return Samples(self.parts, self.positions[chosen], self.labels[chosen])


@dataclass(frozen=True)
class Dataset:
    """`all` is every labelled sample, including those that lie between the splits. `notes` quote no data."""

    train: Samples
    validation: Samples
    all: Samples
    notes: tuple[str, ...]
