import pytest

import toys
from fedge import Fleet
from fedge_coordinator.records import Timing
from fedge_coordinator.scheduling.timings import kept

LINKS = {
    "slow-down": {"down_kbit": 80, "up_kbit": 80_000, "latency_ms": 1},
    "slow-up": {"down_kbit": 80_000, "up_kbit": 80, "latency_ms": 1},
}


def test_a_tasks_time_is_put_down_to_the_way_that_its_link_is_slow_or_to_its_board(tmp_path, waves):
    groups = [{"names": ["d0"], "link": "slow-down"}, {"names": ["d1"], "link": "slow-up"}]
    job = toys.job(
        model={"args": {"widths": [32, 64]}},
        wire={"compression": "none"},
        training={"rounds": 2},
        simulation={"links": LINKS, "link": "ethernet", "groups": [*groups, {"names": ["d2"], "slowdown": 100}]},
    )
    seconds = toys.run(tmp_path, waves, job).parameters * 4 / 10_000  # of a float32 model, at 80 kbit/s
    first, second = (entry for entry in Fleet(tmp_path).history() if entry.kind == "train")
    down, up, board = sorted(second.timings, key=lambda timing: timing.device)
    assert (down.download / 1000, up.upload / 1000) == pytest.approx((seconds, seconds), rel=0.2)
    assert max(down.upload, up.download, board.download, board.upload) < 50
    assert board.work > 50 * down.work
    assert down.start == up.start == pytest.approx(1000 * first.seconds, abs=100)
    assert max(each.start + each.milliseconds for each in second.timings) == pytest.approx(1000 * second.seconds, abs=3)


def test_of_many_tasks_the_slowest_are_kept_and_a_spread_of_the_rest():
    timings = {f"d{time}": Timing(f"d{time}", 0, 0, time, 0) for time in range(176)}
    assert [timing.work for timing in kept(timings)] == [*range(175, 159, -1), *range(150, -1, -10)]
