"""Compares a compiled graph with eager torch.

Two correct programs still differ. They round differently; a gradient that should be zero is all rounding; and a
ReLU or a maximum that is almost a tie can fall either way. So the allowance for each output includes how far it moves
when the inputs move by a rounding error, and an output that fails is retried on other inputs: a tie does not come
back, and a wrong graph stays wrong.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedge_core.plan import OUTPUT
from fedge_core.runtime import Session, open_session
from fedge_core.tensors import Array
from fedge_export.noise import Noise
from fedge_export.plain import plain_kernels
from fedge_export.trace import Function

TRIALS = 5
TOLERANCE = 1e-3  # of the change in a tensor
ROUNDING = 2.0**-23
NUDGE = 32 * ROUNDING  # about the error that a deep network's activations gather

Arrays = dict[str, Array]


class Mismatch(Exception):
    """The graph does not compute the function."""


class _Reference(Noise):
    """Eager torch on given noise, kept clear of a fault of its own.

    On the CPU, torch 2.13 computes a wrong batch-norm gradient when the batch is one sample (as it always is inside
    instance norm) and the incoming gradient has its channels last.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_batch_norm_backward.default:
            args = (args[0].contiguous(), args[1].contiguous(), *args[2:])
        return super().__torch_dispatch__(func, types, args, kwargs)


def compare_with_torch(model: bytes, fn: Function, examples: Mapping[str, Tensor]) -> None:
    try:
        session = open_session(model)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise Mismatch(f"ONNX Runtime cannot load its graph ({error})") from None
    arrays = {name: tensor.detach().numpy() for name, tensor in examples.items()}
    suspects: set[str] = set()
    for trial in range(1, TRIALS + 1):
        suspects = _disagreements(session, fn, arrays, trial, suspects)
        if not suspects:
            return
    raise Mismatch(f'its graph and torch disagree about "{min(suspects)}"')


def _disagreements(session: Session, fn: Function, examples: Arrays, seed: int, among: set[str]) -> set[str]:
    """The outputs that differ by too much, of those in `among` if it holds any."""
    random = np.random.default_rng(seed)
    inputs = {name: _vary(array, random) for name, array in examples.items()}
    expected, noise = _run_eagerly(fn, inputs, seed)
    actual = _run_graph(session, inputs | noise)
    if _signature(actual) != _signature(expected):
        raise Mismatch("its graph's outputs do not have torch's names, shapes and types")
    old = {name: inputs[name] for name in expected if _carried_over(expected[name], inputs.get(name))}
    allowed = {name: _allowance(expected[name], old.get(name)) for name in among or expected}
    excess = {name: _distance(actual[name], expected[name]) - allowed[name] for name in allowed}
    suspects = {name for name in excess if excess[name] > 0}
    if not suspects:
        return suspects

    if not among:
        again, _ = _run_eagerly(fn, inputs, seed)
        if any(_distance(again[name], expected[name]) > allowed[name] for name in suspects):
            raise Mismatch("it gives different results for the same inputs (does it keep a count, or use `random`?)")
    nudged = {name: _jitter(array, NUDGE, random) for name, array in inputs.items()}
    pairs = [(expected, _run_eagerly(fn, nudged, seed)[0]), (actual, _run_graph(session, nudged | noise))]

    def spread(name: str, first: Arrays, second: Arrays) -> float:
        moved = _distance(first[name], second[name] - (nudged[name] - inputs[name]) if name in old else second[name])
        return moved if np.isfinite(moved) else 0

    return {name for name in suspects if excess[name] > 3 * max(spread(name, *pair) for pair in pairs)}


def _run_graph(session: Session, inputs: Arrays) -> Arrays:
    try:
        results = session.run(None, {item.name: inputs[item.name] for item in session.get_inputs()})
    except Exception as error:
        raise Mismatch(f"ONNX Runtime cannot run its graph ({error})") from None
    return {item.name.removeprefix(OUTPUT): x for item, x in zip(session.get_outputs(), results, strict=True)}


def _run_eagerly(fn: Function, inputs: Arrays, seed: int) -> tuple[Arrays, Arrays]:
    """The function's results, and the noise that it drew."""
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    with plain_kernels(), _Reference(seed) as noise:
        outputs = fn(tensors)
    return (
        {name: tensor.numpy(force=True) for name, tensor in outputs.items()},
        {name: tensor.numpy(force=True) for name, tensor in noise.drawn.items()},
    )


def _vary(array: Array, random: np.random.Generator) -> Array:
    """An input near the example. Zeros would hide whatever they multiply, so they become small and positive."""
    if array.dtype.kind == "f" and not array.any():
        return np.asarray(random.random(array.shape, np.float32) * 0.01, array.dtype)
    return _jitter(array, 0.01, random)


def _jitter(array: Array, amount: float, random: np.random.Generator) -> Array:
    # Whole numbers may be labels, masks or counts. The rest only shrink, which keeps a probability a probability.
    if array.dtype.kind != "f" or (array == np.rint(array)).all():
        return array
    return np.asarray(array * (1 - amount * random.random(array.shape, np.float32)), array.dtype)


def _carried_over(result: Array, before: Array | None) -> bool:
    """Whether a result is its old value plus a smaller change, as a new weight is. Errors count against the change."""
    if before is None or before.shape != result.shape or result.dtype.kind != "f":
        return False
    return _distance(result, before) < _norm(result)


def _allowance(expected: Array, before: Array | None) -> float:
    if expected.dtype.kind != "f":
        return 0
    change = expected if before is None else expected - before
    return TOLERANCE * _norm(change[np.isfinite(change)]) + ROUNDING * _norm(expected[np.isfinite(expected)])


def _distance(a: Array, b: Array) -> float:
    if a.dtype.kind != "f":
        return float(np.count_nonzero(a != b))
    with np.errstate(invalid="ignore"):
        difference = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b)
    return _norm(difference) if np.isfinite(difference).all() else np.inf


def _norm(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def _signature(arrays: Arrays) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}
