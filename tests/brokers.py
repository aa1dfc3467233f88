"""Real brokers, and things to put in front of them, all on loopback."""

import getpass
import os
import queue
import select
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

from fedge_core.address import Address
from fedge_core.link import Connected, Link

HOST = "127.0.0.1"
WAIT = 30  # seconds before something that should be prompt is given up on
_first = 10_000 + os.getpid() % 100 * 200
_ports = cycle(range(_first, _first + 200))


def free_port():
    """One that stays free: it is below those that the kernel hands out, and in a range of this process."""
    while True:
        with suppress(OSError), socket.create_server((HOST, next(_ports))) as listener:
            return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


class Mosquitto:
    """A context manager. `config` follows the listener's own line; `kill` and `start` restart it empty."""

    def __init__(self, program, config="", anonymous=True):
        self.port = free_port()
        self.address = Address(HOST, self.port)
        self.url = self.address.url()
        self._program = program
        self._folder = tempfile.TemporaryDirectory()
        self._config = Path(self._folder.name, "mosquitto.conf")
        self._log = self._config.with_suffix(".log")
        lines = [
            f"user {getpass.getuser()}",  # or root becomes a user who cannot read the test's files
            f"allow_anonymous {str(anonymous).lower()}",
            "set_tcp_nodelay true",
        ]
        if "protocol websockets" in config:
            # Mosquitto will not start with WebSocket listeners alone, and needs the family to honour their address.
            lines += [f"listener {free_port()} {HOST}"]
            config = f"socket_domain ipv4\n{config}"
        self._config.write_text("\n".join([*lines, f"listener {self.port} {HOST}", config, ""]))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen([self._program, "-c", self._config], stdout=log, stderr=log)
        wait_until(lambda: " running" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return self._log.read_text()


class FleetBroker(Mosquitto):
    """Mosquitto on the files that `fedge mosquitto` wrote."""

    def __init__(self, program, fleet):
        self._program, self._config = program, fleet.dir / "mosquitto/mosquitto.conf"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")

    @contextmanager
    def reloading(self):
        before = self.log().count("Reloading config")
        yield
        wait_until(lambda: self.log().count("Reloading config") > before)


@contextmanager
def tcp_server(handle):
    """Yields a port whose every connection is given to `handle` on a thread of its own."""
    sockets = []

    def run(connection):
        with suppress(OSError), connection:
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                sockets.append(listener.accept()[0])
                threading.Thread(target=run, args=(sockets[-1],), daemon=True).start()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            _shut_down(listener, *sockets)


class Proxy:
    """A context manager that relays to a local port and counts bytes, at `rate` bytes a second each way if given.

    Clearing `flowing` stalls it; `cut` ends the connections that it has.
    """

    def __init__(self, target, rate=None):
        self.up = self.down = self.connections = 0
        self.flowing = threading.Event()
        self.flowing.set()
        self._target, self._rate = target, rate
        self._sockets = []
        self._lock = threading.Lock()
        self._server = tcp_server(self._relay)

    def __enter__(self):
        self.port = self._server.__enter__()
        self.address = Address(HOST, self.port)
        self.url = self.address.url()
        return self

    def __exit__(self, *error):
        self._server.__exit__(*error)
        self.cut()
        self.flowing.set()

    def cut(self):
        _shut_down(*self._sockets)

    def _relay(self, client):
        self._count("connections", 1)
        with socket.create_connection((HOST, self._target)) as broker:
            self._sockets += [client, broker]
            for end in client, broker:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            down = threading.Thread(target=self._pump, args=(broker, client, "down"), daemon=True)
            down.start()
            self._pump(client, broker, "up")
            down.join()

    def _pump(self, source, sink, direction):
        free = None  # when the line will have carried all so far; None once it has run dry
        with suppress(OSError, ValueError):
            while data := source.recv(self._rate // 50 if self._rate else 65536):
                if not self.flowing.is_set():
                    self.flowing.wait()
                    free = None
                if self._rate:
                    # Oversleeping is made up for while more is waiting, so a busy machine does not lower the rate.
                    backlog = select.select([source], [], [], 0)[0]
                    free = (free or time.monotonic()) + len(data) / self._rate
                    time.sleep(max(0, free - time.monotonic()))
                    free = free if backlog else None
                self._count(direction, len(data))
                sink.sendall(data)
        _shut_down(source, sink)

    def _count(self, name, amount):
        with self._lock:
            setattr(self, name, getattr(self, name) + amount)


class Client(Link):
    """An open link that queues its events for a test to read."""

    def __init__(self, address, topic="f/+"):
        self.events = queue.SimpleQueue()
        address = Address.parse(address) if isinstance(address, str) else address
        super().__init__(address, "test", topic, self.events.put)
        self.open(WAIT)
        assert self.next() == Connected()

    def next(self):
        return self.events.get(timeout=WAIT)


def _shut_down(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
