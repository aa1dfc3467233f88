"""Views that make several runs look like one to the coordinator, and the fleet look like its own to each of them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping

from fedge_coordinator.records import Device
from fedge_coordinator.scheduling.assignments import Assignment, Assignments


class JointAssignments:
    """A device holds a task of at most one of them."""

    def __init__(self) -> None:
        self.held = ChainMap[str, Assignment]()
        self._each: list[Assignments] = []
        self._ended: list[str] = []

    def join(self, each: Iterable[Assignments]) -> None:
        """From now on, these. The tasks of any others end."""
        before, self._each = self._each, list(each)
        for gone in (assignments for assignments in before if assignments not in self._each):
            self._ended += [*gone.changes(), *gone.held]
        self.held = ChainMap(*(assignments.held for assignments in self._each))

    def changes(self) -> list[str]:
        changed, self._ended = [*self._ended, *(name for each in self._each for name in each.changes())], []
        return list(dict.fromkeys(changed))

    def note_transfer(self, name: str, size: int, now: float) -> None:
        for each in self._each:
            each.note_transfer(name, size, now)

    def note_offer(self, name: str, now: float) -> None:
        for each in self._each:
            each.note_offer(name, now)


class Among(Mapping[str, Device]):
    """Some of a fleet's devices. It costs nothing until it is gone through."""

    def __init__(self, devices: Mapping[str, Device], belongs: Callable[[Device], bool]) -> None:
        self._devices, self._belongs = devices, belongs

    def __getitem__(self, name: str) -> Device:
        if not self._belongs(device := self._devices[name]):
            raise KeyError(name)
        return device

    def __iter__(self) -> Iterator[str]:
        return (name for name, device in self._devices.items() if self._belongs(device))

    def __len__(self) -> int:
        return sum(map(self._belongs, self._devices.values()))
