"""The device table: each device's figures, and why it needs attention, if it does."""

from collections.abc import Mapping
from statistics import median_low
from typing import Literal, NamedTuple

from msgspec import Struct

from fedge_coordinator.records import Member
from fedge_coordinator.remarks import remarks
from fedge_coordinator.status import DeviceStatus, Status

SLOW, NOTICEABLE = 2.0, 0.25  # a slow device needs so many times the median device's time, and so many seconds more

# The gravest first.
Trouble = Literal["alarm", "failed", "alert", "silent", "left out", "slow", "resting", "behind", "not joined"]


class Row(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    domain: str
    state: str  # empty if no coordinator is up to know
    trouble: Trouble | None = None
    remarks: tuple[str, ...] = ()
    holdout: bool = False
    trains: bool = True
    model: str = ""
    samples: int = 0
    updates: int = 0
    seconds: float | None = None  # that a full training task takes it
    step: float | None = None
    link: float | None = None
    release: int | None = None
    release_model: str = ""
    cores: int | None = None
    accelerator: str = ""
    memory: int | None = None
    temperature: int | None = None
    battery: int | None = None


class _Pace(NamedTuple):
    """Seconds for a full training task, with the fleet's usual bytes."""

    transit: float
    work: float
    step: float

    @property
    def seconds(self) -> float:
        return self.transit + self.work


def rows(status: Status, members: Mapping[str, Member]) -> list[Row]:
    """In a run with several models, a device is held against those that train the same."""
    paces, usual = dict[str, _Pace](), dict[str, _Pace]()
    for model in {member.model for member in members.values()}:
        if own := _paces({name: member for name, member in members.items() if member.model == model}):
            paces |= own
            usual[model] = _Pace(*map(median_low, zip(*own.values(), strict=True)))
    return [_row(device, status, paces.get(device.name), usual.get(device.model)) for device in status.devices]


def _paces(members: Mapping[str, Member]) -> dict[str, _Pace]:
    timed = {name: (each.link, each.speed) for name, each in members.items() if each.link and each.speed}
    size = median_low([link.bytes for link, _ in timed.values()] or [0])
    return {
        name: _Pace(link.transit(size), speed.overhead + speed.training, speed.step)
        for name, (link, speed) in timed.items()
    }


def _row(device: DeviceStatus, status: Status, pace: _Pace | None, usual: _Pace | None) -> Row:
    state = device.state
    if state == "offline" and not status.coordinator:
        state = "simulated" if status.simulated else ""
    slow, said = _slowness(pace, usual) if pace and usual else "", remarks(device)
    trouble = _trouble(device, state, bool(slow))
    if slow:
        said.insert(0 if trouble == "slow" else len(said), slow)
    return Row(
        name=device.name,
        domain=device.domain,
        state=state,
        trouble=trouble,
        remarks=tuple(said),
        holdout=device.holdout,
        trains=device.trains,
        model=device.model,
        samples=device.samples,
        updates=device.updates,
        seconds=round(pace.seconds, 3) if pace else None,
        step=device.step_seconds,
        link=device.link_bytes_per_second,
        release=device.release,
        release_model=device.release_model,
        cores=device.cores,
        accelerator=device.accelerator,
        memory=device.memory,
        temperature=device.temperature,
        battery=device.battery,
    )


def _trouble(device: DeviceStatus, state: str, slow: bool) -> Trouble | None:
    signs: tuple[tuple[Trouble, object], ...] = (
        ("alarm", device.serving and device.serving.alarms),
        ("failed", device.problem),
        ("alert", device.alerts),
        ("silent", state == "offline"),
        ("resting", device.resting and state == "online"),
        ("left out", device.lapse),
        ("slow", slow),
        ("behind", device.release_note),
        ("not joined", state == "enrolled"),
    )
    return None if state == "revoked" else next((trouble for trouble, sign in signs if sign), None)


def _slowness(pace: _Pace, usual: _Pace) -> str:
    if pace.seconds < max(SLOW * usual.seconds, usual.seconds + NOTICEABLE):
        return ""
    if pace.transit - usual.transit > pace.work - usual.work:
        cause = "a slow link"
    elif pace.step**2 * usual.work >= usual.step**2 * pace.work:  # its steps are longer by more than they are many
        cause = "a slow board"
    else:
        cause = "more data"
    return f"has {cause}, and takes {pace.seconds / max(usual.seconds, 0.001):,.1f} times as long as the median device"
