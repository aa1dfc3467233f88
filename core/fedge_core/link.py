"""One MQTT connection that keeps itself up, and carries messages at most once.

A `Link` owns a thread, which makes one `_Connection` after another. Only that thread touches paho; others leave
messages in a bounded outbox and wake it. Nothing is queued while offline, because the protocol above resends.
"""

import logging
import os
import random
import re
import secrets
import selectors
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from fedge_core.address import PASSWORD_VARIABLE, TLS_FILES, Address
from fedge_core.errors import BrokerError

log = logging.getLogger(__name__)

MAX_PAYLOAD = 64 * 1024
OUTBOX_BYTES = 32 * 2**20
PING_BYTES = 32 * 1024

# Seconds.
KEEPALIVE = 60
HANDSHAKE = 20.0
ROUND_TRIP = 5.0
FLUSH = 2.0
FIRST_RETRY, LAST_RETRY = 0.05, 10.0

_OVERSIZE = 3 * MAX_PAYLOAD  # a packet of this length has too long a payload, whatever its topic
_PROBE = b"fedge probe "
_PINGREQ, _DISCONNECT = b"\xc0\0", b"\xe0\0"
_CERTIFICATE_NOT_YET_VALID = 9  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID


@dataclass(frozen=True)
class Connected:
    """The link is up and subscribed. Whatever was sent while it was down, in either direction, is lost."""


@dataclass(frozen=True)
class Received:
    topic: str
    payload: bytes


class _Refused(Exception):
    """A failure to connect that trying again cannot cure."""


class Link:
    """Topics are relative to the address's prefix. `on_event` is called on the link's thread and must not block."""

    def __init__(
        self, address: Address, client: str, topic: str, on_event: Callable[[Connected | Received], None]
    ) -> None:
        self.address = address
        self._root = address.prefix + "/"
        self._filter = self._root + topic
        # 23 characters is all that a broker has to accept.
        self._id = f"{re.sub(r'[^A-Za-z0-9-]', '', client)[:14]}-{secrets.token_hex(4)}"
        self._on_event = on_event
        self._outbox: _Outbox | None = None  # None while offline
        self._opened: Future[None] = Future()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._probe = _PROBE + secrets.token_bytes(16)
        self._probe_returned = threading.Event()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, patience: float | None) -> None:
        """Wait until subscribed, retrying an unreachable broker for `patience` seconds, or for ever if None."""
        deadline = inf if patience is None else monotonic() + patience
        self._thread = threading.Thread(target=self._run, args=(deadline,), name="fedge-link", daemon=True)
        try:
            self._thread.start()
            self._opened.result()
        except BaseException:
            self.close()
            raise

    def publish(self, topic: str, payload: bytes) -> None:
        """Never blocks. The message is dropped if the link is offline or its outbox is full."""
        if len(payload) > MAX_PAYLOAD:
            raise ValueError(f"a payload of {len(payload)} bytes is over the limit of {MAX_PAYLOAD}")
        if "+" in topic or "#" in topic:
            raise ValueError(f"cannot publish to {topic!r}, which holds a wildcard")
        if outbox := self._outbox:
            outbox.put(self._root + topic, payload)

    def check_round_trip(self, topic: str) -> None:
        """Prove that a message to `topic` comes back, since a broker may deny access without saying so."""
        self._probe_returned.clear()
        for _ in range(5):
            self.publish(topic, self._probe)
            if self._probe_returned.wait(ROUND_TRIP / 5):
                return
        raise BrokerError(
            f"the broker at {self.address} did not deliver a test message to {self._root}{topic}; have its access "
            f"rules allow reading and writing {self._root}#, or add ?prefix=PREFIX to its URL with one that they allow"
        )

    def close(self) -> None:
        """Send what is queued, for `FLUSH` seconds at most, and disconnect."""
        self._closing.set()
        if (outbox := self._outbox) and self._thread:
            outbox.wake()
            self._thread.join(2 * FLUSH)

    def _run(self, deadline: float) -> None:
        try:
            self._stay_connected(deadline)
        except BrokerError as error:
            self._opened.set_exception(error)
        finally:
            if not self._opened.done():
                self._opened.set_exception(BrokerError(f"stopped before reaching the broker at {self.address}"))

    def _stay_connected(self, deadline: float) -> None:
        delay, warned, warned_of_refusal = FIRST_RETRY, False, False
        while not self._closing.is_set():
            up_since = inf
            try:
                with closing(_Connection(self.address, self._id, self._deliver)) as connection:
                    connection.establish(self._filter, timeout=min(HANDSHAKE, max(deadline - monotonic(), 1.0)))
                    if warned:
                        log.warning("connected to the broker at %s", self.address)
                    up_since, deadline, warned, warned_of_refusal = monotonic(), inf, False, False
                    self._serve(connection)
            # Whatever a broker's bytes make paho raise, the answer is a new connection.
            except Exception as error:
                refused, cause = _diagnose(error, self.address)
                problem = f"cannot {'use' if refused else 'reach'} the broker at {self.address}: {cause}"
                if not self._opened.done() and (refused or monotonic() >= deadline):
                    raise BrokerError(problem) from None
                if up_since < inf:
                    problem = f"lost the broker at {self.address}"
                is_news = not warned_of_refusal if refused else not warned
                if is_news and deadline == inf and not self._closing.is_set():
                    log.warning("%s; trying again until it works", problem)
                    warned, warned_of_refusal = True, refused
            # A broker that accepts and then hangs up at once must not be hammered either.
            delay = FIRST_RETRY if monotonic() - up_since > 2 else min(delay * 1.5, LAST_RETRY)
            self._closing.wait(min(delay * random.uniform(0.5, 1), max(deadline - monotonic(), 0)))

    def _serve(self, connection: "_Connection") -> None:
        self._outbox = connection.outbox
        try:
            self._emit(Connected())
            if not self._opened.done():
                self._opened.set_result(None)
            connection.serve(until=self._closing.is_set)
        finally:
            self._outbox = None

    def _deliver(self, message: paho.MQTTMessage) -> None:
        if message.payload == self._probe:
            self._probe_returned.set()
        if message.retain or len(message.payload) > MAX_PAYLOAD or message.payload.startswith(_PROBE):
            return
        if paho.topic_matches_sub(self._filter, message.topic):
            self._emit(Received(message.topic.removeprefix(self._root), bytes(message.payload)))

    def _emit(self, event: Connected | Received) -> None:
        try:
            self._on_event(event)
        except Exception:
            log.exception("an event from the broker was not handled")


class _Outbox:
    """A queue bounded in bytes, with a socket that turns readable when there is something to take."""

    def __init__(self) -> None:
        self.bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._messages: deque[tuple[str, bytes]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, topic: str, payload: bytes) -> None:
        with self._lock:
            if self._bytes + self._cost(payload) > OUTBOX_BYTES:
                return
            self._bytes += self._cost(payload)
            self._messages.append((topic, payload))
        self.wake()

    def take(self) -> tuple[str, bytes] | None:
        with self._lock:
            if not self._messages:
                return None
            self._bytes -= self._cost(self._messages[0][1])
            return self._messages.popleft()

    def wake(self) -> None:
        with self._lock, suppress(OSError):  # full means that it is ringing already; closed, that nobody listens
            self._button.send(b"\0")

    def close(self) -> None:
        with self._lock:
            self.bell.close()
            self._button.close()

    @staticmethod
    def _cost(payload: bytes) -> int:
        return len(payload) + 256  # the topic, and Python's own overhead


class _Connection(paho.Client):
    """One connection, from first byte to last. Any failure is raised, and ends it.

    paho's own loop is not used. It fails on descriptors over 1024, hides why a read failed, and gives up on a ping
    that is merely waiting behind a slow upload. Here a ping follows every `PING_BYTES` sent, so a link that moves at
    all keeps producing answers, however deep its buffers are, and only silence counts as death.
    """

    def __init__(self, address: Address, client_id: str, deliver: Callable[[paho.MQTTMessage], None]) -> None:
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            transport="websockets" if address.websocket else "tcp",
            reconnect_on_failure=False,
        )
        self.on_message = lambda _client, _data, message: deliver(message)
        self.outbox = _Outbox()
        self._address = address
        self._selector = selectors.PollSelector()
        self._failure: OSError = ConnectionError()
        self._heard_at = monotonic()

    def establish(self, topic: str, timeout: float) -> None:
        address, deadline = self._address, monotonic() + timeout
        if address.tls:
            self.tls_set_context(_tls_context(address))
        if address.user:
            self.username_pw_set(address.user, address.password or os.environ.get(PASSWORD_VARIABLE) or None)
        self.ws_set_options(address.path)
        self.connect_timeout = timeout
        answers: list[ReasonCode] = []
        self.on_connect = lambda _client, _data, _flags, reason, _properties: answers.append(reason)
        self.on_subscribe = lambda _client, _data, _id, reasons, _properties: answers.extend(reasons)
        self._selector.register(self.outbox.bell, selectors.EVENT_READ)

        def answer() -> ReasonCode:
            while not answers:
                if monotonic() >= deadline:
                    raise TimeoutError
                self._exchange(deadline)
            return answers.pop()

        self.connect(address.host, address.port, KEEPALIVE)
        if (reason := answer()).is_failure:
            raise _rejection(reason, address)
        self.subscribe(topic)
        if answer().is_failure:
            raise _Refused(f"it denies the subscription to {topic}; check its access rules, and ?prefix= in its URL")

    def serve(self, until: Callable[[], bool]) -> None:
        pinged_at, unpinged, flush_by = monotonic(), 0, inf
        while (now := monotonic()) < flush_by:
            if flush_by == inf and until():
                flush_by = now + FLUSH
            dead_at = self._heard_at + 2 * KEEPALIVE
            if now >= dead_at:
                raise TimeoutError
            if unpinged >= PING_BYTES or now >= pinged_at + KEEPALIVE:
                self._send_raw(_PINGREQ)
                pinged_at, unpinged = now, 0
            wake_at = min(dead_at, pinged_at + KEEPALIVE, flush_by)
            # paho's queue has no bound, so it is given one message at a time.
            if not self.want_write():
                if message := self.outbox.take():
                    self.publish(*message)
                    unpinged += len(message[0]) + len(message[1])
                    wake_at = now
                elif flush_by < inf:
                    self._hang_up(flush_by)
                    return
            self._exchange(wake_at)

    def close(self) -> None:
        self._sock_close()
        self._selector.close()
        self.outbox.close()

    def _hang_up(self, deadline: float) -> None:
        """Let the broker close first. If we did, its next byte would reset the connection and lose our last ones."""
        self._send_raw(_DISCONNECT)
        with suppress(OSError):
            while monotonic() < deadline:
                self._exchange(deadline)

    def _exchange(self, deadline: float) -> None:
        """Wait, until `deadline` at most, for something to read or write, and do so."""
        sock: Any = self.socket()
        if sock is None:
            raise self._failure
        decrypted = self._address.tls and sock.pending()  # already read, so the descriptor will not show it
        self._selector.register(sock, selectors.EVENT_READ | (selectors.EVENT_WRITE if self.want_write() else 0))
        ready = {
            key.fileobj: events for key, events in self._selector.select(0 if decrypted else deadline - monotonic())
        }
        self._selector.unregister(sock)
        if self.outbox.bell in ready:
            self.outbox.bell.recv(4096)
        if decrypted or ready.get(sock, 0) & selectors.EVENT_READ:
            self._heard_at = monotonic()
            self.loop_read()
        if self.want_write():
            self.loop_write()

    # What follows leans on paho's private methods, for want of public ones.

    def _send_raw(self, packet: bytes) -> None:
        self._packet_queue(0, packet, 0, 0)

    def _create_socket_connection(self) -> socket.socket:
        sock = super()._create_socket_connection()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def _sock_recv(self, bufsize: int) -> bytes:
        # paho would hold a packet of 256 MB. Its tail is thrown away as it comes, or, since paho also buffers a whole
        # WebSocket frame out of our reach, the connection is.
        del self._in_packet["packet"][_OVERSIZE:]
        if bufsize > _OVERSIZE and self._address.websocket:
            raise ConnectionAbortedError
        try:
            return super()._sock_recv(min(bufsize, _OVERSIZE))
        except ssl.SSLError as error:
            self._failure = error
            raise

    def _sock_send(self, buf: bytes | bytearray) -> int:
        try:
            sent = super()._sock_send(buf)
        except (ssl.SSLError, ConnectionError):
            self._sock_recv(1)  # a broker that rejects our certificate has left an alert that says so
            raise
        if not sent:  # part of a WebSocket frame went out, and paho would forget the rest
            raise BlockingIOError
        return sent


def _tls_context(address: Address) -> ssl.SSLContext:
    for name in TLS_FILES:
        if file := getattr(address, name):
            try:
                Path(file).open("rb").close()
            except OSError as error:
                raise _Refused(f"cannot read {name}={file}: {error.strerror}") from None
    try:
        context = ssl.create_default_context(cafile=address.ca)
    except ssl.SSLError:
        raise _Refused(f"ca={address.ca} holds no certificate in PEM format") from None
    if address.cert:
        try:
            context.load_cert_chain(address.cert, address.key, password="")  # or OpenSSL would prompt for one
        except ssl.SSLError:
            raise _Refused(
                f"{address.cert} and {address.key or 'key='} must be a certificate and its own key, "
                "in PEM format and with no passphrase"
            ) from None
    return context


def _rejection(reason: ReasonCode, address: Address) -> Exception:
    if reason == "Server unavailable":
        return OSError("it says that it is unavailable")
    if reason not in ("Bad user name or password", "Not authorized"):
        return _Refused(f"it rejects the connection ({reason}); check its rules for clients")
    if address.user:
        return _Refused(f"it rejects the user name or password; check them, in the URL or in {PASSWORD_VARIABLE}")
    return _Refused(f"it needs a login; write {address.scheme}://USER:PASSWORD@HOST")


def _diagnose(error: Exception, address: Address) -> tuple[bool, str]:
    """Whether trying again is pointless, and the cause with what to do about it."""
    match error:
        case _Refused():
            return True, str(error)
        case ssl.SSLCertVerificationError() if error.verify_code == _CERTIFICATE_NOT_YET_VALID:
            # A board with no battery starts in 1970, and is right again once it has asked a time server.
            return False, "its certificate is not valid yet; check this machine's clock"
        case ssl.SSLCertVerificationError():
            return True, (
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}); "
                "use the host name that it was issued for, and add ?ca=FILE to the URL for a private CA"
            )
        case ssl.SSLError() if re.search("ALERT.*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE)", str(error)):
            if address.cert:
                return True, f"it rejects the client certificate {address.cert}; use one from a CA that it trusts"
            return True, "it needs a client certificate; add ?cert=FILE&key=FILE to the URL"
        case socket.gaierror():
            return False, f"the name {address.host} cannot be resolved; check its spelling, and the network"
        case ConnectionRefusedError():
            return False, "the connection was refused; check the host and port, and that the broker is running"
        case TimeoutError():
            return False, "it does not answer; check the host, the port, and any firewall on the way"
        case OSError() if not isinstance(error, ConnectionError | ssl.SSLError):
            return False, f"{error.strerror or error}; check the network, and the broker's log"
    path = ", the path" if address.websocket else ""
    return False, (
        f"it hung up, or does not speak {address.scheme}://; "
        f"check the port{path} and the scheme (mqtt, mqtts, ws or wss)"
    )
