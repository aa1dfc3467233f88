"""Graphs on disk, so that a model is traced once. None is used without a check."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fedge_core.disk import write_atomically


def cached(
    folder: Path | None,
    key: str,
    examples: Mapping[str, Tensor],
    make: Callable[[], bytes],
    check: Callable[[bytes], object],
) -> bytes:
    """The graph kept for this key and these shapes and types, unless `check` raises; or else a new one."""
    if folder is None or not key:
        return make()
    path = folder / f"{_fingerprint(key, examples)}.onnx"
    with suppress(Exception):  # It is missing, damaged or stale, and the readers of graphs share no error.
        check(graph := path.read_bytes())
        return graph
    graph = make()
    with suppress(OSError):  # The cache only saves time.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, graph, durable=False)
    return graph


def _fingerprint(key: str, examples: Mapping[str, Tensor]) -> str:
    signature = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in examples.items()]
    return hashlib.sha256(repr((key, signature, torch.__version__, _source_hash())).encode()).hexdigest()[:32]


@functools.cache
def _source_hash() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
