"""The broker that a coordinator starts when it is given none: amqtt, with bounds on what it keeps.

It runs in a child process. On a thread it would stall whenever the coordinator holds the GIL, as importing torch does.
"""

import asyncio
import logging
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from ipaddress import ip_address
from time import monotonic
from typing import Any

from amqtt.broker import Broker

from fedge_core.address import Address
from fedge_core.errors import BrokerError

MAX_PACKET, MAX_CONTROL = 128 * 1024, 4096  # bytes: in a message, and in any other packet
MAX_CLIENTS, MAX_SUBSCRIPTIONS = 2000, 16  # at once; and asked for in one connection
BACKLOG_BYTES, ALL_BACKLOGS = 32 * 2**20, 128 * 2**20  # for each client, and for all
PUBLISH, SUBSCRIBE, UNSUBSCRIBE, QOS_2 = 3, 8, 10, 4  # in a packet's first byte: its upper half, and a bit
TURNS = 4  # of the event loop, in which amqtt queues the message that it has read
REFUSED = 0x80  # the answer to a subscription
SILENCE = 180.0  # seconds; a live link pings every 60

# The child imports from where its parent does, and not from the working directory.
_CHILD = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _main; _main(*map(int, sys.argv[1:3]))"


@contextmanager
def embedded_broker(host: str, port: int) -> Iterator[Address]:
    """Run a broker, and yield the address that reaches it from this machine. Port 0 picks a free one."""
    # Bound here, so that a failure is ours to report and clients can connect while the child is still starting.
    with _listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        child = subprocess.Popen(
            [sys.executable, "-c", _CHILD, str(listener.fileno()), str(os.getpid()), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the coordinator, which may still have something to send
        )
    if ip_address(bound).is_unspecified:
        host = "::1" if ":" in bound else "127.0.0.1"
    with child:
        try:
            yield Address(host, port)
        finally:
            child.kill()


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not 0 <= port <= 65535:
            raise OSError("there is no such port")
        # IPv4 first, as "localhost" names both.
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0].lower()
        raise BrokerError(
            f"cannot start a broker on {host}, port {port}: {cause}; "
            "choose another place with --listen HOST:PORT, or use a running broker with --broker URL"
        ) from None


def _main(descriptor: int, parent: int) -> None:
    logging.disable()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=descriptor)))


def _exit_with(parent: int) -> None:
    """The pipe closes the moment the parent dies, unless a fork of the parent still holds it."""
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    os._exit(0)


async def _serve(listener: socket.socket) -> None:
    broker = _Broker(
        {
            "listeners": {"default": {"type": "external"}},
            "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
        }
    )
    await broker.start()
    streams, behind = set[_Stream](), set[asyncio.WriteTransport]()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(streams) >= MAX_CLIENTS:
            writer.transport.abort()
            return
        streams.add(stream := _Stream(reader, writer, behind))
        watchdog = asyncio.create_task(stream.abort_when_silent())
        try:
            with suppress(Exception):  # rubbish from a client makes amqtt raise all sorts
                await broker.external_connected(stream, stream, "default")
        finally:
            watchdog.cancel()
            writer.transport.abort()
            streams.remove(stream)
            behind.discard(writer.transport)

    server = await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


class _Stream:
    """One client's connection, as amqtt's reader and writer."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, behind: set[asyncio.WriteTransport]
    ) -> None:
        """`behind` is shared among the clients, and holds those that may have bytes waiting for them."""
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader, self._transport = reader, writer.transport
        self._behind, self._packet = behind, BytesIO()
        self._heard_at = monotonic()
        self._left = 0  # bytes of the packet that amqtt has yet to read
        self.subscriptions = self._changes = 0
        self.is_relaying: Callable[[], bool] = lambda: False

    async def read(self, n: int) -> bytes:
        """amqtt goes by the lengths inside a packet, so each is first read whole, and held to its limit."""
        try:
            if n and not self._left:
                await self._next_packet()
            if not 0 <= n <= self._left:
                raise ConnectionAbortedError
        except ConnectionAbortedError:
            self._transport.abort()
            raise
        self._left -= n
        return self._packet.read(n)

    async def _next_packet(self) -> None:
        # amqtt reads faster than it relays, and at a disconnection discards the difference. So let it catch up.
        for _ in range(TURNS):
            await asyncio.sleep(0)
        while self.is_relaying() and not self._transport.is_closing():
            await asyncio.sleep(0)
        head = await self._reader.readexactly(2)
        while head[-1] & 128 and len(head) < 5:
            head += await self._reader.readexactly(1)
        kind, size = head[0] >> 4, sum((byte & 127) << 7 * place for place, byte in enumerate(head[1:]))
        self._changes += kind in (SUBSCRIBE, UNSUBSCRIBE)
        # A message of QoS 2 would be held until its sender released it.
        fits = size <= MAX_PACKET and not head[0] & QOS_2 if kind == PUBLISH else size <= MAX_CONTROL
        if not fits or self._changes > 2 * MAX_SUBSCRIPTIONS:
            raise ConnectionAbortedError
        self._packet, self._left = BytesIO(head + await self._reader.readexactly(size)), len(head) + size
        self._heard_at = monotonic()

    def write(self, packet: bytes) -> None:
        if self._transport.is_closing() or (waiting := self._transport.get_write_buffer_size()) >= BACKLOG_BYTES:
            return
        # A client that has no more than a burst of chunks waiting is not made to pay for those that have stalled.
        if waiting >= 4 * MAX_PACKET:
            self._behind.add(self._transport)
            if sum(each.get_write_buffer_size() for each in self._behind) >= ALL_BACKLOGS:
                return
        self._transport.write(packet)

    async def drain(self) -> None:
        """Never waits: amqtt would pile up a task for each message to a stalled client, where `write` drops it."""

    async def close(self) -> None:
        self._transport.close()

    async def abort_when_silent(self) -> None:
        """amqtt does not enforce keepalive, so a board that lost power would keep its session for ever."""
        while (left := self._heard_at + SILENCE - monotonic()) > 0:
            await asyncio.sleep(left)
        self._transport.abort()

    def get_peer_info(self) -> tuple[str, int] | None:
        peer = self._transport.get_extra_info("peername")
        return peer[:2] if peer else None

    def get_ssl_info(self) -> None:
        return None


class _Broker(Broker):  # type: ignore[misc]  # amqtt is untyped
    """Keeps nothing for later: no retained messages, no wills, no unacknowledged deliveries, no absent clients."""

    async def retain_message(self, *_: object) -> None:
        pass

    async def add_subscription(self, subscription: tuple[str, int], session: Any) -> Any:
        stream = self.sessions[session.client_id][1].reader
        stream.subscriptions += 1
        if stream.subscriptions > MAX_SUBSCRIPTIONS:
            return REFUSED
        return await super().add_subscription((subscription[0], 0), session)

    def _del_subscription(self, a_filter: str, session: Any) -> Any:
        """amqtt would keep a filter that nobody has any more, and match every message against it."""
        deleted = super()._del_subscription(a_filter, session)
        if deleted and not self._subscriptions[a_filter]:
            del self._subscriptions[a_filter]
        return deleted

    async def _del_all_subscriptions(self, session: Any) -> None:
        for a_filter in list(self._subscriptions):
            self._del_subscription(a_filter, session)

    async def _client_message_loop(self, session: Any, handler: Any) -> None:
        session.will_flag = False
        handler.reader.is_relaying = lambda: session.delivered_message_queue.qsize() or self._broadcast_queue.qsize()
        try:
            await super()._client_message_loop(session, handler)
        finally:
            if self.sessions.get(session.client_id) == (session, handler):  # else a new connection has taken over
                await self._cleanup_session(session.client_id)
