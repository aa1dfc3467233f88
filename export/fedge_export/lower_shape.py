"""Views, copies, joins and indexing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedge_export import ops
from fedge_export.builder import emit
from fedge_export.rules import Result, Unsupported, axes_of, lowers
from fedge_export.value import BOOL, INT, Value, as_value, constant


@lowers(
    "view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh", "clone",
    "_to_copy",
)  # fmt: skip
def same_elements(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return x.reshape(*out.shape)


@lowers("permute")
def permute(out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.permute(dims)


@lowers("t", "transpose")
def transpose(out: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    return x.swap(first, second)


@lowers("expand")
def expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return x.expand(out.shape)


@lowers("copy", "fill")
def overwrite(out: Result, x: Value, source: Value | float, non_blocking: bool = False) -> Value:
    return as_value(source, out.dtype).expand(out.shape)


@lowers("repeat")
def repeat(out: Result, x: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    spread = x.reshape(*(size for length in shape for size in (1, length)))
    return spread.expand([size for pair in zip(repeats, shape, strict=True) for size in pair])


@lowers("slice")
def cut(out: Result, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    chosen = range(x.shape[dim])[start:end:step]
    return ops.narrow(x, dim % x.rank, chosen.start, len(chosen), step)


@lowers("select")
def select(out: Result, x: Value, dim: int, index: int) -> Value:
    return ops.narrow(x, dim % x.rank, index % x.shape[dim], 1)


@lowers("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(out: Result, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    return ops.split(x, dim % x.rank, sizes)


@lowers("split", "unsafe_split")
def split(out: Result, x: Value, size: int, dim: int = 0) -> list[Value]:
    length = x.shape[dim]
    return ops.split(x, dim % x.rank, [min(size, length - start) for start in range(0, length, size)])


@lowers("unbind")
def unbind(out: Result, x: Value, dim: int = 0) -> list[Value]:
    return split(out, x, 1, dim)


@lowers("cat")
def concatenate(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    return ops.concatenate([part.to(out.dtype) for part in parts], dim % len(out.shape))


@lowers("stack")
def stack(out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    stacked = ops.concatenate([part.to(out.dtype).reshape(1, *part.shape) for part in parts], 0)
    axes = list(range(1, stacked.rank))
    axes.insert(dim % stacked.rank, 0)
    return stacked.permute(axes)


@lowers("slice_scatter")
def slice_scatter(
    out: Result, x: Value, part: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    axis, length = dim % x.rank, x.shape[dim]
    chosen = range(length)[start:end:step]
    if step == 1:
        after = chosen.start + len(chosen)
        before, behind = ops.narrow(x, axis, 0, chosen.start), ops.narrow(x, axis, after, length - after)
        return ops.concatenate([before, part, behind], axis)
    source = np.arange(length)
    source[chosen] = length + np.arange(len(chosen))
    return ops.take(ops.concatenate([x, part], axis), axis, constant(source))


@lowers("select_scatter")
def select_scatter(out: Result, x: Value, part: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return slice_scatter(out, x, part.reshape(*ops.resized(x.shape, dim % x.rank, 1)), dim, index, index + 1)


@lowers("flip")
def flip(out: Result, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = ops.flip(x, dim % x.rank)
    return x


@lowers("constant_pad_nd")
def pad(out: Result, x: Value, widths: Sequence[int], value: float = 0) -> Value:
    return ops.pad(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], value)


@lowers("unfold")
def unfold(out: Result, x: Value, dim: int, size: int, step: int) -> Value:
    axis = dim % x.rank
    windows = ops.take(x, axis, constant(np.arange(out.shape[axis])[:, None] * step + np.arange(size)))
    return windows.permute([*(other for other in range(windows.rank) if other != axis + 1), axis + 1])


@lowers("diagonal")
def diagonal(out: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    others = [axis for axis in range(x.rank) if axis not in axes_of([dim1, dim2], x.rank)]
    flat = x.permute([*others, dim1, dim2]).reshape(*out.shape[:-1], -1)
    places = np.arange(flat.shape[-1]).reshape(x.shape[dim1], x.shape[dim2]).diagonal(offset)
    return ops.take(flat, flat.rank - 1, constant(places))


@lowers("diagonal_scatter")
def diagonal_scatter(out: Result, x: Value, part: Value, *settings: int) -> Value:
    places = diagonal(Result(part.shape, INT), constant(np.arange(math.prod(x.shape)).reshape(x.shape)), *settings)
    return ops.put_rows(x.reshape(-1, 1), places, part.reshape(-1, 1), accumulate=False).reshape(*x.shape)


@lowers("index_select")
def index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    return ops.take(x, dim % x.rank, index)


@lowers("embedding")
def embedding(out: Result, weight: Value, index: Value, *_: Any) -> Value:
    return ops.take(weight, 0, index)


@lowers("gather")
def gather(out: Result, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return Value.of(emit("GatherElements", [x.dense(), index.dense()], out.shape, axis=dim))


@lowers("scatter.src", "scatter.value")
def scatter(out: Result, x: Value, dim: int, index: Value, source: Value | float, reduction: str = "none") -> Value:
    source = source if isinstance(source, Value) else ops.full(index.shape, source, x.dtype)
    for axis, size in enumerate(index.shape):
        source = ops.narrow(source, axis, 0, size)
    inputs = [x.dense(), index.dense(), source.dense()]
    return Value.of(emit("ScatterElements", inputs, x.shape, axis=dim, reduction=reduction))


@lowers("scatter_add")
def scatter_add(out: Result, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(out, x, dim, index, source, "add")


class _Indexing:
    """NumPy's advanced indexing, as one index into the rows of a matrix."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype == BOOL for index in given.values()):
            raise Unsupported("selects with a boolean mask, so a shape depends on the data")
        rest = [axis for axis in range(x.rank) if axis not in given]
        self.axes = [*given, *rest]
        self.matrix = x.permute(self.axes).reshape(x.size(list(given)), -1)
        self.row = as_value(0, INT)
        for axis, index in given.items():
            wrapped = index.to(INT) + ops.compare("Less", index, 0).to(INT) * x.shape[axis]
            self.row = self.row * x.shape[axis] + wrapped
        self.shape = (*self.row.shape, *(x.shape[axis] for axis in rest))
        # The index's axes take the place of the indexed axes if those are neighbours, and otherwise come first.
        place = min(given) if max(given) - min(given) < len(given) else 0
        others = list(range(self.row.rank, len(self.shape)))
        self.result_axes = [*others[:place], *range(self.row.rank), *others[place:]]


@lowers("index", "_unsafe_index")
def index(out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    how = _Indexing(x, indices)
    return ops.take(how.matrix, 0, how.row).reshape(*how.shape).permute(how.result_axes)


@lowers("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    out: Result, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, *_: Any
) -> Value:
    mask, values = indices[0], values.to(x.dtype)
    if len(indices) == 1 and mask is not None and mask.dtype == BOOL and math.prod(values.shape) == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank))
        return ops.where(mask, x + values if accumulate else values, x)
    how = _Indexing(x, indices)
    rows = values.expand([how.shape[axis] for axis in how.result_axes]).permute(np.argsort(how.result_axes).tolist())
    matrix = ops.put_rows(how.matrix, how.row, rows.reshape(-1, how.matrix.shape[1]), accumulate)
    return matrix.reshape(*(x.shape[axis] for axis in how.axes)).permute(np.argsort(how.axes).tolist())


def write_back(view: str, base: Value, part: Value, slot: int, *args: Any) -> Value:
    """What `base` becomes when the result number `slot` of a view operator is overwritten with `part`."""
    out = Result(base.shape, base.dtype)
    match view:
        case "slice":
            return slice_scatter(out, base, part, *args)
        case "select":
            return select_scatter(out, base, part, *args)
        case "t" | "transpose":
            return transpose(out, part, *args)
        case "permute":
            return part.permute(np.argsort([dim % base.rank for dim in args[0]]).tolist())
        case "diagonal":
            return diagonal_scatter(out, base, part, *args)
        case "unbind":
            return select_scatter(out, base, part, args[0] if args else 0, slot)
        case "split" | "split_with_sizes":
            sizes, dim = args[0], (*args, 0)[1]
            start = sizes * slot if view == "split" else sum(sizes[:slot])
            return slice_scatter(out, base, part, dim, start, start + part.shape[dim])
    if view == "unfold" or math.prod(part.shape) != math.prod(base.shape):
        raise Unsupported(f"writes into the result of {view}")
    return part.reshape(*base.shape)
