"""Average pooling, upsampling, and padding by reflection or replication.

Each is a linear map of one spatial axis at a time. Running torch's one-dimensional operator on an identity matrix
gives that map's weights with torch's own rules for edges and rounding, and their transpose gives the gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedge_export import ops
from fedge_export.rules import RULES, Result, per_axis
from fedge_export.value import Value, constant
from fedge_export.windows import OUTSIDE, channel_major, invert

aten = torch.ops.aten

Ints = Sequence[int]
# Takes [1, rows, length], the axis and the number of spatial axes, the output length, and the operator's settings.
Probe = Callable[..., Any]

PROBE_ROWS = 512  # of the identity matrix at a time


def _average(
    x: Tensor, axis: int, rank: int, length: int, kernel: Ints, stride: Ints = (), padding: Ints = (0,),
    ceil_mode: bool = False, count_padding: bool = True, divisor: int | None = None,
) -> Any:  # fmt: skip
    size, step, margin = (per_axis(setting, rank)[axis] for setting in (kernel, stride or kernel, padding))
    divisor = 1 if divisor and axis else divisor
    return aten.avg_pool2d(x[..., None], [size, 1], [step, 1], [margin, 0], ceil_mode, count_padding, divisor)[..., 0]


def _adaptive_average(x: Tensor, axis: int, rank: int, length: int, *_: Any) -> Any:
    return aten.adaptive_avg_pool1d(x, [length])


def _nearest(op: Any) -> Probe:
    return lambda x, axis, rank, length, sizes, *scales: op(x, [length], (*scales, *[None] * rank)[axis])


def _linear(x: Tensor, axis: int, rank: int, length: int, sizes: Ints, corners: bool, *scales: float | None) -> Any:
    return aten.upsample_linear1d(x, [length], corners, (*scales, *[None] * rank)[axis])


def _cubic(x: Tensor, axis: int, rank: int, length: int, sizes: Ints, corners: bool, *scales: float | None) -> Any:
    return aten.upsample_bicubic2d(x[..., None], [length, 1], corners, (*scales, *[None] * rank)[axis])[..., 0]


def _padding(op: Any) -> Probe:
    return lambda x, axis, rank, length, widths: op(x, widths[2 * (rank - 1 - axis) :][:2])


def _resample(x: Value, shape: Ints, rank: int, probe: Probe, settings: Sequence[Any], transposed: bool) -> Value:
    x = channel_major(x) if x.rank == rank + 2 else x
    for spatial, axis in enumerate(range(x.rank - rank, x.rank)):
        before, after = (shape[axis], x.shape[axis]) if transposed else (x.shape[axis], shape[axis])
        entries = []
        for first in range(0, before, PROBE_ROWS):
            identity = torch.from_numpy(np.eye(min(PROBE_ROWS, before - first), before, first, x.dtype))
            matrix = probe(identity[None], spatial, rank, after, *settings)[0].numpy()
            rows, columns = matrix.nonzero()
            entries.append((rows + first, columns, matrix[rows, columns]))
        sources, targets, weights = map(np.concatenate, zip(*entries, strict=True))
        if transposed:
            sources, targets = targets, sources
        terms = invert(targets, shape[axis])
        taps = ops.take(x, axis, constant(sources[terms]))
        scale = constant(
            np.where(terms == OUTSIDE, 0, weights[terms]).reshape(*terms.shape, *[1] * (x.rank - axis - 1))
        )
        summed = ops.total(taps * scale, [axis]) if scale.uniform is None else ops.total(taps, [axis]) * scale.uniform
        x = summed.reshape(*ops.resized(x.shape, axis, shape[axis]))
    return x


def _register(name: str, rank: int, probe: Probe) -> None:
    def forward(out: Result, x: Value, *settings: Any) -> Value:
        return _resample(x, out.shape, rank, probe, settings, transposed=False)

    def backward(out: Result, grad: Value, *settings: Any) -> Value:
        # A gradient takes the same settings, plus the input (first) or, for upsampling, the input's size (second).
        extra = int("upsample" in name)
        return _resample(grad, out.shape, rank, probe, settings[:extra] + settings[extra + 1 :], transposed=True)

    RULES[name], RULES[f"{name}_backward"] = forward, backward


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"avg_pool{_rank}d", _rank, _average)
    _register(f"_adaptive_avg_pool{_rank}d", _rank, _adaptive_average)
    _register(f"upsample_nearest{_rank}d", _rank, _nearest(aten.upsample_nearest1d))
    _register(f"_upsample_nearest_exact{_rank}d", _rank, _nearest(aten._upsample_nearest_exact1d))
    _register(f"upsample_{_linear_name}{_rank}d", _rank, _linear)
    _register(f"reflection_pad{_rank}d", _rank, _padding(aten.reflection_pad1d))
    _register(f"replication_pad{_rank}d", _rank, _padding(aten.replication_pad1d))
_register("upsample_bicubic2d", 2, _cubic)
