"""Pieces to bytes and back. Both sides know the layout, so names and shapes never travel."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, msgpack

from fedge_core import entropy
from fedge_core.errors import PeerError
from fedge_core.packing import compress, decode, expand
from fedge_core.pieces import Drawn, Grid, Piece, Whole
from fedge_core.tensors import ALIGNMENT, Layout, from_bytes, nbytes, to_bytes

WHOLE = 0


class GridHeader(Struct, array_like=True, tag=1):
    step: Annotated[int, Meta(ge=0, lt=0x7F800000)]  # the bits of a finite, positive float32


class Packet(Struct, array_like=True):
    headers: list[int | GridHeader | Drawn | None]  # one for each tensor of the layout; None if it is not sent
    wholes: memoryview
    count: Annotated[int, Meta(ge=0)]  # nonzero levels, over all grids laid end to end
    levels: memoryview


def encode_pieces(pieces: Mapping[str, Piece], layout: Layout) -> bytes:
    headers: list[int | GridHeader | Drawn | None] = []
    wholes, at, levels, offset = {}, [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], 0
    for name, spec in layout.items():
        piece = pieces.get(name)
        if isinstance(piece, Whole):
            headers.append(WHOLE)
            wholes[name] = piece.values
        elif isinstance(piece, Grid):
            headers.append(GridHeader(int(np.float32(piece.step).view(np.uint32))))
            at.append(piece.at + offset)
            levels.append(piece.levels)
            offset += spec.size
        else:
            headers.append(piece)
    raw = compress(to_bytes(wholes, {name: layout[name] for name in wholes}))
    coded = entropy.pack(np.concatenate(at), np.concatenate(levels))
    return msgpack.encode(Packet(headers, memoryview(raw), sum(map(len, at)), memoryview(coded)))


def decode_pieces(data: bytes, layout: Layout) -> dict[str, Piece]:
    """Checks everything, so that applying the pieces cannot fail half-way."""
    packet = decode(data, Packet)
    if len(packet.headers) != len(layout):
        raise PeerError(f"{len(packet.headers)} tensors were sent where the plan has {len(layout)}")
    headers = dict(zip(layout, packet.headers, strict=True))
    pieces: dict[str, Piece] = {name: header for name, header in headers.items() if isinstance(header, Drawn)}
    grids = {name: header for name, header in headers.items() if isinstance(header, GridHeader)}
    if any(layout[name].dtype != "float32" for name in [*pieces, *grids]):
        raise PeerError("a tensor that is not float32 was sent rounded")

    wholes = {name: layout[name] for name, header in headers.items() if isinstance(header, int)}
    size = sum(nbytes(spec) + -nbytes(spec) % ALIGNMENT for spec in wholes.values())
    if len(raw := expand(packet.wholes, size)) != size:
        raise PeerError("a tensor has the wrong shape")
    pieces |= {name: Whole(values) for name, values in from_bytes(raw, wholes).items()}

    starts = np.cumsum([0] + [layout[name].size for name in grids])
    at, levels = entropy.unpack(packet.levels, min(packet.count, int(starts[-1])))
    if len(at) and at[-1] >= starts[-1]:
        raise PeerError("a tensor has the wrong shape")
    cuts = np.searchsorted(at, starts)
    for (name, header), start, first, last in zip(grids.items(), starts, cuts, cuts[1:], strict=False):
        pieces[name] = Grid(float(np.uint32(header.step).view(np.float32)), at[first:last] - start, levels[first:last])
    return pieces
