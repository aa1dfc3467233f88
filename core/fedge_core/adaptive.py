"""The default coding: spends a budget of bits where it takes away the most squared error.

All tensors share one step, as the theory of rate and distortion asks. For a ladder of steps we forecast each tensor's
bits and error, both rounded element by element and as low-rank factors, and let it take the better way. Then we pick
the coarsest step that is accurate enough, or the finest that the budget allows.
"""

from collections.abc import Mapping

import numpy as np

from fedge_core.codings import Adaptive
from fedge_core.low_rank import Directions
from fedge_core.pieces import MAX_RANK, TINY, Factors, Grid, on_grid
from fedge_core.tensors import Array

# The top bits of a float32 sort it into one of eight bins an octave. The ladder is made of those bins' edges.
SHIFT = 20
EDGES = (np.arange((127 + 16) * 8 + 1, dtype=np.uint32) << SHIFT).view(np.float32).astype(np.float64)
RUNGS = slice((127 - 8) * 8, (127 + 7) * 8)
STEPS = 2 * EDGES[RUNGS]  # from 1/128 to 256, in units of the root mean square of all the tensors
MOMENTS = ((EDGES[:-1] + EDGES[1:]) / 2)[RUNGS.start :] ** np.arange(3)[:, None]

BIT_PRICE = np.log(2) / 6  # the squared steps of error that one more bit takes away, at fine steps
MIN_SIDE = 12  # a thinner matrix has too few directions to choose among
RANK_WORK, MIN_RANK_LIMIT = 2**24, 12  # rank times size is the work of decoding, so large models get lower ranks


def encode(changes: Mapping[str, Array], coding: Adaptive, random: np.random.Generator) -> dict[str, Grid | Factors]:
    flat = {name: change.ravel() for name, change in changes.items()}
    size = sum(map(len, flat.values()))
    unit = float(np.sqrt(sum(np.einsum("i,i", values, values, dtype=np.float64) for values in flat.values()) / size))
    if unit < TINY:
        return {name: on_grid(values, 1.0) for name, values in flat.items()}

    matrices = {name: change for name, change in changes.items() if _is_matrix(change)}
    rest = np.concatenate([np.zeros(1, np.float32), *(flat[name] for name in flat if name not in matrices)])
    forecast = _grid_forecast(rest / unit)
    directions, factored = {}, {}
    for name, change in matrices.items():
        matrix = change.reshape(len(change), -1) / unit
        affordable = int(coding.bits * matrix.size / sum(matrix.shape)) + 4
        rank = min(affordable, *matrix.shape, MAX_RANK, max(MIN_RANK_LIMIT, RANK_WORK // size))
        directions[name] = Directions.of(matrix, rank, random)
        as_grid, as_factors = _grid_forecast(matrix.ravel()), directions[name].forecast(STEPS)
        factored[name] = (_gain(as_factors) > _gain(as_grid)) & (as_factors[0] > 0)
        forecast += np.where(factored[name], as_factors, as_grid)

    bits, carried = forecast
    accurate, dear = np.flatnonzero(carried >= (1 - coding.error) * size), np.flatnonzero(bits > coding.bits * size)
    rung = min(max(accurate.max(initial=0), dear.max(initial=-1) + 1), len(STEPS) - 1)
    step = float(STEPS[rung])
    chosen = {name: directions[name].rounded(step, unit) for name in matrices if factored[name][rung]}
    return {name: chosen.get(name) or on_grid(values, step * unit) for name, values in flat.items()}


def _is_matrix(tensor: Array) -> bool:
    return tensor.ndim > 1 and len(tensor) >= MIN_SIDE and tensor.size >= MIN_SIDE * len(tensor)


def _gain(forecast: Array) -> Array:
    gain: Array = forecast[1] - BIT_PRICE * STEPS**2 * forecast[0]
    return gain


def _grid_forecast(values: Array) -> Array:
    """For each step, the bits that rounding each element would take, and the squared norm that it would carry."""
    histogram = np.bincount(np.abs(values).view(np.int32) >> SHIFT, minlength=len(EDGES) - 1)[RUNGS.start :]
    count, total, energy = np.cumsum((MOMENTS * histogram)[:, ::-1], 1)[:, ::-1][:, : len(STEPS)]
    # A nonzero element costs its position, its sign, and its size, which we take to be geometric.
    level = np.maximum(1, total / np.maximum(count, 1) / STEPS + 0.2)
    position, magnitude = _entropy(np.array([count / len(values), 1 / level]))
    # Bins make the energy a little wrong, which would matter where almost all of it has to be carried.
    energy *= np.dot(values, values) / max(energy[0], TINY)
    return np.array([len(values) * position + count * (1 + level * magnitude), energy - count * STEPS**2 / 10])


def _entropy(chance: Array) -> Array:
    chance = np.clip(chance, 1e-12, 1 - 1e-12)
    bits: Array = -chance * np.log2(chance) - (1 - chance) * np.log2(1 - chance)
    return bits
