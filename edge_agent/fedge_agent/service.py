"""A running agent: ties the state machine to the broker, the disk, the worker, the board and the clock."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from math import inf
from pathlib import Path
from queue import Empty, Queue
from threading import Event
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from fedge_agent import continual, demands, origins, releases
from fedge_agent.clerk import Attended, attend
from fedge_agent.examiner import Examiner
from fedge_agent.hardware import Hardware
from fedge_agent.lifetime import Lifetime
from fedge_agent.limits import HOT, Limits
from fedge_agent.machine import Abort, Agent, Attend, Effect, Joined, Refused, Save, Send, Start
from fedge_agent.serving.server import Served, Server
from fedge_agent.settings import Settings
from fedge_agent.state import TRAFFIC, Identity, StateFolder
from fedge_agent.supervisor import Supervisor
from fedge_agent.traffic import Traffic
from fedge_agent.updater import Examined
from fedge_agent.work import Done, Failed, Outcome, WorkerSettings
from fedge_core.address import Address
from fedge_core.backlog import Backlog
from fedge_core.errors import BrokerError, FedgeError
from fedge_core.link import Connected, Link, Received
from fedge_core.pulse import Pulse
from fedge_core.room import WAITING, Shortage, lacks_room
from fedge_core.tokens import Token, topic

if TYPE_CHECKING:
    from fedge_agent.warden import Warden

log = logging.getLogger(__name__)

# Seconds.
TICK = 0.5
JOIN_PATIENCE = 15.0  # to try the broker before a first join; a device that has joined tries for ever
REFUSED_WAIT = 60.0  # before a board that has a release to serve tries a broker that refused it again
SPARE_WORKER = 120.0  # without a task, after which a board that serves takes its worker's memory back
WRAP_UP = 5.0  # that a worker paused by heat may run once its task's time is up, to send what it has

Happening = Connected | Received | Outcome | Attended | Examined


class Events:
    """From any thread. A flood of frames cannot outgrow the backlog while the agent waits, as for its disk."""

    def __init__(self) -> None:
        self._queue, self._backlog = Queue[Happening](), Backlog()

    def put(self, event: Happening) -> None:
        if not isinstance(event, Received) or self._backlog.admits(event.payload):
            self._queue.put(event)

    def get(self, timeout: float) -> Happening:
        if isinstance(event := self._queue.get(timeout=timeout), Received):
            self._backlog.release(event.payload)
        return event


def run_agent(
    folder: Path,
    token: str | None,
    data: str | None,
    broker: str | None,
    options: Mapping[str, Any],
    worker_module: Callable[[Settings], str],
    stop: Event,
) -> None:
    """Serve the fleet until `stop` is set. What is given is remembered in `folder`, and what is None is read there.

    `options` are changes to the `Settings`. `worker_module` raises if the board cannot run their engine.
    """
    joining = Token.parse(token) if token else None
    if not joining and not folder.is_dir():
        raise not_joined(folder)
    state = StateFolder(folder)
    with state.occupied("an agent"), ExitStack() as stack:
        settings = demands.chosen(folder, options)
        module = worker_module(settings)
        if joining and not state.identity():  # so that no power cut leaves a device without its owner's limits
            demands.adopt(state, settings)
        identity = settled_identity(state, joining, data, broker)
        demands.adopt(state, settings)
        if not settings.share_samples:
            state.forget_shared_samples()
        continual.keep_within(folder, settings.remember)
        name, fleet = identity.token.device, identity.token.coordinator

        hardware = Hardware()
        server = Server(name, identity.data, folder, settings, settings.memory(hardware.memory()))
        stack.callback(server.close)
        if held := releases.current(folder):
            server.switch(Served(held[0], str(held[1])))
        counts = stack.enter_context(origins.recording(identity.data, folder, server.tap))
        traffic = None
        if settings.daily_bytes:
            traffic = stack.enter_context(closing(Traffic(folder / TRAFFIC, settings.daily_bytes)))
        limits = Limits(settings, hardware, traffic, counts, shortage=Shortage(folder))
        log.info("limits: %s", limits.summary())
        if settings.share_samples:
            log.info("data of single samples may leave this board; --share-samples off ends that")
        if settings.remember:
            log.info("copies of some samples outlast their recordings; --remember off deletes them")
        if traffic and not traffic.left():
            log.info("today's bytes are spent, so %s connects tomorrow", name)

        events, address = Events(), Address.parse(identity.broker)
        while True:
            link = Link(address, name, topic(fleet, "down", name), events.put, traffic)
            try:
                link.open(None if identity.joined else JOIN_PATIENCE, stop)
                break
            except BrokerError as error:
                if not (identity.joined and server.served):
                    raise
                log.error("%s; serving goes on, and the broker is tried again in %.0f s", error, REFUSED_WAIT)
                if stop.wait(REFUSED_WAIT):
                    return
        stack.enter_context(link)
        if stop.is_set():
            return
        log.info("%s is connected to %s, and waits for its coordinator", name, link.address)

        worker = _hired(_worker_settings(state, identity, module, settings, limits), settings, events)
        stack.callback(worker.abort)
        try:
            _Service(state, identity, link, worker, limits, events, server).serve(stop)
        except _ShutOut as error:
            log.error("%s; serving goes on, and the fleet is tried again at the next start", error)
            worker.abort()
            link.close()
            stop.wait()


class _ShutOut(FedgeError):
    """Of a board that has a release to serve, which outlasts its place in the fleet."""


class _Service:
    def __init__(
        self,
        state: StateFolder,
        identity: Identity,
        link: Link,
        worker: "Supervisor | Warden",
        limits: Limits,
        events: Events,
        server: Server,
    ) -> None:
        self._events, self._server, self._settings = events, server, limits.settings
        self._state, self._identity, self._link, self._worker, self._limits = state, identity, link, worker, limits
        self._examiner = Examiner(identity.token.coordinator, worker.settings, server, events.put)
        self._updater = self._examiner.updater()
        self._updater.discreet = self._settings.discreet
        self._agent = Agent(identity, state.progress(), updater=self._updater, intake=state.intake)
        self._topic = topic(identity.token.coordinator, "up", self._agent.name)
        self._resting = ""
        self._due = inf  # when the task in hand is to stop training
        self._worked = monotonic()

    def serve(self, stop: Event) -> None:
        if not self._server.served:
            self._worker.warm_up()
        pulse = Pulse(self._state.path)
        try:
            while not stop.is_set():
                pulse.answer(self._link.problem or self._agent.problem)
                event = None
                with suppress(Empty):
                    event = self._events.get(timeout=TICK)
                now = monotonic()
                self._keep_to_limits(now)
                match event:
                    case Connected():
                        self._carry_out(self._agent.connected(now))
                    case Received(_, payload):
                        self._carry_out(self._agent.receive(payload, now))
                    case Done():
                        self._carry_out(self._agent.finished(event, now))
                    case Failed():
                        self._fail(event, now)
                    case Attended(request, finding):
                        self._carry_out(self._agent.attended(request, finding, now))
                    case Examined():
                        self._carry_out(self._agent.examined(event))
                self._carry_out(self._agent.tick(now))
                if now >= self._examiner.next_fit and not self._agent.working:
                    self._carry_out(self._updater.refit())
        finally:
            pulse.close()
            self._examiner.dismiss()
            self._carry_out(self._agent.leaving())

    def _fail(self, failed: Failed, now: float) -> None:
        """Trouble with the agent's own folder is not held against the task, which the coordinator sends again."""
        if failed.full:
            self._wait_for_room()
        elif (intact := self._state.progress()).blobs() != self._agent.progress.blobs():
            self._carry_out(self._agent.recalled(intact, now))
        else:
            log.error(failed.reason)
            self._carry_out(self._agent.finished(failed, now))

    def _wait_for_room(self) -> None:
        log.error(WAITING, self._state.path)
        self._limits.disk_is_full(now := monotonic())
        self._keep_to_limits(now)
        self._carry_out(self._agent.recalled(self._state.progress(), now))
        self._state.shelf.keep_only(self._agent.progress.blobs())

    def _keep_to_limits(self, now: float) -> None:
        condition = replace(self._limits.condition(now, self._agent.working), serving=self._server.standing())
        condition = demands.screened(condition, self._settings)
        hot = condition.resting == HOT
        self._carry_out(self._agent.report(condition, now, keep_work=hot))
        self._worker.pause(hot and self._agent.working and not self._due <= now < self._due + WRAP_UP)
        if self._agent.working:
            self._worker.watch(now)
            self._worked = now
        elif self._server.served and now - self._worked > SPARE_WORKER:
            self._worker.abort()
        if condition.resting != self._resting:
            self._resting = condition.resting
            log.info("%s %s", self._agent.name, f"rests: {self._resting}" if self._resting else "can work again")
            if condition.bytes_left == 0:
                self._link.hang_up()

    def _carry_out(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(frame):
                    self._link.publish(self._topic, frame)
                case Joined():
                    self._state.save_identity(replace(self._identity, joined=True))
                    log.info("%s has joined the fleet; later starts need no token", self._agent.name)
                case Refused(reason):
                    kind = _ShutOut if self._agent.joined and self._server.served else FedgeError
                    raise kind(f"the coordinator refused {self._agent.name}: {reason}")
                case Save(progress, part):
                    try:
                        self._state.save_progress(progress, part)
                    except OSError as error:
                        if not lacks_room(error):
                            raise
                        self._wait_for_room()
                        return  # what is not stored is not sent
                case Start(work):
                    log.info("run %d, round %d: %s", work.task.run, work.task.round, work.task.plan)
                    allowed = work.task.allowance.milliseconds
                    self._due = inf if allowed is None else monotonic() + allowed / 1000
                    self._state.shelf.keep_only(self._agent.progress.blobs())  # tasks that failed have left theirs
                    self._worker.start(work)
                case Attend(request) if refusal := demands.objection(request, self._settings):
                    self._events.put(Attended(request, refusal))
                case Attend(request, time):
                    attend(request, time, self._worker.settings, self._events.put)
                case Abort():
                    self._worker.abort()
                case step:
                    self._examiner.take(demands.unscored(step, self._settings))


def not_joined(folder: Path) -> FedgeError:
    return FedgeError(f"no device has joined from {folder}; give --join with a token from `fedge enroll`")


def settled_identity(state: StateFolder, token: Token | None, data: str | None, broker: str | None) -> Identity:
    identity = stored = state.identity()
    if token and not (stored and stored.token == token):
        if (
            stored
            and stored.joined
            and (stored.token.coordinator, stored.token.device) != (token.coordinator, token.device)
        ):
            raise FedgeError(
                f"{state.path} belongs to {stored.token.device}, and the token is for another device or fleet; "
                "give it a folder of its own with --dir"
            )
        path = stored.data if stored else ""
        identity = Identity(token=token, key=state.key_for(token), broker=token.broker, data=path)
    if not identity:
        raise not_joined(state.path)
    identity = replace(
        identity,
        broker=Address.parse(identity.broker).moved_to(broker).url() if broker else identity.broker,
        data=data or identity.data,
    )
    if not identity.data:
        raise FedgeError("give --data with the file or folder that holds this device's samples")
    identity = replace(identity, data=origins.resolved(identity.data))
    # A device that has joined stays as it is until the coordinator accepts its new token.
    if identity != stored and not (stored and stored.joined and not identity.joined):
        state.save_identity(identity)
    return identity


def _hired(worker: WorkerSettings, settings: Settings, events: Events) -> "Supervisor | Warden":
    if not settings.discreet:
        return Supervisor(worker, events.put)
    from fedge_agent.warden import Warden  # loads NumPy, which the agent can otherwise leave to its worker

    warden = Warden(partial(Supervisor, worker), events.put, settings, Lifetime(Path(worker.folder)))
    log.info("its owner demands %s", warden.summary())
    return warden


def _worker_settings(
    state: StateFolder, identity: Identity, module: str, settings: Settings, limits: Limits
) -> WorkerSettings:
    return WorkerSettings(
        module=module,
        shelf=str(state.shelf.folder.absolute()),
        data=origins.shown(identity.data),
        folder=str(state.path.absolute()),
        threads=limits.threads,
        memory=limits.memory,
        model=settings.model,
        method=settings.method,
        device=settings.device,
        nice=settings.nice,
        share_samples=settings.share_samples,
        remember=settings.remember or 0,
    )
