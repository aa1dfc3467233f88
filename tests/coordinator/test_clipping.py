"""What one device can do to a round."""

import numpy as np
import pytest

import spoiling
import toys
from fedge_coordinator.aggregation import clipping
from fedge_coordinator.aggregation.contribution import WEIGHTS, Product
from fedge_coordinator.records import Member, Norms
from ledgers import add, closed, ledger

NORMED = {"args": {"widths": [8, 16], "batch_norm": True}}


def book(norms=None, samples=10, devices=3, **settings):
    made = ledger(aggregation=settings, **dict.fromkeys("abcdefghijklmnopqrst"[:devices], 0))
    made._state.norms = norms or Norms()
    for member in made._state.members.values():
        member.samples = samples
    return made


def mean(made, samples=(), **changes):
    for name, change in changes.items():
        add(made, name, change, dict(samples).get(name, 10))
    return closed(made)["model/w"]


def test_an_outlier_is_cut_to_the_last_rounds_median_and_others_are_untouched():
    made = book(Norms({WEIGHTS: 5}))
    assert mean(made, a=[1, 0], b=[2, 0], c=[-600, 800]) == pytest.approx([0, 4 / 3], abs=1e-5)
    assert (made.cut, made._state.norms.medians) == ({"c": pytest.approx(200)}, {WEIGHTS: 2})
    assert mean(book(Norms({WEIGHTS: 5})), a=[1, 0], b=[2, 0], c=[0, 15]) == pytest.approx([1, 5], abs=1e-5)


def test_at_one_every_update_over_the_median_is_cut():
    assert mean(book(Norms({WEIGHTS: 3}), clip=1), a=[1, 0], b=[2, 0], c=[0, 4]) == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize("order", ["abc", "cab", "bca"])
def test_the_first_round_is_judged_by_its_own_median_in_any_order(order):
    changes = {"a": [3, 0], "b": [6, 0], "c": [0, 1e4]}
    assert mean(book(), **{name: changes[name] for name in order}) == pytest.approx([3, 2], abs=1e-5)


def test_nobody_is_cut_when_all_updates_grow():
    made = book(Norms({WEIGHTS: 0.01}))
    assert (mean(made, a=[3, 0], b=[6, 0], c=[0, 9]).tolist(), made.cut) == (pytest.approx([3, 3]), {})


def test_a_small_round_of_bad_devices_is_outvoted_by_the_rounds_before():
    earlier = Norms({WEIGHTS: 1}, latest={name: {WEIGHTS: 1} for name in "cde"})
    made = book(earlier, devices=5)
    assert mean(made, a=[1000, 0], b=[0, 1000]) == pytest.approx([0.5, 0.5], abs=1e-5)
    assert made._state.norms.medians == {WEIGHTS: 1}


@pytest.mark.parametrize(
    ("clip", "sent", "counted"), [(3, 3.9, 3.9), (3, 4.1, 2), (3, 39, 2), (3, 41, 0.01), (1, 0.05, 0.01)]
)
def test_a_site_with_much_to_teach_is_heard_when_the_others_have_settled(clip, sent, counted):
    settled = Norms({WEIGHTS: 0.01}, {WEIGHTS: 20})  # so at this learning rate of 0.1, the first updates were 2 long
    made = book(settled, clip=clip)
    assert mean(made, a=[0.01, 0], b=[0.01, 0], c=[0, sent])[1] == pytest.approx(counted / 3, abs=1e-5)


def test_what_is_held_back_is_bounded(monkeypatch):
    monkeypatch.setattr(clipping, "HELD_BYTES", 30)  # an update takes 8
    made, held = book(devices=20), []
    for place, name in enumerate(made._state.members):
        add(made, name, [1000, 0] if place % 4 == 1 else [1, 0])
        held.append(len(made._clipping._held))
    assert (max(held), closed(made)["model/w"].tolist()) == (3, pytest.approx([1, 0], abs=1e-5))
    assert len(made._state.norms.latest) == clipping.WITNESSES


def test_a_device_with_more_samples_may_go_further_and_counts_for_at_most_ten_times_the_median():
    made = book(Norms({WEIGHTS: 1}))
    assert mean(made, {"c": 10**9}, a=[1, 0], b=[1, 0], c=[0, 6]) == pytest.approx([1 / 6, 5], abs=1e-5)
    assert (made.cut, made.capped, made.aggregate("train").samples) == ({}, {"c": 100}, {"train": 120})


def test_the_size_of_held_out_devices_has_no_say_in_what_others_count_for():
    made = book()
    made._state.members |= {name: Member("unseen", samples=10**6) for name in "wxyz"}
    mean(made, {"c": 1000}, a=[1, 0], b=[1, 0], c=[1, 0])
    assert made.capped == {"c": 100}


def test_a_bad_device_that_is_alone_in_the_first_round_is_cut_from_then_on():
    first = book(devices=5)
    mean(first, a=[1000, 0])
    later = book(first._state.norms, devices=5)
    mean(later, b=[1, 0], c=[1, 0], d=[1, 0])
    last = book(later._state.norms, devices=5)
    assert mean(last, a=[1000, 0], e=[1, 0]) == pytest.approx([1, 0], abs=1e-5)


def test_a_claim_of_much_work_does_not_magnify_the_others():
    made = book()
    add(made, "a", [1, 0])
    add(made, "b", [1, 0], work=100)
    assert closed(made)["model/w"] == pytest.approx([(1 + 1 / 2) / 2 * 1.5, 0], abs=1e-5)


def test_the_norm_of_factors_is_that_of_their_product():
    random = np.random.default_rng(0)
    left, right = random.normal(size=(3, 5)), random.integers(-30000, 30000, (3, 7), np.int16)
    assert Product(left, right).square == pytest.approx(np.square(left.T @ right).sum())


def test_a_sound_fleet_gets_exactly_the_plain_mean(tmp_path, waves):
    job = {"model": NORMED, "training": {"rounds": 12}}
    unguarded = toys.run(tmp_path / "a", waves, toys.job(aggregation={"clip": 0, "weight": 0}, **job))
    assert toys.run(tmp_path / "b", waves, toys.job(**job)).model_sha256 == unguarded.model_sha256


@pytest.mark.parametrize(
    ("plan", "way", "method"),
    [
        ("train", "running_*-1e4", "default"),
        ("train", "local/*1e4", "scaffold"),
        ("survey", "survey/moments*-1", "default"),
    ],
)
def test_rubbish_in_statistics_and_sums_is_harmless_too(tmp_path, waves, plan, way, method):
    job = toys.job(model=NORMED, training={"rounds": 12, "method": method})
    with spoiling.patched(lambda name, task: way if (name, task.plan) == ("d2", plan) else "none"):
        status = toys.run(tmp_path, waves, job)
    said = " ".join([*status.notes, *(device.name for device in status.devices if device.notes)])
    assert [name for name in ("d0", "d1", "d2") if name in said] == ["d2"]
    assert status.holdout["accuracy"] > 0.9
