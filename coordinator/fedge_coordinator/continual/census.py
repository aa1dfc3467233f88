"""Asks devices how many new samples they have. The requests go through the store, as labels do."""

from collections.abc import Collection

from fedge_coordinator.store import Store
from fedge_core.errors import printable
from fedge_core.job import Data
from fedge_core.requests import CountNew, Finding


class Census:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[str, int] = {}  # the request that each device has yet to answer
        self._found: dict[str, Finding] = {}
        self.asked: set[str] = set()
        self._drop([each.number for each in store.requests() if isinstance(each.asks, CountNew)])

    def ask(self, names: Collection[str], data: Data) -> None:
        """One that is still counting is left to it."""
        self.asked.update(names)
        if names := [name for name in names if name not in self._open]:
            with self._store.transaction():
                self._open |= {name: self._store.add_request(name, CountNew(data)) for name in names}

    def collect(self) -> None:
        if self._open:
            numbers = range(min(self._open.values()), max(self._open.values()) + 1)
            replies = [each for each in self._store.requests(numbers) if self._open.get(each.device) == each.number]
            found = {each.device: each.finding for each in replies if each.finding}
            self._found |= found
            self._drop([self._open.pop(name) for name in found])

    def awaits(self, names: Collection[str]) -> bool:
        return any(name in names for name in self._open)

    def total(self, names: Collection[str]) -> int | None:
        """None until one of these has answered."""
        counts = [finding.new_samples for name, finding in self._found.items() if name in names]
        return sum(counts) if counts else None

    def trouble(self, names: Collection[str]) -> str:
        failed = sorted(name for name, finding in self._found.items() if finding.problem and name in names)
        others = f" and {len(failed) - 1:,} more" * (len(failed) > 1)
        return f"{failed[0]}{others} cannot count: {printable(self._found[failed[0]].problem)}" if failed else ""

    def forget(self) -> None:
        self._drop(list(self._open.values()))
        self._open, self._found, self.asked = {}, {}, set()

    def _drop(self, numbers: list[int]) -> None:
        if numbers:
            with self._store.transaction():
                for number in numbers:
                    self._store.drop_requests(range(number, number + 1))
