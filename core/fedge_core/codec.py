"""Pieces to bytes and back. Both sides know the layout, so names and shapes never travel.

Integers go in three streams: those of dense grids and of factors, one after another; and for sparse grids, the gaps
between nonzero elements and the levels there.
"""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, msgpack

from fedge_core import entropy
from fedge_core.errors import PeerError
from fedge_core.packing import compress, decode, expand
from fedge_core.pieces import MAX_FACTOR, MAX_RANK, Drawn, Factors, Grid, Piece, Whole
from fedge_core.plan import Spec
from fedge_core.tensors import Array, Layout, from_bytes, padded_size, to_bytes

DENSE = 0.3  # a grid with more than this share of nonzero levels is shorter without gaps

Step = Annotated[int, Meta(ge=0, lt=0x7F800000)]  # the bits of a finite, positive float32


class GridHeader(Struct, array_like=True, tag=0):
    step: Step
    nonzero: Annotated[int, Meta(ge=0)] | None  # None if it is dense


class FactorsHeader(Struct, array_like=True, tag=1):
    step: Step
    weights: Annotated[bytes, Meta(min_length=1, max_length=MAX_RANK)]


Header = bool | GridHeader | FactorsHeader | Drawn  # True for a whole tensor, False for one that is not sent


class Packet(Struct, array_like=True):
    headers: list[Header]  # one for each tensor of the layout
    wholes: memoryview
    integers: memoryview


def encode_pieces(pieces: Mapping[str, Piece], layout: Layout) -> bytes:
    headers: list[Header] = []
    wholes = {}
    dense, gaps, levels = ([np.zeros(0, np.int32)] for _ in range(3))
    for name, spec in layout.items():
        match pieces.get(name):
            case Whole(values):
                headers.append(True)
                wholes[name] = values
            case Grid(step, at, found) if len(at) > DENSE * spec.size:
                headers.append(GridHeader(_bits(step), None))
                dense.append(np.zeros(spec.size, np.int32))
                dense[-1][at] = found
            case Grid(step, at, found):
                headers.append(GridHeader(_bits(step), len(at)))
                gaps.append(np.diff(at, prepend=-1) - 1)
                levels.append(found)
            case Factors(step, weights, left, right):
                headers.append(FactorsHeader(_bits(step), weights.tobytes()))
                dense += left.ravel(), right.ravel()
            case other:
                headers.append(other or False)
    raw = compress(to_bytes(wholes, {name: layout[name] for name in wholes}))
    streams = entropy.fold(np.concatenate(dense)), np.concatenate(gaps), entropy.fold(np.concatenate(levels))
    return msgpack.encode(Packet(headers, memoryview(raw), memoryview(entropy.pack(*streams))))


def decode_pieces(data: bytes, layout: Layout) -> dict[str, Piece]:
    """Checks everything, so that applying the pieces cannot fail half-way."""
    packet = decode(data, Packet)
    if len(packet.headers) != len(layout):
        raise PeerError(f"{len(packet.headers)} tensors were sent where the plan has {len(layout)}")
    headers = dict(zip(layout, packet.headers, strict=True))

    wholes = {name: layout[name] for name, header in headers.items() if header is True}
    size = sum(map(padded_size, wholes.values()))
    if len(raw := expand(packet.wholes, size)) != size:
        raise PeerError("a tensor has the wrong shape")
    pieces: dict[str, Piece] = {name: Whole(values) for name, values in from_bytes(raw, wholes).items()}

    counts = {name: _counts(header, layout[name]) for name, header in headers.items() if not isinstance(header, bool)}
    all_dense, all_sparse = (sum(count[kind] for count in counts.values()) for kind in (0, 1))
    dense, gaps, levels = entropy.unpack(packet.integers, all_dense, all_sparse, all_sparse)
    dense, levels = entropy.unfold(dense), entropy.unfold(levels)
    for name, (many, few) in counts.items():
        pieces[name] = _piece(headers[name], layout[name], dense[:many], gaps[:few], levels[:few])
        dense, gaps, levels = dense[many:], gaps[few:], levels[few:]
    return pieces


def _counts(header: GridHeader | FactorsHeader | Drawn, spec: Spec) -> tuple[int, int]:
    """How many dense and sparse integers a piece has."""
    if spec.dtype == "float32":
        match header:
            case GridHeader(_, None):
                return spec.size, 0
            case GridHeader(_, int(nonzero)) if nonzero <= spec.size:
                return 0, nonzero
            case FactorsHeader(_, weights) if spec.shape and len(weights) <= spec.shape[0] <= spec.size // len(weights):
                return len(weights) * (spec.shape[0] + spec.size // spec.shape[0]), 0
            case Drawn():
                return 0, 0
    raise PeerError("a tensor has the wrong shape or type")


def _piece(header: Header, spec: Spec, dense: Array, gaps: Array, levels: Array) -> Piece:
    match header:
        case GridHeader(step, None):
            at = np.flatnonzero(dense)
            return Grid(_float(step), at, dense[at])
        case GridHeader(step, _):
            at = np.add(gaps, 1, dtype=np.int64)
            at[:1] -= 1
            if len(np.cumsum(at, out=at)) == 0 or at[-1] < spec.size:
                return Grid(_float(step), at, levels)
        case FactorsHeader(step, weights) if max(-int(dense.min()), int(dense.max())) <= MAX_FACTOR:
            left, right = (side.reshape(len(weights), -1) for side in np.split(dense, [len(weights) * spec.shape[0]]))
            return Factors(_float(step), np.frombuffer(weights, np.uint8), left, right)
        case Drawn():
            return header
    raise PeerError("a tensor has the wrong shape, or levels out of range")


def _bits(step: float) -> int:
    return int(np.float32(step).view(np.uint32))


def _float(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))
