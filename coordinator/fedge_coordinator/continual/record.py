"""What the store holds of a fleet's one standing job, and what `fedge status` makes of it."""

from time import localtime, strftime, time
from typing import Literal

from msgspec import Struct, field, msgpack

from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError
from fedge_core.job.continual import Continual

SETTING = "cycles"


class Cycles(Struct, kw_only=True):
    name: str
    digest: bytes
    settings: Continual
    runs: list[int]  # those of its cycles that are still stored, oldest first
    count: int = 1  # cycles begun
    began: float = field(default_factory=time)  # the latest, in Unix time
    verdict: str = ""  # on the latest; empty until it has ended
    base: int | None = None  # the run of the last good one
    stopped: bool = False
    gained: int | None = None  # new samples, as last counted
    uncounted: str = ""  # a device that could not count its own, and why
    undeployed: bool = False  # the base is
    delivery: str = ""  # why it is, or why that has failed

    @property
    def latest(self) -> int:
        return self.runs[-1]

    @property
    def due(self) -> float:
        return self.began + self.settings.seconds


class ContinualStatus(Struct, frozen=True, kw_only=True):
    job: str
    state: Literal["training", "waiting", "stopped"]
    detail: str
    cycles: int
    verdict: str
    run: int | None
    new_samples: int | None
    needed: int
    not_before: float
    deploy: str


def stored(store: Store) -> Cycles | None:
    return msgpack.decode(record, type=Cycles) if (record := store.get(SETTING)) else None


def save(store: Store, cycles: Cycles) -> None:
    if (record := msgpack.encode(cycles)) != store.get(SETTING):
        store.set(SETTING, record)


def meant(store: Store) -> int | None:
    """The run whose model is wanted when none is named, if not the latest: a cycle counts only once it is kept."""
    if not (cycles := stored(store)) or store.runs()[-1:] != [cycles.latest]:
        return None
    if not cycles.base and (cycles.verdict or cycles.count > 1):
        raise FedgeError(f'no cycle of the standing job "{cycles.name}" has been kept yet; --run names a run')
    return cycles.base


def is_latest_cycle(store: Store, number: int | None) -> bool:
    return bool((cycles := stored(store)) and cycles.latest == number)


def continual_status(store: Store, attended: bool) -> ContinualStatus | None:
    if not (cycles := stored(store)):
        return None
    state, detail = _standing(store, cycles, attended)
    return ContinualStatus(
        job=cycles.name,
        state=state,
        detail=detail,
        cycles=cycles.count,
        verdict=cycles.verdict,
        run=cycles.base,
        new_samples=cycles.gained,
        needed=cycles.settings.new_samples or 0,
        not_before=round(cycles.due),
        deploy=cycles.delivery,
    )


def lack(cycles: Cycles) -> str:
    have = "are being counted" if cycles.gained is None else f"have {cycles.gained:,}"
    uncounted = f"; {cycles.uncounted}" if cycles.uncounted else ""
    return f"waiting for {cycles.settings.new_samples:,} new samples: the training devices {have}{uncounted}"


def _standing(store: Store, cycles: Cycles, attended: bool) -> tuple[Literal["training", "waiting", "stopped"], str]:
    queue = store.queue()
    if cycles.stopped:
        return "stopped", "stopped; submit the same job to resume it"
    if cycles.latest in queue:
        return "training", f"cycle {cycles.count:,} is run {cycles.latest}"
    if store.get("simulated"):
        return "waiting", "simulate it again when there is new data" if cycles.gained is None else lack(cycles)
    if not attended:
        return "waiting", "waiting for a coordinator to run"
    if queue:
        return "waiting", f"waiting for run {queue[-1]} to end"
    if time() < cycles.due:
        until = strftime("%Y-%m-%d %H:%M:%S", localtime(cycles.due))
        return "waiting", f"waiting until {until}, as continual.every is {cycles.settings.every}"
    return "waiting", lack(cycles)
