"""The files in DIR/mosquitto. They are made from the store alone, so they can be made again anywhere."""

import pwd
from contextlib import suppress
from pathlib import Path

from fedge_coordinator.brokers.access import rights
from fedge_coordinator.brokers.mosquitto import (
    COORDINATOR,
    FOLDER,
    PASSWORDS,
    PID,
    Mosquitto,
    configured,
    update_logins,
    write_file,
)
from fedge_coordinator.store import Store
from fedge_core.connection import MAX_PAYLOAD
from fedge_core.trust import as_pem

CONFIG, UNIT = "mosquitto.conf", "fedge-mosquitto.service"
HEADER_BYTES = 4096  # of a packet, for its topic
MADE = "# Written by `fedge mosquitto`, which overwrites any changes.\n"


def write_files(store: Store) -> None:
    if not (broker := configured(store)):
        return
    (folder := store.folder / FOLDER).mkdir(mode=0o700, exist_ok=True)
    place, owner = Path(broker.at or folder.resolve()), "mosquitto"
    if not broker.at:
        with suppress(KeyError):
            owner = pwd.getpwuid(folder.stat().st_uid).pw_name
    texts = {CONFIG: _config(broker, place, owner), "acl": _acl(store, broker), UNIT: _unit(place, owner)}
    files = {name: (MADE + text).encode() for name, text in texts.items()}
    files |= {"server.pem": broker.cert, "server.key": broker.key}
    if broker.trust:
        files["ca.pem"] = as_pem(broker.trust).encode()
    else:
        (folder / "ca.pem").unlink(missing_ok=True)
    for name, content in files.items():
        write_file(folder / name, content)
    update_logins(store)


def _config(broker: Mosquitto, place: Path, owner: str) -> str:
    return f"""\
# Started as root, Mosquitto becomes this user, who must own this folder.
user {owner}
pid_file {place / PID}

allow_anonymous false
password_file {place / PASSWORDS}
acl_file {place / "acl"}

# fedge confirms delivery by itself, so nothing is kept for later.
persistence false
retain_available false
max_packet_size {MAX_PAYLOAD + HEADER_BYTES}
set_tcp_nodelay true

listener {broker.port}{f" {broker.bind}" if broker.bind else ""}
max_qos 0
certfile {place / "server.pem"}
keyfile {place / "server.key"}
"""


def _acl(store: Store, broker: Mosquitto) -> str:
    """By user name, since a client picks its own id."""
    lines = {"device": "", "coordinator": f"\nuser {COORDINATOR}\n"}
    for right in rights(store, broker.address.prefix, "%u"):
        kind, access = (
            "pattern" if right.role == "device" else "topic",
            "write" if right.action == "publish" else "read",
        )
        lines[right.role] += f"{kind} {access} {right.topic}\n"
    return "".join(lines.values())


def _unit(place: Path, owner: str) -> str:
    folder = str(place).replace("%", "%%")
    return f"""\
[Unit]
Description=Mosquitto for a fedge fleet
After=network-online.target
Wants=network-online.target

[Service]
User={owner}
ExecStart=mosquitto -c "{folder}/{CONFIG}"
ExecReload=kill -HUP $MAINPID
Restart=on-failure
LimitNOFILE=65536
NoNewPrivileges=yes
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
AmbientCapabilities=CAP_NET_BIND_SERVICE
PrivateDevices=yes
ProtectSystem=strict
ReadWritePaths="{folder}"

[Install]
WantedBy=multi-user.target
"""
