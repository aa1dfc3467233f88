"""What a model card says of each task's outputs, and its lines of Python that read them."""

from collections.abc import Callable
from typing import NamedTuple

from fedge.markup import span, table
from fedge_core.job import Data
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
    "regression": Usage(
        lambda data: [f"`value`, `[batch, 1]`: {span(data.label)}, in the unit that it had in training."],
        ('for answer in session.run(["value"], {"x": x})[0]:', '    print(metadata["target"], "=", answer[0])'),
    ),
}
