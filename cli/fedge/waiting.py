"""Follows a coordinator's work from another process, through the fleet's store."""

from collections.abc import Iterator
from time import monotonic, sleep

from fedge_coordinator.records import Watcher
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError

RESTART = 15.0  # seconds that a wait outlasts its coordinator
LOOK = 0.05  # seconds between looks at the store, at least


def looks(store: Store, work: str) -> Iterator[tuple[bool, bool]]:
    """Whether there is news, and whether a coordinator is up. Looks take a fifth of the time at most."""
    seen, first = monotonic(), True
    while True:
        if attended := store.attended():
            seen = monotonic()
        elif monotonic() > seen + RESTART:
            raise FedgeError(f"the coordinator has stopped; {work} goes on when it is started again")
        began = monotonic()
        yield store.changed() or first, attended
        first = False
        sleep(max(LOOK, 4 * (monotonic() - began)))


def run_to_end(store: Store, run: int | None, watcher: Watcher | None) -> int:
    """The run's number, once it is done or has failed."""
    number = store.run(run).state.number
    known = len(store.history(number))
    for news, _ in looks(store, f"run {number}"):
        if news:
            with store.transaction(writes=False):
                state, entries = store.run(number).state, [*store.entries(number, known)] if watcher else []
            known += len(entries)
            if watcher:
                watcher(state, entries)
            if state.finished:
                break
    return number
