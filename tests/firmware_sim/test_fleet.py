"""Runs on the virtual clock: what links, boards and absences do to them, and what the simulator keeps."""

import sqlite3
from contextlib import closing

import pytest

import toys
from fedge import FedgeError, Fleet
from fedge_coordinator.store import Store
from fedge_sim import absences, fleet
from fedge_sim.depot import FILE
from fedge_sim.population import kinds_of
from fedge_sim.simulation import boards_in

# Its uncompressed model travels in chunks.
WIDE = {"model": {"name": "mlp", "args": {"hidden": [400]}}, "wire": {"compression": "none"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs share it, and so their compiled graphs."""
    return tmp_path_factory.mktemp("fleet")


def rounds(folder, waves, job):
    assert Fleet(folder).simulate(job, waves, processes=1).state == "done"
    return [entry for entry in Fleet(folder).history() if entry.kind == "train"]


def line(kbit, latency_ms):
    return {"link": "own", "links": {"own": {"down_kbit": kbit, "up_kbit": kbit, "latency_ms": latency_ms}}}


def test_a_round_on_a_slow_link_takes_as_long_as_its_bytes(folder, waves):
    *_, before, last = rounds(folder, waves, toys.job(simulation=line(256, 0) | {"slowdown": 0.001}, **WIDE))
    each = (last.bytes_up + last.bytes_down - before.bytes_up - before.bytes_down) / 3
    assert each > 80_000
    assert last.seconds - before.seconds == pytest.approx(each * 1500 / 1448 / 32_000, rel=0.02)


@pytest.mark.parametrize(("sections", "crossings"), [({}, 2), (WIDE, 6)])
def test_latency_counts_for_the_task_the_answer_and_each_burst_of_chunks(folder, waves, sections, crossings):
    job = toys.job(simulation=line(10**8, 100) | {"slowdown": 0.001}, **sections)
    *_, before, last = rounds(folder, waves, job)
    assert last.seconds - before.seconds == pytest.approx(0.1 * crossings, abs=0.01)


def test_a_slower_board_holds_sync_up_in_proportion_and_does_not_change_the_model(folder, waves):
    groups = ({"groups": [{"names": ["d1"], "slowdown": times}]} for times in (10, 30))
    slow, slower = (rounds(folder, waves, toys.job(simulation=line(10**8, 0) | group)) for group in groups)
    assert slower[3].seconds - slower[2].seconds == pytest.approx(3 * (slow[3].seconds - slow[2].seconds), rel=0.01)
    assert slow[3].model == slower[3].model


def test_a_device_that_drops_out_misses_that_round_and_is_back_once_the_next_has_begun(folder, waves):
    simulation = {"partition": "iid", "devices": 12, "dropout": 0.2}
    job = toys.job(simulation=simulation, training={"rounds": 6, "deadline": 20})
    names = {f"device{number:02}" for number in range(12)}
    kind, gone, total = kinds_of({"any": "any"}, job)["any"], set(), 0
    for entry in rounds(folder, waves, job):
        asked = names - gone
        gone = {name for name in asked if absences.drops_out(kind, job.seed, name, entry.round)}
        assert (set(entry.counted), set(entry.left_out)) == (asked - gone, gone)
        total += len(gone)
    assert 6 <= total <= 20


def test_outages_cost_sync_time_and_do_not_change_its_model(folder, waves):
    steady = rounds(folder, waves, toys.job(simulation=line(64, 50), **WIDE))
    broken = rounds(folder, waves, toys.job(simulation=line(64, 50) | {"outages": 0.3, "outage_seconds": 5}, **WIDE))
    assert broken[-1].model == steady[-1].model
    assert broken[-1].seconds > 1.3 * steady[-1].seconds


def test_nothing_crosses_a_link_outside_its_devices_hours(tmp_path, waves, monkeypatch):
    job = toys.job(simulation={"hours": 23.7}, training={"min_devices": 3, "rounds": 1})
    monkeypatch.setattr(absences, "draw", lambda *key: 100 / 86400 if "d0" in key else 0.5)  # d0's day starts at 100 s
    boards, heard = boards_in(waves, job)[0], {}

    def link(name, _):
        heard.setdefault(name, virtual.now)
        return [0.01]

    with Store(tmp_path, create=True) as store:
        number = toys.submit(store, job)
        (virtual := fleet.VirtualFleet(store, boards, toys.OnnxEngine, link=link)).run(number)
    assert heard == pytest.approx({"d0": 100, "d1": 0, "d2": 0, "unseen": 0})


def test_a_run_that_would_wait_for_ever_says_so(tmp_path, waves):
    job = toys.job(training={"min_devices": 3, "deadline": 1})
    with pytest.raises(FedgeError, match="simulated minutes the run is still waiting for training devices: 2 of the 3"):
        toys.run(tmp_path, waves, job, link=lambda name, _: [] if name == "d0" else [0.01])


def test_agents_that_are_put_away_come_back_with_their_state(tmp_path, waves, monkeypatch):
    training = {"method": "scaffold", "rounds": 16, "devices_per_round": 3, "min_devices": 40}
    job = toys.job(simulation={"partition": "iid", "devices": 40, "samples": 10}, training=training)
    awake = Fleet(tmp_path / "awake").simulate(job, waves, processes=1)
    monkeypatch.setattr(fleet, "MOST_AWAKE", 1)
    made, agent = [], fleet.machine.Agent
    monkeypatch.setattr(fleet.machine, "Agent", lambda *given: made.append(given[2]) or agent(*given))
    asleep = Fleet(tmp_path / "asleep").simulate(job, waves, processes=1)
    assert sum(nap is not None for nap in made) > 40
    assert (asleep.model_sha256, asleep.bytes_down) == (awake.model_sha256, awake.bytes_down)


def test_the_devices_file_holds_each_model_once_and_nothing_that_no_device_needs(tmp_path, waves):
    rounds(tmp_path, waves, toys.job(training={"rounds": 8}))
    with closing(sqlite3.connect(tmp_path / FILE)) as file:
        # The program, the last model, and each trainer's residuals.
        assert file.execute("SELECT count(*) FROM blobs").fetchone()[0] in (2 + 3, 2 + 6)


def test_a_resumed_run_goes_on_from_its_simulated_time(tmp_path, waves):
    job, fleet = toys.job(simulation=line(8, 100)), Fleet(tmp_path / "resumed")
    whole = Fleet(tmp_path / "whole").simulate(job, waves, processes=1)
    stopped = fleet.simulate(job, waves, processes=1, watcher=lambda state, _: state.round == 2 and fleet.stop())
    resumed = fleet.simulate(job, waves, processes=1)
    assert (stopped.round, resumed.run, resumed.model_sha256) == (2, 1, whole.model_sha256)
    assert stopped.seconds < resumed.seconds == pytest.approx(whole.seconds, rel=0.15)
