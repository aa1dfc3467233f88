"""Gives a fleet a Mosquitto of its own, or changes it."""

import logging
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from fedge_coordinator.brokers import certificates
from fedge_coordinator.brokers.mosquitto import FOLDER, LOOPBACK, SETTING, Mosquitto, configured
from fedge_coordinator.brokers.mosquitto_files import write_files
from fedge_coordinator.store import Store
from fedge_core.address import PORTS, parse_host
from fedge_core.errors import FedgeError, listed
from fedge_core.trust import MAX_TRUST, read_trust

log = logging.getLogger(__name__)

OFF = "off"


def set_up(
    store: Store,
    hosts: Sequence[str],
    port: int | None,
    bind: str | None,
    at: Path | str | None,
    cert: Path | str | None,
    key: Path | str | None,
    ca: Path | str | None,
) -> Mosquitto:
    """What is left out stays as it was, and "off" takes `bind`, `at` or `cert` back."""
    if (key or ca) and cert in (None, OFF):
        raise FedgeError("--key and --ca go with --cert, the broker's certificate")
    with store.transaction():
        old = configured(store)
        new = old or _blank()
        new = replace(
            new,
            hosts=tuple(dict.fromkeys(map(parse_host, hosts))) or new.hosts,
            port=new.port if port is None else port,
            bind=None if bind == OFF else bind or new.bind,
            at=None if at == OFF else str(at) if at else new.at,
        )
        _check(new, Path(new.at or (store.folder / FOLDER).resolve()))
        if cert not in (None, OFF):
            new = _with_certificate(new, Path(cert or ""), Path(key or cert or ""), Path(ca) if ca else None)
        elif cert == OFF or not old or new.hosts != old.hosts:
            if not cert and new.trust != new.authority:
                raise FedgeError(
                    "the broker has a certificate of yours; give --cert with the new --host, or --cert off"
                )
            issued, its_key = certificates.issue(new.authority_key, [*dict.fromkeys((*new.hosts, *LOOPBACK))])
            new = replace(new, cert=issued, key=its_key, trust=new.authority)
        store.set(SETTING, msgpack.encode(new))
        for name, url in ("broker", new.address.shareable().url()), ("site broker", ""), ("site listen", ""):
            store.set(name, url)
    write_files(store)
    _warn_of_earlier_tokens(store, old, new)
    return new


def _blank() -> Mosquitto:
    authority, key = certificates.new_authority()
    return Mosquitto(
        hosts=(),
        port=PORTS["mqtts"],
        bind=None,
        at=None,
        authority=authority,
        authority_key=key,
        cert=b"",
        key=b"",
        trust=authority,
    )


def _check(broker: Mosquitto, place: Path) -> None:
    if not broker.hosts:
        raise FedgeError("give --host with the name or address by which boards reach the broker's machine")
    if not 0 < broker.port < 65536:
        raise FedgeError("--port takes a number from 1 to 65535")
    try:
        ip_address((broker.bind or "::").replace("%", "?"))  # a zone could hold any text
    except ValueError:
        raise FedgeError("--bind takes an IP address of the broker's machine, or off") from None
    if not place.is_absolute() or not str(place).isprintable() or set(str(place)) & set('"\\$'):
        raise FedgeError(f"Mosquitto's folder needs an absolute path with no \", \\ or $ in it, unlike {str(place)!r}")


def _with_certificate(broker: Mosquitto, cert: Path, key: Path, ca: Path | None) -> Mosquitto:
    """A renewed certificate needs no --ca again."""
    trust = read_trust(ca) if ca else None if broker.trust == broker.authority else broker.trust
    if trust and len(trust) > MAX_TRUST:
        raise FedgeError(f"{ca} holds more certificates than a token can carry; keep only the root that signed {cert}")
    broker = replace(broker, cert=cert.read_bytes(), key=key.read_bytes(), trust=trust)
    certificates.check_server(cert, key, trust, broker.hosts)
    return broker


def _warn_of_earlier_tokens(store: Store, old: Mosquitto | None, new: Mosquitto) -> None:
    if not (names := listed([name for name, _, state in store.roll(attended=False) if state != "revoked"])):
        return
    if not old or old.trust != new.trust:
        log.warning("earlier tokens do not open this broker; give new ones, from `fedge replace NAME`, to %s", names)
    elif old.port != new.port or not new.answers_to(old.address.shareable()):
        log.warning("earlier tokens name %s; start these agents with --broker %s: %s", old.address, new.address, names)
    if old and (old.port, old.bind, old.at) != (new.port, new.bind, new.at):
        log.warning("restart Mosquitto, which reads --port, --bind and --at only when it starts")
