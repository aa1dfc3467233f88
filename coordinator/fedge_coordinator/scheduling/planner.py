"""Plans a round: whom to ask, for how much, and when to close."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import ceil, inf

from msgspec.structs import replace

from fedge_coordinator.lineage import Lineage
from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling import pacing
from fedge_coordinator.scheduling.assignments import Assignments
from fedge_coordinator.scheduling.pacing import Forecast, Slot, Timetable
from fedge_coordinator.scheduling.schedule import SAMPLE, is_final_round
from fedge_coordinator.scheduling.selection import select
from fedge_core.messages import Hello, Patches

HEADERS = 600  # bytes around a task and its result
WORTHWHILE = 0.05  # of a typical task's time, that patches sent ahead of it must save


@dataclass
class Agenda:
    timetable: Timetable
    slots: dict[str, Slot] = field(default_factory=dict)


class Planner:
    """For one round."""

    def __init__(
        self, state: RunState, lineage: Lineage, online: Mapping[str, Hello], assignments: Assignments
    ) -> None:
        self._state, self._lineage, self._online, self._assignments = state, lineage, online, assignments
        self._schedule = state.job.training.schedule
        self._behind = cache(lambda held: sum(map(len, lineage.catch_up(held)[1])))
        self._usual_download = HEADERS + self._behind(state.chain[-1] if state.chain else None)

    def choose(self, free: Sequence[str]) -> tuple[list[str], list[str]]:
        """The round's cohort, and under `async` a reserve, each of which takes the place of one that answers."""
        free, size = [name for name in free if self._affords(name)], self._size(len(free))
        wanted, spare = size, 0
        if self._schedule == "async":
            wanted, spare = (
                max(0, size - len(self._assignments.live)),
                max(0, self._state.job.training.buffer_for(size) - 1),
            )
        chosen = select(self._state, free, wanted + spare, self._seconds) if wanted + spare else []
        return sorted(chosen[:wanted]), chosen[wanted:]

    def agenda(self, cohort: Sequence[str], fleet: Sequence[str], now: float) -> Agenda:
        """`fleet` is the training devices that are there, at work or not."""
        training, size = self._state.job.training, self._size(len(fleet) - len(self._assignments.live))
        if self._schedule == "sync":
            return Agenda(Timetable(training.deadline), {name: self._within_means(name, Slot()) for name in cohort})
        if self._schedule == "async":
            timetable = Timetable(training.deadline, training.buffer_for(size))
            return Agenda(timetable, {name: self.full_slot(name) for name in cohort})

        forecasts = {name: forecast for name in cohort if (forecast := self._forecast(name))}
        sample = self._sample(fleet) or list(forecasts.values())
        typical = pacing.length(sample)
        punctual = min(pacing.patience(sample), max(map(pacing.least, forecasts.values()), default=0.0))
        earliest = min(self._for_the_slowest(forecasts, now), training.deadline)
        slots, planned, deadline = dict.fromkeys(cohort, Slot()), None, training.deadline
        if typical:
            length = min(max(typical, punctual, earliest, 1e-3), deadline / pacing.GRACE)
            compressed = self._state.job.wire.compression != "none" and not self._state.job.aggregation.robust
            slots |= {name: pacing.slot(forecast, length, compressed) for name, forecast in forecasts.items()}
            longest = max([length, *(slot.seconds or 0 for slot in slots.values() if not slot.late)])
            planned, deadline = pacing.GRACE * length, min(pacing.overdue_after(longest), deadline)
        slots = {name: self._within_means(name, slot) for name, slot in slots.items()}
        if is_final_round(self._state):
            return Agenda(Timetable(training.deadline), slots)
        return Agenda(Timetable(deadline, ceil(size / 2), earliest, planned), slots)

    def head_starts(self, idle: Sequence[str], fleet: Sequence[str]) -> Iterator[tuple[str, Patches, list[bytes]]]:
        """For the next round's likely devices on slow links, what they can fetch of the model during this one."""
        sample = self._sample(fleet)
        if not (length := pacing.length(sample)) or not idle or is_final_round(self._state):
            return
        everything = self._behind(None)
        if not any(everything > WORTHWHILE * length * (forecast.link.rate or inf) for forecast in sample):
            return
        for name in select(self._state, idle, self._size(len(fleet)), self._seconds, ahead=1):
            hello, link = self._online.get(name), self._state.members[name].link
            if hello and hello.model and link and link.rate and hello.condition.bytes_left is None:
                model, patches = self._lineage.towards(hello.model, length * link.rate)
                if sum(map(len, patches)) > max(HEADERS, WORTHWHILE * length * link.rate):
                    yield name, Patches(hello.model, model), patches

    def full_slot(self, name: str) -> Slot:
        return self._within_means(name, Slot(seconds=self._seconds(name)))

    def _size(self, free: int) -> int:
        return self._state.job.training.cohort_among(free + len(self._assignments.live))

    def _for_the_slowest(self, forecasts: Mapping[str, Forecast], now: float) -> float:
        """The shortest round with which no update will be too late, or come after the last."""
        state, held = self._state, self._assignments.held
        left = state.job.training.rounds - state.round
        needs = [pacing.least(forecast) / min(pacing.MAX_LAG, left) for forecast in forecasts.values()]
        for name in self._assignments.live:
            spent, seconds = now - held[name].given, held[name].slot.seconds
            if seconds:
                rounds = pacing.MAX_LAG - (state.phase.round - held[name].round)
                needs.append((seconds - spent) / max(1, min(rounds, left)))
            else:  # all that is known of a newcomer is that it takes longer than this
                needs.append(spent / 2)
        return max(needs, default=0.0)

    def _sample(self, fleet: Sequence[str]) -> list[Forecast]:
        """How a task would go for these devices in their turn, and so with a head start."""
        forecasts = filter(None, map(self._forecast, fleet[:: ceil(len(fleet) / SAMPLE) or 1]))
        return [forecast.with_at_most(self._usual_download) for forecast in forecasts]

    def _download(self, name: str) -> int:
        hello = self._online.get(name)
        return HEADERS + (self._behind(hello.model) if hello else 0)

    def _forecast(self, name: str) -> Forecast | None:
        member = self._state.members[name]
        if not member.link or not member.speed:
            return None
        return Forecast(member.link, member.speed, self._download(name), self._state.update_bytes)

    def _seconds(self, name: str) -> float | None:
        return forecast.seconds() if (forecast := self._forecast(name)) else None

    def _spare_bytes(self, name: str) -> int | None:
        """What its owner's daily limit leaves a device for its update."""
        hello = self._online.get(name)
        return hello.condition.bytes_left - self._download(name) if hello and hello.condition.bytes_left else None

    def _affords(self, name: str) -> bool:
        least = 1 if self._state.job.wire.compression == "none" else pacing.MIN_SIZE
        return (spare := self._spare_bytes(name)) is None or spare > least * self._state.update_bytes

    def _within_means(self, name: str, slot: Slot) -> Slot:
        """Cut to the device's daily bytes, and to the deadline, after which its task would be withdrawn."""
        allowance, spare = slot.allowance, self._spare_bytes(name)
        if spare is not None and spare < (allowance.size or 2 * self._state.update_bytes):
            allowance = replace(allowance, size=max(spare, 1))
        if most := self._state.members[name].update_bytes:
            allowance = replace(allowance, size=min(most, allowance.size or most))
        deadline = self._state.job.training.deadline
        if self._schedule != "sync" and pacing.overdue_after(slot.seconds or inf) > deadline:
            link = self._state.members[name].link
            transit = link.transit(self._download(name) + (allowance.size or self._state.update_bytes)) if link else 0
            allowance = pacing.ending_by(allowance, deadline, transit)
        return Slot(allowance, slot.seconds, slot.late)
