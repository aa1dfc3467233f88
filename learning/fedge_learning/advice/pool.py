"""Several devices' descriptions, taken together. Where they disagree, most of the rows decide."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from fedge_core.description import FEWEST, Column, Description
from fedge_core.names import fold

Key = TypeVar("Key", bound=Hashable)


def added(counts: Iterable[Mapping[Key, int]]) -> Counter[Key]:
    total: Counter[Key] = Counter()
    for count in counts:
        total.update(count)
    return total


def commonest(votes: Iterable[tuple[Key, int]]) -> Key:
    return added({choice: weight} for choice, weight in votes).most_common(1)[0][0]


def merged(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """Added up, with names that differ only in case or outer spaces under their commonest spelling."""
    spellings: dict[str, str] = {}
    total: Counter[str] = Counter()
    for name, count in added(counts).most_common():
        if fold(name):
            total[spellings.setdefault(fold(name), name.strip())] += count
    return total


@dataclass(frozen=True)
class Pooled:
    """One column, as each device that has values in it describes it."""

    name: str
    kind: str
    each: dict[str, Column]
    absent: float  # share of the devices whose files have no such column
    missing: float  # share of the rows of the others

    @property
    def values(self) -> Counter[str]:
        return merged(column.values for column in self.each.values())

    @property
    def distinct(self) -> int | None:
        """At least so many, as rare values may be withheld. None if a device has too many to count."""
        counts = [column.distinct for column in self.each.values() if column.count >= FEWEST]
        return None if None in counts else max([len(self.values), *filter(None, counts)])

    @property
    def whole(self) -> bool:
        numbers = (column for column in self.each.values() if column.kind == "number" and column.count >= FEWEST)
        return self.kind != "text" and all(column.whole for column in numbers)

    @property
    def steady(self) -> bool:
        """No device has two values of it."""
        return all(column.distinct == 1 for column in self.each.values())

    def typical(self, figure: str) -> float | None:
        """The median device's."""
        figures = [value for column in self.each.values() if (value := getattr(column, figure)) is not None]
        return median(figures) if figures else None


class Pool:
    def __init__(self, devices: Mapping[str, Description]) -> None:
        self.devices = dict(devices)
        self.format, self.header = commonest(((found.format, found.header), 1) for found in devices.values())
        self.rows = sum(found.rows for found in devices.values())
        self.folders = merged(found.folders for found in devices.values())
        self.shapes = added(found.shapes for found in devices.values())
        self.rates = added(found.rates for found in devices.values())

        holders: dict[str, dict[str, Column]] = defaultdict(dict)
        for device, found in devices.items():
            for column in found.columns:
                holders[fold(column.name)][device] = column
        self.columns = {key: self._pooled(each) for key, each in holders.items()}

    def _pooled(self, each: dict[str, Column]) -> Pooled:
        filled = {device: column for device, column in each.items() if column.kind != "empty"}
        rows = {device: self.devices[device].rows for device in each}
        return Pooled(
            name=commonest((column.name.strip(), 1) for column in each.values()),
            kind=commonest((column.kind, rows[device]) for device, column in (filled or each).items()),
            each=filled,
            absent=1 - len(each) / len(self.devices),
            missing=sum(column.missing * rows[device] for device, column in each.items()) / max(sum(rows.values()), 1),
        )
