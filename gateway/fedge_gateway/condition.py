"""How a site is, from how its devices are."""

from collections import Counter
from collections.abc import Collection
from math import exp, log
from statistics import median_high, median_low, mode

from fedge_core.bounded import MAX_NUMBER
from fedge_core.messages import MAX_COUNTS, Condition
from fedge_core.serving import Drift, Serving


def of_site(devices: Collection[Condition]) -> Condition:
    """Of the devices that are online.

    All of them get the variant that fits this memory with this many threads. The medians suit most, and one tiny board
    cannot spoil them.
    """
    serving = _pooled([device.serving for device in devices if device.serving])
    if not (able := [device for device in devices if not device.resting]):
        reasons = [device.resting for device in devices]
        return Condition(resting=mode(reasons) if reasons else "none of its devices is online", serving=serving)
    counts = Counter[str]()
    for device in able:
        counts.update(device.counts)
    memories = [device.memory for device in able if device.memory is not None]
    return Condition(
        memory=median_low(memories) if memories else None,
        cores=median_high(device.cores for device in able),
        accelerator=mode(device.accelerator for device in able),
        temperature=max((device.temperature for device in able if device.temperature is not None), default=None),
        battery=min((device.battery for device in able if device.battery is not None), default=None),
        counts={name: min(count, MAX_NUMBER) for name, count in sorted(counts.items())[: MAX_COUNTS - 1]}
        | {"devices": len(able)},
        engine=mode(device.engine for device in able),
        serving=serving,
    )


def _pooled(each: list[Serving]) -> Serving | None:
    """The commonest release, and the drift over all the inputs of the devices that answer with it."""
    if not each:
        return None
    release, drift = mode(one.release for one in each), None
    if drifts := [one.drift for one in each if one.drift and one.release == release]:
        inputs = [one.inputs for one in drifts]
        unknown = sum(one.unknown * one.inputs for one in drifts) / sum(inputs)
        novelty = exp(sum(log(max(one.novelty, 0.01)) * one.inputs for one in drifts) / sum(inputs))
        counted = [one.alarms for one in drifts if one.alarms is not None]
        alarms = min(sum(counted), MAX_NUMBER) if counted else None
        drift = Drift(min(sum(inputs), MAX_NUMBER), round(unknown), float(f"{novelty:.2g}"), alarms)
    trouble = next((one.trouble for one in each if one.trouble), "")
    return Serving(release, trouble, min(sum(one.missed for one in each), MAX_NUMBER), drift)
