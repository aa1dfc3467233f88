"""When an open phase is over, by its timetable and by how its answers have come."""

from collections.abc import Callable, Collection
from math import ceil, inf

from fedge_coordinator.records import Phase, RunState
from fedge_coordinator.scheduling.assignments import Assignments
from fedge_coordinator.scheduling.pacing import GRACE, UPLOAD_SHARE, Timetable
from fedge_coordinator.scheduling.schedule import is_final_round

STREAM = 20  # answers, below which they show no pace
SETTLING = 24 * 3600.0  # seconds that a device may take to fetch a backbone, and run it over its images

Test = Callable[[str], bool]  # of a device


class Closing:
    def __init__(self, phase: Phase, assignments: Assignments, opened: float) -> None:
        self._phase, self._assignments, self._opened = phase, assignments, opened
        self._answers = 0
        self._to_quorum = inf  # seconds
        self._spacing = inf  # the least that the phase's seconds for each answer have been, since then

    @property
    def quorate(self) -> bool:
        return self._to_quorum < inf

    def times(self, timetable: Timetable) -> tuple[float, float]:
        """When it closes if no more answers come, and its deadline."""
        wait = timetable.earliest if self.quorate else inf
        if self.quorate and self._assignments.awaited and timetable.planned != 0:
            wait = max(wait, timetable.planned or GRACE * self._to_quorum)
            # Answers that queue for one line, or for us, come in a steady stream. A round goes on while that keeps up.
            if self._answers >= STREAM:
                wait = max(wait, GRACE * self._spacing * self._answers)
        return self._opened + wait, self._opened + timetable.deadline

    def is_over(self, timetable: Timetable, answers: Collection[str], coming: Test, settling: Test, now: float) -> bool:
        """`coming` says whether a device is worth waiting for beyond the deadline, and `settling` whether it has yet to
        finish a first task with the run's backbone.
        """
        phase, assignments, self._answers = self._phase, self._assignments, len(answers)
        if len(answers) >= timetable.quorum:
            self._to_quorum = min(self._to_quorum, now - self._opened)
            self._spacing = min(self._spacing, (now - self._opened) / max(len(answers), 1))
        closes, deadline = self.times(timetable)
        working = assignments.live if phase.kind == "train" else assignments.awaited
        if not working or now >= closes:
            return True
        if now < deadline or (now < self._opened + SETTLING and any(map(coming, filter(settling, working)))):
            return False
        # If nobody has answered a plan by then, asking again would only make those still at work start over.
        answered = {phase.cohort.get(name, phase.kind) for name in answers}
        return all(assignments.held[name].plan in answered for name in working if coming(name))

    def settle(self, state: RunState, now: float, miss: Callable[[str], None]) -> None:
        """An update may come late, unless the schedule or the run's end rules that out. Nothing else may."""
        assignments, training = self._assignments, state.job.training
        lenient = training.schedule != "sync" and not is_final_round(state)
        for name, assignment in sorted(assignments.held.items()):
            if assignment.plan != "train" or not lenient:
                if name in assignments.live and not self.quorate:
                    miss(name)
                if assignment.is_under_way(training.deadline, now) and name in state.members:
                    assignments.give_up_on(name)
                    assignment.void = True
                    if training.schedule == "sync":  # where no update counts late, so it must be short enough
                        state.members[name].update_bytes = ceil(UPLOAD_SHARE * training.deadline * assignment.rate)
                else:
                    assignments.end(name)
            elif name in assignments.live and now > assignment.given + training.deadline:
                miss(name)
        assignments.awaited.clear()
