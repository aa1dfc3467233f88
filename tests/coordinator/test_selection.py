from collections import Counter

import pytest

import toys
from fedge_coordinator.records import Member, Phase, RunState
from fedge_coordinator.scheduling.selection import STARVED, select, take_turns

NAMES = [f"d{number:02}" for number in range(24)]


def cohorts(selection, seconds=lambda name: 1.0, loss=lambda name: 1.0, rounds=120):
    members = {name: Member(name, samples=100, loss=loss(name)) for name in NAMES}
    job = toys.job(training={"selection": selection})
    state = RunState(job=job, parameters=0, normalizes=False, series=0, model=b"", chain=[], members=members)
    for round in range(1, rounds + 1):
        state.phase = Phase("train", round)
        take_turns(state, cohort := select(state, NAMES, 4, seconds))
        assert len(set(cohort)) == 4
        yield cohort


def halves(chosen):
    counts = Counter(name for cohort in chosen for name in cohort)
    return sum(counts[name] for name in NAMES[:12]), sum(counts[name] for name in NAMES[12:])


def second_half_slow(name):
    return 1.0 if name in NAMES[:12] else 50.0


def test_by_turns_each_device_trains_once_before_any_trains_again():
    chosen = [name for cohort in cohorts("turns", rounds=12) for name in cohort]
    assert sorted(chosen[:24]) == sorted(chosen[24:]) == NAMES
    assert chosen[:24] != chosen[24:]


def test_uniform_selection_takes_no_notice_of_speed():
    quick, slow = halves(cohorts("uniform", second_half_slow))
    assert abs(quick - slow) < 66  # three standard deviations


@pytest.mark.parametrize("selection", ["resources", "utility"])
def test_quick_devices_are_preferred_but_no_domain_is_starved(selection):
    chosen = list(cohorts(selection, second_half_slow))
    quick, slow = halves(chosen)
    assert quick > 3 * slow
    span = STARVED * 6 + 8  # those that are due come two a round
    for start in range(len(chosen) - span):
        assert {name for cohort in chosen[start : start + span] for name in cohort} == set(NAMES)


def test_utility_prefers_devices_on_which_the_model_does_badly():
    hard, easy = halves(cohorts("utility", loss=lambda name: 2.0 if name in NAMES[:12] else 0.1))
    assert hard > 3 * easy
