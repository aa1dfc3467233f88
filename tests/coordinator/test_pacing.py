"""What is learnt from a device's answers, and the share of a round that it is then given."""

import pytest

from fedge_coordinator.scheduling import pacing
from fedge_coordinator.scheduling.pace import Link, Speed, learn_link, learn_speed
from fedge_coordinator.scheduling.pacing import Forecast
from fedge_core.messages import Effort

QUICK = Link(0.1, 1000, 0.1, 1000)  # any exchange takes 0.1 s


def device(training, link=QUICK, up=1000):
    return Forecast(link, Speed(training / 10, training, overhead=0.1), down=1000, up=up)


def test_a_links_rate_is_told_apart_from_its_latency():
    link = None
    for size in 600, 9000, 4000, 7000:
        link = learn_link(link, 0.2 + size / 32_000, size)
    assert (link.rate, link.transit(64_000)) == pytest.approx((32_000, 2.2))


def test_exchanges_of_one_size_say_nothing_of_the_rate():
    assert learn_link(learn_link(None, 0.2, 1000), 0.3, 1100).rate is None


def test_partial_work_gives_the_time_of_the_whole():
    speed = learn_speed(None, Effort(work=0.25, steps=5, training=500, total=700))
    assert (speed.step, speed.training, speed.overhead) == pytest.approx((0.1, 2.0, 0.2))


def test_one_long_stall_is_soon_forgotten():
    usual = Effort(1.0, 10, 1000, 1100)
    speed = learn_speed(learn_speed(None, usual), Effort(1.0, 10, 3_600_000, 3_600_100))
    assert speed.training < 4
    for _ in range(3):
        speed = learn_speed(speed, usual)
    assert speed.training < 1.1


def test_a_round_is_as_long_as_the_middle_device_needs():
    assert pacing.length(map(device, [0.1, 1.0, 30.0])) == pytest.approx(1.2)


@pytest.mark.parametrize(("quick", "slow", "seconds"), [(14, 7, 15.2), (9, 1, 0.7), (8, 1, 15.2), (0, 0, 0)])
def test_no_more_than_a_tenth_of_a_fleet_is_left_to_be_late(quick, slow, seconds):
    assert pacing.patience(map(device, [1.0] * quick + [30.0] * slow)) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("training", "work", "late"),
    [(0.1, pacing.MAX_WORK, False), (0.8, 1.25, False), (1.1, 1, False), (2.0, 0.5, False), (4.0, 0.55, True)],
)
def test_a_device_gets_the_steps_that_fit(training, work, late):
    slot = pacing.slot(device(training), 1.2, compressed=True)
    assert (slot.allowance.work, slot.allowance.size, slot.late) == (work, None, late)


def test_a_device_that_is_late_for_its_fixed_costs_does_all_the_steps():
    slot = pacing.slot(Forecast(QUICK, Speed(0.1, 1.0, overhead=2.5), 1000, 1000), 1.2, compressed=True)
    assert (slot.allowance.work, slot.late) == (1, True)


def test_a_slow_link_gets_the_bytes_that_fit_if_updates_are_compressed():
    slow = device(0.1, Link(0.1, 1000, 1.1, 6000), up=8000)  # 5,000 bytes a second
    assert pacing.slot(slow, 1.2, compressed=True).allowance.size == 0.4 * 1.2 * 5000
    assert pacing.slot(slow, 1.2, compressed=False).allowance.size is None
