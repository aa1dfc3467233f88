import os
import resource
import socket
import ssl
import tracemalloc
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from paho.mqtt import publish

from brokers import HOST, WAIT, Client, Proxy, free_port, wait_until
from fedge_core import connection
from fedge_core.connection import MAX_PAYLOAD
from fedge_core.link import Backoff, Connected, Link, Received
from linking import assert_echoes, tls

WEBSOCKETS = "protocol websockets\n"


@contextmanager
def traced_memory():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "ws", "wss"])
def test_a_burst_arrives_whole_and_in_order_though_sockets_take_it_in_parts(start, pem, scheme, monkeypatch):
    secure, plain_port = scheme in ("mqtts", "wss"), free_port()
    broker = start(WEBSOCKETS * scheme.startswith("ws") + tls(pem) * secure + f"listener {plain_port} {HOST}")
    payloads = [b"", *(os.urandom(MAX_PAYLOAD) for _ in range(6)), b"end"]
    for kind in socket.socket, ssl.SSLSocket:
        monkeypatch.setattr(kind, "send", lambda sock, data, send=kind.send: send(sock, data[:5000]))

    # The burst is read from a plain listener, because Mosquitto 2.0.11 writes to WebSockets at 40 kB/s.
    url = f"{scheme}://{HOST}:{broker.port}" + f"?ca={pem}/ca" * secure
    with Client(url) as client, Client(f"{HOST}:{plain_port}", "up") as receiver:
        for payload in payloads:
            client.publish("up", payload)
        assert [receiver.next().payload for _ in payloads] == payloads
        assert_echoes(client, [os.urandom(6000), b"end"])


def test_prefixes_keep_fleets_apart(broker):
    with Client(f"{broker.url}?prefix=a/b") as inner, Client(f"{broker.url}?prefix=a", "#") as outer:
        outer.publish("f/a", b"outside")
        assert outer.next() == Received("f/a", b"outside")
        assert_echoes(inner)
        assert outer.next() == Received("b/f/a", b"hello")


def test_twins_do_not_displace_each_other(broker):
    with Client(broker.address) as first, Client(broker.address) as second:
        assert_echoes(first)
        assert second.next() == Received("f/a", b"hello")


def test_an_unsendable_message_is_the_callers_mistake(broker):
    with Client(broker.address) as client:
        with pytest.raises(ValueError, match="65537 bytes"):
            client.publish("f/a", bytes(MAX_PAYLOAD + 1))
        with pytest.raises(ValueError, match="wildcard"):
            client.publish("f/+", b"")


def test_retained_and_oversize_messages_are_dropped(broker):
    publish.single("fedge/f/a", b"stale", qos=1, retain=True, hostname=HOST, port=broker.port)
    with Client(broker.address) as client:
        publish.single("fedge/f/a", bytes(MAX_PAYLOAD + 1), qos=1, hostname=HOST, port=broker.port)
        assert_echoes(client)


def test_a_huge_message_is_not_held_in_memory(broker):
    with Proxy(broker.port) as proxy, Client(proxy.address) as client:
        proxy.flowing.clear()
        publish.single("fedge/f/a", bytes(20 * 2**20), qos=1, hostname=HOST, port=broker.port)
        with traced_memory() as peak:
            proxy.flowing.set()
            assert_echoes(client)
            assert peak() < 2 * 2**20


def test_a_huge_message_over_websockets_is_shed_by_reconnecting(start):
    plain_port = free_port()
    with Client(f"ws://{HOST}:{start(WEBSOCKETS + f'listener {plain_port} {HOST}').port}") as client:
        publish.single("fedge/f/a", bytes(2**20), qos=1, hostname=HOST, port=plain_port)
        assert client.next() == Connected()
        assert_echoes(client)


def test_a_failing_callback_does_not_stop_the_link(broker, caplog):
    events = []

    def fail(event):
        events.append(event)
        raise RuntimeError("bug")

    with Link(broker.address, "test", "f/+", fail) as client:
        client.open(WAIT)
        client.publish("f/a", b"1")
        client.publish("f/a", b"2")
        wait_until(lambda: len(events) == 3)
    assert events == [Connected(), Received("f/a", b"1"), Received("f/a", b"2")]
    assert "RuntimeError: bug" in caplog.text


def test_closing_sends_what_is_queued(broker):
    with Client(broker.address) as receiver:
        with Client(broker.address, "other") as sender:
            for number in range(50):
                sender.publish("f/a", bytes([number]) * MAX_PAYLOAD)
        assert [receiver.next().payload[0] for _ in range(50)] == list(range(50))


def test_descriptors_over_1024_work(broker):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            stack.enter_context(Path(os.devnull).open())
        assert_echoes(stack.enter_context(Client(broker.address)))


# Bad links


def test_a_restarted_broker_is_rejoined_and_offline_messages_are_dropped(broker, caplog):
    with Client(broker.address) as client:
        broker.kill()
        wait_until(lambda: caplog.messages)
        client.publish("f/a", b"offline")
        broker.start()
        assert client.next() == Connected()
        assert_echoes(client)
    assert [message.split(" the broker")[0] for message in caplog.messages] == ["lost", "connected to"]


def test_a_closed_port_is_tried_after_a_tenth_of_the_outage_and_a_broker_that_keeps_hanging_up_ever_more_seldom():
    backoff = Backoff()
    assert [backoff.lost(0.1) for _ in range(20)][-1] == 10
    outage = 0
    while outage < 60:
        wait = backoff.failed(closed=True)
        assert wait < 0.06 + outage / 10
        outage += wait
    assert backoff.lost(3) == 0.05


def test_a_password_that_stops_working_is_reported_and_retried(guarded, monkeypatch, caplog):
    monkeypatch.setenv("FEDGE_BROKER_PASSWORD", "s3cr/t")
    with Proxy(guarded.port) as proxy, Client(f"ann@{HOST}:{proxy.port}") as client:
        monkeypatch.setenv("FEDGE_BROKER_PASSWORD", "old")
        proxy.cut()
        wait_until(lambda: proxy.connections > 3)
        monkeypatch.setenv("FEDGE_BROKER_PASSWORD", "s3cr/t")
        assert client.next() == Connected()
    assert [message.split(" the broker")[0] for message in caplog.messages] == ["lost", "cannot use", "connected to"]


def test_an_idle_link_sends_only_pings(broker, monkeypatch):
    monkeypatch.setattr(connection, "KEEPALIVE", 1)
    with Proxy(broker.port) as proxy, Client(proxy.address):
        up, down = proxy.up, proxy.down
        wait_until(lambda: proxy.down > down)
        assert {proxy.up - up, proxy.down - down} <= {2, 4}  # a ping is two bytes, and a second may have followed


def test_a_link_that_goes_silent_is_replaced(broker, monkeypatch):
    monkeypatch.setattr(connection, "KEEPALIVE", 1)
    with Proxy(broker.port) as proxy, Client(proxy.address) as client:
        proxy.flowing.clear()
        wait_until(lambda: proxy.connections == 2)
        proxy.flowing.set()
        assert client.next() == Connected()


def test_an_upload_that_outlasts_the_keepalive_is_not_interrupted(broker, monkeypatch):
    """The upload takes three keepalives, all of it in buffers that the sender cannot see into."""
    monkeypatch.setattr(connection, "KEEPALIVE", 1)
    with Proxy(broker.port, rate=5 * MAX_PAYLOAD) as proxy, Client(proxy.address) as client:
        for _ in range(15):
            client.publish("unheard", bytes(MAX_PAYLOAD))
        assert_echoes(client)
        assert proxy.connections == 1


def test_a_stalled_link_holds_a_bounded_amount(broker, monkeypatch):
    monkeypatch.setattr(connection, "OUTBOX_BYTES", 2**20)
    monkeypatch.setattr(connection, "FLUSH", 0.1)
    with Proxy(broker.port) as proxy, Client(proxy.address) as client:
        proxy.flowing.clear()
        with traced_memory() as peak:
            for _ in range(500):
                client.publish("f/a", bytes(MAX_PAYLOAD))
            assert peak() < 4 * 2**20
