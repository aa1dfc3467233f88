"""A piece is one tensor as it travels: its whole value, a rounded change to it, or the seed that it was drawn from.

Every board must turn a piece into the same bits, so `applied` uses only operations that IEEE 754 rounds one way:
no logarithms, and no sums whose order a library may choose.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from fedge_core.codings import Coding, Statistic
from fedge_core.tensors import Array

VARIANCE_FLOOR = np.float32(1e-6)  # a tenth of batch norm's usual epsilon: finer differences change no output


@dataclass(frozen=True)
class Whole:
    values: Array


@dataclass(frozen=True)
class Grid:
    """A change of `levels` times `step` at the flat positions `at`, and none elsewhere."""

    step: float  # a float32
    at: Array
    levels: Array


class Drawn(Struct, frozen=True, array_like=True, tag=2):
    """Random starting weights: uniform from `a` to `b`, or bell-shaped with mean `a` and deviation `b`."""

    kind: Literal["uniform", "normal"]
    a: float
    b: float
    seed: Annotated[int, Meta(ge=0)]

    def values(self, size: int) -> Array:
        # NumPy promises that a bit generator's raw stream never changes, which it does not for its distributions.
        bits = np.random.PCG64(self.seed)
        if self.kind == "uniform":
            return (self.a + (self.b - self.a) * ((bits.random_raw(size) >> np.uint64(11)) / 2**53)).astype(np.float32)
        # Twelve uniform numbers add up to a variance of one, and nearly to a Gaussian.
        total = bits.random_raw(3 * size).view(np.uint16).reshape(size, 12).sum(1, np.int64)
        return np.asarray(self.a + self.b * ((total + 6) / 2**16 - 6), np.float32)


Piece = Whole | Grid | Drawn


def unit(name: str, coding: Coding | None, model: Mapping[str, Array]) -> Array | None:
    """What each element's step is multiplied by, if anything: a variance's own size, or a mean's deviation."""
    if not isinstance(coding, Statistic):
        return None
    variance = model[coding.variance].ravel() + VARIANCE_FLOOR
    return variance if name == coding.variance else np.sqrt(variance)


def amounts(grid: Grid, units: Array | None) -> Array:
    """The change at each of a grid's positions."""
    change: Array = grid.levels.astype(np.float32) * np.float32(grid.step)
    return change if units is None else change * units[grid.at]


def applied(pieces: Mapping[str, Piece], model: Mapping[str, Array], codings: Mapping[str, Coding]) -> dict[str, Array]:
    """The model after a patch."""
    new = dict(model)
    for name, piece in pieces.items():
        old, coding = model[name], codings.get(name)
        if isinstance(piece, Whole):
            new[name] = piece.values
        elif isinstance(piece, Drawn):
            new[name] = piece.values(old.size).reshape(old.shape)
        else:
            flat = old.flatten()
            flat[piece.at] += amounts(piece, unit(name, coding, model))
            if isinstance(coding, Statistic) and name == coding.variance:
                np.maximum(flat, np.finfo(np.float32).tiny, out=flat)
            new[name] = flat.reshape(old.shape)
    return new
