from math import inf

import pytest

from fedge_coordinator.records import Phase
from fedge_coordinator.scheduling.assignments import Assignment, Assignments
from fedge_coordinator.scheduling.closing import Closing
from fedge_coordinator.scheduling.pacing import Slot, Timetable


def counted(arrivals, timetable):
    """The answers that a round has when it closes, of those that come at these times."""
    assignments, names = Assignments(), [str(number) for number in range(len(arrivals))]
    for name in names:
        assignments.give(name, Assignment(1, 1, "train", {}, Slot(), 0, inf))
    closing, answers = Closing(Phase("train", 1), assignments, 0), []
    for name, now in zip(names, arrivals, strict=True):
        if closing.is_over(timetable, answers, bool, set().__contains__, now):
            break
        answers.append(name)
        assignments.end(name)
        if closing.is_over(timetable, answers, bool, set().__contains__, now):
            break
    return len(answers)


@pytest.mark.parametrize("planned", [6.0, None])
def test_a_round_goes_on_while_answers_keep_their_pace_and_no_longer(planned):
    timetable, steady = Timetable(16.0, 50, planned=planned), [number / 10 for number in range(1, 101)]
    assert counted(steady, timetable) == 100
    assert counted([*steady[:80], *[9.5] * 20], timetable) == 100
    assert counted([*steady[:80], *[9.7] * 20], timetable) == 80  # 1.2 times 8 s have passed


def test_a_few_answers_do_not_draw_a_round_out():
    assert counted([1.0, 2.0, 2.1, 2.2], Timetable(16.0, 2, planned=1.5)) == 2
