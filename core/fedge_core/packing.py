"""MessagePack and zstd for bytes that came from the other side: whatever is wrong with them is a `PeerError`."""

import sys
from typing import TypeVar

from msgspec import DecodeError, msgpack

from fedge_core.errors import PeerError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")


def decode(data: bytes | memoryview, kind: type[T]) -> T:
    try:
        return msgpack.decode(data, type=kind)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerError(f"malformed message: {error}") from None


def compress(*blocks: bytes, level: int = 1) -> bytes:
    """One frame. Each block gets a Huffman table of its own, so keep unlike symbols in separate blocks."""
    compressor = zstd.ZstdCompressor(level)
    compressor.set_pledged_input_size(sum(map(len, blocks)))
    frame = [compressor.compress(block, compressor.FLUSH_BLOCK) for block in blocks[:-1]]
    return b"".join([*frame, compressor.compress(blocks[-1], compressor.FLUSH_FRAME)])


def expand(frame: bytes | memoryview, limit: int) -> bytes:
    decompressor = zstd.ZstdDecompressor()
    try:
        data = decompressor.decompress(frame, limit + 1)
    except zstd.ZstdError as error:
        raise PeerError(f"damaged compressed data: {error}") from None
    if len(data) > limit or not decompressor.eof:
        raise PeerError(f"compressed data is cut short, or expands past its limit of {limit} bytes")
    return data
