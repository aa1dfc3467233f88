"""One end of the private line between the coordinator and one device: messages of any length in, frames out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf

from msgspec import Struct, msgpack
from msgspec.structs import replace

from fedge_core.bounded import Number
from fedge_core.envelope import CoordinatorEnvelope, DeviceEnvelope, Kind, kind_of
from fedge_core.errors import PeerError
from fedge_core.messages import AnyMessage, Offer, Parcel, Result, Standing, Task
from fedge_core.packing import decode
from fedge_core.transfer import FIRST_BLOCKS, Incoming, Intake, Outgoing

INLINE = 16 << 10  # bytes; a longer message is offered and fetched
MAX_RETRIES = 70  # about an hour, after which a sender is taken to have moved on
CROSSING = 3.0  # seconds after a transfer, at least, in which its offer is taken to have crossed the last chunks


class Head(Struct, array_like=True):
    message: AnyMessage
    sizes: list[Number]  # of the attachments that follow


@dataclass(frozen=True)
class Arrival:
    """What a frame led to: frames to send back, and perhaps a whole message."""

    replies: list[bytes] = field(default_factory=list)
    message: AnyMessage | None = None
    attached: Sequence[bytes] = ()
    aside: bool = False  # the frame was about a release
    moved: bool = False  # it was a request for chunks, or a chunk


class Channel:
    """Holds at most one transfer each way, as a device has at most one task. A newer one replaces it.

    A release's parcel has a place of its own, so that tasks neither wait for it nor end it.
    """

    def __init__(self, envelope: CoordinatorEnvelope | DeviceEnvelope, intake: Intake | None = None) -> None:
        self._intake = intake or Intake()
        self._envelope = envelope
        self._outgoing: dict[bool, Outgoing] = {}  # by whether it is aside
        self._incoming: dict[bool, Incoming] = {}
        self._fetched: dict[bool, tuple[Offer, float]] = {}  # the latest, and until when it is not fetched again
        self._blocks = FIRST_BLOCKS

    def frame(self, message: AnyMessage, attached: Sequence[bytes] = ()) -> bytes:
        head = msgpack.encode(Head(message, [len(part) for part in attached]))
        parts = [len(head).to_bytes(2, "little") + head, *attached]
        if not attached or sum(map(len, parts)) <= INLINE:
            return self._envelope.seal(b"".join(parts))
        aside = isinstance(message, Parcel)
        if aside not in self._outgoing or self._outgoing[aside].parts != parts:
            self._outgoing[aside] = Outgoing(parts)
        serial = message.serial if isinstance(message, Task | Result) else 0
        return self.frame(replace(self._outgoing[aside].offer, aside=aside, serial=serial))

    def receive(self, frame: bytes, now: float, limit: int, aside: int = 0) -> Arrival:
        """Take a frame, and no message of over `limit` bytes, or parcel of over `aside`.

        Of a longer task or result, the message is its `Offer`. Raises `PeerError` unless the frame is the peer's.
        """
        kind = kind_of(frame)
        if kind is Kind.SEALED:
            arrival = _split(memoryview(self._envelope.open(frame)))
            if isinstance(offer := arrival.message, Offer):
                return self._fetch(offer, now, aside if offer.aside else limit)
            return arrival
        # Only its key tells which transfer a frame belongs to.
        for place, outgoing in self._outgoing.items() if kind is Kind.WANT else ():
            with suppress(PeerError):
                return Arrival(outgoing.answer(frame), aside=place, moved=True)
        fault = "a frame that is damaged, or of a transfer that is over"
        for incoming in self._incoming.values() if kind is Kind.CHUNK else ():
            try:
                replies = incoming.take(frame, now)
            except PeerError as error:
                fault = str(error)  # the error itself would keep the transfer's space until the next collection
                continue
            self._blocks = incoming.blocks
            return self._finish(incoming, now) if incoming.complete else Arrival(replies, moved=True)
        raise PeerError(fault)

    @property
    def wake_at(self) -> float:
        """Before this time a tick does nothing."""
        return min(incoming.wake_at for incoming in self._incoming.values()) if self._incoming else inf

    @property
    def idle(self) -> bool:
        """Parcels aside."""
        return False not in self._incoming and (False not in self._outgoing or self._outgoing[False].served)

    def tick(self, now: float) -> list[bytes]:
        self._incoming = {aside: each for aside, each in self._incoming.items() if each.retries < MAX_RETRIES}
        return [frame for incoming in self._incoming.values() for frame in incoming.tick(now)]

    def drop_transfers(self, *, aside: bool = False) -> None:
        self._outgoing.pop(aside, None)
        self._incoming.pop(aside, None)

    def _fetch(self, offer: Offer, now: float, limit: int) -> Arrival:
        if offer.serial and offer.size > limit:
            return Arrival([], offer)
        if not 0 < offer.size <= limit:
            raise PeerError(f"a message of {offer.size} bytes, where the limit is {limit}")
        if (fetched := self._fetched.get(offer.aside)) and fetched[0] == offer and now < fetched[1]:
            return Arrival()
        if (incoming := self._incoming.get(offer.aside)) and incoming.offer == offer:
            return Arrival([incoming.repeat(now)])  # it is offered again when either side has reconnected
        if not incoming or incoming.offer.digest != offer.digest:
            incoming = None
            self._incoming.pop(offer.aside, None)  # so that its space is free for the next
            incoming = self._incoming[offer.aside] = Incoming(offer, self._blocks, self._intake)
        # The same message under a new key means that the sender restarted. What has arrived is still good.
        incoming.offer = offer
        return self._finish(incoming, now) if incoming.complete else Arrival([incoming.ask(now)])

    def _finish(self, incoming: Incoming, now: float) -> Arrival:
        del self._incoming[incoming.offer.aside]
        arrival = _split(incoming.message())
        self._fetched[incoming.offer.aside] = incoming.offer, now + max(CROSSING, incoming.patience)
        return arrival


def _split(text: memoryview) -> Arrival:
    start = 2 + int.from_bytes(text[:2], "little")
    head = decode(text[2:start], Head)
    if start + sum(head.sizes) != len(text):
        raise PeerError("a message whose attachments are not the sizes that it says")
    attached = [bytes(text[a:b]) for a, b in pairwise(accumulate(head.sizes, initial=start))]
    return Arrival([], head.message, attached, isinstance(head.message, Standing))
