"""Reductions, matrix products, softmax and the classification loss."""

import math
from collections.abc import Sequence
from typing import Any

from fedge_export import ops
from fedge_export.builder import Wire, emit, emit_several, integers
from fedge_export.rules import Result, axes_of, lowers
from fedge_export.value import BOOL, DOUBLE, FLOAT, INT, Value, as_value

Dims = int | Sequence[int] | None


@lowers("sum")
def total(out: Result, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return ops.total(x.to(out.dtype), axes_of(dim, x.rank))


@lowers("mean")
def mean(out: Result, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return ops.mean(x.to(out.dtype), axes_of(dim, x.rank))


@lowers("prod")
def product(out: Result, x: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    return ops.reduce("ReduceProd", x.to(out.dtype), axes_of(dim, x.rank))


@lowers("amax", "max.default", "any")
def largest(out: Result, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return ops.reduce("ReduceMax", x.to(BOOL).to(FLOAT) if out.dtype == BOOL else x, axes_of(dim, x.rank))


@lowers("amin", "min.default", "all")
def smallest(out: Result, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return ops.reduce("ReduceMin", x.to(BOOL).to(FLOAT) if out.dtype == BOOL else x, axes_of(dim, x.rank))


def _place_of(op: str, x: Value, dim: int | None) -> Value:
    x = x if x.dtype.kind == "f" else x.to(FLOAT if x.dtype == BOOL else DOUBLE)
    return ops.along(op, x.reshape(-1) if dim is None else x, (dim or 0) % x.rank, 1, dtype=INT)


@lowers("argmax")
def argmax(out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place_of("ArgMax", x, dim)


@lowers("argmin")
def argmin(out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place_of("ArgMin", x, dim)


@lowers("max.dim")
def largest_with_place(out: Result, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return largest(out, x, dim), argmax(out, x, dim)


@lowers("min.dim")
def smallest_with_place(out: Result, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return smallest(out, x, dim), argmin(out, x, dim)


@lowers("var_mean")
def variance_and_mean(
    out: Result, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    axes = axes_of(dim, x.rank)
    centre = ops.mean(x, axes)
    offset = x - centre
    return ops.total(offset * offset, axes) / (x.size(axes) - (1 if correction is None else correction)), centre


@lowers("var")
def variance(out: Result, x: Value, *args: Any, **kwargs: Any) -> Value:
    return variance_and_mean(out, x, *args, **kwargs)[0]


@lowers("cumsum")
def running_total(out: Result, x: Value, dim: int, **_: Any) -> Value:
    wire, place, order = ops.around(x.to(out.dtype), dim % x.rank)
    return Value.of(emit("CumSum", [wire, integers(place)], wire.shape), x.shape, order)


@lowers("topk")
def top(out: Result, x: Value, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Value, ...]:
    wire, place, order = ops.around(x, dim % x.rank)
    shape = ops.resized(wire.shape, place, k)
    values, places = emit_several("TopK", [wire, integers([k])], [shape, shape], axis=place, largest=int(largest))
    return Value.of(values, out.shape, order), Value.of(Wire(places.node, shape, INT, places.slot), out.shape, order)


@lowers("sort")
def sort(out: Result, x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Value, ...]:
    return top(out, x, x.shape[dim], dim, descending)


@lowers("mm", "bmm")
def matmul(out: Result, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@lowers("addmm", "baddbmm")
def add_matmul(out: Result, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return ops.matmul(a * alpha, b, bias * beta if beta else None)


@lowers("_softmax")
def softmax(out: Result, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ops.along("Softmax", x, dim % x.rank, x.shape[dim])


@lowers("_safe_softmax")
def safe_softmax(out: Result, x: Value, dim: int, dtype: Any = None) -> Value:
    """Attention's softmax, which gives zeros for a row that is masked throughout."""
    if x.wire.node.op in ("MatMul", "Gemm"):
        return softmax(out, x, dim)
    hidden = ops.compare("Equal", largest(out, x, dim), -math.inf)
    return ops.where(hidden, as_value(0, x.dtype), softmax(out, x, dim))


@lowers("_log_softmax")
def log_softmax(out: Result, x: Value, dim: int, half_to_float: bool) -> Value:
    return ops.along("LogSoftmax", x, dim % x.rank, x.shape[dim])


@lowers("_softmax_backward_data")
def softmax_backward(out: Result, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    return y * (grad - ops.total(y * grad, [dim % y.rank]))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(out: Result, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    return grad - y.map("Exp") * ops.total(grad, [dim % y.rank])
