"""Rounds changes to pieces, with error feedback: what one round leaves out is added to the next one's change."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fedge_core import adaptive, fixed
from fedge_core.codings import Adaptive, Coding, Fixed, Statistic
from fedge_core.pieces import MAX_LEVEL, VARIANCE_FLOOR, Grid, Piece, on_grid, term, unit
from fedge_core.tensors import Array, Tensors

STATISTIC_STEP = 1 / 32  # of a channel's deviation for its mean, and of its variance for that


def quantize(
    changes: Mapping[str, Array],
    codings: Mapping[str, Coding],
    model: Mapping[str, Array],
    residuals: Tensors,
    random: np.random.Generator,
    share: float = 1.0,
) -> tuple[dict[str, Piece], Tensors]:
    """The pieces for `changes` to `model`, and the residuals for next time. `share` scales each coding's allowance."""
    pieces: dict[str, Piece] = {}
    left = {}
    # Tensors share a budget only with their own kind: weights and their gradients, say, are on different scales.
    groups: dict[tuple[str, Adaptive], Tensors] = defaultdict(dict)
    for name, change in changes.items():
        coding = codings[name]
        if isinstance(coding, Statistic):
            # The next average makes up for this one's rounding, so there is no residual.
            pieces[name] = _statistic(name, change.ravel(), coding, model)
            continue
        owed = left[name] = np.array(change, np.float32, order="C")
        owed += residuals.get(name, 0)
        if isinstance(coding, Fixed):
            pieces[name], rest = fixed.encode(owed.ravel(), Fixed(coding.bits, coding.keep * share), random)
            left[name] = rest.reshape(owed.shape)
        elif isinstance(coding, Adaptive):
            groups[name.partition("/")[0], coding][name] = owed
    for (_, coding), group in groups.items():
        for name, piece in adaptive.encode(group, Adaptive(coding.bits * share, coding.error), random).items():
            pieces[name] = piece
            values, at = term(piece)
            left[name].reshape(-1)[at] -= values
    return pieces, left


def _statistic(name: str, change: Array, coding: Statistic, model: Mapping[str, Array]) -> Grid:
    step, units = STATISTIC_STEP, unit(name, coding, model)
    if name == coding.variance:
        # A variance that shrinks needs a step that is small beside its new size.
        shrunk = np.min((np.maximum(model[name].ravel() + change, 0) + VARIANCE_FLOOR) / units)
        step *= min(1.0, 2 * float(shrunk))
    relative = change / units
    return on_grid(relative, max(step, float(np.abs(relative).max()) / MAX_LEVEL))
