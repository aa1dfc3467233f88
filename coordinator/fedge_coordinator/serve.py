"""Runs a fleet's coordinator on a real broker and a real clock."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from threading import Event
from time import monotonic
from urllib.parse import unquote

from threadpoolctl import threadpool_limits

from fedge_coordinator.brokers.mosquitto import Logins
from fedge_coordinator.enrolment import DEFAULT_LISTEN, MAX_NAME
from fedge_coordinator.inbox import Arrived, Inbox
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store
from fedge_core.address import Address, parse_listen
from fedge_core.link import Connected, Link, Received
from fedge_core.pulse import Pulse
from fedge_core.tokens import PROBE_LEVEL, topic

log = logging.getLogger(__name__)

TICK = 0.2  # seconds
BATCH = 0.02  # seconds of work on waiting frames that share one look at the store, and one write
BACKLOG, DRAINING = 4 << 20, 0.002  # bytes in the outbox at which chunks are held back, and seconds between looks at it
PATIENCE = 5.0  # seconds to try the broker at the start; after that it is tried for ever
EVERY_INTERFACE = ("0.0.0.0", "::")


class Server:
    def __init__(self, store: Store, address: Address) -> None:
        self._fleet = store.public_key()
        self._inbox = Inbox()
        self.pulse = Pulse(store.folder)
        self.link = Link(address, "coordinator", topic(self._fleet, "up", None), self._inbox.put)

    def connect(self) -> None:
        self.link.open(PATIENCE)
        self.link.check_round_trip(topic(self._fleet, "up", "") + PROBE_LEVEL)

    def send(self, device: str, frame: bytes) -> None:
        self.link.publish(topic(self._fleet, "down", device), frame)

    def call_soon(self, call: Callable[[float], None]) -> None:
        """From any thread: have `serve` make this call in its turn, with the time."""
        self._inbox.put(call)

    def serve(self, service: Service, stop: Event, *, until: int | None = None) -> None:
        """Until `stop` is set, or the run numbered `until` is over."""
        next_tick = 0.0
        devices = service.machine.devices  # empty until the store has been read
        self._inbox.enrolled = lambda topic: not devices or _name_in(topic) in devices
        while not stop.is_set() and (until is None or service.is_at(until)):
            if event := self._take(min(next_tick, service.wake_at) - monotonic()):
                with service.batch(began := monotonic()):
                    while event:
                        _handle(service, event)
                        event = self._take(0) if monotonic() < began + BATCH else None
            # What has already arrived came in time, so it goes before a tick that could close its round.
            if monotonic() >= (next_tick + TICK if self._inbox.urgent else min(next_tick, service.wake_at)):
                next_tick = monotonic() + TICK
                service.tick(monotonic())
                self.pulse.answer(self.link.problem or service.problem)

    def _take(self, patience: float) -> Arrived | None:
        if self.link.backlog < BACKLOG:
            return self._inbox.take(patience, wants=True)
        return self._inbox.take(min(patience, DRAINING), wants=False)


def _handle(service: Service, event: Arrived) -> None:
    match event:
        case Connected():
            service.connected(monotonic())
        case Received(received, payload):
            if len(name := _name_in(received)) <= MAX_NAME:  # or the answer's topic could be too long for MQTT
                service.receive(name, payload, monotonic())
        case call:
            call(monotonic())


def _name_in(topic: str) -> str:
    """Cut short, once it is too long to be a name: a character takes up to 12 in a topic."""
    return unquote(topic.rpartition("/")[2][: 12 * (MAX_NAME + 1)])


@contextmanager
def on_broker(store: Store, broker: str | None, listen: str | None) -> Iterator[Server]:
    """Connect to `broker`, or else to the fleet's Mosquitto, or else start the embedded one. New tokens name it."""
    logins = Logins(store)
    if logins.broker and not (broker or listen):
        broker = str(logins.broker.address)
    with ExitStack() as stack:
        if broker:
            given = Address.parse(broker)
            address = logins.added_to(given, None)
            public = logins.broker.address if logins.broker and address != given else given
        else:
            from fedge_coordinator.brokers.broker import embedded_broker

            host, port = parse_listen(listen or DEFAULT_LISTEN)
            address = public = stack.enter_context(embedded_broker(host, port))
            if host in EVERY_INTERFACE:  # boards need a name by which they can reach this machine
                public = replace(address, host=socket.gethostname())
        stack.enter_context(threadpool_limits(1, "blas"))  # so that the model does not depend on the number of cores
        server = Server(store, address)
        stack.enter_context(server.link)
        stack.enter_context(closing(server.pulse))
        server.connect()
        store.set("broker", public.shareable().url())
        log.info("the fleet in %s uses the %s at %s", store.folder, "broker" if broker else "embedded broker", public)
        yield server
