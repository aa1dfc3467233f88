"""Makes one self-contained ONNX file of a template and a model's values, and checks it against torch."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx import ModelProto, helper
from torch import Tensor, nn

from fedge_core.errors import CompileError, first_line
from fedge_core.runtime import open_session
from fedge_core.tensors import Array
from fedge_export.sketch import IR_VERSION, with_batch
from fedge_export.template import X, takes_any_batch

CHECKED_BATCHES = (1, 2, 17)
TOLERANCE, HALF_TOLERANCE = 1e-3, 2e-2  # of the outputs' scale
ROUNDING = 1e-6  # of an output itself, which may lie far from zero
SPREAD = 3  # times the largest error of int8 as the devices played it out, that real kernels may make

Outputs = list[Array]
# Puts the first outputs in the order of the second, where the order of a sample's answers can change on a near tie.
Align = Callable[[Outputs, Outputs], Outputs]


@dataclass(frozen=True)
class Reference:
    """What a file must agree with."""

    module: nn.Module
    examples: Tensor  # at least 17 plausible inputs
    scale: float = 1.0  # the first output's spread
    align: Align | None = None

    def outputs(self, size: int) -> Outputs:
        with torch.no_grad():
            found = self.module(self.examples[:size])
        return [each.numpy() for each in (found if isinstance(found, tuple) else [found])]

    def allowances(self, tolerance: float = TOLERANCE, like: ModelProto | None = None, **feed: Array) -> list[float]:
        """For each output. `like` is a model, with further inputs, whose errors a file is entitled to."""
        expected = self.outputs(len(self.examples))
        sizes = [float(np.abs(each).max()) for each in expected]
        allowed = [tolerance * self.scale + ROUNDING * sizes[0], *(tolerance * max(size, 1) for size in sizes[1:])]
        if like is None:
            return allowed
        session, x = open_session(like.SerializeToString()), self.examples.numpy()
        batches = [x] if takes_any_batch(like) else x[:, None]
        found = [*map(np.concatenate, zip(*(session.run(None, {X: batch} | feed) for batch in batches), strict=True))]
        found = self.align(found, expected) if self.align else found
        return [most + SPREAD * _gap(a, b) for most, a, b in zip(allowed, found, expected, strict=True)]

    def check(self, content: bytes, allowances: Sequence[float], sizes: Sequence[int] = CHECKED_BATCHES) -> None:
        run = runner(content)
        for size in sizes:
            _compare(run(self.examples[:size].numpy()), self.outputs(size), allowances, "torch", self.align)


def finished(model: ModelProto, metadata: Mapping[str, str]) -> bytes:
    """It takes any batch size."""
    model = model if takes_any_batch(model) else _sample_by_sample(model)
    model.ir_version, model.producer_name = IR_VERSION, "fedge"
    helper.set_model_props(model, dict(metadata))
    return _checked(model)


def for_one_batch(content: bytes, examples: Array, allowances: Sequence[float], align: Align | None = None) -> bytes:
    """The same model, for batches of as many samples as these."""
    fixed = _checked(with_batch(onnx.load_from_string(content), len(examples)))
    _compare(runner(fixed)(examples), runner(content)(examples), allowances, "the one for any batch size", align)
    return fixed


def runner(content: bytes) -> Callable[[Array], Outputs]:
    def refusal(error: Exception) -> CompileError:
        return CompileError(f"ONNX Runtime cannot run the exported model: {first_line(error)}")

    def run(x: Array) -> Outputs:
        try:
            return list(session.run(None, {X: x}))
        except Exception as error:
            raise refusal(error) from None

    try:
        session = open_session(content)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise refusal(error) from None
    return run


def _checked(model: ModelProto) -> bytes:
    try:
        onnx.checker.check_model(content := model.SerializeToString(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CompileError(f"ONNX's checker refuses the exported model: {first_line(error)}") from None
    return bytes(content)


def _compare(found: Outputs, expected: Outputs, allowances: Sequence[float], other: str, align: Align | None) -> None:
    for a, b, most in zip(align(found, expected) if align else found, expected, allowances, strict=True):
        if not (gap := _gap(a, b)) <= most:
            raise CompileError(f"the exported model differs from {other} by {gap:.3g} on a batch of {len(b)}")


def _gap(a: Array, b: Array) -> float:
    return float(np.abs(a - b).max()) if a.shape == b.shape else np.inf


def _sample_by_sample(single: ModelProto) -> ModelProto:
    """A loop over the batch."""
    x, *ends = (deepcopy(end) for end in (single.graph.input[0], *single.graph.output))
    for end in x, *ends:
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    body = onnx.compose.add_prefix_graph(single.graph, "sample/")
    nodes = [
        helper.make_node("Constant", [], ["axis"], value_ints=[1]),
        helper.make_node("Unsqueeze", [x.name, "axis"], ["samples"]),
        helper.make_node("Scan", ["samples"], [f"each/{end.name}" for end in ends], body=body, num_scan_inputs=1),
        *(helper.make_node("Squeeze", [f"each/{end.name}", "axis"], [end.name]) for end in ends),
    ]
    return helper.make_model(helper.make_graph(nodes, "batch", [x], ends), opset_imports=single.opset_import)
