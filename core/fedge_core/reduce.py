"""Sums in 64-bit fixed point. Integer addition ignores order, so a total does not depend on who answers first."""

import numpy as np

from fedge_core.tensors import Array


class NarrowSum:
    """For updates, which are large and near zero: one word for each element, with 30 bits after the point."""

    SCALE = 2.0**30
    RANGE = 2.0**32

    def __init__(self, size: int) -> None:
        self._words = np.zeros(size, np.int64)

    def add(self, values: Array, weight: int, at: Array | slice = slice(None)) -> None:
        self._words[at] += np.rint(np.multiply(values, weight * self.SCALE, dtype=np.float64)).astype(np.int64)

    def total(self, divisor: int) -> Array:
        return np.multiply(self._words, 1 / (self.SCALE * divisor), dtype=np.float32)


class WideSum:
    """For aggregates, which are small and on any scale: six words of 40 bits each, from 2**-120 to 2**120.

    The 23 spare bits of a word take the carries of eight million terms.
    """

    UNITS = tuple(2.0**power for power in range(80, -121, -40))
    RANGE = 2.0**120

    def __init__(self, size: int) -> None:
        self._words = np.zeros((len(self.UNITS), size), np.int64)

    def add(self, values: Array, weight: int, at: Array | slice = slice(None)) -> None:
        rest = np.multiply(values, weight, dtype=np.float64)
        for words, unit in zip(self._words, self.UNITS, strict=True):
            digits = np.trunc(rest / unit)
            words[at] += digits.astype(np.int64)
            rest -= digits * unit

    def total(self, divisor: int) -> Array:
        total = np.zeros(self._words.shape[1])
        for words, unit in zip(self._words, self.UNITS, strict=True):
            total += words * unit
        return total / divisor
