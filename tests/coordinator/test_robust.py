import numpy as np
import pytest
from scipy import stats

import spoiling
import toys
from fedge_coordinator.aggregation.robust import krum_scores, trimmed_mean
from fedge_core.errors import JobError
from ledgers import add, closed, ledger

RULES = ["median", "trimmed_mean", "multi_krum"]


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_median_and_trimmed_mean_agree_with_numpy_and_scipy(count):
    rows = np.random.default_rng(count).normal(size=(count, 4, 3))
    assert trimmed_mean(rows, 0.5) == pytest.approx(np.median(rows, 0))
    assert trimmed_mean(rows, 0.3) == pytest.approx(stats.trim_mean(rows, 0.3))


def test_an_element_is_voted_on_by_those_who_sent_it():
    rows = np.array([[1, 5, np.nan], [2, np.nan, np.nan], [9, 7, np.nan]])
    assert trimmed_mean(rows, 0.5).tolist() == [2, 6, 0]


def test_krums_score_is_the_squared_distance_to_the_nearest_neighbours():
    points = np.array([0, 50, 1, 3, 51, 6, 10.0])  # 50 and 51 are close, but each needs three neighbours
    assert krum_scores((points[:, None] - points) ** 2, 2)[:2].tolist() == [1 + 9 + 36, 1 + 40**2 + 44**2]


@pytest.mark.parametrize(("rule", "expected"), [("median", [2, 1]), ("trimmed_mean", [2, 1]), ("multi_krum", [3, 1.5])])
def test_each_device_has_one_vote_whatever_its_samples(rule, expected):
    book = ledger(aggregation={"rule": rule, "bad": 0.2, "clip": 0}, **dict.fromkeys("abcde", 0))
    for name, change in zip("abcd", [[1, 0], [2, 1], [3, 2], [6, 3]], strict=True):
        add(book, name, change)
    add(book, "e", [-50, -50], samples=1000)
    assert closed(book)["model/w"] == pytest.approx(expected)


def test_multi_krum_goes_by_direction_where_lengths_are_clipped():
    book = ledger(aggregation={"rule": "multi_krum", "bad": 0.2}, **dict.fromkeys("abcde", 0))
    for name, change in zip("abcde", [[1, 0], [1, 0], [1, 0], [2.9, 0], [-0.1, 0]], strict=True):
        add(book, name, change)
    assert closed(book)["model/w"] == pytest.approx([5.9 / 4, 0])


@pytest.mark.parametrize(
    ("doubt", "last", "expected"), [(9, [1, 0], [4, 0.4]), (0, [900, 0], [4, 0.4]), (0, [1, 0], [4, 0])]
)
def test_multi_krum_first_strikes_out_a_device_that_was_cut_or_has_been_far_off(doubt, last, expected):
    book = ledger(aggregation={"rule": "multi_krum", "bad": 0.2}, **dict.fromkeys("abcde", 0))
    book._state.members["e"].doubt = doubt
    for name, change in zip("abcde", [[1, 0], [1, 0], [1, 0], [1, 0.4], last], strict=True):
        add(book, name, change)
    assert 4 * closed(book)["model/w"] == pytest.approx(expected)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_learns_where_the_mean_is_led_astray(tmp_path, waves, rule):
    def accuracy(**settings):
        job = toys.job(training={"rounds": 10}, aggregation=settings, evaluation={"validation": 0})
        status = toys.run(tmp_path / str(len(settings)), waves, job)
        return status.holdout.get("accuracy", 0)

    with spoiling.patched(lambda name, task: "model/*-2" if (name, task.plan) == ("d2", "train") else "none"):
        assert accuracy() < 0.7 < 0.9 < accuracy(rule=rule, bad=0.34)


@pytest.mark.parametrize("wire", [{"compression": "8bit", "keep": 0.1}, {"update_bytes": 1000}])
def test_a_rule_refuses_sparse_updates(wire):
    with pytest.raises(JobError, match="needs dense updates"):
        toys.job(aggregation={"rule": "median"}, wire=wire)
