"""Turns a pure torch function over named tensors into one checked ONNX graph."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedge_core.errors import CompileError, PeerError
from fedge_core.graph_check import check_graph
from fedge_export.builder import serialize
from fedge_export.cache import cached
from fedge_export.check import Mismatch, compare_with_torch
from fedge_export.rules import Unsupported
from fedge_export.trace import Function, trace

WAY_OUT = 'To train it as it is, set `model.engine = "torch"` in the job and start the agents with `--engine torch`.'


def compile_function(
    fn: Function, examples: Mapping[str, Tensor], *, cache: Path | None = None, key: str = ""
) -> bytes:
    """A serialized ONNX model that computes `fn` for tensors of the examples' shapes and types.

    Its inputs are the examples that `fn` uses, and "noise/uniform/<i>" or "noise/normal/<i>" for each random draw.
    Its outputs are "next/" plus the names that `fn` returns. With `cache` and `key` the graph is kept on disk; the key
    should tell apart functions that take the same tensors.
    """

    def checked(model: bytes) -> bytes:
        check_graph(model)
        compare_with_torch(model, fn, examples)
        return model

    try:
        return cached(cache, key, examples, lambda: checked(serialize(trace(fn, examples))), checked)
    except (PeerError, Mismatch, Unsupported) as problem:
        raise CompileError(f"the model cannot be compiled: {problem}. {WAY_OUT}") from None
