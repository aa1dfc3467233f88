"""What every part knows of a task, and of its metrics.

A task's halves are in `fedge_learning.tasks`, which trains and scores, and `fedge_agent.tasks`, which reads answers.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

TaskName = Literal["classification", "regression", "anomaly", "detection", "segmentation"]


class Metric(NamedTuple):
    title: str
    share: bool  # at most 1, which is perfect; any other metric is an error, and none is perfect

    def error(self, score: float) -> float:
        return 1 - score if self.share else score

    def shown(self, score: float, decimals: int = 2) -> str:
        return f"{score:.{decimals}%}" if self.share else figure(score)


class Kind(NamedTuple):
    metrics: tuple[str, ...]  # that models are ranked by. The first is its headline, and no other task's
    baseline: str  # the metric that holds the headline of an answer that needs no model
    trivial: str  # that answer, in words that follow "always"
    answers: tuple[str, ...]  # the exported model's first outputs
    classes: int  # the fewest in `data.classes`; 0 if it takes none
    measure: str  # what a canary calls 1 less its samples' mean error; empty if errors are in the target's deviations
    data: tuple[str, ...] = ("timeseries", "table", "images", "arrays")
    novelty: bool = True  # whether its exported model has that output too
    int8: str = ""  # the metric that int8 is judged by, if not the headline
    placed: bool = False  # its labels say where things are in an image, which is therefore never cropped

    @property
    def headline(self) -> str:
        return self.metrics[0]


METRICS = {
    "accuracy": Metric("accuracy", True),
    "macro_f1": Metric("macro F1", True),
    "map": Metric("mAP", True),
    "map50": Metric("mAP at IoU 0.5", True),
    "miou": Metric("mIoU", True),
    "dice": Metric("Dice", True),
    "pixel_accuracy": Metric("pixel accuracy", True),
    "mae": Metric("MAE", False),
    "rmse": Metric("RMSE", False),
    "auroc": Metric("AUROC", True),
    "caught": Metric("anomalies caught", True),
    "passed": Metric("normal passed", True),
    "balanced": Metric("balanced accuracy", True),
}

TASKS: dict[TaskName, Kind] = {
    "classification": Kind(
        ("accuracy", "macro_f1"), "majority", "answering the commonest class", ("probabilities",), 2, "accuracy"
    ),
    "regression": Kind(("mae", "rmse"), "baseline_mae", "answering the training mean", ("value",), 0, ""),
    "anomaly": Kind(
        ("auroc", "caught", "passed"),
        "chance",
        "giving the same score",
        ("score", "anomalous"),
        0,
        "accuracy",
        novelty=False,
        int8="balanced",
    ),
    "detection": Kind(
        ("map", "map50"),
        "baseline_map",
        "finding nothing",
        ("scores", "boxes", "classes"),
        1,
        "F1 of each image's boxes",
        ("images",),
        placed=True,
    ),
    "segmentation": Kind(
        ("miou", "dice", "pixel_accuracy"),
        "baseline_miou",
        "answering the commonest class",
        ("probabilities",),
        2,
        "mIoU of each image",
        ("images",),
        placed=True,
    ),
}


def metric(name: str) -> Metric:
    """Any other than ours is the user's own, whose name tells which way is better."""
    return METRICS.get(name) or Metric(name, name.endswith("_score"))


def is_own(name: str) -> bool:
    ours = *METRICS, *(kind.baseline for kind in TASKS.values()), "loss", "r2"
    return name not in ours and not name.startswith(("personal_", "adapted_"))


def scored_as(scores: Mapping[str, float]) -> Kind | None:
    """The task whose headline is among them."""
    return next((kind for kind in TASKS.values() if kind.headline in scores), None)


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"
