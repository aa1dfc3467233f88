"""A torch tensor as the graph holds it: a wire, and the order in which the tensor's axes lie in that wire.

Transposing and broadcasting change only this description. Data moves when an operator needs another order, and most
operators take whatever order they are given.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_export.builder import DType, Shape, Wire, element_type, emit, integers, literal, reshaped

Axes = tuple[int, ...]

BOOL = np.dtype(np.bool_)
FLOAT = np.dtype(np.float32)
DOUBLE = np.dtype(np.float64)
INT = np.dtype(np.int64)


@dataclass(frozen=True)
class Value:
    """`order` lists the axes that the wire stores, outermost first. The tensor repeats along every other axis.

    Only the wire's sequence of elements has meaning. Its shape is whatever the operator that made it found handy.
    """

    wire: Wire
    shape: Shape
    order: Axes

    @staticmethod
    def of(wire: Wire, shape: Sequence[int] | None = None, order: Sequence[int] | None = None) -> "Value":
        shape = wire.shape if shape is None else tuple(shape)
        order = tuple(axis for axis in (range(len(shape)) if order is None else order) if shape[axis] != 1)
        assert math.prod(shape[axis] for axis in order) == math.prod(wire.shape), (wire.shape, shape, order)
        return Value(wire, shape, order)

    @property
    def dtype(self) -> DType:
        return self.wire.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def uniform(self) -> float | None:
        """The number that fills the tensor, if it is known now."""
        if self.wire.node.op == "Constant" and not self.order:
            return float(self.wire.node.attributes["value"].item())
        return None

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def order_with(self, axes: Sequence[int]) -> Axes:
        """The stored order, extended to hold `axes`: each new one goes behind the axis that precedes it in torch."""
        order = list(self.order)
        for axis in sorted(set(axes) - set(order)):
            before = [other for other in order if other < axis]
            order.insert(order.index(max(before)) + 1 if before else 0, axis)
        return tuple(order)

    def compact(self, order: Sequence[int]) -> Wire:
        """The stored elements with their axes in `order`, in a wire of no particular shape."""
        target = [axis for axis in order if axis in self.order]
        assert len(target) == len(self.order), (self.order, order)
        blocks = runs(target, lambda axis: self.order.index(axis) - target.index(axis))
        if len(blocks) <= 1:
            return self.wire
        stored = sorted(blocks, key=lambda block: self.order.index(block[0]))
        source = reshaped(self.wire, [self.size(block) for block in stored])
        permutation = [stored.index(block) for block in blocks]
        return emit("Transpose", [source], [self.size(block) for block in blocks], perm=permutation)

    def dense(self, order: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> Wire:
        """Every element along the axes in `order` (by default torch's), in a wire with these axes or of `shape`."""
        order = range(self.rank) if order is None else order
        wire = self.compact(order)
        blocks = runs([axis for axis in order if self.shape[axis] != 1], lambda axis: axis in self.order)
        if any(block[0] not in self.order for block in blocks):
            full = [self.size(block) for block in blocks]
            wire = reshaped(wire, [self.size(block) if block[0] in self.order else 1 for block in blocks])
            wire = emit("Expand", [wire, integers(full)], full)
        return reshaped(wire, [self.shape[axis] for axis in order] if shape is None else shape)

    def blocks(self, *groups: Sequence[int]) -> Wire:
        """Every element, in a wire that has one axis for each group of the tensor's axes."""
        return self.dense([axis for group in groups for axis in group], [self.size(group) for group in groups])

    def arranged(self, order: Sequence[int]) -> "Value":
        """The same tensor, with every element stored and the axes in `order`."""
        order = tuple(axis for axis in order if self.shape[axis] != 1)
        return self if order == self.order else Value(self.blocks(order), self.shape, order)

    def arranged_like(self, other: "Value") -> "Value":
        return self.arranged(other.order_with(range(self.rank)))

    def permute(self, axes: Sequence[int]) -> "Value":
        axes = [axis % self.rank for axis in axes]
        return Value(self.wire, tuple(self.shape[axis] for axis in axes), tuple(map(axes.index, self.order)))

    def swap(self, first: int = -1, second: int = -2) -> "Value":
        axes = list(range(self.rank))
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return self.permute(axes)

    def expand(self, shape: Sequence[int]) -> "Value":
        return Value(self.wire, tuple(shape), tuple(axis + len(shape) - self.rank for axis in self.order))

    def reshape(self, *shape: int) -> "Value":
        if -1 in shape:
            shape = tuple(math.prod(self.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        groups = [(old, new) for old, new in _matching_axes(self.shape, shape) if set(old) & set(self.order)]
        # Axes that merge must lie side by side. If they do not, they gather where the outermost of them lies.
        groups.sort(key=lambda group: min(self.order.index(axis) for axis in group[0] if axis in self.order))
        order = tuple(axis for old, _ in groups for axis in old)
        wire = self.wire if order == self.order else self.blocks(*(old for old, _ in groups))
        return Value(wire, shape, tuple(axis for _, new in groups for axis in new))

    def to(self, dtype: DType) -> "Value":
        if dtype == self.dtype:
            return self
        if self.wire.node.op == "Constant":
            return Value(literal(self.wire.node.attributes["value"].astype(dtype)), self.shape, self.order)
        return Value(emit("Cast", [self.wire], self.wire.shape, dtype, to=element_type(dtype)), self.shape, self.order)

    def map(self, op: str, **attributes: Any) -> "Value":
        return pointwise(op, self, **attributes)

    def __add__(self, other: "Value | float") -> "Value":
        return _arithmetic("Add", self, other, neutral=0, commutes=True)

    def __sub__(self, other: "Value | float") -> "Value":
        return _arithmetic("Sub", self, other, neutral=0, commutes=False)

    def __mul__(self, other: "Value | float") -> "Value":
        return _arithmetic("Mul", self, other, neutral=1, commutes=True)

    def __truediv__(self, other: "Value | float") -> "Value":
        return _arithmetic("Div", self, other, neutral=1, commutes=False)

    def __rsub__(self, other: float) -> "Value":
        return as_value(other, self.dtype) - self

    def __rtruediv__(self, other: float) -> "Value":
        return as_value(other, self.dtype) / self


def runs(axes: Sequence[int], kind: Callable[[int], Hashable]) -> list[Axes]:
    """Neighbouring axes of one kind, which an operator can treat as a single axis."""
    return [tuple(run) for _, run in itertools.groupby(axes, kind)]


def constant(array: NDArray[Any]) -> Value:
    """A known tensor, stored once along the axes where it repeats."""
    shape = array.shape
    for axis in range(array.ndim):
        if shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    order = [axis for axis in range(array.ndim) if array.shape[axis] != 1]
    array = array.squeeze()
    return Value.of(_table(array) if array.dtype == INT and array.size > 32 else literal(array), shape, order)


def _table(array: NDArray[Any]) -> Wire:
    """Index tables climb in a few repeated steps, so the graph holds the steps. The runtime sums them on load."""
    if array.ndim == 2 and array.size > 4096:
        # Rows take the same steps as each other nearly everywhere, so only the places where they do not are stored.
        changes = np.diff(np.diff(array, axis=0, prepend=0), axis=1, prepend=0).ravel()
        places = np.flatnonzero(changes)
        if len(places) < array.size / 4:
            zeros = emit("Expand", [integers(0), integers(changes.shape)], changes.shape)
            wire = emit("ScatterElements", [zeros, _table(places), literal(changes[places])], changes.shape)
            for axis in (0, 1):
                wire = emit("CumSum", [reshaped(wire, array.shape), integers(axis)], array.shape)
            return wire
    return emit("CumSum", [literal(np.diff(array.ravel(), prepend=0)), integers(0)], [array.size])


def as_value(operand: Value | float, dtype: DType) -> Value:
    return operand.to(dtype) if isinstance(operand, Value) else constant(np.array(operand).astype(dtype))


def leader(values: Sequence[Value]) -> Value:
    """The operand whose order the others adopt: the largest, then the oldest, so that gradients follow the forward
    pass and updates follow the weights."""
    return max(values, key=lambda value: (value.size(value.order), -_origin(value.wire)))


def pointwise(op: str, *operands: Value, dtype: DType | None = None, **attributes: Any) -> Value:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    values = [operand.expand(shape) for operand in operands]
    lead = leader(values)
    order = lead.order_with([axis for value in values for axis in value.order])
    blocks = runs(order, lambda axis: tuple(axis in value.order for value in values))
    full = lead.wire.shape if len(blocks) <= 1 else tuple(lead.size(block) for block in blocks)
    if len(blocks) == 1 and any(value.wire.shape == shape and value.order == order for value in values):
        full = shape  # Reshaping a graph's output copies it, so keep to torch's shape where an operand has it.
    if len(blocks) == 1 and full[-1] == 1 and not all(value.order for value in values):
        full = (math.prod(full),)  # The runtime would broadcast over a last axis of one, element by element.
    wires = []
    for value in values:
        wire = value.compact(order)
        sizes = full if value.order else ()
        if len(blocks) > 1:
            sizes = tuple(value.size(block) if block[0] in value.order else 1 for block in blocks)
        fits = len(wire.shape) <= len(full) and _without_leading_ones(wire.shape) == _without_leading_ones(sizes)
        wires.append(wire if fits else reshaped(wire, _without_leading_ones(sizes) if value is not lead else sizes))
    stored = np.broadcast_shapes(*(wire.shape for wire in wires))
    return Value(emit(op, wires, stored, dtype, **attributes), shape, order)


def _arithmetic(op: str, left: Value, other: Value | float, neutral: float, commutes: bool) -> Value:
    right = as_value(other, left.dtype)
    if right.uniform == neutral:
        return left.expand(np.broadcast_shapes(left.shape, right.shape))
    if commutes and left.uniform == neutral:
        return right.expand(np.broadcast_shapes(left.shape, right.shape))
    return pointwise(op, left, right)


def _origin(wire: Wire) -> float:
    return math.inf if wire.node.op == "Constant" else wire.node.age


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The finest groups of old and new axes that hold the same elements."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while difference := math.prod(old[axis] for axis in a) - math.prod(new[axis] for axis in b):
            if difference < 0:
                a.append(left.pop(0))
            else:
                b.append(right.pop(0))
        groups.append((a, b))
    return groups
