"""How long a round lasts, and how much each device should do in it.

Under `paced`, a round is as long as its typical device needs. Quicker devices do more in that time, and slower ones
less. One that cannot do a useful share takes several rounds over its task, and its update is folded in late. Many late
updates make the model swing about, so rounds are drawn out until only a few devices are in that position.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, inf
from statistics import median_low

from msgspec.structs import replace

from fedge_coordinator.scheduling.pace import Link, Speed
from fedge_core.messages import Allowance

MIN_WORK, MAX_WORK = 0.5, 2.0  # shares of the job's steps
MAX_LAG = 4  # rounds that a task may span; rounds are drawn out for a device that needs more
LATE_SHARE = 0.1  # of a fleet's devices, that may be planned to span rounds
GRACE = 1.2  # times its planned length that a round waits for those who should be on time
LIMIT, SLACK = 3.0, 1.0  # a round or a task is overdue after this many times its planned length, and these seconds
UPLOAD_SHARE = 0.4  # of a task's time, beyond which a slow link's update is cut down
MIN_SIZE = 0.25  # of a usual update's bytes
QUORUM, PATIENCE = 0.8, 30.0  # once this share of the devices has answered, the rest have about so many seconds in all
FULL = Allowance()


@dataclass(frozen=True, slots=True)
class Forecast:
    """What a task would take of a device."""

    link: Link
    speed: Speed
    down: float  # bytes
    up: float

    def seconds(self, work: float = 1.0, size: float | None = None) -> float:
        return self.link.transit(self.down + (size or self.up)) + self.speed.overhead + work * self.speed.training

    @property
    def worthwhile(self) -> float:
        """The least work for a task that will be late in any case: as long on steps as on all the rest."""
        return min(max(self.seconds(0) / self.speed.training, MIN_WORK), 1.0)

    def with_at_most(self, down: float) -> "Forecast":
        return Forecast(self.link, self.speed, min(self.down, down), self.up)


@dataclass(frozen=True, slots=True)
class Slot:
    allowance: Allowance = FULL
    seconds: float | None = None  # that the task should take, if that is known
    late: bool = False  # the round is not to wait for it


@dataclass(frozen=True)
class Timetable:
    """A phase closes when nobody is left at work, and otherwise as these say. Times are seconds from its opening."""

    deadline: float  # with any answer at all
    quorum: float = inf  # answers with which it closes sooner:
    earliest: float = 0.0  # from this time, if all who should be on time have answered
    planned: float | None = 0.0  # and from this time in any case; None if the first answers are to tell


def for_most(devices: int, deadline: float) -> Timetable:
    """For a phase that can do without its stragglers."""
    return Timetable(deadline, max(1, int(QUORUM * devices)), PATIENCE, None)


def length(forecasts: Iterable[Forecast]) -> float | None:
    """The planned length of a round, for a fleet like these devices."""
    times = [forecast.seconds() for forecast in forecasts]
    return median_low(times) if times else None


def least(forecast: Forecast) -> float:
    return forecast.seconds(forecast.worthwhile, MIN_SIZE * forecast.up)


def patience(fleet: Iterable[Forecast]) -> float:
    """The longest that a round is drawn out for a device to be on time: what all but the slowest few need."""
    needs = sorted(map(least, fleet), reverse=True)
    return needs[int(LATE_SHARE * len(needs))] if needs else 0.0


def slot(forecast: Forecast, length: float, compressed: bool) -> Slot:
    """The steps and bytes that fit into a round of this length, or into as few rounds as will do."""
    speed, size = forecast.speed, None
    if compressed and (rate := forecast.link.rate) and forecast.seconds(MIN_WORK) > length:
        rounds = max(1, ceil(forecast.seconds(MIN_WORK, MIN_SIZE * forecast.up) / length))
        fits = max(MIN_SIZE * forecast.up, UPLOAD_SHARE * rounds * length * rate)
        size = round(fits) if fits < 0.9 * forecast.up else None
    fixed, fewest = forecast.seconds(0, size), MIN_WORK
    if forecast.seconds(MIN_WORK, size) > GRACE * length:
        fewest = forecast.worthwhile
    rounds = max(1, ceil(forecast.seconds(fewest, size) / length / GRACE))
    work = min(max((rounds * length - fixed) / speed.training, fewest), MAX_WORK if rounds == 1 else 1.0)
    if 1 / GRACE < work < GRACE:
        work = 1.0  # so that devices that are much alike do just what the job says
    seconds = forecast.seconds(work, size)
    # If the device turns out slower than it was, it stops by itself.
    computing = speed.overhead + work * speed.training + max(0.0, rounds * length - seconds)
    return Slot(Allowance(round(work, 2), ceil(1000 * 2 * computing), size), seconds, rounds > 1)


def ending_by(allowance: Allowance, deadline: float, transit: float) -> Allowance:
    """A device that would take longer stops in time to send the steps that it has done."""
    seconds = max(deadline / GRACE - transit, deadline / LIMIT)
    return replace(allowance, milliseconds=ceil(min(1000 * seconds, allowance.milliseconds or inf)))


def overdue_after(seconds: float) -> float:
    return LIMIT * seconds + SLACK
