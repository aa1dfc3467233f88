import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import toys
from fedge import FedgeError, Fleet
from fedge_coordinator.store import Store
from fedge_core.tokens import Token


def test_the_fleets_key_is_for_its_owner_alone_and_no_token_is_stored(tmp_path):
    token = Token.parse(Fleet(tmp_path).enroll("pump"))
    assert (tmp_path / "fleet.db").stat().st_mode & 0o777 == 0o600
    assert not any(token.secret in path.read_bytes() for path in tmp_path.iterdir())


def test_enrolments_that_race_on_a_new_folder_share_one_key(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        tokens = list(pool.map(Fleet(tmp_path / "new").enroll, "abcdefgh"))
    assert len({Token.parse(token).coordinator for token in tokens}) == 1
    assert len(Fleet(tmp_path / "new").status().devices) == 8


def test_a_store_from_a_newer_release_is_refused_untouched(tmp_path):
    Fleet(tmp_path).enroll("pump")
    with closing(sqlite3.connect(tmp_path / "fleet.db")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "fleet.db").read_bytes()
    with pytest.raises(FedgeError, match="format 99, from a newer release; upgrade"):
        Fleet(tmp_path).enroll("fan")
    assert (tmp_path / "fleet.db").read_bytes() == before


def test_a_checkpoint_that_fails_half_way_changes_nothing(tmp_path):
    Fleet(tmp_path).submit(toys.job())
    with Store(tmp_path) as store:
        state, blobs = store.run().state, store.blobs(1)
        state.round = 3
        with pytest.raises(sqlite3.Error):
            store.save_run(state, {"model": b"half", "memory": object()})
        assert (store.run().state.round, store.blobs(1)) == (0, blobs)


def test_a_folder_has_one_coordinator(tmp_path):
    with Store(tmp_path, create=True) as store, store.claim(), pytest.raises(FedgeError, match="already running"):
        Fleet(tmp_path).coordinate(listen="127.0.0.1:0")


def test_real_and_simulated_devices_do_not_share_a_folder(tmp_path, waves):
    Fleet(tmp_path).enroll("d0")
    with pytest.raises(FedgeError, match="holds a real fleet"):
        Fleet(tmp_path).simulate(toys.job(), waves)


def test_the_same_job_is_the_same_run_unless_asked_again(tmp_path):
    fleet = Fleet(tmp_path)
    numbers = [fleet.submit(toys.job()), fleet.submit(toys.job()), fleet.submit(toys.job(seed=1))]
    assert [*numbers, fleet.submit(toys.job(), again=True)] == [1, 1, 2, 3]
    assert (fleet.stop(), fleet.stop()) == (1, 2)
    assert [(run.state, run.stopped) for run in fleet.runs()] == [
        ("failed", True),
        ("failed", True),
        ("waiting", False),
    ]


@pytest.mark.parametrize("name", ["", " pump", "a\nb", "\x1b[2J", "x" * 65])
def test_a_name_that_cannot_be_shown_is_refused(tmp_path, name):
    with pytest.raises(FedgeError, match="cannot name a device"):
        Fleet(tmp_path).enroll(name)
