"""What a fleet needs of a broker: who may use which topics, and how much. It is all derived from the protocol."""

from typing import Literal

from msgspec import Struct

from fedge_coordinator.machine import BURST, HELLOS, PAUSE, heartbeat_for
from fedge_coordinator.spool import IN_FLIGHT
from fedge_coordinator.store import Store
from fedge_core import transfer
from fedge_core.connection import KEEPALIVE, MAX_PAYLOAD
from fedge_core.link import LAST_RETRY
from fedge_core.tokens import PROBE_LEVEL, topic

Role = Literal["coordinator", "device"]


class Right(Struct, frozen=True):
    role: Role
    action: Literal["publish", "subscribe"]
    topic: str
    purpose: str


class Needs(Struct, frozen=True):
    rights: list[Right]
    connections: int
    payload_bytes: int
    keepalive_seconds: int
    reconnect_seconds: float  # between a client's attempts, once the broker has been away for a while
    heartbeat_seconds: int
    idle_messages_per_second: float  # from all devices to the coordinator
    most_idle_messages_per_second: int  # however large the fleet grows
    tasks_per_second: int  # from the coordinator, when a round opens
    chunks_to_device: int  # in flight at once
    chunks_to_coordinator: int


def rights(store: Store, prefix: str, device: str) -> list[Right]:
    """`device` stands for a device's own level of a topic."""
    fleet = store.public_key()
    up, down = (f"{prefix}/{topic(fleet, direction, '')}" for direction in ("up", "down"))
    return [
        Right("coordinator", "subscribe", up + "+", "devices' messages"),
        Right("coordinator", "publish", down + "+", "tasks"),
        Right("coordinator", "publish", up + PROBE_LEVEL, "a test message when it starts"),
        Right("device", "subscribe", down + device, "its tasks"),
        Right("device", "publish", up + device, "its messages"),
        Right("device", "subscribe", up + device, "the test message of `fedge doctor`"),
    ]


def needs(store: Store, prefix: str, devices: int | None = None) -> Needs:
    """For so many devices, or else for those enrolled."""
    roll = store.roll(attended=False)
    heartbeat = heartbeat_for(devices or len(roll))
    devices = devices or sum(state != "revoked" for _, _, state in roll)
    return Needs(
        rights=rights(store, prefix, "DEVICE"),
        connections=devices + 1,
        payload_bytes=MAX_PAYLOAD,
        keepalive_seconds=KEEPALIVE,
        reconnect_seconds=LAST_RETRY,
        heartbeat_seconds=heartbeat,
        idle_messages_per_second=devices / heartbeat,
        most_idle_messages_per_second=HELLOS,
        tasks_per_second=min(devices, round(BURST / PAUSE)),
        chunks_to_device=transfer.BURST,
        chunks_to_coordinator=min(devices * transfer.BURST, max(IN_FLIGHT, devices)),
    )
