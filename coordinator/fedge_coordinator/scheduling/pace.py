"""How quick a device and its link are, as its answers have shown."""

from msgspec import Struct
from msgspec.structs import replace

from fedge_core.messages import Effort

# How far an estimate moves towards a new timing. A hiccup, or a first task's loading, only ever makes one longer.
RISE, FALL = 0.3, 0.7
SMOOTHING = 0.3  # the same for the link, whose seconds and bytes must move alike
MAX_JUMP = 10  # times its estimate that one timing can count for


class Link(Struct, frozen=True, array_like=True, gc=False):
    """Seconds in transit against bytes both ways: a line from the quickest exchange through the typical one."""

    least_seconds: float
    least_bytes: float
    seconds: float
    bytes: float

    @property
    def rate(self) -> float | None:
        """Bytes a second, if the exchanges have differed enough to tell."""
        longer, larger = self.seconds - self.least_seconds, self.bytes - self.least_bytes
        return larger / longer if longer > 1e-6 and larger > self.least_bytes / 2 else None

    def transit(self, size: float) -> float:
        extra = (size - self.bytes) / rate if (rate := self.rate) else 0.0
        return max(self.least_seconds, self.seconds + extra)


class Speed(Struct, frozen=True, array_like=True, gc=False):
    """In seconds."""

    step: float
    training: float  # all the steps that the job asks for
    overhead: float  # the rest of a task: patching, scoring and coding


def learn_link(link: Link | None, seconds: float, size: int) -> Link:
    seconds = max(seconds, 0.0)
    if not link:
        return Link(seconds, size, seconds, size)
    seconds = min(seconds, MAX_JUMP * link.transit(size) * max(1.0, size / link.bytes) + 0.1)
    if seconds < link.least_seconds:
        link = replace(link, least_seconds=seconds, least_bytes=size)
    return replace(
        link,
        seconds=link.seconds + SMOOTHING * (seconds - link.seconds),
        bytes=link.bytes + SMOOTHING * (size - link.bytes),
    )


def learn_speed(speed: Speed | None, effort: Effort) -> Speed:
    training = max(effort.training, 1) / 1000
    timed = training / effort.steps, training / effort.work, max(0, effort.total - effort.training) / 1000
    if not speed:
        return Speed(*timed)
    return Speed(*map(_towards, (speed.step, speed.training, speed.overhead), timed))


def _towards(estimate: float, timing: float) -> float:
    return estimate + (RISE if timing > estimate else FALL) * (min(timing, MAX_JUMP * estimate + 0.1) - estimate)
