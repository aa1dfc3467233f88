"""A comparison's arithmetic, against figures worked by hand and a table of Student's t."""

import numpy as np
import pytest
from msgspec.structs import replace

import toys
from fedge.standings import report
from fedge_coordinator.comparison.records import Design, Result, Row, Scored
from fedge_coordinator.comparison.standings import margin, student, summed_up

DESIGN = Design(["mine", "fedavg"], None, (), 2, {}, None, 1, (), (), 10, "accuracy")


def row(method, domain, seed, accuracy, chosen=True, state="done"):
    scored = Scored({"accuracy": accuracy, "macro_f1": accuracy / 2}, {"a": 100, "b": 300}[domain], [(0, 1, 2)])
    result = Result(state=state, reason=state * (state != "done"), domains={domain: scored}, bytes_up=10 + seed)
    return Row(method, domain, "", seed, {}, chosen, result)


def test_standings_are_means_over_seeds_and_then_domains_of_the_chosen_trials():
    rows = [
        *(row("mine", *each) for each in [("a", 0, 0.9), ("a", 1, 1.0), ("b", 0, 0.8), ("b", 1, 0.7)]),
        row("mine", "b", 0, 0.99, chosen=False),
        *(row("fedavg", *each) for each in [("a", 0, 0.6), ("b", 0, 0.8), ("b", 1, 0.8)]),
        row("fedavg", "a", 1, 0.2, state="diverged"),
    ]
    found = summed_up(toys.job(), DESIGN, {"a": ("a",), "b": ("b",)}, rows, True, [])
    mine, fedavg = found.standings.values()
    assert (mine.mean, mine.weighted, mine.spread) == pytest.approx((0.85, 0.8, 0.02**0.5))
    assert (mine.worst_domain, mine.worst, mine.metrics["macro_f1"]) == ("b", 0.75, pytest.approx(0.425))
    assert (mine.confusion, mine.bytes) == ([(0, 1, 8)], 10.5)
    assert (fedavg.mean, fedavg.seed_spread, fedavg.failed) == pytest.approx((0.6, 0.02**0.5, 1))
    assert (mine.difference.mean, mine.difference.error_ratio, mine.difference.wins) == pytest.approx((0.25, 0.375, 1))
    assert (found.reference, fedavg.difference) == ("fedavg", None)
    assert "1 of 4 chosen trials failed" in found.notes[0]


def test_a_metric_that_validation_lacks_is_noted_and_left_blank(tmp_path):
    """As AUROC is, where only the held-out domains have labelled anomalies."""
    tried = [row("mine", "a", 0, 0.9), row("mine", "a", 0, 0.8, chosen=False)]
    rows = [
        replace(each, settings={"training.lr": lr}, result=replace(each.result, trained=True, validation={"loss": 1.0}))
        for each, lr in zip(tried, (0.1, 0.2), strict=True)
    ]
    lines = report(summed_up(toys.job(), DESIGN, {"a": ("a",)}, rows, True, []), tmp_path)
    assert ["mine", "training.lr=0.1", "a"] in [line.split() for line in lines]
    assert any("too little validation data to choose by" in line for line in lines)


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (2, 4.303), (8, 2.306), (30, 2.042), (1000, 1.962)])
def test_students_quantiles_are_the_tables(freedom, quantile):
    assert student(freedom) == pytest.approx(quantile, abs=1e-3)


def test_with_one_seed_or_one_domain_the_interval_is_the_paired_t_interval():
    differences = np.array([[1.0, 2, 6]])
    assert margin(differences) == margin(differences.T) == pytest.approx(4.303 * (7 / 3) ** 0.5, rel=1e-3)
    assert margin(np.ones((1, 1))) is None


@pytest.mark.parametrize(("by_domain", "by_seed"), [(0, 0), (2, 0), (0, 2), (1, 1)])
def test_the_interval_holds_the_true_difference_about_95_times_in_100(by_domain, by_seed):
    random, hits = np.random.default_rng(0), 0
    for _ in range(400):
        table = random.normal(size=(9, 3)) + by_domain * random.normal(size=(9, 1)) + by_seed * random.normal(size=3)
        hits += abs(table.mean()) <= margin(table)
    assert 0.91 <= hits / 400 <= 0.99
