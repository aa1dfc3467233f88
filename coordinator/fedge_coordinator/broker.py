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
from ipaddress import ip_address
from time import monotonic
from typing import Any

from amqtt.broker import Broker

from fedge_core.address import Address
from fedge_core.errors import BrokerError

MAX_PACKET = 128 * 1024
BACKLOG_BYTES = 32 * 2**20  # for each client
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

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = _Stream(reader, writer)
        watchdog = asyncio.create_task(stream.abort_when_silent())
        try:
            with suppress(Exception):  # rubbish from a client makes amqtt raise all sorts
                await broker.external_connected(stream, stream, "default")
        finally:
            watchdog.cancel()
            writer.transport.abort()

    server = await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


class _Stream:
    """One client's connection, as amqtt's reader and writer."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader, self._transport = reader, writer.transport
        self._heard_at = monotonic()
        self.is_relaying: Callable[[], bool] = lambda: False

    async def read(self, n: int) -> bytes:
        # amqtt reads faster than it relays, and at a disconnection discards the difference. So let it catch up.
        await asyncio.sleep(0)
        while self.is_relaying() and not self._transport.is_closing():
            await asyncio.sleep(0)
        if not 0 <= n <= MAX_PACKET:
            self._transport.abort()
            raise ConnectionAbortedError
        data = await self._reader.readexactly(n)
        self._heard_at = monotonic()
        return data

    def write(self, packet: bytes) -> None:
        if not self._transport.is_closing() and self._transport.get_write_buffer_size() < BACKLOG_BYTES:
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
        return await super().add_subscription((subscription[0], 0), session)

    async def _client_message_loop(self, session: Any, handler: Any) -> None:
        session.will_flag = False
        handler.reader.is_relaying = lambda: session.delivered_message_queue.qsize() or self._broadcast_queue.qsize()
        try:
            await super()._client_message_loop(session, handler)
        finally:
            if self.sessions.get(session.client_id) == (session, handler):  # else a new connection has taken over
                await self._cleanup_session(session.client_id)
