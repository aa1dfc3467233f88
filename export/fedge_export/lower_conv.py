"""Convolution and its gradients, as matrix products over the whole batch."""

from collections.abc import Sequence

from fedge_export import ops, windows
from fedge_export.rules import Result, lowers
from fedge_export.value import Value
from fedge_export.windows import Slide

Ints = Sequence[int]


@lowers("convolution")
def convolution(
    out: Result, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    wide, narrow = (out.shape, x.shape) if transposed else (x.shape, out.shape)
    slides = windows.slides(wide[2:], narrow[2:], weight.shape[2:], stride, padding, dilation)
    y = (_spread if transposed else _correlate)(x, weight, slides, groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(slides))


@lowers("convolution_backward")
def convolution_backward(
    out: Result, grad: Value, x: Value, weight: Value, bias_sizes: Ints | None, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:  # fmt: skip
    grad = windows.channel_major(grad)
    wide, narrow = (grad, x) if transposed else (x, grad)
    slides = windows.slides(wide.shape[2:], narrow.shape[2:], weight.shape[2:], stride, padding, dilation)
    return (
        (_correlate if transposed else _spread)(grad, weight, slides, groups),
        ops.matmul(_rows(narrow, groups), _columns(wide, slides, groups).swap()),
        ops.total(grad, [0, *range(2, grad.rank)]),
    )


def _correlate(x: Value, weight: Value, slides: Sequence[Slide], groups: int) -> Value:
    product = ops.matmul(weight.reshape(groups, weight.shape[0] // groups, -1), _columns(x, slides, groups))
    return _batch_first(product, weight.shape[0], *(slide.count for slide in slides))


def _spread(y: Value, weight: Value, slides: Sequence[Slide], groups: int) -> Value:
    """The transpose of `_correlate`."""
    product = ops.matmul(weight.reshape(groups, weight.shape[0] // groups, -1).swap(), _rows(y, groups))
    taps = _batch_first(product, weight.shape[1] * groups, *weight.shape[2:], *y.shape[2:])
    return windows.fold(taps, [slide.table() for slide in slides], [slide.length for slide in slides])


def _columns(x: Value, slides: Sequence[Slide], groups: int) -> Value:
    """[groups, channels of a group * taps, windows * batch]"""
    taps = windows.unfold(x, [slide.table() for slide in slides])
    return _rows(taps.reshape(x.shape[0], -1, *(slide.count for slide in slides)), groups)


def _rows(x: Value, groups: int) -> Value:
    """[groups, channels of a group, positions * batch]"""
    return x.permute([*range(1, x.rank), 0]).reshape(groups, x.shape[1] // groups, -1)


def _batch_first(rows: Value, *shape: int) -> Value:
    return rows.reshape(*shape, -1).permute([-1, *range(len(shape))])
