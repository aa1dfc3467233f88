"""Entropy coding of sparse integers: the gaps between nonzero positions, and the values there."""

import numpy as np

from fedge_core.errors import PeerError
from fedge_core.packing import compress, expand
from fedge_core.tensors import Array

ESCAPE = 255  # a symbol this large or larger is written in full, after the bytes


def pack(at: Array, levels: Array) -> bytes:
    """`at` is increasing, and no level is zero."""
    gaps = np.diff(at, prepend=-1) - 1
    folded = 2 * np.abs(levels, dtype=np.int64) - 1 - (levels > 0)
    blocks = [np.minimum(symbols, ESCAPE).astype(np.uint8).tobytes() for symbols in (gaps, folded)]
    large = np.concatenate([gaps[gaps >= ESCAPE], folded[folded >= ESCAPE]]).astype("<u4")
    return compress(*blocks, large.view(np.uint8).reshape(-1, 4).T.tobytes())


def unpack(data: bytes | memoryview, count: int) -> tuple[Array, Array]:
    raw = np.frombuffer(expand(data, 10 * count), np.uint8)
    symbols = raw[: 2 * count].astype(np.int64)
    escaped = np.flatnonzero(symbols == ESCAPE)
    if len(raw) != 2 * count + 4 * len(escaped):
        raise PeerError("coded integers are not as many as their header says")
    symbols[escaped] = raw[2 * count :].reshape(4, -1).T.copy().view("<u4").ravel()
    gaps, folded = symbols[:count], symbols[count:]
    return np.cumsum(gaps + 1) - 1, ((folded >> 1) + 1) * (1 - 2 * (folded & 1))
