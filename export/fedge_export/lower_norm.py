"""Batch, layer and group normalization."""

from collections.abc import Sequence
from typing import Any

from fedge_export import ops
from fedge_export.rules import Result, lowers
from fedge_export.value import Value, as_value


def _per_channel(parameter: Value | None, x: Value, default: float) -> Value:
    value = as_value(default, x.dtype).expand([x.shape[1]]) if parameter is None else parameter
    return value.reshape(1, -1, *[1] * (x.rank - 2))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = ops.mean(x, axes)
    centred = x - mean
    return mean, ops.mean(centred * centred, axes)


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    out: Result, x: Value, weight: Value | None, bias: Value | None, running_mean: Value | None,
    running_variance: Value | None, training: bool, momentum: float, eps: float,
) -> tuple[Value, ...]:  # fmt: skip
    axes = [0, *range(2, x.rank)]
    mean, variance = old_mean, old_variance = _per_channel(running_mean, x, 0), _per_channel(running_variance, x, 1)
    new_mean, new_variance = old_mean, old_variance
    if training:
        mean, variance = _moments(x, axes)
        count = x.size(axes)
        new_mean = old_mean * (1 - momentum) + mean * momentum
        new_variance = old_variance * (1 - momentum) + variance * (momentum * count / (count - 1))
    inverse = 1 / (variance + eps).map("Sqrt")
    y = (x - mean) * (inverse * _per_channel(weight, x, 1)) + _per_channel(bias, x, 0)
    return y, mean, inverse, new_mean, new_variance


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(out: Result, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value, ...]:
    return batch_norm(out, x, weight, bias, None, None, *settings)[:3]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    out: Result, grad: Value, x: Value, weight: Value | None, running_mean: Value | None,
    running_variance: Value | None, mean: Value, inverse: Value, training: bool, eps: float, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    axes = [0, *range(2, x.rank)]
    if training:
        mean, inverse = _per_channel(mean, x, 0), _per_channel(inverse, x, 1)
    else:
        mean, inverse = _per_channel(running_mean, x, 0), 1 / (_per_channel(running_variance, x, 1) + eps).map("Sqrt")
    centred = x - mean
    grad_bias, grad_weight = ops.total(grad, axes), ops.total(centred * grad, axes) * inverse
    if training:
        grad = grad - grad_bias / x.size(axes) - centred * (grad_weight * inverse / x.size(axes))
    return grad * (inverse * _per_channel(weight, x, 1)), grad_weight, grad_bias
