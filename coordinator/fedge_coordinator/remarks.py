"""What there is to say of a device, in `fedge status` and on the dashboard."""

from collections.abc import Iterator, Mapping

from fedge_coordinator.status import DeviceStatus, ServingStatus
from fedge_core.errors import counted

SENSOR_FAULTS = "gaps", "corrupt", "lost", "reconnects", "restarts", "unstored", "evicted_labelled"


def remarks(device: DeviceStatus) -> list[str]:
    """The gravest first."""
    return [remark for remark in _remarks(device) if remark]


def _remarks(device: DeviceStatus) -> Iterator[str]:
    if alarms := device.serving and device.serving.alarms:
        yield f"ALARM on {alarms:,} of its devices" if device.counts.get("devices") else "ALARM"
    yield from device.alerts
    yield device.problem
    yield device.release_note
    if device.resting:
        yield f"resting, as {device.resting}"
    if device.lapse and not any(known and device.lapse.endswith(known) for known in (device.problem, device.resting)):
        yield f"left out of {device.lapse}"
    if device.variant:
        yield f"cut down to fit: {device.variant}"
    if behind := device.counts.get("devices"):
        yield f"a gateway, with {counted(behind, 'device')} at hand"
    elif device.counts:
        yield _sensor(device.counts)
    if device.fitted:
        yield device.fitted.detail
    if device.serving:
        yield _serving(device.serving)
    yield from device.notes


def _serving(serving: ServingStatus) -> str:
    parts = (
        "no release is answering" if serving.release is None else f"answers with release {serving.release}",
        serving.unknown is not None and _spell(serving),
        serving.missed and f"missed {serving.missed:,}",
        serving.trouble,
    )
    return "; ".join(part for part in parts if part)


def _spell(serving: ServingStatus) -> str:
    share = f"{serving.unknown:.0%} of its last {serving.inputs:,} inputs"
    return f"drift: {share} unknown" if serving.alarms is None else f"{share} anomalous"


def _sensor(counts: Mapping[str, int]) -> str:
    stored = f"{counts.get('stored', 0):,} stored, {counts.get('labelled', 0):,} labelled"
    faults = ", ".join(f"{name.replace('_', ' ')} {counts[name]:,}" for name in SENSOR_FAULTS if counts.get(name))
    parts = f"sensor {'connected' if counts.get('connected') else 'unplugged'}", stored, faults
    return "; ".join(filter(None, (*parts, "its clock is not set" if counts.get("clock_unset") else "")))
