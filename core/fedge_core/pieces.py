"""A piece is one tensor as it travels: its whole value, a rounded change to it, or the seed that it was drawn from.

Every board must turn a piece into the same bits, so only operations that IEEE 754 rounds one way are used:
no logarithms, and no inexact sums whose order a library may choose.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from fedge_core.codings import Coding, Statistic
from fedge_core.tensors import Array

MAX_LEVEL, MAX_FACTOR, MAX_WEIGHT, MAX_RANK = 2**30, 2**15, 255, 64
TINY = np.finfo(np.float32).tiny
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


@dataclass(frozen=True)
class Factors:
    """A change of `step` times the sum over k of weights[k] * outer(left[k], right[k]). Left is the first axis."""

    step: float  # a float32
    weights: Array
    left: Array
    right: Array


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


Piece = Whole | Grid | Factors | Drawn


def unit(name: str, coding: Coding | None, model: Mapping[str, Array]) -> Array | None:
    """What each element's step is multiplied by, if anything: a variance's own size, or a mean's deviation."""
    if not isinstance(coding, Statistic):
        return None
    variance = model[coding.variance].ravel() + VARIANCE_FLOOR
    return variance if name == coding.variance else np.sqrt(variance)


def term(piece: Grid | Factors, units: Array | None = None) -> tuple[Array, Array | slice]:
    """A piece's change as float32 values, and their places in the flat tensor."""
    at: Array | slice = slice(None)
    if isinstance(piece, Grid):
        levels, at = piece.levels, piece.at
    else:
        # These are whole numbers below 2**53 throughout, so the product is exact in whatever order it is summed.
        levels = (np.multiply(piece.left.T, piece.weights, dtype=np.float64) @ piece.right.astype(np.float64)).ravel()
    values = levels.astype(np.float32)
    values *= np.float32(piece.step)
    return (values if units is None else values * units[at]), at


def on_grid(values: Array, step: float) -> Grid:
    """A flat tensor, rounded to the nearest multiples of `step`."""
    step = float(max(np.float32(step), TINY))
    at = np.flatnonzero(np.abs(values) > step * 0.500001)
    return Grid(step, at, np.clip(np.rint(values[at] / step), -MAX_LEVEL, MAX_LEVEL).astype(np.int32))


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
            flat, (values, at) = old.flatten(), term(piece, unit(name, coding, model))
            flat[at] += values
            if isinstance(coding, Statistic) and name == coding.variance:
                np.maximum(flat, TINY, out=flat)
            new[name] = flat.reshape(old.shape)
    return new
