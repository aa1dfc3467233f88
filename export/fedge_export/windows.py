"""Sliding windows over the spatial axes of [batch, channels, ...] tensors, for convolution and pooling.

Results are stored channel by channel with the batch innermost. A convolution over the whole batch is then one matrix
product with the weights as torch stores them, and each channel is one long row for normalization.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_export import ops
from fedge_export.rules import per_axis
from fedge_export.value import INT, Value, as_value, constant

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


def slides(inputs: Sequence[int], outputs: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    """One Slide for each spatial axis, from the sizes and torch's kernel, stride, padding and dilation."""
    return [Slide(*row) for row in zip(inputs, outputs, *(per_axis(s, len(inputs)) for s in settings), strict=True)]


def channel_major(x: Value) -> Value:
    order = [*range(1, x.rank), 0]
    return (
        x
        if list(x.order) == [axis for axis in order if x.shape[axis] != 1]
        else Value.of(x.dense(order), x.shape, order)
    )


def unfold(x: Value, tables: Sequence[Table], fill: float = 0) -> Value:
    """[batch, channels, *inputs] to [batch, channels, *taps, *windows], reading `fill` outside the input."""
    x = ops.pad(channel_major(x), [(0, int((table == OUTSIDE).any())) for table in tables], fill)
    offsets = [table % x.shape[axis] * math.prod(x.shape[axis + 1 :]) for axis, table in enumerate(tables, 2)]
    return _look_up(x, offsets)


def fold(windows: Value, tables: Sequence[Table], lengths: Sequence[int]) -> Value:
    """The transpose of `unfold`: each input position sums the taps that read it."""
    rank = len(tables)
    readers = [invert(table, length) for table, length in zip(tables, lengths, strict=True)]
    windows = ops.pad(channel_major(windows), [(0, int((reader == OUTSIDE).any())) for reader in readers])
    offsets = []
    for axis, (reader, table) in enumerate(zip(readers, tables, strict=True), 2):
        tap, window = np.divmod(np.where(reader == OUTSIDE, 0, reader), table.shape[1])
        window[reader == OUTSIDE] = table.shape[1]
        offsets.append(
            tap * math.prod(windows.shape[axis + 1 :]) + window * math.prod(windows.shape[axis + rank + 1 :])
        )
    return ops.total(_look_up(windows, offsets), range(2, 2 + rank)).reshape(*windows.shape[:2], *lengths)


def invert(table: Table, length: int) -> Table:
    """[readers, length]: for each position, the flat places in `table` that name it."""
    places = np.flatnonzero(table != OUTSIDE)
    places = places[np.argsort(table.ravel()[places], kind="stable")]
    named = table.ravel()[places]
    turn = np.arange(len(named)) - np.searchsorted(named, named)
    readers = np.full((turn.max(initial=0) + 1, length), OUTSIDE)
    readers[turn, named] = places
    return readers


def _look_up(x: Value, offsets: Sequence[Table]) -> Value:
    """Read x at every sum of one offset from each table. The graph holds the tables, which are small, and adds them."""
    rank = len(offsets)
    index = as_value(0, INT)
    for axis, table in enumerate(offsets):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = table.shape
        index = index + constant(table.reshape(shape))
    return ops.take(x.reshape(*x.shape[:2], -1), 2, index)
