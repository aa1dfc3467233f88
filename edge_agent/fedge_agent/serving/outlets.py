"""Delivers predictions on a thread of its own, so that a slow or absent reader holds nothing up."""

import logging
import os
import random
import secrets
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from threading import Condition, Thread
from time import monotonic

from fedge_agent.serving.destination import PASSWORD_VARIABLE, STDOUT, Destination
from fedge_core import address
from fedge_core.connection import FLUSH, Connection
from fedge_core.diagnosis import diagnose
from fedge_core.link import HANDSHAKE, Backoff

log = logging.getLogger(__name__)

QUEUE_BYTES = 2 << 20  # some 5,000 predictions over six classes; beyond that the oldest are dropped
IN_FLIGHT = 10


class Outlet:
    def __init__(self) -> None:
        self.dropped = 0
        self.trouble = ""  # names no host, as it goes to the coordinator
        self._queue, self._bytes = deque[bytes](), 0
        self._news = Condition()
        self._closed = self._full = False
        self._thread = Thread(target=self._deliver, name="fedge-outlet", daemon=True)
        self._thread.start()

    def put(self, messages: Iterable[bytes]) -> None:
        with self._news:
            for message in messages:
                self._queue.append(message)
                self._bytes += len(message)
            while self._bytes > QUEUE_BYTES:
                self._bytes -= len(self._queue.popleft())
                self.dropped += 1
                if not self._full:
                    log.warning("predictions are not being taken, so the oldest are dropped")
                self._full = True
            self._news.notify()
        self._wake()

    def close(self) -> None:
        """Delivers what is waiting, if that is quick."""
        with self._news:
            self._closed = True
            self._news.notify()
        self._wake()
        self._thread.join(FLUSH)

    def _take(self) -> bytes | None:
        with self._news:
            if not self._queue:
                self._full = False
                return None
            self._bytes -= len(self._queue[0])
            return self._queue.popleft()

    def _wake(self) -> None:
        pass

    def _deliver(self) -> None:
        raise NotImplementedError


class Printer(Outlet):
    """Writes to the descriptor, since a thread that is stuck in `sys.stdout` would make Python abort at its exit."""

    def _deliver(self) -> None:
        while self._queue or not self._closed:
            with self._news:
                self._news.wait_for(lambda: self._queue or self._closed)
            while message := self._take():
                try:
                    rest = message + b"\n"
                    while rest:
                        rest = rest[os.write(1, rest) :]
                    self.trouble = ""
                except OSError as error:
                    self.dropped += 1
                    if not self.trouble:
                        log.warning("predictions cannot be written to standard output: %s", error.strerror)
                    self.trouble = "its predictions cannot be written"


class Publisher(Outlet):
    """At least once, in order: a prediction is kept until the broker has acknowledged it."""

    def __init__(self, destination: Destination) -> None:
        # An empty password, unlike none, keeps the fleet's own from being offered to this broker.
        password = destination.address.password or os.environ.get(PASSWORD_VARIABLE, "")
        self._destination, self._address = destination, replace(destination.address, password=password)
        self._id = f"fedge-{secrets.token_hex(8)}"
        self._connection: Connection | None = None
        self._unconfirmed: dict[int, bytes] = {}
        super().__init__()

    def _wake(self) -> None:
        if connection := self._connection:
            connection.outbox.wake()

    def _deliver(self) -> None:
        backoff, told = Backoff(), ""
        while not self._closed:
            began = monotonic()
            try:
                with closing(Connection(self._address, self._id, lambda _: None)) as connection:
                    connection.establish(None, HANDSHAKE)
                    log.info("predictions go to %s", self._destination)
                    self._connection, self.trouble, told = connection, "", ""
                    self._publish(connection)
            except Exception as error:  # whatever a broker's bytes make paho raise
                cause = diagnose(error, self._address)[1].replace(address.PASSWORD_VARIABLE, PASSWORD_VARIABLE)
                self.trouble = "the broker for its predictions is away"
                if told != (told := cause) and not self._closed:
                    log.warning("predictions wait for %s: %s", self._destination, cause)
            with self._news:
                self._connection = None
                self._queue.extendleft(reversed(self._unconfirmed.values()))
                self._bytes += sum(map(len, self._unconfirmed.values()))
                self._unconfirmed.clear()
                delay = backoff.lost(monotonic() - began)
                self._news.wait_for(lambda: self._closed, delay * random.uniform(0.5, 1))

    def _publish(self, connection: Connection) -> None:
        def confirmed(_client: object, _data: object, number: int, _reason: object, _properties: object) -> None:
            self._unconfirmed.pop(number, None)

        def finished() -> bool:
            while len(self._unconfirmed) < IN_FLIGHT and (message := self._take()):
                self._unconfirmed[connection.publish(self._destination.topic, message, qos=1).mid] = message
            return self._closed and not self._unconfirmed

        connection.on_publish = confirmed
        connection.serve(until=finished)


def outlet_for(predictions: str) -> Outlet:
    return Printer() if predictions == STDOUT else Publisher(Destination.parse(predictions))
