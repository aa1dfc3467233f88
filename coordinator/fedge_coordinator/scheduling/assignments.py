"""The tasks that devices hold. A device has at most one, which may outlast the round that it was given in."""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf

from msgspec.structs import replace

from fedge_coordinator.programs.variants import Variant
from fedge_coordinator.scheduling.pacing import Slot
from fedge_core.messages import Hello, Task
from fedge_core.plan import PlanName
from fedge_core.tensors import Tensors

# A task that has cost a slow link dear is not withdrawn at its deadline, or each round would start it from nothing.
DEAR = 10.0  # seconds of transfer, or a quarter of the deadline if that is less
LEEWAY = 10  # times as long as its transfers have taken, that it is kept after they last moved
PAUSE = 30.0  # seconds between two frames of a transfer that count towards its time, at most


@dataclass(slots=True)
class Assignment:
    serial: int
    round: int
    plan: PlanName
    base: Tensors  # the model that it starts from
    slot: Slot
    given: float
    due: float  # after which nothing waits for it, though a late update still counts
    # The rest is filled in when it is first sent.
    sent: float | None = None  # None again once its timing says nothing of the link
    variant: Variant | None = None
    task: Task | None = None
    attached: list[bytes] = field(default_factory=list)
    moved: float = -inf  # when a transfer of it or of its result last did
    moved_bytes: int = 0
    moved_seconds: float = 0.0
    offered: float | None = None  # when its result first was, if that is too long to come whole
    void: bool = False  # its result can no longer count, but the device keeps the model only if it does the task

    def is_under_way(self, deadline: float, now: float) -> bool:
        return self.moved_seconds >= min(DEAR, deadline / 4) and now < self.moved + LEEWAY * self.moved_seconds

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return self.moved_bytes / self.moved_seconds

    def again(self, hello: Hello, wanted: bool) -> tuple[Task, list[bytes]] | None:
        """What to send once its phase is over, to a device that has done it or, if it is `wanted`, is fetching it.

        None for one that would do better with a fresh task.
        """
        if not (task := self.task):
            return None
        if hello.serial == task.serial and (hello.model, hello.program) == (task.model, task.program):
            return None if self.void else (replace(task, base=task.model), [b""])
        usable = task.base in (None, hello.model) and (self.attached[0] or hello.program == task.program)
        return (task, self.attached) if usable and (wanted or hello.serial == task.serial) else None


class Assignments:
    def __init__(self) -> None:
        self.held: dict[str, Assignment] = {}
        self.live: set[str] = set()  # of those devices, the ones that are neither overdue nor gone
        self.awaited: set[str] = set()  # of those, the ones that should answer within the open phase
        self._changed: dict[str, None] = {}
        self._dues: list[tuple[float, str]] = []

    def give(self, name: str, assignment: Assignment) -> None:
        self.held[name] = assignment
        self.live.add(name)
        if not assignment.slot.late:
            self.awaited.add(name)
        self._changed[name] = None
        if assignment.due < inf:
            heappush(self._dues, (assignment.due, name))

    def give_up_on(self, name: str) -> None:
        self.live.discard(name)
        self.awaited.discard(name)

    def end(self, name: str) -> None:
        self.give_up_on(name)
        del self.held[name]
        self._changed[name] = None

    def note_transfer(self, name: str, size: int, now: float) -> None:
        if assignment := self.held.get(name):
            assignment.moved_seconds += min(now - assignment.moved, PAUSE) if assignment.moved_bytes else 0.0
            assignment.moved, assignment.moved_bytes = now, assignment.moved_bytes + size

    def note_offer(self, name: str, now: float) -> None:
        if assignment := self.held.get(name):
            assignment.offered = assignment.offered or now

    def expire(self, deadline: float, now: float) -> None:
        """End the tasks that nothing waits for, and that have had their time."""
        for name in sorted(self.held.keys() - self.live):
            if now > self.held[name].given + deadline and not self.held[name].is_under_way(deadline, now):
                self.end(name)

    def changes(self) -> list[str]:
        """The devices that have been given a task, or no longer hold one, since this was last asked."""
        changed, self._changed = list(self._changed), {}
        return changed

    @property
    def next_due(self) -> float:
        while self._dues:
            due, name = self._dues[0]
            if name in self.live and self.held[name].due == due:
                return due
            heappop(self._dues)
        return inf

    def overdue(self, now: float) -> str | None:
        """A device that is still waited for, though its time is up."""
        return self._dues[0][1] if self.next_due <= now else None
