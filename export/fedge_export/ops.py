"""The array operations that lowerings are written in. Each works in the order its operands already have."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_export.builder import DType, Wire, emit, emit_several, integers
from fedge_export.value import BOOL, FLOAT, INT, Axes, Value, as_value, constant, leader, pointwise, runs

LONG_ROW = 1024


def full(shape: Sequence[int], fill: float, dtype: DType) -> Value:
    return as_value(fill, dtype).expand(shape)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def positions(x: Value, axis: int) -> Value:
    """0, 1, 2, ... along one axis of `x`."""
    return constant(np.arange(x.shape[axis]).reshape(resized([1] * x.rank, axis, -1)))


def compare(op: str, left: Value, right: Value | float) -> Value:
    return pointwise(op, left, as_value(right, left.dtype), dtype=BOOL)


def where(condition: Value, yes: Value, no: Value) -> Value:
    if yes.dtype == BOOL:
        return where(condition, yes.to(INT), no.to(INT)).to(BOOL)
    return pointwise("Where", condition, yes, no, dtype=yes.dtype)


def positive(x: Value) -> Value:
    """1 where x > 0 and 0 elsewhere, in the type of x."""
    if x.dtype == FLOAT:
        # A ramp so steep that only subnormal numbers are on it: one pass, where a comparison and a cast are two.
        return x.map("HardSigmoid", alpha=2.0**126, beta=0.0)
    return compare("Greater", x, 0).to(x.dtype)


def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduce over `axes`, keeping them with size one."""
    order = x.order_with(axes) if op == "ReduceProd" else x.order
    blocks = runs([axis for axis in order if x.shape[axis] != 1], lambda axis: axis in axes)
    reduced = [index for index, block in enumerate(blocks) if block[0] in axes]
    wire = x.wire
    if reduced:
        kept = [x.size(block) for block in blocks if block[0] not in axes]
        source = x.blocks(*blocks)
        if op != "ReduceSum":
            wire = emit(op, [source], kept, axes=reduced, keepdims=0)
        elif x.dtype == FLOAT and reduced == [len(blocks) - 2] and source.shape[-1] >= LONG_ROW:
            # The runtime adds up a few long rows several times faster as a product with ones.
            wire = emit("MatMul", [full([source.shape[-2]], 1, FLOAT).dense(), source], kept)
        else:
            wire = emit(op, [source, integers(reduced)], kept, keepdims=0)
    result = Value.of(wire, [1 if axis in axes else size for axis, size in enumerate(x.shape)], order)
    return result * x.size([axis for axis in axes if axis not in order]) if op == "ReduceSum" else result


def total(x: Value, axes: Sequence[int]) -> Value:
    return reduce("ReduceSum", x, axes)


def mean(x: Value, axes: Sequence[int]) -> Value:
    return reduce("ReduceMean", x, axes)


def around(x: Value, axis: int, order: Axes | None = None) -> tuple[Wire, int, Axes]:
    """A wire in which `axis` is an axis of its own, its place there, and the order of the elements."""
    order = x.order_with([axis]) if order is None else order
    before, after = order[: order.index(axis)], order[order.index(axis) + 1 :]
    return x.blocks(*(group for group in (before, [axis], after) if group)), int(bool(before)), order


def along(op: str, x: Value, axis: int, size: int, *inputs: Wire, dtype: DType | None = None, **more: Any) -> Value:
    """An operator with an `axis` attribute, which leaves that axis with `size` elements."""
    wire, place, order = around(x, axis)
    result = emit(op, [wire, *inputs], resized(wire.shape, place, size), dtype, axis=place, **more)
    return Value.of(result, resized(x.shape, axis, size), order)


def narrow(x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    shape = resized(x.shape, axis, size)
    if axis not in x.order or (size == x.shape[axis] and step == 1):
        return Value(x.wire, shape, x.order)
    wire, place, order = around(x, axis)
    stop = start + size * step
    bounds = [start, stop if stop >= 0 else -x.shape[axis] - 1, place, step]
    result = emit("Slice", [wire, *(integers([bound]) for bound in bounds)], resized(wire.shape, place, size))
    return Value.of(result, shape, order)


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if len(sizes) == 1:
        return [x]
    wire, place, order = around(x, axis)
    inputs = [wire] if len(set(sizes)) == 1 else [wire, integers(sizes)]
    parts = emit_several("Split", inputs, [resized(wire.shape, place, size) for size in sizes], axis=place)
    return [Value.of(part, resized(x.shape, axis, size), order) for part, size in zip(parts, sizes, strict=True)]


def concatenate(parts: Sequence[Value], axis: int, like: Axes | None = None) -> Value:
    """Join along `axis`, in the order `like` or else that of the largest part."""
    parts = [part for part in parts if math.prod(part.shape)]
    if len(parts) == 1:
        return parts[0]
    lead = leader(parts)
    order = (lead if like is None else replace(lead, order=like)).order_with(
        [axis, *(a for part in parts for a in part.order)]
    )
    wires, places, _ = zip(*(around(part, axis, order) for part in parts), strict=True)
    size = sum(part.shape[axis] for part in parts)
    wire = emit("Concat", wires, resized(wires[0].shape, places[0], size), axis=places[0])
    return Value.of(wire, resized(lead.shape, axis, size), order)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    """Widen the last axes by (before, after) elements each. A negative width crops."""
    for axis, (before, after) in enumerate(widths, x.rank - len(widths)):
        x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        left, right = (full(resized(x.shape, axis, max(width, 0)), fill, x.dtype) for width in (before, after))
        x = concatenate([left, x, right], axis)
    return x


def take(x: Value, axis: int, index: Value) -> Value:
    """Replace `axis` by the axes of `index`, as numpy.take does."""
    flat = along("Gather", x, axis, math.prod(index.shape), index.blocks(range(index.rank)))
    return flat.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def take_or(x: Value, axis: int, index: NDArray[Any], fill: float) -> Value:
    """Like `take` with a known index, in which a negative entry reads `fill`."""
    if (index < 0).any():
        index = np.where(index < 0, x.shape[axis], index)
        x = concatenate([x, full(resized(x.shape, axis, 1), fill, x.dtype)], axis)
    return take(x, axis, constant(index))


def put_rows(base: Value, index: Value, rows: Value, accumulate: bool) -> Value:
    """Write (or add) `rows` [count, width] to the rows of `base` [size, width] that `index` [count] names."""
    inputs = [base.dense(), index.reshape(-1, 1).expand(rows.shape).dense(), rows.dense()]
    return Value.of(emit("ScatterElements", inputs, base.shape, reduction="add" if accumulate else "none"))


def kronecker(factors: Sequence[Value]) -> Value:
    """As numpy.kron. Of constants, the graph then holds the small factors, and the runtime multiplies them once."""
    product = factors[0]
    for factor in factors[1:]:
        shape = [a * b for a, b in zip(product.shape, factor.shape, strict=True)]
        left = product.reshape(*(size for length in product.shape for size in (length, 1)))
        right = factor.reshape(*(size for length in factor.shape for size in (1, length)))
        product = (left * right).arranged(range(left.rank)).reshape(*shape)
    return product


def matmul(a: Value, b: Value, bias: Value | None = None) -> Value:
    """The product over the last two axes; any others are a batch."""
    row, column = a.rank - 2, a.rank - 1
    shape = (*a.shape[:-1], b.shape[-1])
    batch = [axis for axis in leader([a, b]).order_with(range(row)) if axis < row and shape[axis] != 1]
    flipped = [row in x.order and column in x.order and x.order.index(row) > x.order.index(column) for x in (a, b)]
    # The left operand may be shared by the whole batch.
    batches = [[batch] if set(batch) & set(a.order) else [], [batch] if batch else []]
    wires = [
        x.blocks(*outer, *(([column], [row]) if flip else ([row], [column])))
        for x, outer, flip in zip((a, b), batches, flipped, strict=True)
    ]
    if not batch and a.dtype.kind == "f":
        flags: dict[str, Any] = {name: 1 for name, flip in zip(("transA", "transB"), flipped, strict=True) if flip}
        if bias is not None:
            wires.append(bias.dense(range(bias.rank), bias.shape[-2:]))
        return Value.of(emit("Gemm", wires, shape[-2:], **flags), shape)
    # The runtime folds a transpose of the last two axes into the product that follows it.
    wires = [_swapped(wire) if flip else wire for wire, flip in zip(wires, flipped, strict=True)]
    product = Value.of(emit("MatMul", wires, (*wires[1].shape[:-2], *shape[-2:])), shape, [*batch, row, column])
    return product if bias is None else product + bias


def _swapped(wire: Wire) -> Wire:
    *batch, row, column = range(len(wire.shape))
    permutation = [*batch, column, row]
    return emit("Transpose", [wire], [wire.shape[axis] for axis in permutation], perm=permutation)
