"""What `deploy`, `rollback` and `status` say."""

import json

import pytest
from click.testing import CliRunner

from fedge import FedgeError, Fleet, display, rollouts, waiting
from fedge.main import app
from fedge_coordinator.store import Store
from fedge_core.release import Bounds
from rollouts import Boards, put_out, release_of, threshold, write_table
from sites import TOP


def command(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["deploy", "rollback"])
def test_nothing_is_done_without_a_coordinator_or_real_boards(tmp_path, name):
    Fleet(tmp_path / "real").enroll("a")
    with Store(tmp_path / "simulated", create=True) as store:
        store.set("simulated", True)
    for folder, said in ("real", "no coordinator is running"), ("simulated", "holds a simulation"), ("no", "no fleet"):
        with pytest.raises(FedgeError, match=said):
            command(name, "--dir", tmp_path / folder)
    assert Fleet(tmp_path / "real").status().rollout is None


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--canary=pump", 'no device "pump"; did you mean "pump1"'),
        ("--canary=pump1", "it has not joined"),
        ("--tolerance=nan", "--tolerance must be a number"),
        ("--slowdown=0.5", "--slowdown must be a number from 1"),
        ("--run=4", "there is no run 4"),
    ],
)
def test_a_mistake_is_named_before_anything_is_exported(tmp_path, option, said):
    Fleet(tmp_path).enroll("pump1")
    with pytest.raises(FedgeError, match=said):
        command("deploy", "--dir", tmp_path, "--detach", option)


def test_a_wait_ends_when_the_coordinator_stays_away_and_the_decision_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "RESTART", 0.1)
    with Store(tmp_path, create=True) as store:
        state = put_out(store, release_of(threshold(0)), (), Bounds())
        with pytest.raises(FedgeError, match="goes on when it is started again"):
            rollouts._followed(store, state, True, None)
    said = command("status", "--dir", tmp_path).stdout
    assert "release 1 waits for its canaries to be chosen; it goes on when a coordinator runs" in said
    ended = command("rollback", "--dir", tmp_path, "--detach", "--json")
    assert (ended.exit_code, json.loads(ended.stdout)["state"]) == (0, "stopped")


def test_status_and_the_exit_status_show_a_board_that_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    write_table(tmp_path / "data/a"), write_table(tmp_path / "data/b", border=0.5)
    with Boards(tmp_path, tmp_path / "data", {"a": "a", "b": "b"}) as boards:
        boards.deploy(threshold(0.5), ["b"])
        found = boards.deploy(threshold(0), ["a"])
        said = "\n".join(display.details(boards.fleet().status()))
        monkeypatch.setattr(Fleet, "deploy", lambda *_, **__: found)
        assert command("deploy", "--dir", tmp_path / TOP).exit_code == 3
    assert "rollout     release 2 is on 1 of 2 boards; 1 refused\n" in said
    assert "boards      1 on release 1, 1 on release 2\n" in said
    assert "b: refused release 2: accuracy" in said
