"""Rounds changes to pieces, with error feedback: what rounding leaves out is added to the next change."""

from collections.abc import Mapping

import numpy as np

from fedge_core.codings import Coding, Rounded, Statistic
from fedge_core.pieces import VARIANCE_FLOOR, Grid, Piece, amounts, unit
from fedge_core.tensors import Array, Tensors

STATISTIC_STEP = 1 / 32  # of a channel's deviation for its mean, and of its variance for that
MAX_LEVEL = 2**30


def quantize(
    changes: Mapping[str, Array], codings: Mapping[str, Coding], model: Mapping[str, Array], residuals: Tensors
) -> tuple[dict[str, Piece], Tensors]:
    """The pieces for `changes` to `model`, and the residuals to pass with the next changes."""
    pieces: dict[str, Piece] = {}
    left = {}
    for name, change in changes.items():
        coding = codings[name]
        if isinstance(coding, Statistic):
            # The next average makes up for this one's rounding, so there is no residual.
            pieces[name] = statistic(name, change.ravel(), coding, model)
        elif isinstance(coding, Rounded):
            owed = np.add(change, residuals.get(name, 0), dtype=np.float32).ravel()
            grid = pieces[name] = on_grid(owed, coding.step * np.sqrt(np.mean(np.square(owed), dtype=np.float64)))
            owed[grid.at] -= amounts(grid, None)
            left[name] = owed.reshape(change.shape)
    return pieces, left


def on_grid(values: Array, step: float) -> Grid:
    step = float(max(np.float32(step), np.finfo(np.float32).tiny))
    at = np.flatnonzero(np.abs(values) > step / 2)
    levels = np.clip(np.rint(values[at] / step), -MAX_LEVEL, MAX_LEVEL).astype(np.int32)
    return Grid(step, at[levels != 0], levels[levels != 0])


def statistic(name: str, change: Array, coding: Statistic, model: Mapping[str, Array]) -> Grid:
    step, units = STATISTIC_STEP, unit(name, coding, model)
    if name == coding.variance:
        # A variance that shrinks needs a step that is small beside its new size.
        shrunk = np.min((np.maximum(model[name].ravel() + change, 0) + VARIANCE_FLOOR) / units)
        step *= min(1.0, 2 * float(shrunk))
    relative = change / units
    return on_grid(relative, max(step, float(np.abs(relative).max()) / MAX_LEVEL))
