"""Named tensors, and the bytes that a set of them is known by."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, cast

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from fedge_core.plan import Dtype, Spec

Array = NDArray[Any]
Tensors = dict[str, Array]
Layout = Mapping[str, Spec]

ALIGNMENT = 8


def layout_of(tensors: Mapping[str, Array]) -> dict[str, Spec]:
    return {name: Spec(value.shape, cast(Dtype, value.dtype.name)) for name, value in tensors.items()}


def nbytes(spec: Spec) -> int:
    return spec.size * np.dtype(spec.dtype).itemsize


def padded_size(spec: Spec) -> int:
    return -(-nbytes(spec) // ALIGNMENT) * ALIGNMENT


def zeros(layout: Layout) -> Tensors:
    return {name: np.zeros(spec.shape, spec.dtype) for name, spec in layout.items()}


def to_bytes(tensors: Mapping[str, Array], layout: Layout) -> bytes:
    """The values in the layout's order, little-endian, each tensor padded to eight bytes."""
    parts: list[bytes | memoryview] = []
    for name, spec in layout.items():
        parts += np.ascontiguousarray(tensors[name], spec.dtype).data, bytes(padded_size(spec) - nbytes(spec))
    return b"".join(parts)


def from_bytes(data: bytes, layout: Layout) -> Tensors:
    """Read-only views of what `to_bytes` wrote."""
    tensors, offset = {}, 0
    for name, spec in layout.items():
        tensors[name] = np.frombuffer(data, spec.dtype, spec.size, offset).reshape(spec.shape)
        offset += padded_size(spec)
    return tensors


def dump(tensors: Mapping[str, Array]) -> bytes:
    """Tensors together with their layout."""
    layout = layout_of(tensors)
    return msgpack.encode((layout, to_bytes(tensors, layout)))


def load(data: bytes | memoryview) -> Tensors:
    layout, values = msgpack.decode(data, type=tuple[dict[str, Spec], bytes])
    return from_bytes(values, layout)


def generator(*key: int | str) -> np.random.Generator:
    """Reproducible randomness for one purpose, such as (seed, device, round). Never for keys or privacy noise."""
    return np.random.default_rng(int.from_bytes(sha256(repr(key).encode()).digest(), "little"))
