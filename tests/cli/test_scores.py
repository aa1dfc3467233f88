"""Each kind of score that a run can hold, in words."""

import pytest

from fedge import scores
from fedge_coordinator.status import Status

POOLED = {"accuracy": 0.8, "macro_f1": 0.7, "loss": 0.5, "majority": 0.25}


@pytest.mark.parametrize(
    ("validation", "said"),
    [
        ({"accuracy": 0.8, "loss": 0.5}, "accuracy 80.0%, loss 0.500"),
        ({"mae": 2.5, "loss": 0.5}, "MAE 2.5, loss 0.500"),
        ({"accuracy": 0.8}, "accuracy 80.0%, with privacy noise"),
        ({"mae": 2.5}, "MAE 2.5, with privacy noise"),
    ],
    ids=["masked", "masked regression", "noised", "noised regression"],
)
def test_a_mean_of_the_devices_scores_is_shown_without_a_baseline(validation, said):
    status = Status(state="done", validation=validation, validation_round=3)
    assert scores.summary(status) == [f"validation  the devices' mean {said} (round 3)"]


def test_a_held_out_score_is_shown_though_masks_hide_its_domains():
    assert scores.summary(Status(holdout=POOLED, holdout_round=3)) == [
        "held out    accuracy 80.00%, macro F1 70.00%, loss 0.500 (round 3)",
        "baseline    accuracy 25.00% held out, by always answering the commonest class",
    ]


@pytest.mark.parametrize(("accuracy", "warned"), [(0.26, True), (0.28, False)])
def test_a_model_that_has_learnt_but_does_not_hold_on_unseen_domains_is_warned_of(accuracy, warned):
    *_, last = scores.summary(Status(state="done", validation=POOLED, holdout=POOLED | {"accuracy": accuracy}))
    assert last.startswith("warning     on the held-out domains this is no better than always answering") == warned
