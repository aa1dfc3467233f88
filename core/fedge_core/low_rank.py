"""A matrix as a few outer products of small integers.

A round's change to a layer is a sum of outer products of gradients and inputs, and a few directions hold most of it.
Each direction is found as in Halko et al. (2011), then both its vectors are rounded with the same error an element.
"""

from dataclasses import dataclass

import numpy as np

from fedge_core.pieces import MAX_FACTOR, MAX_WEIGHT, Factors
from fedge_core.tensors import Array

WORTH = 0.2  # a direction is sent if it holds this many squared steps for each number that it takes


@dataclass(frozen=True)
class Directions:
    """The leading singular directions of a matrix, along its shorter side."""

    matrix: Array
    vectors: Array  # one a column
    energies: Array  # squared singular values

    @classmethod
    def of(cls, matrix: Array, rank: int, random: np.random.Generator) -> "Directions":
        wide = _wide(matrix)
        basis = np.linalg.qr(wide @ (random.random((wide.shape[1], rank), np.float32) - 0.5))[0]
        basis = np.linalg.qr(wide @ (wide.T @ basis))[0]
        projected = basis.T @ wide
        energies, turn = np.linalg.eigh(projected @ projected.T)
        return cls(matrix, (basis @ turn)[:, ::-1], np.maximum(energies[::-1], 0))

    def forecast(self, steps: Array) -> Array:
        """For each step, the bits that the factors would take, and the squared norm that they would carry."""
        rows, columns = self.matrix.shape
        energies = self.energies[:, None] / steps**2
        energies *= energies > WORTH * (rows + columns)
        # The entropy of a rounded Gaussian of variance v is near half of log2(1 + 2 pi e v).
        bits = (rows * np.log2(1 + 17 / rows * energies) + columns * np.log2(1 + 17 / columns * energies)) / 2
        return np.array([bits.sum(0), (energies - (energies > 0) * (rows + columns) / 12).sum(0) * steps**2])

    def rounded(self, step: float, unit: float) -> Factors:
        """The factors of `unit` times the matrix."""
        wide, sent = _wide(self.matrix), self.energies > WORTH * sum(self.matrix.shape) * step**2
        lengths = np.sqrt(self.energies[sent])
        first = np.clip(np.rint(self.vectors[:, sent] * lengths / step), -MAX_FACTOR, MAX_FACTOR)
        scale = step**2 / lengths[-1] / MAX_WEIGHT
        weights = np.maximum(1, np.rint(MAX_WEIGHT * lengths[-1] / lengths))
        # Fitting the second factor to the rounded first makes up for some of that rounding.
        weighted = (first * weights).astype(np.float64)
        fit = np.linalg.solve(weighted.T @ weighted + 1e-3 * np.eye(len(weights)), weighted.T) / scale
        second = np.clip(np.rint(fit.astype(np.float32) @ wide), -MAX_FACTOR, MAX_FACTOR)
        left, right = (first.T, second) if wide is self.matrix else (second, first.T)
        return Factors(
            float(np.float32(scale * unit)), weights.astype(np.uint8), left.astype(np.int32), right.astype(np.int32)
        )


def _wide(matrix: Array) -> Array:
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
