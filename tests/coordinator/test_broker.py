import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest
from paho.mqtt import publish

from brokers import HOST, WAIT, Client, wait_until
from fedge_coordinator.brokers.broker import BACKLOG_BYTES, embedded_broker
from fedge_core.connection import MAX_PAYLOAD
from fedge_core.errors import BrokerError
from fedge_core.link import Received

CONNECT = b"\x10\x0f\x00\x04MQTT\x04\x02\x00\x3c\x00\x03raw"
SUBSCRIBE_TO_ALL = b"\x82\x06\x00\x01\x00\x01#\x01"


@pytest.fixture
def address(capfd):
    with embedded_broker(HOST, 0) as address:
        yield address
    assert capfd.readouterr() == ("", "")


def broker_process():
    (child,) = (
        child for child in psutil.Process().children() if "fedge_coordinator.brokers.broker" in str(child.cmdline())
    )
    return child


def raw_client(address):
    return socket.create_connection((HOST, address.port), timeout=WAIT)


def subscribe_to_all(sock):
    """Returns the quality of service granted."""
    sock.sendall(CONNECT)
    assert sock.recv(4) == b"\x20\x02\x00\x00"
    sock.sendall(SUBSCRIBE_TO_ALL)
    return sock.recv(5)[-1]


def wait_for_hang_up(sock):
    with suppress(ConnectionResetError):
        while sock.recv(1024):
            pass


def is_free(port):
    with suppress(OSError), socket.create_server((HOST, port)):
        return True
    return False


def test_thirty_devices_burst_both_ways_without_loss(address):
    chunks = [os.urandom(MAX_PAYLOAD) for _ in range(8)]
    with ExitStack() as stack:
        hub = stack.enter_context(Client(address, "up/+"))
        devices = [stack.enter_context(Client(address, f"down/{number}")) for number in range(30)]
        for number, device in enumerate(devices):
            for chunk in chunks:
                device.publish(f"up/{number}", chunk)
                hub.publish(f"down/{number}", chunk)
        uploads = [hub.next() for _ in range(30 * 8)]
        for number, device in enumerate(devices):
            assert [event.payload for event in uploads if event.topic == f"up/{number}"] == chunks
            assert [device.next().payload for _ in chunks] == chunks


def test_messages_sent_just_before_leaving_arrive_even_if_the_broker_then_stops():
    with ExitStack() as stack:
        with embedded_broker(HOST, 0) as address:
            receiver = stack.enter_context(Client(address))
            senders = [Client(address, "other") for _ in range(10)]
            for sender in senders:
                for number in range(50):
                    sender.publish("f/a", bytes([number]))
            for sender in senders:
                sender.close()
        assert sorted(receiver.next().payload[0] for _ in range(500)) == sorted(list(range(50)) * 10)


def test_only_the_given_host_is_bound_and_the_port_is_free_afterwards():
    with embedded_broker(HOST, 0) as address, Client(address):
        listening = [each.laddr for each in broker_process().net_connections() if each.status == psutil.CONN_LISTEN]
        assert listening == [(HOST, address.port)]
    assert is_free(address.port)


def test_a_busy_or_impossible_port_suggests_the_options(address):
    for port, cause in (address.port, "already in use"), (70000, "no such port"):
        with pytest.raises(BrokerError, match=f"{port}: .*{cause}; .*--listen.*--broker"), embedded_broker(HOST, port):
            pass


@pytest.mark.parametrize("fork", ["pass", "os.fork()"])
def test_the_broker_dies_with_a_killed_parent(fork, tmp_path):
    (tmp_path / "asyncio.py").write_text("raise SystemExit('a file in the working directory was imported')")
    code = (
        "import os, sys; from fedge_coordinator.brokers.broker import embedded_broker\n"
        f"with embedded_broker('{HOST}', 0) as address:\n"
        f"    {fork}; os.write(1, b'%d\\n' % address.port); sys.stdin.read(); os._exit(0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-I", "-c", code], cwd=tmp_path, **pipes) as parent:
        port = int(parent.stdout.readline())
        Client(f"{HOST}:{port}").close()
        parent.kill()
        wait_until(lambda: is_free(port))


def test_rubbish_and_vanishing_clients_disturb_nobody(address):
    with Client(address) as client:
        for rubbish in b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 99, CONNECT[:9], CONNECT + b"\x30\x7f\x00":
            with raw_client(address) as sock:
                sock.sendall(rubbish)
                sock.shutdown(socket.SHUT_WR)
                wait_for_hang_up(sock)
        client.publish("f/a", b"still here")
        assert client.next() == Received("f/a", b"still here")


def test_an_oversize_packet_is_refused_at_its_header(address):
    with raw_client(address) as sock:
        sock.sendall(CONNECT + b"\x30\xff\xff\xff\x7f\x00\x01a")
        wait_for_hang_up(sock)


def test_nothing_is_retained_or_awaits_acknowledgement(address):
    publish.single("a", b"stale", qos=1, retain=True, hostname=HOST, port=address.port)
    with raw_client(address) as sock:
        assert subscribe_to_all(sock) == 0
        publish.single("a", b"fresh", qos=1, hostname=HOST, port=address.port)
        assert sock.recv(99) == b"\x30\x08\x00\x01afresh"


def test_a_stalled_client_costs_a_bounded_amount_and_delays_nobody(address):
    with Client(address) as client, raw_client(address) as stalled:
        subscribe_to_all(stalled)
        before = broker_process().memory_info().rss
        for _ in range(4 * BACKLOG_BYTES // MAX_PAYLOAD):
            client.publish("f/a", bytes(MAX_PAYLOAD))
            client.next()
        assert broker_process().memory_info().rss - before < 2 * BACKLOG_BYTES


def test_a_silent_client_is_disconnected(monkeypatch):
    code = "import sys, fedge_coordinator.brokers.broker as b; b.SILENCE = 0.2; b._main(*map(int, sys.argv[1:3]))"
    monkeypatch.setattr("fedge_coordinator.brokers.broker._CHILD", code)
    with embedded_broker(HOST, 0) as address, raw_client(address) as sock:
        sock.sendall(CONNECT)
        wait_for_hang_up(sock)


def test_a_client_past_the_most_is_turned_away(monkeypatch):
    code = "import sys, fedge_coordinator.brokers.broker as b; b.MAX_CLIENTS = 1; b._main(*map(int, sys.argv[1:3]))"
    monkeypatch.setattr("fedge_coordinator.brokers.broker._CHILD", code)
    with embedded_broker(HOST, 0) as address, Client(address) as client, raw_client(address) as sock:
        wait_for_hang_up(sock)
        client.publish("f/a", b"still here")
        assert client.next() == Received("f/a", b"still here")
