"""Mixed and flaky fleets on the virtual clock."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

import toys
from fedge import Fleet
from fedge_coordinator.scheduling.pacing import MAX_LAG
from fedge_coordinator.store import Store
from fedge_sim.boards import BOARDS, save_profile

DEVICES = [f"d{number}" for number in range(4)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Only d0 has seen the class "fast"."""
    folder = tmp_path_factory.mktemp("data")
    for seed, name in enumerate([*DEVICES, "unseen"]):
        toys.write_waves(folder / name, seed, 600, toys.CLASSES if name in ("d0", "unseen") else toys.CLASSES[:2])
    return folder


@pytest.fixture
def one_may_be_late(monkeypatch):
    """As in a fleet of ten."""
    monkeypatch.setattr("fedge_coordinator.scheduling.pacing.LATE_SHARE", 1 / len(DEVICES))


def run(folder, data, simulation, watcher=None, **training):
    job = toys.job(training={"schedule": "paced", "rounds": 20, "lr": 0.2} | training, simulation=simulation)
    status = toys.run(folder, data, job, watcher=watcher)
    assert status.state == "done"
    return status, [entry for entry in Fleet(folder).history() if entry.kind == "train"]


def slow(times, **traits):
    return {"slowdown": 20, "groups": [{"names": ["d0"], "slowdown": 20 * times}], **traits}


def test_paced_gives_each_device_the_steps_that_fit(tmp_path, data):
    save_profile(replace(BOARDS["pi-4"], gflops=0.001), tmp_path / "steps_dominate.toml")
    simulation = slow(1.2, board=str(tmp_path / "steps_dominate.toml"))  # and half as much data again
    sync, _ = run(tmp_path / "sync", data, simulation, schedule="sync", rounds=10)
    paced, rounds = run(tmp_path / "paced", data, simulation, rounds=10)
    assert paced.seconds < 0.75 * sync.seconds
    assert [(list(entry.work), entry.late) for entry in rounds[-3:]] == [(["d0"], {})] * 3
    assert rounds[-1].work["d0"] < 0.7
    first, second, *_ = paced.devices
    assert first.step_seconds == pytest.approx(1.2 * second.step_seconds, rel=0.1)


def test_rounds_wait_for_the_slow_devices_if_they_are_much_of_the_fleet(tmp_path, data):
    status, rounds = run(tmp_path, data, slow(20), rounds=30)
    assert [(len(entry.counted), entry.late) for entry in rounds[-15:]] == [(len(DEVICES), {})] * 15
    assert status.holdout["accuracy"] > 0.85


def test_a_very_slow_devices_updates_are_folded_in_late_and_its_class_is_learnt(tmp_path, data, one_may_be_late):
    status, rounds = run(tmp_path, data, slow(20), rounds=50)
    first, *others = [entry.late["d0"] for entry in rounds if "d0" in entry.late]
    assert (first < 10, len(others) > 3, max(others) <= MAX_LAG) == (True, True, True)
    assert not any(entry.left_out for entry in rounds)
    assert status.holdout["accuracy"] > 0.85  # two thirds without its class


def test_a_device_that_is_always_late_is_owed_its_discounts(tmp_path, data, one_may_be_late):
    _, rounds = run(tmp_path, data, slow(3))
    with Store(tmp_path) as store:
        member = store.run().state.members["d0"]
    lags = [entry.late.get("d0", 0) for entry in rounds if "d0" in entry.counted]
    assert member.credit == pytest.approx(sum((1 + lag) ** -0.5 for lag in lags))
    assert member.credit < 0.8 * member.updates


def test_async_moves_the_model_whenever_its_buffer_is_full(tmp_path, data):
    status, rounds = run(tmp_path, data, slow(4), schedule="async", buffer=2, rounds=40)
    assert {len(entry.counted) for entry in rounds[:-1]} == {2}
    assert max(entry.late.get("d0", 0) for entry in rounds) > 3
    assert status.holdout["accuracy"] > 0.85


def test_a_slow_link_is_measured_and_its_device_still_takes_part(tmp_path, data):
    simulation = {"links": {"thin": {"down_kbit": 16, "up_kbit": 16}}, "groups": [{"names": ["d0"], "link": "thin"}]}
    status, _ = run(tmp_path, data, simulation, rounds=30)
    assert status.devices[0].link_bytes_per_second == pytest.approx(2000, rel=0.2)
    assert status.devices[0].updates >= 3


def test_patches_sent_ahead_save_time_on_slow_links_and_change_nothing(tmp_path, data, monkeypatch):
    simulation = {"links": {"thin": {"down_kbit": 20, "up_kbit": 200}}, "link": "thin"}
    ahead, _ = run(tmp_path / "ahead", data, simulation, schedule="sync", devices_per_round=1, rounds=30)
    monkeypatch.setattr("fedge_coordinator.scheduling.planner.WORTHWHILE", 1e9)
    plain, _ = run(tmp_path / "plain", data, simulation, schedule="sync", devices_per_round=1, rounds=30)
    assert ahead.model_sha256 == plain.model_sha256
    assert ahead.seconds < 0.8 * plain.seconds
    assert ahead.bytes_down < 1.15 * plain.bytes_down


@pytest.mark.parametrize("schedule", ["paced", "async"])
def test_devices_that_drop_out_hold_up_no_round_for_long_and_come_back(tmp_path, data, schedule):
    status, rounds = run(
        tmp_path, data, {"slowdown": 20, "dropout": 0.3, "dropout_seconds": 20}, schedule=schedule, rounds=25
    )
    assert any(entry.left_out for entry in rounds)
    assert max(after.seconds - before.seconds for before, after in pairwise(rounds[3:])) < 60
    assert min(device.updates for device in status.devices if not device.holdout) >= 3


@pytest.mark.parametrize("schedule", ["paced", "async"])
def test_a_run_with_updates_in_flight_survives_restarts_and_counts_none_twice(
    tmp_path, data, schedule, one_may_be_late
):
    class Crash(Exception):
        pass

    def watcher(state, entries):
        if entries and state.round in (3, 7, 12):
            raise Crash

    for _ in range(3):
        with pytest.raises(Crash):
            run(tmp_path, data, slow(10), watcher, schedule=schedule)
    status, rounds = run(tmp_path, data, slow(10), schedule=schedule)
    assert [entry.round for entry in rounds] == list(range(1, 21))
    tasks = [(name, entry.round - entry.late.get(name, 0)) for entry in rounds for name in entry.counted]
    assert len(set(tasks)) == len(tasks) == sum(device.updates for device in status.devices)
