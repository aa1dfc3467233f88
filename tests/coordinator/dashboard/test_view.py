import csv
import io
import sqlite3

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

import staged
from fedge import FedgeError, Fleet
from fedge_coordinator.dashboard.course import MOST_PHASES, MOST_POINTS
from fedge_coordinator.dashboard.reader import Reader
from fedge_coordinator.dashboard.view import Viewer
from fedge_coordinator.records import Score
from fedge_coordinator.store import Store
from staged import NASTY, member

USUAL = {f"usual{number}": member() for number in range(6)}


def troubles(folder):
    return {row.name: (row.trouble, *row.remarks) for row in Viewer(folder).fleet(None).devices if row.trouble}


def samples(folder):
    families = text_string_to_metric_families(Fleet(folder).metrics())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_slow_device_is_named_with_the_cause(tmp_path):
    slow = {
        "link": member(transit=5),
        "board": member(step=0.7),
        "data": member(steps=40),
        "nearly": member(transit=2.9),
    }
    times = "times as long as the median device"
    assert troubles(staged.fleet(tmp_path, USUAL | slow)) == {
        "link": ("slow", f"has a slow link, and takes 3.0 {times}"),
        "board": ("slow", f"has a slow board, and takes 4.0 {times}"),
        "data": ("slow", f"has more data, and takes 2.5 {times}"),
    }


def test_a_device_is_silent_only_if_a_coordinator_is_there_to_hear_it(tmp_path):
    staged.fleet(tmp_path, {"heard": member(), "gone": member(), "broken": member(problem="no data")})
    assert troubles(tmp_path) == {"broken": ("failed", "no data")}
    with Store(tmp_path) as store, store.claim():
        store.set_presence([("heard", True, None)])
        assert troubles(tmp_path) == {"broken": ("failed", "no data"), "gone": ("silent",)}


def test_a_score_is_placed_at_the_time_and_bytes_of_the_model_that_was_scored(tmp_path):
    staged.rounds(staged.fleet(tmp_path, USUAL), 3)
    staged.finish(tmp_path)
    run = Viewer(tmp_path).fleet(None).run
    points = [(point.round, point.seconds, point.up, point.metrics["accuracy"]) for point in run.curves.validation]
    assert points == [(0, 0, 0, 0.5), (1, 10, 100, 0.666667), (2, 20, 200, 0.75)]
    assert [(point.round, point.seconds) for point in run.curves.holdout] == [(3, 30)]
    assert run.confusion == [(0, 0, 6), (0, 1, 4), (1, 0, 1), (1, 1, 9)]


def test_a_long_run_is_thinned_and_following_it_gives_what_reading_it_afresh_does(tmp_path):
    viewer = Viewer(staged.fleet(tmp_path, USUAL))
    for count in 0, 1, 1200:
        staged.rounds(tmp_path, count)
        view = viewer.fleet(None)
        assert view == Viewer(tmp_path).fleet(None)
    first, *between, last = view.run.curves.rounds
    assert (first.round, last.round, len(view.run.timeline)) == (0, 1201, MOST_PHASES)
    assert MOST_POINTS / 2 < len(between) < MOST_POINTS


def test_rounds_that_a_restored_backup_lacks_are_forgotten(tmp_path):
    viewer = Viewer(staged.fleet(tmp_path / "fleet", USUAL))
    staged.rounds(viewer.folder, 2)
    Fleet(viewer.folder).backup(tmp_path / "backup")
    staged.rounds(viewer.folder, 3)
    viewer.fleet(None)
    Fleet(viewer.folder).restore(tmp_path / "backup", force=True)
    assert [point.round for point in viewer.fleet(None).run.curves.rounds] == [0, 1, 2]


def test_the_dashboard_cannot_write_and_neither_it_nor_a_writer_waits_for_the_other(tmp_path):
    staged.fleet(tmp_path, USUAL)
    with Reader(tmp_path) as reader:
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            reader.set("serial", 9)
        with reader.transaction(writes=False):
            assert reader.run().state.round == 0
            staged.rounds(tmp_path)
            assert reader.run().state.round == 0
    with Store(tmp_path) as store, store.transaction():
        assert Viewer(tmp_path).fleet(None).status.round == 1


def test_history_is_a_table_in_which_no_name_is_a_formula(tmp_path):
    staged.fleet(tmp_path, USUAL, holdout=("north", NASTY))
    staged.rounds(tmp_path, 3, left_out={NASTY: "went offline;=2+2"})
    staged.finish(tmp_path)
    text = Fleet(tmp_path).history_csv(tmp_path / "history.csv")
    assert (tmp_path / "history.csv").read_bytes() == b"\xef\xbb\xbf" + text.encode()
    *_, third, last = csv.DictReader(io.StringIO(text))
    expected = {"round": "3", "seconds": "30.0", "bytes_down": "600", "counted": "3", "left_out": "1"}
    expected |= {"validation_round": "2", "validation_accuracy": "0.75", "holdout_accuracy": ""}
    assert third.items() >= (expected | {"left_out_why": f"'{NASTY} (went offline;'=2+2)"}).items()
    assert [last[name] for name in ("holdout_accuracy", "worst_domain", "worst_accuracy")] == [
        "0.75",
        f"'{NASTY}",
        "0.6",
    ]


def test_metrics_parse_and_keep_a_name_as_it_is(tmp_path):
    staged.rounds(staged.fleet(tmp_path, USUAL | {"far": member(transit=9)}, name=NASTY), 3, {"usual0": "away"})
    staged.finish(tmp_path)
    staged.deploy(tmp_path, {"usual0": 1, "usual1": 2, "usual2": 2})
    expected = {
        ("fedge_run", NASTY): 1,
        ("fedge_run_state", "done"): 1,
        ("fedge_run_state", "running"): 0,
        ("fedge_run_rounds_total",): 3,
        ("fedge_run_bytes_total", "up"): 300,
        ("fedge_last_round_seconds",): 10,
        ("fedge_last_round_devices", "left_out"): 1,
        ("fedge_score", "accuracy", "holdout"): 0.75,
        ("fedge_score", "accuracy", "worst_domain"): 0.6,
        ("fedge_devices", "offline"): 7,
        ("fedge_devices_in_trouble", "slow"): 1,
        ("fedge_release_boards", "2"): 2,
    }
    assert samples(tmp_path).items() >= expected.items()


def test_the_number_of_series_does_not_grow_with_the_fleet(tmp_path):
    def series(size):
        folder = staged.fleet(tmp_path / str(size), {f"d{at}": member(problem=f"fault {at}") for at in range(size)})
        staged.deploy(folder, {f"d{at}": at + 1 for at in range(size)})
        return len(samples(folder))

    assert series(20) == series(200) < 50


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("fleet.db", {}, "ends in .html"),
        ("absent/report.html", {}, "a folder that exists"),
        ("report.html", {"run": 7}, "there is no run 7"),
        ("report.html", {"comparison": True}, "no finished comparison"),
    ],
)
def test_a_report_that_cannot_be_made_says_why_and_writes_nothing(tmp_path, name, options, complaint):
    fleet = Fleet(staged.fleet(tmp_path, USUAL))
    with pytest.raises(FedgeError, match=complaint):
        fleet.report(tmp_path / name, **options)
    assert (fleet.status().run, list(tmp_path.glob("*.html"))) == (1, [])


def test_the_users_own_metrics_and_the_boards_own_models_are_shown_the_right_way_up(tmp_path):
    scores = {
        "accuracy": 0.5,
        "majority": 0.3,
        "cost": 7.0,
        "f2_score": 0.4,
        "adapted_accuracy": 0.6,
        "adapted_loss": 1,
    }
    domains = {"north": scores, "south": scores | {"cost": 9.0, "f2_score": 0.2, "adapted_accuracy": 0.1}}
    with Store(staged.fleet(tmp_path, USUAL)) as store:
        store.save_run(replace(store.run().state, holdout=Score(0, scores, 20, domains)), {})
    worst = {key[1]: value for key, value in samples(tmp_path).items() if "worst_domain" in key}
    assert worst == {"accuracy": 0.5, "cost": 9, "f2_score": 0.2, "adapted_accuracy": 0.1}


def test_a_larger_model_does_not_make_its_devices_slow(tmp_path):
    larger = {f"jetson{number}": member(step=1, model="large") for number in range(2)}
    assert troubles(staged.fleet(tmp_path, USUAL | larger)) == {}
