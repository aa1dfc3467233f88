"""Batch, layer and group normalization. Instance norm arrives as batch norm, and RMS norm as plain arithmetic."""

from collections.abc import Sequence
from typing import Any

from fedge_export import ops
from fedge_export.builder import emit_several
from fedge_export.rules import Result, lowers
from fedge_export.value import FLOAT, Value


class _Channels:
    """A [batch, channels, ...] tensor as ONNX's BatchNormalization takes it, in whatever order it is stored."""

    def __init__(self, x: Value) -> None:
        self.x = x
        self.others = [0, *range(2, x.rank)]
        self.count = x.size(self.others)
        self._order = order = x.order_with(range(x.rank))
        self._source = x.blocks(order[: order.index(1)], [1], order[order.index(1) + 1 :])

    def scratch(self) -> tuple[Value, Value]:
        """Two vectors with a number for each channel, made afresh in every run."""
        first = self.vector(ops.narrow(ops.narrow(Value.of(self._source), 2, 0, 1), 0, 0, 1))
        first = Value.of(first.blocks([1]))
        return first, first.map("Neg")

    def vector(self, values: Value | None, default: float = 0) -> Value:
        shape = (1, self.x.shape[1], *[1] * (self.x.rank - 2))
        return ops.full(shape, default, self.x.dtype) if values is None else values.reshape(*shape)

    def normalize(self, *vectors: Value | None, **attributes: Any) -> list[Value]:
        """The operator's outputs, given its scale, shift, mean and variance. None leaves the values as they are."""
        x, order, source = self.x, self._order, self._source
        inputs = [self.vector(v, default).blocks([1]) for v, default in zip(vectors, (1, 0, 0, 1), strict=True)]
        shapes = [source.shape] + [inputs[0].shape] * 2 * attributes.get("training_mode", 0)
        y, *statistics = emit_several("BatchNormalization", [source, *inputs], shapes, **attributes)
        return [Value.of(y, x.shape, order), *(self.vector(Value.of(wire)) for wire in statistics)]


def _inverse_deviation(variance: Value, eps: float) -> Value:
    return (variance + eps).map("Sqrt").map("Reciprocal")


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    out: Result, x: Value, weight: Value | None, bias: Value | None, running_mean: Value | None,
    running_variance: Value | None, training: bool, momentum: float, eps: float,
) -> tuple[Value | None, ...]:  # fmt: skip
    channels = _Channels(x)
    old_mean, old_variance = channels.vector(running_mean), channels.vector(running_variance)
    if not training:
        [y] = channels.normalize(weight, bias, old_mean, old_variance, epsilon=float(eps))
        return y, None, None, old_mean, old_variance
    # With no momentum, the running statistics that the operator returns are those of the batch.
    # It writes them over its own inputs, so those must be tensors that nothing else reads, and not constants.
    y, mean, variance = channels.normalize(
        weight, bias, *channels.scratch(), epsilon=float(eps), momentum=0.0, training_mode=1
    )
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + variance * (momentum * channels.count / (channels.count - 1))
    return y, mean, _inverse_deviation(variance, eps), new_mean, new_variance


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(out: Result, x: Value, weight: Any, bias: Any, *settings: Any) -> Any:
    return batch_norm(out, x, weight, bias, None, None, *settings)[:3]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    out: Result, grad: Value, x: Value, weight: Value | None, running_mean: Value | None,
    running_variance: Value | None, mean: Value, inverse: Value, training: bool, eps: float, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    channels = _Channels(x)
    mean = channels.vector(mean if training else running_mean)
    inverse = channels.vector(inverse) if training else _inverse_deviation(channels.vector(running_variance), eps)
    grad = grad.arranged_like(x)
    grad_bias = ops.total(grad, channels.others)
    grad_weight = (ops.total(x * grad, channels.others) - mean * grad_bias) * inverse
    if training:
        # What flows back through the batch's statistics is (grad_weight * inverse * (x - mean) + grad_bias) / count.
        # The operator computes just that in one pass, when it is given count squared as the variance.
        divisor = ops.full(mean.shape, channels.count**2, x.dtype)
        grad -= channels.normalize(grad_weight * inverse, grad_bias / channels.count, mean, divisor, epsilon=0.0)[0]
    return grad * (inverse * channels.vector(weight, 1)), grad_weight, grad_bias


def _layer_axes(x: Value, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """The axes that are normalized separately, as they are stored, and the axes that are normalized together."""
    split = x.rank - len(shape)
    return [axis for axis in x.order_with(range(split)) if axis < split], list(range(split, x.rank))


@lowers("native_layer_norm")
def layer_norm(out: Result, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if x.dtype != FLOAT:
        return NotImplemented
    outer, inner = _layer_axes(x, shape)
    source = x.blocks(outer, inner)
    # The bias is optional in ONNX, but ONNX Runtime 1.18 aborts without one.
    vectors = [weight or ops.full(shape, 1, FLOAT), bias or ops.full(shape, 0, FLOAT)]
    inputs = [source, *(vector.blocks(range(len(shape))) for vector in vectors)]
    column = (source.shape[0], 1)
    y, *statistics = emit_several("LayerNormalization", inputs, [source.shape, column, column], epsilon=float(eps))
    reduced = (*x.shape[: len(outer)], *[1] * len(inner))
    return Value.of(y, x.shape, outer + inner), *(Value.of(wire, reduced, outer) for wire in statistics)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    out: Result, grad: Value, x: Value, shape: Sequence[int], mean: Value, inverse: Value, weight: Value | None,
    bias: Value | None, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    outer, inner = _layer_axes(x, shape)
    normal, grad = (x - mean) * inverse, grad.arranged_like(x)
    scaled = grad * weight if weight else grad
    centred = scaled - ops.mean(scaled, inner) - normal * ops.mean(normal * scaled, inner)
    return centred * inverse, ops.total(normal * grad, outer), ops.total(grad, outer)


def _by_group(x: Value, groups: int) -> Value:
    """[batch, groups, channels of a group, ...]"""
    return x.reshape(x.shape[0], groups, -1, *x.shape[2:])


def _by_channel(parameter: Value | None, grouped: Value, default: float) -> Value:
    shape = (*grouped.shape[1:3], *[1] * (grouped.rank - 3))
    return parameter.reshape(*shape) if parameter else ops.full(shape, default, grouped.dtype)


@lowers("native_group_norm")
def group_norm(
    out: Result, x: Value, weight: Value | None, bias: Value | None, batch: int, channels: int, positions: int,
    groups: int, eps: float,
) -> tuple[Value, Value, Value]:  # fmt: skip
    x = _by_group(x, groups)
    axes = range(2, x.rank)
    mean = ops.mean(x, axes)
    centred = x - mean
    inverse = _inverse_deviation(ops.mean(centred * centred, axes), eps)
    return centred * (inverse * _by_channel(weight, x, 1)) + _by_channel(bias, x, 0), mean, inverse


@lowers("native_group_norm_backward")
def group_norm_backward(
    out: Result, grad: Value, x: Value, mean: Value, inverse: Value, weight: Value | None, batch: int, channels: int,
    positions: int, groups: int, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    x, grad = _by_group(x, groups), _by_group(grad.arranged_like(x), groups)
    mean, inverse = (statistic.reshape(batch, groups, *[1] * (x.rank - 2)) for statistic in (mean, inverse))
    centred, scale = x - mean, inverse * _by_channel(weight, x, 1)
    plain, weighted = ops.total(grad, range(3, x.rank)), ops.total(centred * grad, range(3, x.rank)) * inverse
    shift, slope = (ops.mean(sums * scale, [2]) / positions for sums in (plain, weighted))
    return grad * scale - centred * (slope * inverse) - shift, ops.total(weighted, [0]), ops.total(plain, [0])
