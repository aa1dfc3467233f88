"""What a model card says of each task's outputs, and its lines of Python that read them."""

from collections.abc import Callable
from typing import NamedTuple

from fedge.markup import span, table
from fedge_core.job import Data
from fedge_core.job.boxes import answers_in
from fedge_core.tasks import TaskName


class Usage(NamedTuple):
    outputs: Callable[[Data], list[str]]
    code: tuple[str, ...]  # which has `session`, `metadata`, `x`, and any `classes`


def _classes(data: Data) -> list[str]:
    return table(("index", "class"), enumerate(map(span, data.class_names)))


USAGE: dict[TaskName, Usage] = {
    "classification": Usage(
        lambda data: [f"`probabilities`, `[batch, {len(data.classes)}]`, in this order:", "", *_classes(data)],
        (
            'for answer in session.run(["probabilities"], {"x": x})[0]:',
            '    print(classes[answer.argmax()], f"{answer.max():.1%}")',
        ),
    ),
    "segmentation": Usage(
        lambda data: [
            f"`probabilities`, `[batch, {len(data.classes)}, {data.shape[1]}, {data.shape[2]}]`: for each pixel, "
            "in this order:",
            "",
            *_classes(data),
        ],
        (
            'for mask in session.run(["probabilities"], {"x": x})[0].argmax(1):',
            '    print({name: f"{np.mean(mask == index):.1%}" for index, name in enumerate(classes)})',
        ),
    ),
    "regression": Usage(
        lambda data: [f"`value`, `[batch, 1]`: {span(data.label)}, in the unit that it had in training."],
        ('for answer in session.run(["value"], {"x": x})[0]:', '    print(metadata["target"], "=", answer[0])'),
    ),
    "anomaly": Usage(
        lambda data: [
            "`score`, `[batch, 1]`: the sample's distance from normal running, over the fleet's threshold.",
            "",
            "`anomalous`, `[batch, 1]`: 1 where that is above 1, and else 0. Single samples often are by chance. "
            f"fedge starts an alarm when {data.alarms.start} of the latest {data.alarms.span} are, and ends it after "
            f"{data.alarms.end} in a row that are not.",
        ],
        (
            'for score, anomalous in zip(*session.run(["score", "anomalous"], {"x": x})):',
            '    print(f"{score[0]:.2f}", "anomalous" if anomalous[0] else "normal")',
        ),
    ),
    "detection": Usage(
        lambda data: [
            f"`scores`, `[batch, {answers_in(data)}]`, best first; fedge serves those from {data.least_score:g} up. "
            "For each, `boxes` has left, top, right and bottom in fractions of the image, and `classes` an index:",
            "",
            *_classes(data),
        ],
        (
            'for answer in zip(*session.run(["scores", "boxes", "classes"], {"x": x})):',
            '    print([(classes[at], s, box) for s, box, at in zip(*answer) if s >= float(metadata["min_score"])])',
        ),
    ),
}
