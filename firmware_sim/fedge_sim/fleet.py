"""A whole fleet: the real coordinator and agents, exchanging real frames on a virtual clock.

Only the broker and the passing of time are simulated. Tasks really run, on any number of workers, but their outcomes
are delivered in virtual time, so the workers change nothing. An idle agent is put away, with its state on disk, until
its next frame or heartbeat.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from hashlib import sha256
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fedge_agent import machine
from fedge_agent.origins import Source
from fedge_agent.state import Identity
from fedge_agent.work import Work
from fedge_coordinator.enrolment import enroll_many, revoke
from fedge_coordinator.records import Watcher
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store
from fedge_core.engine import Engine
from fedge_core.envelope import ticket
from fedge_core.errors import FedgeError
from fedge_core.messages import Task
from fedge_sim import absences
from fedge_sim.depot import Depot
from fedge_sim.dispatch import Dispatcher, Order
from fedge_sim.errands import clear_bench
from fedge_sim.links import Line
from fedge_sim.population import Kind, kinds_of
from fedge_sim.scarcity import scarce
from fedge_sim.workers import Workers

# For a device and a frame to or from it, the seconds after which each copy arrives: none if the frame is lost.
Link = Callable[[str, bytes], Sequence[float]]

INSTANT = 1e-3  # virtual seconds: the least between two ticks, and that a task takes
BOOTING = 32  # devices that are switched on together, at a thousand a second
FEWEST_AWAKE, MOST_AWAKE = 64, 1024  # idle agents that stay in memory, each with its last update
AWAKE_BYTES = 64 << 20  # for those updates, were they not compressed
OFF, NIGHT, OUTAGE, DROPOUT = 1, 2, 4, 8  # why a device is cut off


@dataclass(frozen=True)
class Board:
    domain: str
    source: Source


@dataclass(slots=True)
class _Device:
    name: str
    kind: Kind
    cuts: int = OFF
    nap: machine.Nap | None = None
    alarm: float = inf
    dropped: int = 0  # the last round that it dropped out of


@dataclass(slots=True)
class _Awake:
    agent: machine.Agent
    line: Line
    running: Order | None = None
    foreseen: Order | None = None  # for a task that is still on its way to the device
    seen: Task | None = None
    took: tuple[object, float] = None, 0.0  # what its last task was like, and the seconds


class VirtualFleet:
    def __init__(
        self,
        store: Store,
        boards: Mapping[str, Board],
        engine: Callable[[], Engine],
        *,
        workers: Workers | None = None,
        link: Link | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        """Without `workers`, tasks run in this process. `link` takes the place of the job's links."""
        self.now = 0.0
        self._store, self._boards, self._link = store, boards, link
        self._engine, self._workers = engine, workers or Workers()
        self._events: list[tuple[Any, ...]] = []
        self._order = count()
        self._devices: dict[str, _Device] = {}
        self._awake = OrderedDict[str, _Awake]()  # the longest unused first
        self._dropped: dict[int, list[_Device]] = {}  # until the end of that round
        self._service = Service(store, self._send_down, watcher)

    def run(self, number: int) -> None:
        """Until that run has ended or been stopped."""
        state = self._store.run(number).state
        self._job, self.now = state.job, state.seconds
        self._most_awake = min(max(AWAKE_BYTES // (4 * state.parameters + 1), FEWEST_AWAKE), MOST_AWAKE)
        del state
        with ExitStack() as stack:
            stack.enter_context(threadpool_limits(1, "blas"))
            stack.callback(clear_bench)
            self._depot = stack.enter_context(closing(Depot(self._store.folder, self._store.durable)))
            self._dispatcher = Dispatcher(self._workers, self._engine, self._depot)
            self._populate()
            self._turn(number)

    def _populate(self) -> None:
        domains = {name: board.domain for name, board in self._boards.items()}
        self._devices = {name: _Device(name, kind) for name, kind in kinds_of(domains, self._job).items()}
        with self._store.transaction():
            self._depot.save_identities(_newly_enrolled(self._store, self._depot, domains))
        # Held-out devices come last, so that they change nothing for the others.
        for place, name in enumerate(sorted(domains, key=lambda name: domains[name] in self._job.evaluation.holdout)):
            self._at(self.now + place // BOOTING * BOOTING * INSTANT, self._devices[name], VirtualFleet._switch_on)

    def _turn(self, number: int) -> None:
        service, events, ticked, moved = self._service, self._events, -inf, self.now
        kinds = {id(device.kind): device.kind for device in self._devices.values()}.values()
        patience = self._job.training.deadline + max(map(absences.longest_wait, kinds))
        service.connected(self.now)
        while number in service.queue:
            if (due := max(service.wake_at, self.now, ticked + INSTANT)) < (events[0][0] if events else inf):
                self.now = ticked = due
                service.tick(due)
            else:
                self.now, name, _, event, values = heappop(events)
                event(self, self._devices[name], *values)
            if not (run := service.machine.run):
                continue
            for round in [round for round in self._dropped if round <= run.state.round]:
                for device in self._dropped.pop(round):
                    self._come_back(device, round)
            if run.state.state != "waiting":
                moved = self.now
            elif self.now > moved + patience:
                raise FedgeError(
                    f"after {patience / 60:,.0f} simulated minutes the run is still {run.state.detail}; "
                    "lower training.min_devices, or keep the devices connected for more of the time"
                )

    def _at(self, time: float, device: _Device, event: Callable[..., None], *values: object) -> None:
        """Events at the same time go by the device's name, whatever order the coordinator sent its frames in."""
        if time < inf:
            heappush(self._events, (time, device.name, next(self._order), event, values))

    def _wake(self, device: _Device) -> _Awake:
        if awake := self._awake.get(device.name):
            self._awake.move_to_end(device.name)
            return awake
        for _ in range(min(2, len(self._awake) - self._most_awake)):
            name, oldest = self._awake.popitem(last=False)
            if (nap := oldest.agent.nap()) and oldest.line.is_clear(self.now):
                self._devices[name].nap = nap
                self._forget(oldest)
            else:
                self._awake[name] = oldest
        identity = self._depot.identity(device.name)
        assert identity
        agent = machine.Agent(identity, self._depot.progress(device.name), device.nap)
        if not device.nap:
            agent.report(device.kind.condition, self.now)
        awake = self._awake[device.name] = _Awake(agent, Line(device.kind.link))
        return awake

    def _switch_on(self, device: _Device) -> None:
        self._daylight(device)
        self._weather(device, 0)
        self._cut(device, OFF, False)

    def _daylight(self, device: _Device) -> None:
        dark, until = absences.night(device.kind, self._job.seed, device.name, self.now)
        self._cut(device, NIGHT, dark)
        self._at(until, device, VirtualFleet._daylight)

    def _weather(self, device: _Device, spell: int) -> None:
        down, seconds = absences.outage(device.kind, self._job.seed, device.name, spell)
        self._cut(device, OUTAGE, down)
        self._at(self.now + seconds, device, VirtualFleet._weather, spell + 1)

    def _cut(self, device: _Device, cause: int, cut: bool) -> None:
        before, device.cuts = device.cuts, device.cuts | cause if cut else device.cuts & ~cause
        if before and not device.cuts:
            awake = self._wake(device)
            awake.line = Line(device.kind.link)
            self._carry_out(device, awake, awake.agent.connected(self.now))

    def _will_drop_out(self, device: _Device, task: Task) -> bool:
        fresh = task.plan == "train" and task.round > device.dropped
        return fresh and absences.drops_out(device.kind, self._job.seed, device.name, task.round)

    def _drop_out(self, device: _Device, round: int) -> None:
        """As in a power cut: it says nothing, and starts again from its disk."""
        self._forget(self._awake.pop(device.name))
        device.dropped, device.nap = round, None
        self._cut(device, DROPOUT, True)
        if not device.kind.dropout_seconds:
            self._dropped.setdefault(round, []).append(device)
        away = device.kind.dropout_seconds or self._job.training.deadline + 1
        self._at(self.now + away, device, VirtualFleet._come_back, round)

    def _come_back(self, device: _Device, round: int) -> None:
        if device.dropped == round:
            self._cut(device, DROPOUT, False)

    def _send_down(self, name: str, frame: bytes) -> None:
        if (device := self._devices.get(name)) and not device.cuts:
            awake = self._wake(device)
            for delay in self._link(name, frame) if self._link else [awake.line.down(len(frame), self.now)]:
                self._at(self.now + delay, device, VirtualFleet._reach_device, frame)
            self._foresee(device, awake)

    def _send_up(self, device: _Device, awake: _Awake, frame: bytes) -> None:
        if not device.cuts:
            for delay in self._link(device.name, frame) if self._link else [awake.line.up(len(frame), self.now)]:
                self._at(self.now + delay, device, VirtualFleet._reach_coordinator, frame)

    def _reach_device(self, device: _Device, frame: bytes) -> None:
        if not device.cuts:
            awake = self._wake(device)
            self._carry_out(device, awake, awake.agent.receive(frame, self.now))

    def _reach_coordinator(self, device: _Device, frame: bytes) -> None:
        if not device.cuts:
            self._service.receive(device.name, frame, self.now)

    def _ring(self, device: _Device) -> None:
        if device.alarm == self.now:
            device.alarm = inf
            if not device.cuts:  # or else it would only send what is lost
                awake = self._wake(device)
                self._carry_out(device, awake, awake.agent.tick(self.now))

    def _carry_out(self, device: _Device, awake: _Awake, effects: Iterable[machine.Effect]) -> None:
        for effect in effects:
            match effect:
                case machine.Send(frame):
                    self._send_up(device, awake, frame)
                case machine.Joined() if identity := self._depot.identity(device.name):
                    self._depot.note_joined(identity)
                case machine.Refused(reason):
                    raise FedgeError(f"the coordinator refused {device.name}: {reason}")
                case machine.Save(progress, part) if part:
                    self._depot.save_progress(device.name, progress, {sha256(part).digest(): part})
                case machine.Save(progress) if awake.running:
                    self._forget(awake)
                    self._depot.save_progress(device.name, progress, awake.running.blobs)
                case machine.Save(progress):
                    self._depot.save_progress(device.name, progress, {})
                case machine.Start(work) if self._will_drop_out(device, work.task):
                    self._drop_out(device, work.task.round)
                    return
                case machine.Start(work):
                    self._start(device, awake, work)
                case machine.Abort() if awake.running:
                    awake.running.waiting, awake.running = False, None
        if (due := max(awake.agent.wake_at, self.now + INSTANT)) < device.alarm:
            device.alarm = due
            self._at(due, device, VirtualFleet._ring)

    def _foresee(self, device: _Device, awake: _Awake) -> None:
        """Begin a task as it leaves the coordinator. On unequal links, tasks would otherwise run one at a time."""
        run = self._service.machine.run
        assignment = run.assignments.held.get(device.name) if run else None
        if not assignment or not (task := assignment.task) or task == awake.seen or not self._workers.count:
            return
        awake.seen, begun = task, awake.running.work.task if awake.running else awake.agent.progress.task
        self._forget(awake)
        new = not (begun and begun.serial == task.serial) and not self._will_drop_out(device, task)
        if new and (work := awake.agent.work_for(task, assignment.attached)):
            awake.foreseen = self._place(device, work)

    def _forget(self, awake: _Awake) -> None:
        if awake.foreseen:
            awake.foreseen.waiting, awake.foreseen = False, None

    def _place(self, device: _Device, work: Work) -> Order:
        source = scarce(self._boards[device.name].source, self._job, device.name)
        return self._dispatcher.place(work, source, device.kind.board)

    def _start(self, device: _Device, awake: _Awake, work: Work) -> None:
        if awake.foreseen and awake.foreseen.work == work:
            awake.running, awake.foreseen = awake.foreseen, None
        else:
            self._forget(awake)
            awake.running = self._place(device, work)
        # A task like the last takes as long, so the clock can run on until then without its outcome.
        like, seconds = awake.took
        ahead = seconds if like == _likeness(work) else 0.0
        self._at(self.now + max(ahead, INSTANT), device, VirtualFleet._collect, awake.running, self.now)

    def _collect(self, device: _Device, order: Order, began: float) -> None:
        if (awake := self._awake.get(device.name)) and order is awake.running:
            self._dispatcher.complete(order)
            awake.took = _likeness(order.work), order.seconds
            self._at(max(self.now, began + order.seconds), device, VirtualFleet._finish, order)

    def _finish(self, device: _Device, order: Order) -> None:
        if (awake := self._awake.get(device.name)) and order is awake.running and order.outcome:
            self._carry_out(device, awake, awake.agent.finished(order.outcome, self.now))
            if order is awake.running:
                awake.running = None


def _likeness(work: Work) -> object:
    return work.task.program, bool(work.program), work.task.plan, work.task.allowance


def _newly_enrolled(store: Store, depot: Depot, domains: Mapping[str, str]) -> Iterator[Identity]:
    """Make these the fleet's devices. Those of an earlier simulation in this folder stay as it left them."""
    new = dict(domains)
    for name, device in store.devices().items():
        identity = depot.identity(name) if name in domains else None
        if identity and device.ticket == ticket(identity.token.secret) and not device.revoked:
            if (domain := new.pop(name)) != device.domain:
                store.put_device(replace(device, domain=domain))
        elif not device.revoked:
            revoke(store, name)
    for token in enroll_many(store, new, renew=True):
        yield Identity(token=token, key=secrets.token_bytes(32), broker="", data="")
