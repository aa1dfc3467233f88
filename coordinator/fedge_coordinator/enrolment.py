"""Issues and withdraws devices' tokens. It needs only the store, so it works with no coordinator running."""

import secrets

from msgspec.structs import replace
from nacl.signing import SigningKey

from fedge_coordinator.records import Device
from fedge_coordinator.store import Store
from fedge_core.address import Address
from fedge_core.envelope import ticket
from fedge_core.errors import FedgeError, nearest
from fedge_core.tokens import Token

DEFAULT_LISTEN = "127.0.0.1:1883"
MAX_NAME = 64


def enroll(store: Store, name: str, domain: str | None = None, broker: str | None = None) -> Token:
    """A device that has not joined yet may be enrolled again, which voids its earlier token."""
    domain = name if domain is None else domain
    for what, text in ("device", name), ("domain", domain):
        if not 0 < len(text) <= MAX_NAME or not text.isprintable() or text != text.strip():
            raise FedgeError(
                f"{text[: MAX_NAME + 1]!r} cannot name a {what}: "
                f"use 1 to {MAX_NAME} printable characters, with no space at either end"
            )
    address = Address.parse(broker or store.get("broker") or DEFAULT_LISTEN)
    secret = secrets.token_bytes(16)
    with store.transaction():
        if (known := store.devices(name).get(name)) and known.key and not known.revoked:
            raise FedgeError(f"{name} has already joined; to put another board in its place, `fedge revoke` it first")
        store.put_device(Device(name, domain, ticket(secret)))
    return Token(bytes(SigningKey(store.get("key")).verify_key), name, secret, address.url())


def revoke(store: Store, name: str) -> None:
    with store.transaction():
        if not (device := store.devices(name).get(name)):
            hint = nearest(name, store.devices()) if store.devices() else "none is enrolled"
            raise FedgeError(f'there is no device "{name}"; {hint}')
        store.put_device(replace(device, revoked=True))


def require_kind(store: Store, *, simulated: bool) -> None:
    """A folder holds real devices or simulated ones. Mixing them would let one kind stand in for the other."""
    with store.transaction():
        if (found := store.get("simulated")) is None:
            store.set("simulated", simulated)
        elif bool(found) != simulated:
            holds = "a simulation" if found else "a real fleet"
            raise FedgeError(f"{store.folder} holds {holds}; give --dir another folder")
