"""Many devices at once: what is kept waiting, and what is bounded."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from nacl.public import PrivateKey
from nacl.signing import SigningKey

import toys
from fedge import Fleet
from fedge_agent.machine import Agent
from fedge_agent.state import Identity, Progress
from fedge_coordinator import inbox, spool
from fedge_coordinator.service import Service
from fedge_coordinator.store import Store
from fedge_core.channel import Channel
from fedge_core.envelope import CoordinatorEnvelope, DeviceEnvelope, Kind, header
from fedge_core.errors import PeerError
from fedge_core.link import Received
from fedge_core.messages import Poll
from fedge_core.tokens import Token

SIGNER, KEY = SigningKey.generate(), PrivateKey.generate()


def drained(box, wants=True):
    return list(iter(lambda: box.take(0, wants=wants), None))


def test_requests_give_way_and_only_a_devices_latest_is_kept():
    box = inbox.Inbox()
    kinds = Kind.JOIN, Kind.WANT, Kind.SEALED
    joins, wants, sealed = ([Received(n, header(kind) + bytes([i])) for i, n in enumerate("aba")] for kind in kinds)
    for frame in *joins, *wants, *sealed:
        box.put(frame)
    assert drained(box, wants=False) == [*sealed, joins[2], joins[1]]
    assert drained(box) == [wants[2], wants[1]]


def test_a_flood_fills_only_its_own_lane_which_then_has_room_again(monkeypatch):
    monkeypatch.setattr(inbox, "LANE_BYTES", 100_000)
    box, result = inbox.Inbox(), Received("a", header(Kind.SEALED))
    for _ in range(2):
        for number in range(1000):
            box.put(Received(str(number), header(Kind.JOIN) + bytes(10_000)))
        box.put(result)
        first, *joins = drained(box)
        assert (first, len(joins)) == (result, 10)


def test_a_batchs_tokens_are_spent_in_one_write_before_any_welcome(tmp_path):
    tokens, statements, spent = Fleet(tmp_path).enroll_many(dict.fromkeys("abc")), [], []
    with Store(tmp_path) as store, Store(tmp_path) as other:
        service = Service(store, lambda name, _: spent.append(other.devices()[name].key is not None))
        store._db.set_trace_callback(statements.append)
        with service.batch(0):
            for name, token in tokens.items():
                identity = Identity(token=Token.parse(token), key=secrets.token_bytes(32), broker="", data="")
                service.receive(name, Agent(identity, Progress()).connected(0)[0].frame, 0)
    assert (spent, statements.count("BEGIN IMMEDIATE")) == ([True] * 3, 1)


def offered(intake, data):
    """A device's channel, the coordinator's, and the chunks that the latter first asks for."""
    device = Channel(DeviceEnvelope(bytes(KEY), "pump", bytes(SIGNER.verify_key)))
    coordinator = Channel(CoordinatorEnvelope(SIGNER, "pump", bytes(KEY.public_key)), intake)
    [want] = coordinator.receive(device.frame(Poll(), [data]), 0, 1 << 30).replies
    return device, coordinator, device.receive(want, 0, 0).replies


def finished(device, coordinator, chunks):
    for chunk in chunks:
        if (arrival := coordinator.receive(chunk, 1, 1 << 30)).message:
            return arrival.attached[0]
        chunks += [chunk for want in arrival.replies for chunk in device.receive(want, 1, 0).replies]
    return None


def test_uploads_that_do_not_fit_in_memory_go_through_files_and_none_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY", 250_000)
    monkeypatch.setattr(spool, "IN_FLIGHT", 12)
    intake = spool.Spool(tmp_path / "uploads")
    for _ in range(2):  # the second time, all has been given back
        contents = [secrets.token_bytes(100_000) for _ in range(5)]
        uploads = [offered(intake, data) for data in contents]
        assert [len(chunks) for _, _, chunks in uploads] == [8, 6, 4, 3, 2]
        for _, coordinator, chunks in uploads:
            coordinator.receive(chunks.pop(0), 0, 1 << 30)
        assert len([*(tmp_path / "uploads").iterdir()]) == 3
        uploads.pop()[1].drop_transfers()
        assert [finished(*upload) for upload in uploads] == contents[:4]
        assert not [*(tmp_path / "uploads").iterdir()]


def test_a_disk_that_takes_no_upload_is_named_and_the_upload_goes_on_later(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY", 0)
    device, coordinator, chunks = offered(spool.Spool(tmp_path / "uploads"), data := secrets.token_bytes(100_000))
    (tmp_path / "uploads").touch()
    with pytest.raises(PeerError, match="cannot keep uploads in"):
        finished(device, coordinator, chunks)
    (tmp_path / "uploads").unlink()
    assert finished(device, coordinator, device.receive(coordinator.tick(100)[0], 100, 0).replies) == data


def test_a_swarm_through_mosquitto_loses_no_update_though_the_coordinator_is_killed(tmp_path, waves, mosquitto_program):
    (tmp_path / "job.toml").write_text(toys.JOB)
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "scale.py", "--data", waves]
    sizes = "--devices=1100", "--cohort=200", "--rounds=3", "--kill=2"  # more descriptors than `select` takes
    job = "--job=job.toml", "--set=export.calibrate=true"
    subprocess.run([*command, *job, *sizes, "--out=out.json"], cwd=tmp_path, check=True)
    account = json.loads((tmp_path / "out.json").read_text())["rows"][-1]
    assert (account["updates_sent"], account["counted"], account["lost"]) == (600, 600, 0)
    assert account["error_of_the_sum"] < account["one_lost_update_would_make"] / 10
