"""How long a token works. Only the coordinator's clock counts, and not while it is plainly unset."""

from time import time

from msgspec.structs import replace

from fedge_coordinator.records import Device
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError
from fedge_core.job.continual import seconds_of
from fedge_core.requests import CLOCK_SET

LIFE = "7d"


def seconds_in(life: str) -> int | None:
    if life.strip().lower() == "never":
        return None
    if not (seconds := seconds_of(life)):
        raise FedgeError(f'a token cannot expire in {life!r}; write a time such as 30m, 12h or 90d, or "never"')
    return seconds


def ends(seconds: int | None) -> int | None:
    """The `Device.expires` of a token that is issued now."""
    if seconds is None:
        return None
    return int(now) + seconds if (now := time()) >= CLOCK_SET else -seconds


def review(store: Store) -> bool:
    """Start the lives that waited for the clock, and end for good those that are over. False if there are none."""
    if (now := int(time())) < CLOCK_SET or not _due(store, now):
        return False
    with store.transaction():
        for device in _due(store, now):
            store.put_device(device)
    return True


def _due(store: Store, now: int) -> list[Device]:
    waiting, over = store.expiring(-(2**62), -1).values(), store.expiring(1, now).values()
    started = [replace(device, expires=now - (device.expires or 0)) for device in waiting]
    return started + [replace(device, expires=0) for device in over]
