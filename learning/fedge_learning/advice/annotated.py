"""The job for images whose labels are files of their own."""

from collections import Counter
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from fedge_core.description import Description
from fedge_core.errors import DataError
from fedge_learning.advice import boxes, masks
from fedge_learning.advice.pool import Pool
from fedge_learning.advice.sheet import Sheet
from fedge_learning.advice.target import Target

# By task: what writes the classes, the shape, the model and the training.
WRITERS: dict[str, Callable[[Sheet, Pool], None]] = {"segmentation": masks.write, "detection": boxes.write}


def task_of(devices: Mapping[str, Description], asked: str | None, folders: bool) -> str | None:
    """The task of most devices' label files, if most have some and the user has asked for no other."""
    votes = Counter(found.annotations.task if found.annotations else None for found in devices.values())
    if asked in WRITERS and asked not in votes:
        raise DataError(f"--task {asked} needs images with label files beside them; see docs/{asked}.md")
    if asked or folders:
        return asked if asked in WRITERS and not folders else None
    return next((task for task, count in votes.most_common() if task and 2 * count >= len(devices)), None)


def labelled(found: Description, task: str) -> Description:
    """A device, as its labelled images alone."""
    if not (own := found.annotations) or own.task != task:
        return replace(found, rows=0, problems=(f"has no label files for {task}",))
    return replace(found, rows=own.images, folders={}, shapes=own.shapes, problems=own.problems)


def target(pool: Pool) -> Target:
    """Each device's images that hold each value, so that holding out leaves some of each to learn from."""
    counts = {
        name: Counter(found.annotations.values if found.annotations else {}) for name, found in pool.devices.items()
    }
    return Target(None, counts)


def write(sheet: Sheet, pool: Pool, task: str) -> None:
    if not pool.shapes:
        raise DataError("the devices have too few images of one size to tell their shape")
    sheet.set("data", "kind", "images")
    sheet.set("data", "task", task, "each image has a label file of its own")
    sheet.found["task"] = task
    WRITERS[task](sheet, pool)
