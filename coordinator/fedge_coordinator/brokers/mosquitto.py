"""A fleet's own Mosquitto: where it is, and who may log in.

A password is a keyed hash of the device's ticket. So none is stored, and a new token means a new password.
"""

import logging
import os
import signal
from base64 import b64encode
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b, sha512
from pathlib import Path

from msgspec import Struct, msgpack

from fedge_coordinator.records import Device
from fedge_coordinator.store import Store
from fedge_core.address import Address
from fedge_core.disk import replacing
from fedge_core.tokens import level

log = logging.getLogger(__name__)

SETTING = "mosquitto"
FOLDER, PASSWORDS, PID = "mosquitto", "passwords", "mosquitto.pid"
COORDINATOR = "@coordinator"  # no device's user name, since those are percent-encoded
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Mosquitto(Struct, frozen=True, kw_only=True):
    hosts: tuple[str, ...]  # tokens name the first
    port: int
    bind: str | None
    at: str | None  # where Mosquitto finds the folder, if not where we do
    authority: bytes  # the fleet's own, in DER. It is kept while the user's certificate is in use.
    authority_key: bytes
    cert: bytes
    key: bytes
    trust: bytes | None  # what clients check `cert` against; None for the system's certificates

    @property
    def address(self) -> Address:
        return Address(self.hosts[0], self.port, "mqtts", trust=self.trust)

    def answers_to(self, address: Address) -> bool:
        """The port may differ, behind a router or a container's mapping."""
        local = address.host in LOOPBACK and self.trust == self.authority
        return address.scheme == "mqtts" and not (address.user or address.ca) and (local or address.host in self.hosts)


def configured(store: Store) -> Mosquitto | None:
    return msgpack.decode(record, type=Mosquitto) if (record := store.get(SETTING)) else None


class Logins:
    def __init__(self, store: Store) -> None:
        self._key, self.broker = store.get("key"), configured(store)

    def added_to(self, address: Address, device: Device | None) -> Address:
        """With the device's login, or else the coordinator's, if the address is that of the fleet's Mosquitto."""
        if not (self.broker and self.broker.answers_to(address)):
            return address
        user, password, _ = self._of(device)
        return replace(
            address, user=user, password=password, trust=self.broker.trust, prefix=self.broker.address.prefix
        )

    def line(self, device: Device | None) -> bytes:
        """In Mosquitto's salted SHA-512 format. A slow hash would add nothing to 128 random bits."""
        user, password, salt = self._of(device)
        return b"%s:$6$%s$%s\n" % (user.encode(), b64encode(salt), b64encode(sha512(password.encode() + salt).digest()))

    def _of(self, device: Device | None) -> tuple[str, str, bytes]:
        drawn = blake2b(device.ticket if device else b"", key=self._key, person=b"broker login").digest()
        return level(device.name) if device else COORDINATOR, drawn[:16].hex(), drawn[16:28]


def update_logins(store: Store) -> None:
    """Bring the password file up to date, if there is one. On reading it, Mosquitto drops those who are not in it."""
    with store.transaction():  # so that of two commands, the later one writes last
        if not (logins := Logins(store)).broker:
            return
        (folder := store.folder / FOLDER).mkdir(mode=0o700, exist_ok=True)
        devices = (device for device in store.devices().values() if not device.revoked)
        write_file(folder / PASSWORDS, b"".join(map(logins.line, (None, *devices))))
    if not _reload(folder / PID) and (logins.broker.at or (folder / PID).exists()):
        log.warning("no running Mosquitto was found here; it must be restarted, or sent SIGHUP, to read %s", folder)


def write_file(path: Path, content: bytes) -> None:
    """It goes to the folder's owner, or one command under sudo would lock Mosquitto out of it."""
    with replacing(path) as file:
        if os.geteuid() == 0:
            os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
        file.write(content)


def _reload(pid_file: Path) -> bool:
    """The number may be stale, or from another container, and SIGHUP ends most other programs."""
    with suppress(OSError, ValueError):
        if Path(f"/proc/{(pid := int(pid_file.read_text()))}/comm").read_text() == "mosquitto\n":
            os.kill(pid, signal.SIGHUP)
            return True
    return False
