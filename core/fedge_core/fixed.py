"""Codings of a fixed width, in three stages: keep the largest elements, clip them, and round them at random.

The first two are biased, and what they leave out is owed to the next round. The last is unbiased, and its noise is not
carried over: at one or two bits the noise is as large as the signal, and feeding it back would make it grow.
"""

import numpy as np

from fedge_core.codings import Fixed
from fedge_core.pieces import TINY, Grid
from fedge_core.tensors import Array

RANGES = {1: 1.0, 2: 2.0, 4: 4.0}  # in root mean squares; a wider coding covers its largest element


def encode(values: Array, coding: Fixed, random: np.random.Generator) -> tuple[Grid, Array]:
    """The piece for a flat tensor, and what is left out of it."""
    at = largest(values, coding.keep)
    kept = clipped(values[at], RANGES.get(coding.bits))
    step, levels = rounded_at_random(kept, coding.bits, random)
    left = values.copy()
    left[at] -= kept
    return Grid(step, at[levels != 0], levels[levels != 0]), left


def largest(values: Array, share: float) -> Array:
    """Positions, in order. The count is rounded up, so no tensor is silenced."""
    if share == 1:
        return np.arange(len(values))
    count = int(np.ceil(share * len(values)))
    return np.sort(np.argpartition(np.abs(values), -count)[-count:])


def clipped(values: Array, reach: float | None) -> Array:
    if reach is None:
        return values
    limit = np.float32(reach * np.sqrt(np.mean(np.square(values, dtype=np.float64))))
    return np.clip(values, -limit, limit)


def rounded_at_random(values: Array, bits: int, random: np.random.Generator) -> tuple[float, Array]:
    """A step and levels whose product is `values` on average (Alistarh et al., 2017). One bit has no level for zero."""
    top = max(1, 2 ** (bits - 1) - 1)
    step = max(np.float32(np.abs(values).max() / top), TINY)
    chance = random.random(len(values), np.float32)
    if bits == 1:
        return float(step), np.where(2 * chance - 1 < values / step, 1, -1).astype(np.int32)
    return float(step), np.clip(np.floor(values / step + chance), -top, top).astype(np.int32)
