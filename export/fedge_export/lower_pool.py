"""Max pooling. The gradient is found from the input again, which is much faster than keeping indices."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedge_export import ops, windows
from fedge_export.rules import RULES, Result
from fedge_export.value import INT, Value, constant, pointwise
from fedge_export.windows import OUTSIDE, Table

Ints = Sequence[int]

MAX_COMPARED = 4  # taps along an axis that are compared one by one; a longer window goes through ArgMax


def _sliding(
    inputs: Ints, outputs: Ints, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), *_: Any
) -> list[Table]:
    return [slide.table() for slide in windows.slides(inputs, outputs, kernel, stride or kernel, padding, dilation)]


def _adaptive(inputs: Ints, outputs: Ints, *_: Any) -> list[Table]:
    tables = []
    for length, count in zip(inputs, outputs, strict=True):
        starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        table = starts + np.arange((ends - starts).max())[:, None]
        tables.append(np.where(table < ends, table, OUTSIDE))
    return tables


class _AxisPool:
    """The maximum along one axis. Pooling the last axis first makes the first of equal values win, as in torch."""

    def __init__(self, x: Value, axis: int, table: Table) -> None:
        self._axis, self._table, self._length = axis, table, x.shape[axis]
        # Windows that lie end to end are a reshape of the input.
        self._tiled = np.array_equal(table.T.ravel(), np.arange(self._length))
        self._taps = self.taps_of(x, -math.inf)
        self._compared = len(table) <= MAX_COMPARED
        if self._compared:
            self._parts = ops.split(self._taps, axis, [1] * len(table))
            self._leaders = list(itertools.accumulate(self._parts, functools.partial(pointwise, "Max")))
        best = self._leaders[-1] if self._compared else ops.reduce("ReduceMax", self._taps, [axis])
        self.result = best.reshape(*ops.resized(x.shape, axis, table.shape[1]))

    def taps_of(self, x: Value, fill: float) -> Value:
        """x with the pooled axis replaced by (taps, windows)."""
        axis = self._axis
        if self._tiled:
            return x.reshape(*x.shape[:axis], *self._table.T.shape, *x.shape[axis + 1 :]).swap(axis, axis + 1)
        return ops.take_or(x, axis, self._table, fill)

    def shares(self, grad: Value) -> Value:
        """In the shape of the taps: `grad` at each window's winner, and zero elsewhere."""
        axis = self._axis
        grad = grad.arranged_like(self.result).reshape(*ops.resized(self._taps.shape, axis, 1))
        if not self._compared:
            winner = ops.along("ArgMax", self._taps, axis, 1, dtype=INT)
            return ops.compare("Equal", ops.positions(self._taps, axis), winner).to(grad.dtype) * grad
        shares: list[Value] = []
        for tap, leader in zip(self._parts[:0:-1], self._leaders[-2::-1], strict=True):
            shares.insert(0, ops.compare("Greater", tap, leader).to(grad.dtype) * grad)
            grad -= shares[0]
        return ops.concatenate([grad, *shares], axis, self._taps.order)

    def backward(self, grad: Value) -> Value:
        axis, shares = self._axis, self.shares(grad)
        shape = ops.resized(grad.shape, axis, self._length)
        if self._tiled:
            return shares.swap(axis, axis + 1).reshape(*shape)
        flat = shares.reshape(*ops.resized(shape, axis, -1))
        return ops.total(ops.take_or(flat, axis, windows.invert(self._table, self._length), 0), [axis]).reshape(*shape)


def _pools(x: Value, tables: Sequence[Table]) -> list[_AxisPool]:
    pools = []
    for axis, table in reversed(list(enumerate(tables, x.rank - len(tables)))):
        pools.append(_AxisPool(x, axis, table))
        x = pools[-1].result
    return pools


def _register(name: str, rank: int, tables_of: Callable[..., list[Table]]) -> None:
    def forward(out: Result, x: Value, *settings: Any) -> tuple[Value, Value]:
        plane = x.shape[-rank:]
        pools = _pools(x, tables_of(plane, out.shape[-rank:], *settings))
        places = constant(np.arange(math.prod(plane)).reshape(plane)).expand(x.shape)
        for axis, pool in zip(range(x.rank - 1, -1, -1), pools, strict=False):
            chosen = pool.shares(ops.full(pool.result.shape, 1, x.dtype)).to(INT) * pool.taps_of(places, 0)
            places = ops.total(chosen, [axis]).reshape(*pool.result.shape)
        return pools[-1].result, places

    def backward(out: Result, grad: Value, x: Value, *settings: Any) -> Value:
        for pool in reversed(_pools(x, tables_of(x.shape[-rank:], grad.shape[-rank:], *settings))):
            grad = pool.backward(grad)
        return grad

    RULES[name], RULES[f"{name}_backward"] = forward, backward


for _rank in (2, 3):
    _register(f"max_pool{_rank}d_with_indices", _rank, _sliding)
    _register(f"adaptive_max_pool{_rank}d", _rank, _adaptive)
