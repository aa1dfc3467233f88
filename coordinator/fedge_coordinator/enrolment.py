"""Issues and withdraws devices' tokens. It needs only the store, so it works with no coordinator running."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path
from time import monotonic, sleep

from msgspec.structs import replace

from fedge_coordinator import expiry
from fedge_coordinator.brokers.mosquitto import Logins, update_logins
from fedge_coordinator.records import Device
from fedge_coordinator.store import Store
from fedge_core.address import Address
from fedge_core.envelope import ticket
from fedge_core.errors import FedgeError, listed, nearest
from fedge_core.tokens import Token

log = logging.getLogger(__name__)

DEFAULT_LISTEN = "127.0.0.1:1883"
MAX_NAME = 64
SHARED_DOMAIN = "a gateway's devices train or are held out together, in the gateway's own domain; leave --domain out"
Login = tuple[str, str]  # a user name and a password, for a broker that is not the fleet's own
FAREWELL = 5.0  # seconds, at most, that a revoked board keeps its login
ALIKE = 1000  # names on either side of a misspelt one that it is compared with


def check_names(device: str, domain: str | None) -> None:
    for what, text in ("device", device), ("domain", device if domain is None else domain):
        if not 0 < len(text) <= MAX_NAME or not text.isprintable() or text != text.strip():
            raise FedgeError(
                f"{text[: MAX_NAME + 1]!r} cannot name a {what}: "
                f"use 1 to {MAX_NAME} printable characters, with no space at either end"
            )


def enroll(
    store: Store, name: str, domain: str | None = None, broker: str | None = None, life: int | None = None
) -> Token:
    """A device that has not joined yet may be enrolled again, which voids its earlier token. `life` is in seconds."""
    check_names(name, domain)
    with store.transaction():
        if (known := store.devices(name).get(name)) and known.key and not known.revoked:
            raise FedgeError(f"{name} has already joined; to put another board in its place, use `fedge replace`")
        return _issue(store, {name: domain or name}, broker, life)[0]


def replace_board(store: Store, name: str, broker: str | None = None, life: int | None = None) -> Token:
    """A new token for a device, in its domain. The board that held the name is shut out, unless it takes this token."""
    with store.transaction():
        return _issue(store, {name: device_named(store, name).domain}, broker, life)[0]


def enroll_many(
    store: Store,
    domains: Mapping[str, str | None],
    broker: str | None = None,
    *,
    renew: bool = False,
    logins: Mapping[str, Login] | None = None,
    life: int | None = None,
) -> list[Token]:
    """For the devices that are new, and with `renew` also for those that have not joined or are revoked. All or none.

    So a list that has grown can be given again: it voids no token that was handed out, and lets nobody back in.
    """
    for name, domain in domains.items():
        check_names(name, domain)
    with store.transaction():
        known, wanted, passed = store.devices(), {}, defaultdict(list)
        for name, domain in domains.items():
            if not (device := known.get(name)) or (renew and (device.revoked or not device.key)):
                wanted[name] = domain or (device.domain if device else name)
            elif domain not in (None, device.domain) and not device.revoked:
                remedy = "`fedge revoke` it, and add --renew" if device.key else "add --renew"
                raise FedgeError(f'{name} is enrolled in the domain "{device.domain}"; to move it, {remedy}')
            else:
                passed["revoked" if device.revoked else "joined" if device.key else "enrolled"].append(name)
        for state, names in passed.items():
            log.warning("no token for those already %s%s: %s", state, " (see --renew)" * (not renew), listed(names))
        return _issue(store, wanted, broker, life, logins)


def _issue(
    store: Store,
    domains: Mapping[str, str],
    broker: str | None,
    life: int | None,
    given: Mapping[str, Login] | None = None,
) -> list[Token]:
    if store.get("gateway") and any(domain != name for name, domain in domains.items()):
        raise FedgeError(SHARED_DOMAIN)
    address, logins = _with_ca(Address.parse(broker or store.get("broker") or DEFAULT_LISTEN)), Logins(store)
    coordinator, common, tokens = store.public_key(), address.url(), []
    for name, domain in domains.items():
        device = Device(name, domain, ticket(secret := secrets.token_bytes(16)), expires=expiry.ends(life))
        login = given and given.get(name)
        own = changed(address, user=login[0], password=login[1] or None) if login else logins.added_to(address, device)
        tokens.append(Token(coordinator, name, secret, common if own is address else own.url()))
        store.put_device(device)
    update_logins(store)
    return tokens


def _with_ca(address: Address) -> Address:
    """A CA that is on this machine goes into the token. Any other is a path on the boards."""
    if not (address.ca and Path(address.ca).exists()):
        return address
    from fedge_core.trust import MAX_TRUST, read_trust  # loads OpenSSL

    trust = read_trust(Path(address.ca))
    return changed(address, ca=None, trust=trust) if len(trust) <= MAX_TRUST else address


def revoke(store: Store, name: str) -> None:
    with store.transaction():
        to_be_told = Logins(store).broker and name in store.online()
        store.put_device(replace(device_named(store, name), revoked=True))
        store.set_presence([(name, True, None)] if to_be_told else [])
    # A board that loses its login first never hears why. The coordinator marks it offline once it has said so.
    deadline = monotonic() + FAREWELL
    while to_be_told and monotonic() < deadline:
        to_be_told = name in store.online() and store.attended()
        sleep(0.1)
    update_logins(store)


def device_named(store: Store, name: str) -> Device:
    if not (device := store.devices(name).get(name)):
        hint = nearest(name, names) if (names := store.names_around(name, ALIKE)) else "none is enrolled"
        raise FedgeError(f'there is no device "{name}"; {hint}')
    return device


def refuse_gateway(store: Store) -> None:
    if store.get("gateway"):
        raise FedgeError(f"{store.folder} is a gateway's folder; give --dir the folder of the fleet's coordinator")


@contextmanager
def real_fleet(folder: Path, *, create: bool = False) -> Iterator[Store]:
    with Store(folder, create=create) as store:
        require_kind(store, simulated=False)
        yield store


def require_kind(store: Store, *, simulated: bool) -> None:
    """A folder holds real devices or simulated ones. Mixing them would let one kind stand in for the other."""
    with store.transaction():
        if (found := store.get("simulated")) is None:
            store.set("simulated", simulated)
        elif bool(found) != simulated:
            holds = "a simulation" if found else "a real fleet"
            raise FedgeError(f"{store.folder} holds {holds}; give --dir another folder")
