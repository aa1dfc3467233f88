"""Sliding windows over the spatial axes of [batch, channels, ...] tensors, for convolution and pooling.

Results are stored channel by channel with the batch innermost. A convolution over the whole batch is then one matrix
product with the weights as torch stores them, and each channel is one long row for normalization.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_export import ops
from fedge_export.rules import per_axis
from fedge_export.value import INT, Value, as_value, constant, pointwise

Table = NDArray[Any]
OUTSIDE = -1


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis: `count` places on an input of `length`."""

    length: int
    count: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    def table(self) -> Table:
        """[kernel, count]: the input position that each tap of each window reads."""
        table = np.arange(self.kernel)[:, None] * self.dilation + np.arange(self.count) * self.stride - self.padding
        return np.where((table >= 0) & (table < self.length), table, OUTSIDE)

    def reversed(self) -> "Slide":
        """For stride 1: the slide over the outputs whose taps read the windows that each input position is in."""
        return Slide(self.count, self.length, self.kernel, 1, -self.padding, -self.dilation)


def slides(inputs: Sequence[int], outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    """One Slide for each spatial axis, from the sizes and torch's kernel, stride, padding and dilation."""
    return [Slide(*row) for row in zip(inputs, outputs, *(per_axis(s, len(inputs)) for s in settings), strict=True)]


def channel_major(x: Value) -> Value:
    return x.arranged([*range(1, x.rank), 0])


def rows(x: Value, *shape: int) -> Value:
    """The elements of x with the batch innermost, under a new shape."""
    return x.permute([*range(1, x.rank), 0]).reshape(*shape)


def batch_first(x: Value, *shape: int) -> Value:
    """The inverse of `rows`: `shape` is that of one sample."""
    return x.reshape(*shape, -1).permute([-1, *range(len(shape))])


def unfold(x: Value, tables: Sequence[Table], fill: float = 0) -> Value:
    """[batch, channels, *inputs] to [batch, channels, *taps, *windows], reading `fill` outside the input."""
    offsets = [table * math.prod(x.shape[axis + 1 :]) for axis, table in enumerate(tables, 2)]
    return _look_up(x, offsets, fill)


def fold(windows: Value, tables: Sequence[Table], lengths: Sequence[int]) -> Value:
    """The transpose of `unfold`: each input position sums the taps that read it."""
    shape = [table.shape[side] for side in (0, 1) for table in tables]
    offsets = []
    for axis, (table, length) in enumerate(zip(tables, lengths, strict=True)):
        readers = invert(table, length)
        tap, window = np.divmod(readers, table.shape[1])
        offset = tap * math.prod(shape[axis + 1 :]) + window * math.prod(shape[axis + len(tables) + 1 :])
        offsets.append(np.where(readers == OUTSIDE, OUTSIDE, offset))
    return ops.total(_look_up(windows, offsets, 0), range(2, 2 + len(tables))).reshape(*windows.shape[:2], *lengths)


def invert(table: Table, length: int) -> Table:
    """[readers, length]: for each position, the flat places in `table` that name it."""
    places = np.flatnonzero(table != OUTSIDE)
    places = places[np.argsort(table.ravel()[places], kind="stable")]
    named = table.ravel()[places]
    turn = np.arange(len(named)) - np.searchsorted(named, named)
    readers = np.full((turn.max(initial=0) + 1, length), OUTSIDE)
    readers[turn, named] = places
    return readers


def _look_up(x: Value, offsets: Sequence[Table], fill: float) -> Value:
    """Read each channel at every sum of one offset from each table. A negative offset reads `fill`.

    The graph holds only the tables, which are small. The runtime adds them up when it loads the graph.
    """
    x = channel_major(x.reshape(*x.shape[:2], -1))
    rank, length = len(offsets), x.shape[2]
    grids = []
    for axis, table in enumerate(offsets):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = table.shape
        grids.append(np.where(table < 0, length, table).reshape(shape))
    whole = functools.reduce(np.add, grids)
    if np.array_equal(whole.ravel(), np.arange(length)):
        return x.reshape(*x.shape[:2], *whole.shape)
    index = functools.reduce(Value.__add__, map(constant, grids))
    if whole.max() >= length:
        x = ops.pad(x, [(0, 1)], fill)
        index = pointwise("Min", index, as_value(length, INT)) if whole.max() > length else index
    return ops.take(x, 2, index)
