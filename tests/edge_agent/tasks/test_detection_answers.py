import numpy as np
import pytest

from fedge_agent.serving.answers import encoded, predictions
from fedge_agent.tasks import answers_for
from fedge_core.job import Data

LEFT, RIGHT, LOW = [0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 1, 1]


def spec(*classes):
    return Data(kind="images", task="detection", shape=(3, 20, 40), classes=classes, max_boxes=4)


def outputs(*found):
    """One image's, from a score, a box and a class for each."""
    columns = zip(*found, *[(0, LEFT, 0)] * (4 - len(found)), strict=True)
    return {name: np.float32([each]) for name, each in zip(("scores", "boxes", "classes"), columns, strict=True)}


def test_only_boxes_from_the_least_score_up_are_served():
    [found] = predictions(spec("cat", "dog"), "a", np.array([1]), outputs((0.9, RIGHT, 1), (0.29, LEFT, 0)))
    assert b'"boxes":[{"label":"dog","score":0.9,"box":[20.0,0.0,40.0,10.0]}]' in encoded(found)


def test_nothing_found_is_an_answer_and_outputs_that_are_no_numbers_are_none():
    given = outputs(), outputs((np.nan, LEFT, 0))
    assert [predictions(spec("cat"), "a", np.array([1]), each)[0].boxes for each in given] == [[], None]


@pytest.mark.parametrize(
    ("found", "f1"),
    [
        ([(0.9, LEFT, 1), (0.8, RIGHT, 0)], 1),
        ([(0.9, LEFT, 1), (0.8, RIGHT, 0), (0.7, LOW, 1)], 1),  # the difficult one
        ([(0.9, LEFT, 1), (0.8, RIGHT, 0), (0.7, LOW, 2)], 1),  # a class that the labels lack
        ([(0.9, LEFT, 1), (0.8, LEFT, 1), (0.7, RIGHT, 0)], 4 / 5),
        ([(0.9, LEFT, 1), (0.8, RIGHT, 1)], 2 / 4),
        ([(0.9, LEFT, 1), (0.2, RIGHT, 0)], 2 / 3),
        ([], 0),
    ],
)
def test_a_canary_marks_another_releases_boxes_by_their_names(found, f1):
    new, old = answers_for(spec("cat", "dog")), answers_for(spec("Dog", "Cat", "Bird"))
    truths = new.truths(np.float32([[[*LEFT, 0, 0], [*RIGHT, 1, 0], [*LOW, 0, 1], [0, 0, 0, 0, -1, 0]]]))
    assert new.errors(old.decided(outputs(*found)), truths) == pytest.approx([1 - f1])


def test_a_shadow_disagrees_by_the_boxes_that_differ():
    task, given = answers_for(spec("cat")), (outputs((0.9, LEFT, 0), (0.8, LOW, 0)), outputs((0.5, LEFT, 0)), outputs())
    two, one, none = (task.guess(*predictions(spec("cat"), "a", np.array([1]), each)) for each in given)
    assert [task.apart(two, one), task.apart(one, none), task.apart(none, none)] == pytest.approx([1 / 3, 1, 0])
