"""The one-time token that lets a device join, and the topics that follow from it."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256
from urllib.parse import quote

from msgspec import Struct, msgpack

from fedge_core.bounded import Key
from fedge_core.errors import FedgeError, PeerError
from fedge_core.packing import decode

PREFIX = "fedge1-"
PROBE_LEVEL = "%"  # for the coordinator's test message; no device's level, since names are percent-encoded
CHECK = 4  # bytes of hash at the end, to catch a token that was cut or mistyped


class Token(Struct, frozen=True, array_like=True):
    coordinator: Key
    device: str
    secret: bytes
    broker: str

    def text(self) -> str:
        body = msgpack.encode(self)
        return PREFIX + urlsafe_b64encode(body + sha256(body).digest()[:CHECK]).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Token":
        if (found := re.match(r"\s*fedge([0-9]+)-", text)) and int(found[1][:9]) > 1:
            raise FedgeError("the token is from a newer release; upgrade fedge on this board")
        try:
            raw = urlsafe_b64decode("".join(text.split()).removeprefix(PREFIX) + "==")
            if sha256(raw[:-CHECK]).digest()[:CHECK] == raw[-CHECK:]:
                return decode(raw[:-CHECK], cls)
        except (ValueError, PeerError):
            pass
        raise FedgeError(f'the token is cut short or mistyped; copy all that `fedge enroll` printed, from "{PREFIX}"')


def topic(coordinator: bytes, direction: str, device: str | None) -> str:
    """The topic of one device, or with None the filter for all. Fleets can share a broker, as each has its own key."""
    return f"{sha256(coordinator).hexdigest()[:8]}/{direction}/{'+' if device is None else level(device)}"


def level(device: str) -> str:
    return quote(device, safe="")
