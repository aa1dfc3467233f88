"""Compares a compiled graph with eager torch.

Two correct programs still differ. They round differently; a gradient that should be zero is all rounding; and a
ReLU or a maximum that is almost a tie can fall either way. So the allowance for each output includes how far torch's
own result moves when its inputs move by a rounding error, and a failure is retried on other inputs: a tie does not
come back, and a wrong graph stays wrong.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedge_core.runtime import open_session
from fedge_export.noise import Noise
from fedge_export.plain import plain_kernels
from fedge_export.trace import OUTPUT_PREFIX, Function

TRIALS = 4
TOLERANCE = 1e-3  # of the change in a tensor
ROUNDING = 2.0**-23
NUDGE = 32 * ROUNDING  # about what a deep network's activations gather

Arrays = dict[str, NDArray[Any]]


def find_mismatch(model: bytes, fn: Function, examples: Mapping[str, Tensor]) -> str | None:
    """None if the graph computes `fn`, and otherwise what is wrong with it."""
    try:
        session = open_session(model)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return f"ONNX Runtime cannot load the graph ({error})"
    arrays = {name: tensor.detach().numpy() for name, tensor in examples.items()}
    names = [output.name for output in session.get_outputs()]
    suspects: set[str] = set()
    for trial in range(1, TRIALS + 1):
        random = np.random.default_rng(trial)
        inputs = {name: _vary(array, random) for name, array in arrays.items()}
        expected, noise = _run_eagerly(fn, inputs, trial)
        try:
            feed = {item.name: (inputs | noise)[item.name] for item in session.get_inputs()}
            results = session.run(names, feed)
        except Exception as error:
            return f"ONNX Runtime cannot run the graph ({error})"
        actual = {name.removeprefix(OUTPUT_PREFIX): result for name, result in zip(names, results, strict=True)}
        if _signature(actual) != _signature(expected):
            return "the graph's outputs do not have torch's names, shapes and types"
        allowed = {name: _allowance(expected[name], inputs.get(name)) for name in suspects or expected}
        excess = {name: _distance(actual[name], expected[name]) - allowed[name] for name in allowed}
        suspects = {name for name in excess if excess[name] > 0}
        if suspects and trial == 1:
            again, _ = _run_eagerly(fn, inputs, trial)
            if any(_distance(again[name], expected[name]) > allowed[name] for name in suspects):
                return "it gives different results for the same inputs (does it keep a count, or use `random`?)"
        if suspects:
            nudged = {name: _jitter(array, NUDGE, random) for name, array in inputs.items()}
            nearby, _ = _run_eagerly(fn, nudged, trial)
            spread = {
                name: _spread(nearby[name], nudged.get(name), expected[name], inputs.get(name)) for name in suspects
            }
            suspects = {name for name in suspects if excess[name] > 3 * spread[name]}
        if not suspects:
            return None
    return f'the graph and torch disagree about "{min(suspects)}"'


def _run_eagerly(fn: Function, inputs: Arrays, seed: int) -> tuple[Arrays, Arrays]:
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    with plain_kernels(), Noise(seed) as noise:
        outputs = fn(tensors)
    return (
        {name: tensor.detach().numpy() for name, tensor in outputs.items()},
        {name: tensor.numpy() for name, tensor in noise.drawn.items()},
    )


def _vary(array: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """An input near the example. Zeros would hide whatever they multiply, so they become small and positive."""
    if array.dtype.kind == "f" and not array.any():
        return np.asarray(random.random(array.shape, np.float32) * 0.01, array.dtype)
    return _jitter(array, 0.01, random)


def _jitter(array: NDArray[Any], amount: float, random: np.random.Generator) -> NDArray[Any]:
    # Whole numbers may be labels, masks or counts. The rest only shrink, which keeps a probability a probability.
    if array.dtype.kind != "f" or (array == np.rint(array)).all():
        return array
    return np.asarray(array * (1 - amount * random.random(array.shape, np.float32)), array.dtype)


def _allowance(expected: NDArray[Any], before: NDArray[Any] | None) -> float:
    if expected.dtype.kind != "f":
        return 0
    change = size = _norm(expected[np.isfinite(expected)])
    if before is not None and before.shape == expected.shape:
        change = min(size, _distance(expected, before))
    return TOLERANCE * change + 2 * ROUNDING * size


def _spread(a: NDArray[Any], a_before: NDArray[Any] | None, b: NDArray[Any], b_before: NDArray[Any] | None) -> float:
    """How far two results differ, leaving out what a rewritten tensor merely carries over from its old value."""
    spread = _distance(a, b)
    if a_before is not None and b_before is not None and a_before.shape == a.shape and a.dtype.kind == "f":
        spread = min(spread, _distance(a - a_before, b - b_before))
    return spread if np.isfinite(spread) else 0


def _distance(a: NDArray[Any], b: NDArray[Any]) -> float:
    if a.dtype.kind != "f":
        return float(np.count_nonzero(a != b))
    with np.errstate(invalid="ignore"):
        difference = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b)
    return _norm(difference) if np.isfinite(difference).all() else np.inf


def _norm(array: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def _signature(arrays: Arrays) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}
