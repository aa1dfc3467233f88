"""Convolution by minimal filtering (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).

A tile of m outputs of an r-tap filter is A'[(G w) * (B' x)], which takes m + r - 1 products instead of m r. Summed
over channels, the products are one matrix product for each element of the tile. Both gradients are the transposes of
the same linear maps, so they save as much.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_export import ops, windows
from fedge_export.value import Value, constant
from fedge_export.windows import Slide, Table

Matrix = NDArray[Any]

# Interpolation points, besides infinity. Larger tiles would need points that round badly in float32.
POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)


@dataclass(frozen=True)
class Winograd:
    """For stride 1, no dilation and one group. `tile` holds m for each spatial axis."""

    slides: Sequence[Slide]
    tile: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [m + slide.kernel - 1 for m, slide in zip(self.tile, self.slides, strict=True)]

    @property
    def counts(self) -> list[int]:
        return [-(-slide.count // m) for m, slide in zip(self.tile, self.slides, strict=True)]

    def correlate(self, x: Value, weight: Value) -> Value:
        products = ops.matmul(self._weights(weight), self._inputs(x))
        tiles = ops.matmul(self._matrix("A", x).swap(), products.reshape(products.shape[0], -1))
        return _join(tiles, self._output_tables(), weight.shape[0], [slide.count for slide in self.slides])

    def spread(self, y: Value, weight: Value) -> Value:
        products = ops.matmul(self._weights(weight).swap(), self._outputs(y))
        tiles = ops.matmul(self._matrix("B", y), products.reshape(products.shape[0], -1))
        return _join(tiles, self._input_tables(), weight.shape[1], [slide.length for slide in self.slides])

    def weight_gradient(self, x: Value, y: Value) -> Value:
        products = ops.matmul(self._outputs(y), self._inputs(x).swap())
        return ops.matmul(products.reshape(products.shape[0], -1).swap(), self._matrix("G", x))

    def _weights(self, weight: Value) -> Value:
        """[tile elements, outputs, inputs]"""
        taps = weight.reshape(weight.size([0, 1]), -1)
        return ops.matmul(self._matrix("G", weight), taps.swap()).reshape(-1, *weight.shape[:2])

    def _inputs(self, x: Value) -> Value:
        """[tile elements, inputs, tiles * batch]"""
        tiles = ops.matmul(self._matrix("B", x).swap(), _cut(x, self._input_tables()))
        return tiles.reshape(tiles.shape[0], x.shape[1], -1)

    def _outputs(self, y: Value) -> Value:
        """[tile elements, outputs, tiles * batch]"""
        tiles = ops.matmul(self._matrix("A", y), _cut(y, self._output_tables()))
        return tiles.reshape(tiles.shape[0], y.shape[1], -1)

    def _matrix(self, name: str, like: Value) -> Value:
        """A, G or B for all axes at once. One pass over the tiles is faster than a cheaper pass for each axis."""
        factors = [toom_cook(m, slide.kernel)[name] for m, slide in zip(self.tile, self.slides, strict=True)]
        return ops.kronecker([constant(factor.astype(like.dtype)) for factor in factors])

    def _input_tables(self) -> list[Table]:
        axes = zip(self.slides, self.counts, self.spans, self.tile, strict=True)
        return [Slide(slide.length, count, span, m, slide.padding, 1).table() for slide, count, span, m in axes]

    def _output_tables(self) -> list[Table]:
        axes = zip(self.slides, self.counts, self.tile, strict=True)
        return [Slide(slide.count, count, m, m, 0, 1).table() for slide, count, m in axes]


def toom_cook(m: int, r: int) -> dict[str, Matrix]:
    """A, G and B, scaled so that float32 holds A and B exactly."""
    points = np.array(POINTS[: m + r - 2], np.float64)

    def powers(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scale = np.append(np.prod(points[:, None] - points + np.eye(len(points)), axis=1), 1)
    inverse = (np.linalg.inv(powers(m + r - 1)) * scale).round(10) + 0.0  # Adding zero turns -0 into 0.
    return {"A": powers(m), "G": powers(r) / scale[:, None], "B": inverse}


def _cut(x: Value, tables: Sequence[Table]) -> Value:
    """[places in a tile, channels * tiles * batch]. The channels count as one more axis to slide along."""
    tiles = windows.unfold(x.reshape(x.shape[0], 1, *x.shape[1:]), [np.arange(x.shape[1])[None], *tables])
    return windows.rows(tiles, math.prod(map(len, tables)), -1)


def _join(tiles: Value, tables: Sequence[Table], channels: int, lengths: Sequence[int]) -> Value:
    """The transpose of `_cut`."""
    source = windows.batch_first(tiles, 1, channels * math.prod(table.size for table in tables))
    joined = windows.fold(source, [np.arange(channels)[None], *tables], [channels, *lengths])
    return joined.reshape(-1, channels, *lengths)
