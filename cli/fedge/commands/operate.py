"""The commands that keep a fleet in service: its broker, its boards' replacement, and its backups."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import IntRange, argument, option
from msgspec import json

from fedge import display
from fedge.api import Fleet
from fedge.commands import BROKER, EXPIRES, FLEET, JSON, PATH, app, print_lines
from fedge_core.errors import FedgeError, counted

if TYPE_CHECKING:
    from fedge_coordinator.backup import Backup
    from fedge_coordinator.brokers.access import Needs


@app.command()
@FLEET
@option(
    "--host", "hosts", multiple=True, metavar="NAME", help="By which boards reach the broker; tokens name the first."
)
@option("--port", type=int, help="[default: 8883]")
@option("--bind", metavar="ADDRESS", help="Listen on this address alone [default: on all].")
@option("--at", metavar="FOLDER", help="Where Mosquitto finds DIR/mosquitto, in a container or on another machine.")
@option("--cert", metavar="FILE", help="Your own certificate, with its chain [default: one from the fleet's own CA].")
@option("--key", metavar="FILE", help="Its key, unless that is in the same file.")
@option("--ca", metavar="FILE", help="Its private CA, for tokens to carry [default: boards trust their system's].")
def mosquitto(fleet: Fleet, **options: Any) -> None:
    """Configure Mosquitto for the fleet, with TLS and a login and topics for each device.

    The coordinator and new tokens use it from then on. Options are remembered, and "off" takes one back.
    """
    from fedge_coordinator.brokers.mosquitto_files import UNIT

    config = fleet.configure_mosquitto(**options)
    print(f"wrote {fleet.dir / 'mosquitto'}; start the broker with")
    print(f"  mosquitto -c {shlex.quote(str(config))}")
    print(f"or as a service with\n  sudo cp {shlex.quote(str(config.with_name(UNIT)))} /etc/systemd/system/")
    print(f"  sudo systemctl enable --now {UNIT}")


@app.command()
@FLEET
@BROKER
@option("--devices", type=IntRange(1, 10**9), metavar="N", help="The fleet's size to plan for [default: as enrolled].")
@JSON
def topics(fleet: Fleet, broker: str | None, devices: int | None, as_json: bool) -> None:
    """Print the topics, rights and rates to ask of a broker's administrator."""
    needs = fleet.broker_needs(broker, devices)
    print_lines([json.encode(needs).decode()] if as_json else _request(needs))


def _request(needs: "Needs") -> list[str]:
    width = max(len(right.topic) for right in needs.rights)
    return [
        "Rights (DEVICE is the device's name, percent-encoded; make that its user name)",
        *(f"  {r.role:11}  {r.action:9}  {r.topic:{width}}  {r.purpose}" for r in needs.rights),
        "Connections",
        f"  {needs.connections:,}, always open: MQTT 3.1.1, clean sessions, a keepalive of {needs.keepalive_seconds} s",
        "  client ids end in a random suffix, so write rules for user names",
        f"  during an outage each client tries again at intervals that grow to {needs.reconnect_seconds:g} s",
        "Messages",
        f"  QoS 0, never retained, no wills; encrypted payloads of up to {needs.payload_bytes:,} bytes",
        "Rates",
        f"  idle: a message from each device every {needs.heartbeat_seconds} s, so "
        f"{needs.idle_messages_per_second:.3g} a second; {needs.most_idle_messages_per_second} at most in any fleet",
        f"  when a round opens: up to {needs.tasks_per_second:,} tasks a second from the coordinator",
        f"  in transfers: as fast as the receiver asks, with up to {needs.chunks_to_device} messages in flight to each "
        f"device and {needs.chunks_to_coordinator:,} to the coordinator",
        "  what a rate limit drops is sent again",
    ]


@app.command()
@argument("name")
@FLEET
@BROKER
@EXPIRES
def replace(name: str, fleet: Fleet, broker: str | None, expires: str) -> None:
    """Print a token for another board to take a device's place.

    The device keeps its name, domain and history. Its old board is shut out at once.
    """
    print(fleet.replace(name, broker, expires=expires))


@app.command()
@FLEET
@option("-o", "--output", type=PATH, required=True, help="The file to write, such as fleet.tar.zst.")
@option("--force", is_flag=True, help="Overwrite the file if it exists.")
def backup(fleet: Fleet, output: Path, force: bool) -> None:
    """Write the fleet's keys, devices and runs to one file, also while its coordinator runs."""
    made = fleet.backup(output, force=force)
    print(f"wrote {output} ({display.size(output.stat().st_size)}): {_described(made)}")


@app.command()
@argument("file", type=PATH)
@option("--dir", "folder", metavar="DIR", help="The folder to restore the fleet in.")
@option("--force", is_flag=True, help="Set aside a fleet that is in DIR.")
@option("--check", is_flag=True, help="Only check that FILE could be restored.")
def restore(file: Path, folder: str | None, force: bool, check: bool) -> None:
    """Restore a fleet from a backup."""
    if check and not (folder or force):
        print(f"{file} is whole: {_described(Fleet.check_backup(file))}")
    elif folder and not check:
        print(f"restored {folder}: {_described(Fleet(folder).restore(file, force=force))}")
    else:
        raise FedgeError("give either --dir DIR or --check; --force goes with --dir")


def _described(made: "Backup") -> str:
    return f"{counted(made.devices, 'device')} and {counted(made.runs, 'run')}, as of {made.made:%Y-%m-%d %H:%M} UTC"
