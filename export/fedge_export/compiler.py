"""Turns a pure torch function over named tensors into one checked ONNX graph."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedge_core.errors import CompileError, PeerError
from fedge_core.graph_check import check_graph
from fedge_export.builder import serialize
from fedge_export.check import find_mismatch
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
    path = cache / f"{_fingerprint(key, examples)}.onnx" if cache is not None and key else None
    try:
        if path is not None and path.is_file() and not _find_fault(model := path.read_bytes(), fn, examples):
            return model
    except Unsupported:
        pass  # The function has changed under its key. Tracing it names the layer.
    try:
        model = serialize(trace(fn, examples))
    except Unsupported as problem:
        raise CompileError(f"The model cannot be compiled: {problem}. {WAY_OUT}") from None
    if fault := _find_fault(model, fn, examples):
        raise CompileError(f"The model cannot be compiled: {fault}. {WAY_OUT}")
    if path is not None:
        with contextlib.suppress(OSError):  # The cache only saves time.
            _write_atomically(path, model)
    return model


def _find_fault(model: bytes, fn: Function, examples: Mapping[str, Tensor]) -> str | None:
    try:
        check_graph(model)
    except PeerError as refusal:
        return f"agents would refuse it ({refusal})"
    return find_mismatch(model, fn, examples)


def _fingerprint(key: str, examples: Mapping[str, Tensor]) -> str:
    signature = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in examples.items()]
    return hashlib.sha256(repr((key, signature, torch.__version__, _source_hash())).encode()).hexdigest()[:32]


@functools.cache
def _source_hash() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)
