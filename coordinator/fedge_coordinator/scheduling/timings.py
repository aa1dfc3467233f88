"""Where each task's time went, for the dashboard's timeline. A phase keeps a few of these, however large it is."""

from collections.abc import Mapping
from operator import attrgetter

from fedge_coordinator.records import Timing
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.planner import HEADERS
from fedge_core.messages import Effort

SLOWEST, OTHERS = 16, 16  # that are kept of a phase


def timing(name: str, assignment: Assignment, effort: Effort, size: int, now: float, zero: float) -> Timing:
    """Of a task whose result, with `size` bytes of uploads, has just come. The run's own time was 0 at `zero`.

    The device reports its work, and the rest was spent in transit. A long result is offered before it is fetched, which
    shows when its upload began. A short one comes whole, so the transit is shared out by bytes.
    """
    sent = assignment.given if assignment.sent is None else assignment.sent
    down, up = sum(map(len, assignment.attached)) + HEADERS // 2, size + HEADERS // 2
    work = min(effort.total / 1000, now - sent)  # less, if it had the result from before a restart
    transit = now - sent - work
    upload = min(transit, now - assignment.offered) if assignment.offered else transit * up / (down + up)
    return Timing(name, *(round(1000 * seconds) for seconds in (sent - zero, transit - upload, work, upload)))


def kept(timings: Mapping[str, Timing]) -> tuple[Timing, ...]:
    """The slowest first. Of many, the slowest and an even spread of the rest."""
    ranked = sorted(map(timings.__getitem__, sorted(timings)), key=attrgetter("milliseconds"), reverse=True)
    if len(rest := ranked[SLOWEST:]) > OTHERS:
        rest = [rest[(place + 1) * len(rest) // OTHERS - 1] for place in range(OTHERS)]
    return (*ranked[:SLOWEST], *rest)
