"""Named tensors, and the bytes that a set of them is known by."""

from collections.abc import Mapping
from hashlib import sha256
from math import prod
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Dtype = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]

ALIGNMENT = 8


class Spec(Struct, frozen=True, array_like=True):
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    dtype: Dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


Layout = Mapping[str, Spec]


def zeros(layout: Layout) -> Tensors:
    return {name: np.zeros(spec.shape, spec.dtype) for name, spec in layout.items()}


def to_bytes(tensors: Mapping[str, Array], layout: Layout) -> bytes:
    """The values in the layout's order, little-endian, each tensor padded to eight bytes."""
    parts: list[bytes | memoryview] = []
    for name, spec in layout.items():
        parts += np.ascontiguousarray(tensors[name], spec.dtype).data, bytes(-spec.nbytes % ALIGNMENT)
    return b"".join(parts)


def from_bytes(data: bytes, layout: Layout) -> Tensors:
    """Read-only views of what `to_bytes` wrote."""
    tensors, offset = {}, 0
    for name, spec in layout.items():
        tensors[name] = np.frombuffer(data, spec.dtype, spec.size, offset).reshape(spec.shape)
        offset += spec.nbytes + -spec.nbytes % ALIGNMENT
    return tensors


def generator(*key: int | str) -> np.random.Generator:
    """Reproducible randomness for one purpose, such as (seed, device, round). Never for keys or privacy noise."""
    return np.random.default_rng(int.from_bytes(sha256(repr(key).encode()).digest(), "little"))
