"""Oversize messages and floods, at a real coordinator, gateway, embedded broker and agents, all on loopback."""

import re
import secrets
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, cycle, islice
from types import SimpleNamespace

import psutil
import pytest
from msgspec import msgpack
from msgspec.structs import replace

import toys
from brokers import HOST, WAIT, Client, free_port
from faults.harness import as_options
from faults.impostor import bomb, disk_bytes, measured
from fedge import Fleet
from fedge_agent.machine import Agent, Send, Start
from fedge_agent.service import Events
from fedge_agent.state import Identity, Progress
from fedge_agent.work import Done
from fedge_coordinator.brokers import broker
from fedge_coordinator.inbox import Inbox
from fedge_core.codec import Packet
from fedge_core.envelope import DeviceEnvelope, Kind, encrypt, header
from fedge_core.link import Connected, Received
from fedge_core.messages import Offer, Result
from fedge_core.plan import unpack_program
from fedge_core.tokens import Token, topic
from processes import eventually
from seeded import THOROUGH
from sites import Sites

LONGEST = 268_435_455  # bytes in an MQTT packet
PING, PONG = b"\xc0\0", b"\xd0\0"
SMALL = 32  # MiB that a flood may add to any process
FLOOD = 100_000 if THOROUGH else 10_000  # messages
SEEDS = count(1)


def head(first, size):
    digits = [size >> 7 * place & 127 for place in range(max(1, -(-size.bit_length() // 7)))]
    return bytes([first, *(digit | 128 for digit in digits[:-1]), digits[-1]])


def packet(first, content):
    return head(first, len(content)) + content


def text(name):
    return len(name.encode()).to_bytes(2, "big") + name.encode()


def message(name, payload):
    return packet(0x30, text("fedge/" + name) + payload)


@contextmanager
def connected(port):
    with socket.create_connection((HOST, port), timeout=4 * WAIT) as sock:
        sock.sendall(packet(0x10, text("MQTT") + b"\4\2\0\0" + text(secrets.token_hex(8))))
        assert sock.recv(4) == b"\x20\2\0\0"
        yield sock


def passed_on(sock):
    """Waits until the broker has read all that was sent."""
    sock.sendall(PING)
    assert sock.recv(2) == PONG


def wait_for_hang_up(sock, data):
    with suppress(ConnectionError):
        sock.sendall(data)
        while sock.recv(1 << 16):
            pass


@pytest.fixture(scope="module")
def site(real_fleet, tmp_path_factory):
    """The agent d0 and the gateway `plant` are on Mosquitto, and d1 is on the gateway's embedded broker."""
    with real_fleet(tmp_path_factory.mktemp("floods")) as real:
        port, below = free_port(), Fleet(real.folder / "plant")
        inner = below.enroll("d1", broker=f"{HOST}:{port}")
        plant, idle = (real.fleet.enroll(name, broker=real.broker.url) for name in ("plant", "idle"))
        processes = {
            "agent": real.agent("d0"),
            "gateway": real.start("gateway", "--join", plant, "--dir=plant", "--listen", f"{HOST}:{port}"),
            "d1": real.start("agent", "--join", inner, "--data", real.waves / "d1", "--dir=d1"),
            "coordinator": real.coordinator("training.rounds=1", "training.only=['d0','plant']", once=False),
        }
        real.fleet.revoke("idle")
        real.reach(1)
        eventually(lambda: real.fleet.status().state == "done")
        [embedded] = psutil.Process(processes["gateway"].pid).children()
        keys = Token.parse(idle).coordinator, Token.parse(inner).coordinator
        topics = {
            "coordinator": topic(keys[0], "up", "idle"),
            "agent": topic(keys[0], "down", "d0"),
            "gateway": topic(keys[0], "down", "plant"),
        }
        yield SimpleNamespace(real=real, port=port, keys=keys, topics=topics, processes=processes, embedded=embedded)
        assert all(process.poll() is None for process in processes.values())


def logs(site):
    return "".join(process.output() for process in site.processes.values())


def run(site, *settings):
    """A new run, which is over when what is returned says so."""
    settings = as_options(["training.rounds=2", "training.only=['d0','plant']", f"seed={next(SEEDS)}", *settings])
    assert (process := site.real.fork("submit", "job.toml", "--dir=fleet", *settings)).wait() == 0, process.output()
    return lambda: site.real.fleet.status().state in ("done", "failed")


def assert_that_all_took_part(site):
    status = site.real.fleet.status()
    updates = {device.name: device.updates for device in status.devices if device.updates}
    assert (status.state, updates) == ("done", {"d0": 2, "plant": 2})


@contextmanager
def bounded(site, what, mib=SMALL):
    """No process takes much more memory, and neither logs nor folders grow by more than a run's worth."""
    processes = site.processes | {"embedded broker": site.embedded}
    logged, stored = len(logs(site)), disk_bytes(site.real.folder)
    with ExitStack() as stack:
        used = {who: stack.enter_context(measured(process, f"{who}, {what}")) for who, process in processes.items()}
        yield
    assert {who: each.mib for who, each in used.items() if each.mib > mib} == {}
    assert len(logs(site)) - logged < 10_000
    assert disk_bytes(site.real.folder) - stored < 16 << 20


@contextmanager
def flooding(port, messages, burst=FLOOD):
    """A burst of messages as fast as the broker takes them, and then 1,000 a second, for two minutes at most."""
    over = threading.Event()

    def keep_on():
        for _ in range(1200):
            sock.sendall(b"".join(islice(messages, 100)))
            if over.wait(0.1):
                return

    with connected(port) as sock:
        for _ in range(burst // 100):
            sock.sendall(b"".join(islice(messages, 100)))
        passed_on(sock)
        (thread := threading.Thread(target=keep_on)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()


class Board:
    """A device with a proper token, whose worker is the test."""

    def __init__(self, site, name):
        token = Token.parse(site.real.fleet.enroll(name, broker=site.real.broker.url))
        self.agent = Agent(Identity(token=token, key=secrets.token_bytes(32), broker="", data=""), Progress())
        self.link = Client(site.real.broker.address, topic(token.coordinator, "down", name))
        self.topic, self.work = topic(token.coordinator, "up", name), None
        self.carry_out(self.agent.connected(time.monotonic()))

    def carry_out(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                self.link.publish(self.topic, effect.frame)
            self.work = effect.work if isinstance(effect, Start) else self.work

    def attend(self):
        while not self.link.events.empty():
            if isinstance(event := self.link.next(), Received):
                self.carry_out(self.agent.receive(event.payload, time.monotonic()))
        self.carry_out(self.agent.tick(time.monotonic()))
        return self


def test_the_longest_message_that_mqtt_has_is_held_by_nobody(site):
    with bounded(site, "256 MB message"), connected(site.real.broker.port) as sock:
        for name in site.topics.values():
            sock.sendall(head(0x30, LONGEST) + (start := text("fedge/" + name) + header(Kind.SEALED)))
            for sent in range(len(start), LONGEST, 1 << 20):
                sock.sendall(bytes(min(1 << 20, LONGEST - sent)))
        passed_on(sock)
        eventually(run(site))
    assert_that_all_took_part(site)


def joins(fleet):
    """Sound boxes with made-up secrets, and rubbish, under ever new names and under one that is enrolled."""
    frames = [DeviceEnvelope(secrets.token_bytes(32), "", fleet).seal_join(bytes(16)) for _ in range(10)]
    for number in count():
        name = "idle" if number % 7 == 0 else "é" * 20_000 if number % 1000 == 1 else str(number)
        frame = header(Kind.JOIN) + bytes(60_000) if number % 20 == 0 else frames[number % 10]
        yield message(topic(fleet, "up", "") + name, frame)


def test_a_board_joins_and_a_run_finishes_during_a_flood_of_joins(site):
    with bounded(site, f"{FLOOD} joins"), flooding(site.real.broker.port, joins(site.keys[0])):
        with (board := Board(site, "late")).link:
            eventually(lambda: board.attend().agent.joined)
        site.real.fleet.revoke("late")
        eventually(run(site))
    assert_that_all_took_part(site)
    assert "lost the broker" not in logs(site)


def test_a_run_finishes_during_a_flood_of_joins_on_a_gateways_embedded_broker(site):
    with bounded(site, f"{FLOOD // 5} joins at the gateway"), flooding(site.port, joins(site.keys[1]), FLOOD // 5):
        eventually(run(site))
    assert_that_all_took_part(site)


def test_a_run_finishes_during_a_flood_of_rubbish_at_each_process(site):
    frames = [header(kind) + bytes(size) for kind in (Kind.SEALED, Kind.WANT, Kind.CHUNK) for size in (50, 50, 60_000)]
    rubbish = cycle([message(name, frame) for frame in frames for name in site.topics.values()])
    with bounded(site, f"{FLOOD} frames of rubbish"), flooding(site.real.broker.port, rubbish):
        eventually(run(site))
    assert_that_all_took_part(site)


def test_a_device_that_floods_partial_transfers_and_sends_a_bomb_is_named_and_the_run_finishes(site):
    with (board := Board(site, "rogue")).link, bounded(site, "2,000 partial uploads and a bomb"):
        eventually(lambda: board.attend().agent.joined)
        over = run(site, "training.only=['d0','plant','rogue']", "training.min_devices=3")
        work = eventually(lambda: board.attend().work)
        for number in range(2000):
            offer = Offer(secrets.token_bytes(32), 2**40 if number % 10 == 9 else 65_000, secrets.token_bytes(32))
            chunk = encrypt(Kind.CHUNK, offer.key, bytes(8 + 2048))
            board.carry_out([Send(board.agent._channel.frame(offer)), Send(chunk)])
        wholes = [True] * len(unpack_program(work.program).plans[work.task.plan].uploads)
        uploads = msgpack.encode(Packet(wholes, memoryview(bomb(256 << 20)), memoryview(b"")))
        result = Result(work.task.serial, dict.fromkeys(("train", "validation", "all"), 100), ())
        board.carry_out(board.agent.finished(Done(work.task.serial, result, uploads, None), time.monotonic()))
        eventually(lambda: board.attend() and re.search("rogue is left out.*expands past its limit", logs(site)))
        site.real.fleet.revoke("rogue")
        eventually(over)
        eventually(run(site))
    assert_that_all_took_part(site)


def test_a_device_whose_update_is_too_long_to_fetch_is_named_and_holds_up_no_round(tmp_path, waves):
    with Sites(tmp_path, waves, {name: name for name in ("d0", "d1")}) as fleet:
        long = partial(replace, uploads=bytes(1 << 20))
        fleet.spoil = lambda work, done: long(done) if (work.device, work.task.plan) == ("d1", "train") else done
        status = fleet.run(toys.job(training={"devices_per_round": 1}, evaluation={"holdout": []}))
    assert (status.state, fleet.now < 60) == ("done", True)
    assert "where the limit is" in status.devices[1].problem


def test_frames_that_wait_for_an_agent_are_bounded_and_crowd_out_nothing_else():
    events, frame = Events(), Received("", bytes(1 << 16))
    for _ in range(2):
        for event in *[frame] * 1000, Connected():
            events.put(event)
        assert len([*iter(partial(events.get, 0), Connected())]) == 64


def test_neither_one_device_nor_strangers_keep_the_others_from_the_coordinator():
    box, sealed, join = Inbox(), header(Kind.SEALED) + bytes(1 << 16), header(Kind.JOIN) + bytes(1 << 16)
    box.enrolled = str.isalpha
    for number in range(2000):
        box.put(Received("loud", sealed))
        box.put(Received(str(number), join))
    for event in Received("quiet", sealed), Received("quiet", header(Kind.WANT)), Received("new", join):
        box.put(event)
    taken = [event.topic for event in iter(partial(box.take, 0, wants=True), None)]
    assert (taken[15], taken[31], taken[34], taken.count("loud"), len(taken)) == ("quiet", "new", "quiet", 32, 51)


def test_the_embedded_broker_hangs_up_on_what_it_would_have_to_hold(site):
    one = packet(0x82, b"\0\1" + text("a") + b"\0")
    with bounded(site, "packets that the embedded broker refuses", 8):
        for data in (
            head(0x30, LONGEST) + text("a"),
            head(0x82, LONGEST) + b"\0\1" + (text("a") + b"\0") * 1000,
            packet(0x34, text("a") + b"\0\1"),  # QoS 2
            one * (2 * broker.MAX_SUBSCRIPTIONS + 1),
        ):
            with connected(site.port) as sock:
                wait_for_hang_up(sock, data)
        with connected(site.port) as sock:
            sock.sendall(packet(0x82, b"\0\1" + b"".join(text(str(number)) + b"\0" for number in range(20))))
            assert sock.recv(99)[4:] == bytes(broker.MAX_SUBSCRIPTIONS) + b"\x80" * 4


def test_clients_that_stop_reading_share_one_bound_in_the_embedded_broker(site):
    with bounded(site, "12 stalled clients", 1.5 * broker.ALL_BACKLOGS / 2**20), ExitStack() as stack:
        for _ in range(12):
            (stalled := stack.enter_context(connected(site.port))).sendall(
                packet(0x82, b"\0\1" + text("fedge/a") + b"\0")
            )
            assert stalled.recv(5)[-1] == 0
        with connected(site.port) as sock:
            for _ in range(640):
                sock.sendall(message("a", bytes(1 << 16)))
            passed_on(sock)
        eventually(run(site))
    assert_that_all_took_part(site)
