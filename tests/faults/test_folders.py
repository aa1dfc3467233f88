"""Folders that are not a command's to use: another process has them, or they are from a newer release."""

import json
import socket
import sqlite3
from contextlib import closing

from fedge import Fleet
from fedge_coordinator import backup
from processes import eventually


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_whoever_comes_second_to_a_folder_is_refused_and_told_who_is_there(real, waves, tmp_path):
    url = real.broker.url
    token = real.fleet.enroll("plant", broker=url)
    real.fleet.backup(tmp_path / "backup")
    simulate = "simulate", "job.toml", "--data", waves, "--processes=1", "--set=training.rounds=1000000"
    first = {
        "fleet": ("a coordinator", real.fork("coordinator", "--dir=fleet", "--broker", url)),
        "site": ("a gateway", real.fork("gateway", "--dir=site", "--join", token, "--broker", url)),
        "d0": ("an agent", real.fork(*real.agent_command("d0"))),
        "simulated": ("a simulation", real.fork(*simulate, "--dir=simulated")),
    }
    second = [
        ("coordinator", "job.toml", "--broker", url),
        simulate,
        ("restore", "backup", "--force"),
        ("gateway", "--join", token, "--broker", url),
    ]
    for folder, (role, process) in first.items():
        eventually((tmp_path / folder / "tenant.txt").exists)
        for lock in (tmp_path / folder).glob("*.lock"):  # as one does who takes them for stale
            lock.unlink()
        for command in {"fleet": second, "d0": [("agent",)]}.get(folder, second[:1]):
            assert real.finish(*command, "--dir", folder, status=1).startswith(
                f"error: {role} (process {process.pid} on {socket.gethostname()}) is already running on {folder}; "
            )
        assert process.poll() is None
        process.kill()
        process.wait()
    assert real.fleet.status().run is None
    after = real.fork("coordinator", "--dir=fleet", "--broker", url)
    eventually(lambda: "uses the broker" in after.output())


def test_what_a_newer_release_has_written_is_left_as_it_is_and_the_side_to_upgrade_is_named(
    real, waves, tmp_path, monkeypatch
):
    token, url = real.fleet.enroll("d0"), real.broker.url
    real.fleet.backup(tmp_path / "old")
    with monkeypatch.context() as newer:
        newer.setattr(backup, "FORMAT", 2)
        real.fleet.backup(tmp_path / "new")
    with closing(sqlite3.connect(real.fleet.dir / "fleet.db")) as database:
        database.execute("PRAGMA user_version = 2")
    for folder in "board", "site/upstream":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "identity.json").write_text(json.dumps({"format": 2, "key": {"of": "a new kind"}}))
    (tmp_path / "board/settings.json").write_text(json.dumps({"a new limit": 1}))
    Fleet(tmp_path / "other").enroll("d0")
    before = [contents(tmp_path / folder) for folder in ("fleet", "board", "site", "other")]

    for *command, where in [
        ("coordinator", "job.toml", "--dir=fleet", "--broker", url, "machine"),
        ("simulate", "job.toml", "--dir=fleet", "--data", waves, "--processes=1", "machine"),
        ("gateway", "--dir=fleet", "--join", token, "machine"),
        ("status", "--dir=fleet", "machine"),
        ("backup", "--dir=fleet", "-o", "copy", "machine"),
        ("restore", "old", "--dir=fleet", "--force", "machine"),
        ("restore", "new", "--dir=other", "--force", "machine"),
        ("agent", "--dir=board", "board"),
        ("agent", "--dir=board", "--join", token, "--data", waves / "d0", "--threads=2", "board"),
        ("gateway", "--dir=site", "board"),
        ("gateway", "--dir=site", "--join", token, "board"),
    ]:
        said = real.finish(*command, status=1)
        assert said.endswith(f"is in format 2, from a newer release; upgrade fedge on this {where}\n"), command
        assert [contents(tmp_path / folder) for folder in ("fleet", "board", "site", "other")] == before, command
