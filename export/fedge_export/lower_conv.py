"""Convolution and its gradients, as matrix products over the whole batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fedge_export import ops, windows
from fedge_export.depthwise import Depthwise
from fedge_export.rules import Result, lowers
from fedge_export.value import Value
from fedge_export.windows import Slide
from fedge_export.winograd import POINTS, Winograd

Ints = Sequence[int]


class Scheme(Protocol):
    """One way to compute a convolution y of x, and its two transposes. A transposed convolution is `spread`."""

    def correlate(self, x: Value, weight: Value) -> Value: ...
    def spread(self, y: Value, weight: Value) -> Value: ...
    def weight_gradient(self, x: Value, y: Value) -> Value: ...


@lowers("convolution")
def convolution(
    out: Result, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    shapes = (out.shape, x.shape) if transposed else (x.shape, out.shape)
    scheme = _choose(*shapes, groups, weight.shape[2:], stride, padding, dilation)
    y = scheme.spread(x, weight) if transposed else scheme.correlate(x, weight)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.rank - 2))


@lowers("convolution_backward")
def convolution_backward(
    out: Result, grad: Value, x: Value, weight: Value, bias_sizes: Ints | None, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    source, target = (grad, x) if transposed else (x, grad)
    scheme = _choose(source.shape, target.shape, groups, weight.shape[2:], stride, padding, dilation)
    grad_weight, grad_bias = scheme.weight_gradient(source, target), ops.total(grad, [0, *range(2, grad.rank)])
    return scheme.correlate(grad, weight) if transposed else scheme.spread(grad, weight), grad_weight, grad_bias


@dataclass(frozen=True)
class Unfolded:
    """The weights times a matrix that has a column for every window (im2col). This suits any convolution."""

    slides: Sequence[Slide]
    groups: int

    def correlate(self, x: Value, weight: Value) -> Value:
        product = ops.matmul(self._grouped(weight), self._columns(x))
        return windows.batch_first(product, weight.shape[0], *(slide.count for slide in self.slides))

    def spread(self, y: Value, weight: Value) -> Value:
        # With stride 1 this is a convolution too. That saves summing the taps, at the price of reordering weights.
        if all(slide.stride == 1 for slide in self.slides) and weight.shape[0] * 4 < y.size([0, *range(2, y.rank)]):
            swapped = self._grouped(weight).reshape(self.groups, -1, *weight.shape[1:]).swap(1, 2)
            reverse = Unfolded([slide.reversed() for slide in self.slides], self.groups)
            return reverse.correlate(y, swapped.reshape(-1, *swapped.shape[2:]))
        product = ops.matmul(self._grouped(weight).swap(), self._rows(y))
        taps = windows.batch_first(product, weight.shape[1] * self.groups, *weight.shape[2:], *y.shape[2:])
        return windows.fold(taps, [slide.table() for slide in self.slides], [slide.length for slide in self.slides])

    def weight_gradient(self, x: Value, y: Value) -> Value:
        return ops.matmul(self._rows(y), self._columns(x).swap())

    def _grouped(self, weight: Value) -> Value:
        return weight.reshape(self.groups, weight.shape[0] // self.groups, -1)

    def _columns(self, x: Value) -> Value:
        taps = windows.unfold(x, [slide.table() for slide in self.slides])
        return self._rows(taps.reshape(x.shape[0], -1, *(slide.count for slide in self.slides)))

    def _rows(self, x: Value) -> Value:
        return windows.rows(windows.channel_major(x), self.groups, x.shape[1] // self.groups, -1)


def _choose(x: Ints, y: Ints, groups: int, *settings: Ints) -> Scheme:
    slides = windows.slides(x[2:], y[2:], *settings)
    if 1 < groups == x[1] == y[1] and all(slide.dilation <= 2 for slide in slides):
        return Depthwise(slides)
    schemes: list[Unfolded | Winograd] = [Unfolded(slides, groups)]
    if groups == 1 and all(slide.stride == slide.dilation == 1 for slide in slides):
        # Rounding errors multiply from axis to axis, so tiles of several axes stay smaller.
        widest = len(POINTS) + 1 if len(slides) == 1 else 6
        tiled = [Winograd(slides, [m if slide.kernel > 1 else 1 for slide in slides]) for m in (2, 4, 6)]
        schemes += [scheme for scheme in tiled if 1 < max(scheme.spans) <= widest]
    return min(schemes, key=lambda scheme: _cost(scheme, batch=x[0], inputs=x[1], outputs=y[1]))


def _cost(scheme: Unfolded | Winograd, batch: int, inputs: int, outputs: int) -> float:
    """The time of all three products, in floating-point operations. Moving an element costs as much as dozens."""
    copy, gather = 25, 20 + 500 / batch
    positions = batch * math.prod(slide.count for slide in scheme.slides)
    taps = math.prod(slide.kernel for slide in scheme.slides)
    if isinstance(scheme, Unfolded):
        return positions * taps * inputs * (6 * outputs + 2 * gather + 2 * copy)
    span, tile = math.prod(scheme.spans), math.prod(scheme.tile)
    per_input, per_output = 4 * copy + 4 * span + 2.5 * gather, 2 * copy + 4 * tile
    tiles = batch * math.prod(scheme.counts) * (6 * inputs * outputs + inputs * per_input + outputs * per_output)
    weights = inputs * outputs * (6 * copy + 4 * taps)
    return span * (tiles + weights) + 2 * positions * outputs * gather
