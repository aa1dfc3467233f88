"""The owner's limits: how they are given and remembered, and when they make a device rest."""

from datetime import date, datetime

import pytest

import sysfs
from fedge_agent.limits import HOT, Limits
from fedge_agent.settings import Settings, changed, remember, remembered
from fedge_agent.traffic import DAY, RESERVE, Traffic
from fedge_core.errors import FedgeError
from sysfs import board, supply

LIMIT = 1_000_000
FULL = LIMIT - RESERVE


def start(folder, **options):
    remember(folder, changed(remembered(folder), options))
    return remembered(folder)


def test_limits_stay_until_they_are_lifted(tmp_path):
    given = {"threads": "2", "memory_mib": "300", "hours": "22:00-06:00", "daily_bytes": "1.5 MB", "min_battery": "35"}
    kept = Settings(threads=2, memory_mib=300, hours="22:00-06:00", daily_bytes=1_500_000, min_battery=35)
    assert start(tmp_path, **given) == start(tmp_path, **dict.fromkeys(given)) == kept
    lifted = start(
        tmp_path, memory_mib="auto", hours="off", daily_bytes="off", min_battery="off", max_temperature="off"
    )
    assert lifted == start(tmp_path) == Settings(threads=2, min_battery=None, max_temperature=None)


@pytest.mark.parametrize(("text", "size"), [("100kB", 10**5), ("2GiB", 2**31), ("50m", 5 * 10**7), (250000, 250000)])
def test_sizes_are_read_with_their_units(text, size):
    assert changed(Settings(), {"daily_bytes": text}).daily_bytes == size


def test_other_limits_may_have_their_units_too():
    given = {"memory_mib": "1.5GB", "max_temperature": "75C", "min_battery": "30%"}
    assert changed(Settings(), given) == Settings(memory_mib=1536, max_temperature=75, min_battery=30)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("hours", text) for text in ("", "night", "8-8", "25-3", "8:60-9", "8-9,")),
        *(("daily_bytes", text) for text in ("50", "0", "-1MB", "lots", "1e400", "5,5MB")),
        *(("threads", text) for text in ("0", "off", "1.5")),
        ("memory_mib", "64"),
        ("max_temperature", "176"),
        ("min_battery", "0.2"),
        ("nice", "-5"),
    ],
)
def test_a_bad_limit_is_named_and_changes_nothing(tmp_path, name, value):
    before = start(tmp_path, hours="1-2")
    with pytest.raises(FedgeError, match=f'^--{name.removesuffix("_mib").replace("_", "-")} takes .*, not "{value}"'):
        start(tmp_path, **{"nice": 3, name: value})
    assert remembered(tmp_path) == before


def test_damaged_settings_are_not_taken_for_no_limits(tmp_path):
    (tmp_path / "settings.json").write_text('{"hours": "1-')
    with pytest.raises(FedgeError, match="give the agent its limits again"):
        remembered(tmp_path)


def test_a_device_reports_what_it_may_use_and_how_it_is(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 400 << 20, "sys/fs/cgroup/cpu.max": "1 1"}
    hardware = board(tmp_path, sysfs.ORIN | files | supply("ups", type="UPS", capacity=71, status="Discharging"))
    told = Limits(Settings(engine="torch", device="cuda", threads=8), hardware).condition(0, False)
    assert (told.memory, told.cores, told.accelerator, told.temperature, told.battery) == (300 << 20, 1, "cuda", 49, 71)
    told = Limits(Settings(memory_mib=4000), hardware).condition(0, False)
    assert (told.memory, told.accelerator, told.resting) == (400 << 20, "", "")


def test_a_hot_board_rests_until_it_is_five_degrees_cooler(tmp_path):
    limits, rests = Limits(Settings(max_temperature=70), board(tmp_path, sysfs.PI_4)), []
    for second, degrees in enumerate([69.9, 70, 66, 65, 69, 90, None]):
        board(tmp_path, {sysfs.TEMPERATURE: round(1000 * degrees) if degrees else ""})
        rests.append(limits.condition(second, True).resting)
    assert rests == ["", HOT, HOT, "", "", HOT, ""]


def test_a_low_battery_rests_until_it_has_recovered_or_is_charging(tmp_path):
    limits, rests = Limits(Settings(), board(tmp_path, {})), []
    levels = [(level, "Discharging") for level in (20, 19, 24, 25, 3)] + [(3, "Charging")]
    for minute, (level, status) in enumerate(levels):
        board(tmp_path, supply("battery", type="Battery", capacity=level, status=status))
        rests.append(bool(limits.condition(60 * minute, False).resting))
    assert rests == [False, True, True, False, True, False]


@pytest.mark.parametrize(
    ("time", "words"),
    [
        *((f"2027-03-01 {time}", "") for time in ("22:00", "00:00", "05:59", "12:00", "13:29")),
        *((f"2027-03-01 {time}", "outside its hours") for time in ("21:59", "06:00", "13:30")),
        ("1970-01-01 00:05", "clock is not set"),
    ],
)
def test_hours_may_span_midnight_and_need_a_clock(tmp_path, time, words):
    limits = Limits(
        Settings(hours="22-6, 12:00-13:30"), board(tmp_path, {}), None, dict, lambda: datetime.fromisoformat(time)
    )
    resting = limits.condition(0, False).resting
    assert words in resting if words else not resting


class Clocks:
    day, seconds = date(2027, 3, 1), 0.0

    def traffic(self, folder):
        return Traffic(folder / "traffic.json", LIMIT, lambda: self.day, lambda: self.seconds)


def test_bytes_are_counted_over_restarts_and_a_power_cut_refunds_none(tmp_path):
    clocks = Clocks()
    traffic = clocks.traffic(tmp_path)
    traffic.spend(1234)
    traffic.close()
    traffic = clocks.traffic(tmp_path)
    assert traffic.left() == FULL - 1234
    for _ in range(500):
        traffic.spend(777)
        assert traffic.left() - LIMIT // 100 <= clocks.traffic(tmp_path).left() <= traffic.left()
    assert not traffic.spend(LIMIT)
    clocks.day = date(2027, 3, 2)
    assert traffic.left() == clocks.traffic(tmp_path).left() == FULL


def test_a_clock_that_jumps_about_neither_refunds_bytes_nor_locks_a_device_out(tmp_path):
    clocks = Clocks()
    clocks.day = date(2099, 1, 1)
    traffic = clocks.traffic(tmp_path)
    traffic.spend(LIMIT)
    for clocks.day in date(1970, 1, 1), date(2027, 3, 1), date(2099, 1, 1), date(2027, 3, 2):
        assert traffic.left() == 0
    clocks.seconds = DAY - 1
    assert traffic.left() == 0
    restarted = clocks.traffic(tmp_path)
    clocks.seconds = DAY
    assert restarted.left() == FULL


def test_a_board_that_starts_in_1970_every_eight_hours_still_gets_a_new_day(tmp_path):
    clocks, left = Clocks(), []
    clocks.day = date(1970, 1, 1)
    for _ in range(4):
        traffic = clocks.traffic(tmp_path)
        traffic.spend(LIMIT)
        clocks.seconds = 8 * 3600
        left.append(traffic.left())
        clocks.seconds = 0.0
    assert left == [0, 0, 0, FULL]


def test_a_damaged_account_counts_as_spent_for_that_day_only(tmp_path):
    (tmp_path / "traffic.json").write_bytes(b"\0\0\0")
    clocks = Clocks()
    assert clocks.traffic(tmp_path).left() == 0
    clocks.day = date(2027, 3, 2)
    assert clocks.traffic(tmp_path).left() == FULL
