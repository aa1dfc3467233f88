"""Depthwise convolution, as one small matrix for each channel that maps a tile of inputs to a tile of outputs.

The matrix is mostly zeros. But a product of matrices runs so much faster than one of vectors, and tiles overlap so
much less than windows do, that this beats unfolding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedge_export import ops, windows
from fedge_export.builder import DType
from fedge_export.value import Value, constant
from fedge_export.windows import OUTSIDE, Slide, Table


@dataclass(frozen=True)
class _Tiling:
    """One axis of a convolution or of its transpose, cut into tiles."""

    inputs: Table  # [span, tiles]
    outputs: Table  # [size, tiles]
    links: Table  # [taps, size]: the place in an input tile that each tap of each output reads
    length: int  # of the whole output

    @staticmethod
    def of(slide: Slide, size: int, transposed: bool) -> "_Tiling":
        step = size * slide.stride
        available, length = slide.length, slide.count
        if transposed:
            size, step, available, length = step, size, length, available
        size = length if length <= 1.5 * size else size
        taps, places = np.arange(slide.kernel)[:, None] * slide.dilation - slide.padding, np.arange(size)
        reads, misses = np.divmod(places - taps, slide.stride) if transposed else (places * slide.stride + taps, 0)
        count = -(-length // size)
        first, span = (0, available) if count == 1 else (reads.min(), reads.max() - reads.min() + 1)
        inputs, outputs = Slide(available, count, span, step, -first, 1), Slide(length, count, size, size, 0, 1)
        return _Tiling(inputs.table(), outputs.table(), np.where(misses, OUTSIDE, reads - first), length)


@dataclass(frozen=True)
class Depthwise:
    slides: Sequence[Slide]

    def correlate(self, x: Value, weight: Value) -> Value:
        return _apply(self._tilings(transposed=False), x, weight)

    def spread(self, y: Value, weight: Value) -> Value:
        return _apply(self._tilings(transposed=True), y, weight)

    def weight_gradient(self, x: Value, y: Value) -> Value:
        tilings = self._tilings(transposed=False)
        inputs, outputs = _cut(x, [t.inputs for t in tilings]), _cut(y, [t.outputs for t in tilings])
        matrices = ops.matmul(outputs, inputs.swap()).reshape(x.shape[1], -1)
        return ops.matmul(matrices, _placement(tilings, x.dtype).swap())

    def _tilings(self, transposed: bool) -> list[_Tiling]:
        size = round(16 ** (1 / len(self.slides)))  # about 16 outputs in a tile
        return [_Tiling.of(slide, size, transposed) for slide in self.slides]


def _apply(tilings: Sequence[_Tiling], x: Value, weight: Value) -> Value:
    channels, tiles = x.shape[1], _cut(x, [tiling.inputs for tiling in tilings])
    matrices = ops.matmul(weight.reshape(channels, -1), _placement(tilings, x.dtype))
    product = ops.matmul(matrices.reshape(channels, -1, tiles.shape[1]), tiles)
    outputs = [tiling.outputs for tiling in tilings]
    source = windows.batch_first(product, channels, math.prod(table.size for table in outputs))
    return windows.fold(source, outputs, [tiling.length for tiling in tilings])


def _cut(x: Value, tables: Sequence[Table]) -> Value:
    """[channels, places in a tile, tiles * batch]"""
    return windows.rows(windows.unfold(x, tables), x.shape[1], math.prod(map(len, tables)), -1)


def _placement(tilings: Sequence[_Tiling], dtype: DType) -> Value:
    """[taps, elements of a channel's matrix]: 1 where each weight goes."""
    factors = [tiling.links[..., None] == np.arange(len(tiling.inputs)) for tiling in tilings]
    placement = ops.kronecker([constant(factor.astype(dtype)) for factor in factors])
    return placement.reshape(placement.shape[0], -1)
