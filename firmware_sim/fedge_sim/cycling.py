"""Simulated boards that keep things from run to run, and a standing job's next cycle on them."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from fedge_agent.continual import keep_within
from fedge_agent.continual.source import Keeper
from fedge_coordinator.continual import cycles as cycling
from fedge_coordinator.continual.record import save, stored
from fedge_coordinator.continual.steward import data_of
from fedge_coordinator.store import Store
from fedge_core.errors import DataError
from fedge_core.job import Job
from fedge_sim.fleet import Board

FOLDER = "boards"


def keeping(boards: Mapping[str, Board], job: Job, folder: Path) -> dict[str, Board]:
    """By the device's name, so that a later run may have its data somewhere else."""
    kept, room = {}, job.simulation.remember
    for name, board in boards.items():
        own = folder.absolute() / FOLDER / sha256(name.encode(errors="replace")).hexdigest()[:16]
        keep_within(own, room)
        kept[name] = Board(board.domain, Keeper(board.source, own, room, durable=False))
    return kept


def next_cycle(store: Store, boards: Mapping[str, Board]) -> int:
    """The run of the cycle in hand, or of a new one if there is the data for it, or else of the last good one."""
    cycling.judge(store)
    cycles = stored(store)
    assert cycles
    if not cycles.verdict:
        return cycles.latest
    job = store.run(cycles.latest).state.job
    data, cycles.gained, cycles.uncounted = data_of(store, job), 0, ""
    for name, board in boards.items():
        if job.trains(name, board.domain) and isinstance(board.source, Keeper):
            try:
                cycles.gained += board.source.news(data)
            except DataError as error:
                cycles.uncounted = f"{name} cannot count: {error}"
    save(store, cycles)
    enough = cycles.gained >= (cycles.settings.new_samples or 1)
    return (enough and cycling.begin(store)) or cycles.base or cycles.latest
