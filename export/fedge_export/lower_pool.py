"""Pooling, upsampling and padding by reflection or replication."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedge_export import ops, windows
from fedge_export.rules import RULES, Result, Rule
from fedge_export.value import INT, Value, as_value, constant
from fedge_export.windows import OUTSIDE, Table

Ints = Sequence[int]


def _batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else x.reshape(1, *x.shape)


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


def _taps(x: Value, tables: Sequence[Table]) -> Value:
    """[batch, channels, taps, *windows]"""
    return windows.unfold(x, tables, -math.inf).reshape(*x.shape[:2], -1, *(table.shape[1] for table in tables))


def _max_pool(rank: int, tables_of: Callable[..., list[Table]]) -> tuple[Rule, Rule]:
    def forward(out: Result, x: Value, *settings: Any) -> tuple[Value, Value]:
        x = _batched(x, rank)
        tables = tables_of(x.shape[2:], out.shape[-rank:], *settings)
        taps = _taps(x, tables)
        places = _taps(
            constant(np.arange(x.size(range(2, x.rank)), dtype=np.float64).reshape(1, 1, *x.shape[2:])), tables
        )
        winner = ops.compare("Equal", ops.along("ArgMax", taps, 2, 1, dtype=INT), ops.positions(taps, 2))
        return ops.reduce("ReduceMax", taps, [2]), ops.total(ops.where(winner, places, as_value(0, places.dtype)), [2])

    def backward(out: Result, grad: Value, x: Value, *settings: Any) -> Value:
        x, grad = _batched(x, rank), _batched(grad, rank)
        tables = tables_of(x.shape[2:], grad.shape[2:], *settings)
        taps = _taps(x, tables)
        winner = ops.compare("Equal", ops.along("ArgMax", taps, 2, 1, dtype=INT), ops.positions(taps, 2))
        shares = winner.to(x.dtype) * grad.reshape(*x.shape[:2], 1, *grad.shape[2:])
        shares = shares.reshape(*x.shape[:2], *(len(table) for table in tables), *grad.shape[2:])
        return windows.fold(shares, tables, x.shape[2:])

    return forward, backward


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"], RULES[f"max_pool{_rank}d_with_indices_backward"] = _max_pool(
        _rank, _sliding
    )
    RULES[f"adaptive_max_pool{_rank}d"], RULES[f"adaptive_max_pool{_rank}d_backward"] = _max_pool(_rank, _adaptive)
