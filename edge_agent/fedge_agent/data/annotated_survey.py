"""Whether a device's images have label files, and what those hold, found without a job."""

from collections import Counter
from pathlib import Path

from fedge_agent.data import images
from fedge_agent.data.annotations import ANNOTATORS, Annotator, annotator_for
from fedge_agent.data.notes import Notes
from fedge_core.description import MOST_VALUES, Annotations
from fedge_core.errors import DataError
from fedge_core.job import Data

MOST_FAULTS = 5


def annotations_of(path: Path) -> Annotations | None:
    """Of the task that most images have labels for."""
    annotators = (
        annotator_for(path, Data(kind="images", task=task, classes=(0, 1), shape=(3, 8, 8))) for task in ANNOTATORS
    )
    found = [each for annotator in annotators if annotator and (each := _surveyed(annotator))]
    return max(found, key=lambda each: each.images, default=None)


def _surveyed(annotator: Annotator) -> Annotations | None:
    notes, faults, values, shapes = Notes(), list[str](), Counter[str](), Counter[str]()
    most = filled = 0
    for image in annotator.sources(notes):
        if not (file := annotator.files.get(image.name)):
            notes.add(1, "image", "with no label file", image, verb="found")
        elif shape := images.shape_of(image.path):
            try:
                held = annotator.values(file)
            except DataError as fault:
                faults = [*faults, fault.public][:MOST_FAULTS]
                continue
            shapes["x".join(map(str, shape))] += 1
            values.update(value for value in set(held) if value in values or len(values) < 100 * MOST_VALUES)
            most, filled = max(most, len(held)), filled + bool(held)
    if not filled:
        return None
    common = dict(values.most_common(10 * MOST_VALUES))
    return Annotations(
        task=annotator.spec.task,
        images=shapes.total(),
        shapes=dict(shapes.most_common(MOST_VALUES)),
        values={value: common[value] for value in (*annotator.numbering(), *sorted(common)) if value in common},
        most=1 << (most - 1).bit_length(),
        problems=(*faults, *notes.sentences()),
    )


def are_apart(data: Path, spec: Data) -> bool:
    """Whether images have their labels in another of these subfolders, which are then no devices."""
    files = annotator.files if (annotator := annotator_for(data, spec)) else {}
    return 2 * sum(image.partition("/")[0] != file.name.partition("/")[0] for image, file in files.items()) > len(files)
