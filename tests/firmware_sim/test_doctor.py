"""`fedge doctor`, on this machine and on boards with something wrong."""

import json
import os
import sys

import pytest

import sysfs
import toys
from brokers import Mosquitto, free_port
from fedge import Fleet
from fedge_agent.access import Account
from fedge_agent.service import settled_identity
from fedge_agent.settings import Settings, remember
from fedge_agent.state import StateFolder
from fedge_core import link
from fedge_core.tokens import Token, topic
from fedge_sim import doctor, reach, references
from fedge_sim.boards import BOARDS, load_profile


def agent_folder(tmp_path, broker, **settings):
    token, data = Fleet(tmp_path / "fleet").enroll("pump", broker=broker), references.write_samples(tmp_path)
    settled_identity(StateFolder(tmp_path / "state"), Token.parse(token), str(data), None)
    remember(tmp_path / "state", Settings(**settings))
    return tmp_path / "state"


def test_the_doctor_measures_this_machine_for_the_simulator(fedge, tmp_path, waves, mosquitto_program):
    with Mosquitto(mosquitto_program) as broker:
        before = set(agent_folder(tmp_path, broker.url, memory_mib=300).iterdir())
        found = json.loads(fedge.ok("doctor", "--dir=state", "--json"))
    assert {"system", "engine", "worker", "speed", "data", "broker"} <= {
        each["subject"] for each in found["findings"] if each["level"] == "ok"
    }
    assert set((tmp_path / "state").iterdir()) == before
    profile = load_profile(tmp_path / "board.toml")
    assert (profile.measured, profile.memory, profile.gflops) == (True, 300, found["profile"]["gflops"])
    assert 1 < profile.gflops < 1000

    def seconds(slowdown):
        job = toys.job(training={"rounds": 1}, simulation={"board": str(tmp_path / "board.toml"), "slowdown": slowdown})
        return Fleet(tmp_path / "simulated").simulate(job, waves).seconds

    assert seconds(1000) > seconds(1) + profile.task_ms


def test_the_doctor_names_all_that_is_wrong_with_a_board(tmp_path, monkeypatch):
    rates = {name: getattr(BOARDS["pi-4"], name) for name in BOARDS["pi-4"].__struct_fields__[5:]}
    monkeypatch.setattr(doctor, "measure", lambda *_: doctor.Reading(rates | {"task_ms": 900}, 0.5))
    monkeypatch.setattr(reach, "BROKER_PATIENCE", 0.1)
    folder = agent_folder(tmp_path, f"127.0.0.1:{free_port()}", max_temperature=80, memory_mib=400)
    (tmp_path / "data.npz").unlink()
    files = (
        sysfs.PI_4 | {sysfs.THROTTLED: "50005", sysfs.TEMPERATURE: 83000} | sysfs.clock("powersave", 600, 1800, 1800)
    )
    files |= {"proc/meminfo": "MemAvailable:     204800 kB", "proc/self/mounts": "tmpfs / tmpfs rw 0 0"}
    findings = doctor.examine(folder, sysfs.board(tmp_path / "root", files), repr).findings
    said = "\n".join(f"{each.level} {each.subject}: {each.text}" for each in findings)
    for words in (
        "ok board: Raspberry Pi 4",
        "warning memory: 200 MiB are free",
        "is in memory; if that is cleared",
        "warning disk: it is very slow",
        "warning load: other programs had the processor for 50%",
        "warning temperature: 83 C",
        "warning power: the voltage has dropped",
        "held to 33% of their clock rate",
        "an agent would rest now: it is cooling down",
        "fault data: there is no file or folder",
        "fault broker: cannot reach the broker",
    ):
        assert words in said


def test_a_board_that_is_out_of_memory_is_not_measured(tmp_path):
    found = doctor.examine(tmp_path, sysfs.board(tmp_path / "root", {"proc/meminfo": "MemAvailable: 51200 kB"}), repr)
    assert found.profile is None
    assert [each.subject for each in found.findings if each.level == "fault"] == ["memory", "device"]


def test_an_engine_that_cannot_start_is_a_fault(fedge, tmp_path):
    agent_folder(tmp_path, f"127.0.0.1:{free_port()}", engine="torch", model="absent.py", daily_bytes=10**5)
    (tmp_path / "state/traffic.json").write_text('{"day": "2999-01-01", "spent": 100000}')
    done = fedge.run("doctor", "--dir=state")
    assert (done.returncode, "there is no model file absent.py" in done.stdout) == (1, True)
    assert "broker" not in done.stdout  # since it has no bytes left to try that with
    assert not (tmp_path / "board.toml").exists()


@pytest.mark.parametrize(
    ("option", "words"),
    [("-o job.toml", "is not from `fedge doctor`"), ("-o a/b.toml", "no folder a"), ("--dir b", "no folder b")],
)
def test_a_mistake_costs_no_file(fedge, tmp_path, option, words):
    done = fedge.run("doctor", *option.split())
    assert (done.returncode, words in done.stderr.splitlines()[-1]) == (1, True)
    left = {path.name: path.read_text() for path in tmp_path.iterdir() if path.stem != "process0"}  # its output
    assert left == {"job.toml": toys.JOB}


def test_a_32_bit_system_and_two_runtimes_are_found(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.20.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    found = doctor.examine(None, sysfs.board(tmp_path / "root", {}), repr)
    assert [each.subject for each in found.findings if each.level == "fault"] == ["system"]
    assert any("overwrite each other" in each.text for each in found.findings)


def test_a_full_disk_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "LEAST_DISK", 1 << 60)
    monkeypatch.setattr(doctor, "LOW_DISK", 1 << 60)
    found = doctor.examine(None, sysfs.board(tmp_path / "root", {}), repr)
    assert [each.subject for each in found.findings if each.level == "fault"] == ["disk"]


def test_a_port_is_judged_for_the_agents_account():
    if os.geteuid():
        pytest.skip("needs root, to stand in for another account")
    outer, inner = os.openpty()
    port, stranger, member = os.ttyname(inner), Account("pi", 4321, 4321), Account("pi", 4321, 4321, (4567,))
    os.fchown(inner, 0, 4567)
    os.fchmod(inner, 0o660)
    denied = reach.data(f"serial://{port}", stranger)
    assert (denied.level, "usermod -aG 4567 pi" in denied.text) == ("fault", True)
    assert reach.data(f"serial://{port}", member).level == "ok"
    os.fchmod(inner, 0o640)
    assert "udev rule" in reach.data(f"serial://{port}", member).text
    os.close(outer)
    os.close(inner)
    assert "not plugged in" in reach.data(f"serial://{port}0000", member).text


def test_a_broker_that_drops_a_devices_messages_silently_is_a_fault(tmp_path, mosquitto_program, monkeypatch):
    monkeypatch.setattr(link, "ROUND_TRIP", 1.0)
    mute, heard = (Token.parse(Fleet(tmp_path / "fleet").enroll(name)) for name in ("mute", "heard"))
    (tmp_path / "acl").write_text(f"topic read #\ntopic write fedge/{topic(heard.coordinator, 'up', 'heard')}\n")
    with Mosquitto(mosquitto_program, f"acl_file {tmp_path / 'acl'}") as broker:
        assert "did not deliver a test message" in reach.broker(None, broker.url, mute).text
        monkeypatch.undo()
        assert reach.broker(None, broker.url, heard).level == "ok"
