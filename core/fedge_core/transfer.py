"""Moves a long message in chunks. The receiver drives: it asks for a few chunks at a time, and again for any lost.

So a slow link is never flooded, a broker never queues more than `BURST` chunks for one peer, and after a cut only
what is missing travels.

Silence may mean a lost request, lost chunks, or a slow link. So the receiver only repeats its request, which has a tag.
A sender that has answered that tag before sends back the tag alone, and as that queues behind the chunks, any that have
not come by then are lost. Repeating is thus cheap enough to do early, and never has a chunk sent twice.
"""

import mmap
import secrets
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Annotated, Protocol

from msgspec import Meta, Struct, msgpack

from fedge_core.bounded import Number
from fedge_core.envelope import Kind, decrypt, encrypt
from fedge_core.errors import PeerError
from fedge_core.journal import Journals
from fedge_core.messages import Offer
from fedge_core.packing import decode

BLOCK = 2048  # bytes; a chunk is a run of blocks
FIRST_BLOCKS, MAX_BLOCKS = 4, 31  # in a chunk; the most leaves room for headers in a 64 KiB packet
BURST = 8  # chunks asked for at once
BURST_SECONDS = 2.0  # chunks are sized so that a burst takes about this long
MIN_PATIENCE, MAX_PATIENCE = 1.0, 60.0  # seconds without a chunk before a request is repeated
TAG = 4  # bytes; fewer than any chunk's frame holds

Span = tuple[Number, Annotated[int, Meta(ge=1, le=MAX_BLOCKS)]]  # first block, blocks


class Want(Struct, array_like=True):
    tag: Annotated[bytes, Meta(min_length=TAG, max_length=TAG)]
    spans: Annotated[list[Span], Meta(max_length=BURST)]


class Outgoing:
    """The parts are only referred to, so one model on its way to many devices is held once."""

    def __init__(self, parts: Sequence[bytes]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        digest = sha256()
        for part in parts:
            digest.update(part)
        self.offer = Offer(digest.digest(), self._starts[-1], secrets.token_bytes(32))
        self.served = False  # its last block has been asked for
        self._answered = b""

    def answer(self, frame: bytes) -> list[bytes]:
        want = decode(decrypt(frame, self.offer.key), Want)
        tag, spans = want.tag, want.spans
        if tag == self._answered:
            return [encrypt(Kind.CHUNK, self.offer.key, tag)]
        self._answered = tag
        self.served |= any((first + blocks) * BLOCK >= self.offer.size for first, blocks in spans)
        return [
            encrypt(Kind.CHUNK, self.offer.key, first.to_bytes(8, "little") + self._read(first * BLOCK, blocks * BLOCK))
            for first, blocks in spans
        ]

    def _read(self, offset: int, size: int) -> bytes:
        return b"".join(
            part[max(0, offset - start) : max(0, offset + size - start)]
            for part, start in zip(self.parts, self._starts, strict=False)
        )


class Space(Protocol):
    """Where a message is put together."""

    def write(self, start: int, chunk: memoryview) -> None: ...

    def read(self) -> memoryview: ...


class InMemory:
    """It takes memory only as chunks come, so an offer alone costs none."""

    def __init__(self, size: int) -> None:
        self._data = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))

    def write(self, start: int, chunk: memoryview) -> None:
        self._data[start : start + len(chunk)] = chunk

    def read(self) -> memoryview:
        return self._data


class Intake:
    """What a receiver affords each transfer. One with many peers has less to give."""

    def __init__(self, journals: Journals | None = None) -> None:
        self.journals = journals

    def tidy(self) -> None:
        """Call it when the messages that have come so far have had their effect on the disk."""
        if self.journals:
            self.journals.sweep()

    @property
    def burst(self) -> int:
        return BURST

    def space(self, size: int) -> Space:
        """Given up when the last reference to it goes."""
        return InMemory(size)


class Incoming:
    def __init__(self, offer: Offer, blocks: int, intake: Intake) -> None:
        self.offer = offer
        self.blocks = blocks  # in each chunk that we ask for
        self.retries = 0  # since the last chunk
        self.patience = BURST_SECONDS
        self._intake, self._space = intake, intake.space(offer.size)
        self._have = bytearray(-(-offer.size // BLOCK))
        self._tag, self._spans = b"", list[Span]()  # of the open request
        self._asked = self._waiting_since = 0.0
        self._journal = intake.journals and intake.journals.of(offer)
        for start, chunk in self._journal.replay() if self._journal else ():
            self._store(start, chunk)

    def ask(self, now: float) -> bytes:
        self._tag, self._spans, self._asked, end = secrets.token_bytes(TAG), [], now, 0
        while len(self._spans) < self._intake.burst and (first := self._have.find(0, end)) >= 0:
            end = min(first + self.blocks, len(self._have))
            if (held := self._have.find(1, first, end)) >= 0:
                end = held
            self._spans.append((first, end - first))
        return self.repeat(now)

    def repeat(self, now: float) -> bytes:
        self._waiting_since = now
        return encrypt(Kind.WANT, self.offer.key, msgpack.encode(Want(self._tag, self._spans)))

    def take(self, frame: bytes, now: float) -> list[bytes]:
        """Store a chunk. If it ends a burst, or the rest of the burst is lost, ask for the next."""
        text = decrypt(frame, self.offer.key)
        if len(text) == TAG:
            if text != self._tag:
                return []
            self.blocks = max(1, self.blocks // 2)
            return [self.ask(now)]
        first, chunk = int.from_bytes(text[:8], "little"), memoryview(text)[8:]
        if self._store(first * BLOCK, chunk) and self._journal:
            self._journal.add(first * BLOCK, chunk, self._space.read)
        self.patience = min(MAX_PATIENCE, max(MIN_PATIENCE, 2 * (now - self._asked)))
        self._waiting_since, self.retries = now, 0
        if first != self._spans[-1][0] or self.complete:
            return []
        speedup = min(4.0, BURST_SECONDS / max(now - self._asked, 1e-3))
        self.blocks = max(1, min(MAX_BLOCKS, round(self.blocks * speedup)))
        return [self.ask(now)]

    def tick(self, now: float) -> list[bytes]:
        if now < self.wake_at:
            return []
        self.retries, self.patience = self.retries + 1, min(MAX_PATIENCE, 1.5 * self.patience)
        return [self.repeat(now)]

    @property
    def wake_at(self) -> float:
        return self._waiting_since + self.patience

    @property
    def complete(self) -> bool:
        return 0 not in self._have

    def message(self) -> memoryview:
        if sha256(data := self._space.read()).digest() != self.offer.digest:
            if self._journal:
                self._journal.discard()
            raise PeerError("a transfer that does not match its hash")
        return data

    def _store(self, start: int, chunk: memoryview) -> bool:
        """Returns whether all of it is new."""
        end = start + len(chunk)
        if not chunk or end > self.offer.size or (end % BLOCK and end != self.offer.size):
            if self._journal:
                self._journal.discard()
            raise PeerError("a chunk that does not fit its transfer")
        self._space.write(start, chunk)
        first, blocks = start // BLOCK, -(-len(chunk) // BLOCK)
        new = self._have.find(1, first, first + blocks) < 0
        self._have[first : first + blocks] = b"\1" * blocks
        return new
