"""The job for images whose labels are files of their own."""

from collections import Counter
from collections.abc import Callable, Mapping
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from fedge_core.description import Description
from fedge_core.errors import DataError, counted
from fedge_core.job.model import BY_TASK
from fedge_core.job.spatial import DEFAULTS
from fedge_learning.advice import boxes, masks
from fedge_learning.advice.pool import Pool
from fedge_learning.advice.sheet import Sheet
from fedge_learning.advice.target import Target

STEPS, MOST_EPOCHS, ROUNDS = 16, 4, 60  # STEPS in a round, for a typical device
GRAIN = 8  # pixels, of which each side is a multiple


class Writer(NamedTuple):
    classes: Callable[[Sheet, Pool], None]
    labels: str
    side: int  # pixels, of a square with the same area as the shape
    sizing: str  # how to choose another shape


WRITERS = {
    "segmentation": Writer(masks.write, "masks", 112, "larger finds thinner things, and trains more slowly"),
    "detection": Writer(boxes.write, "boxes", 222, "the smallest objects should be 12 pixels across in it"),
}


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
    WRITERS[task].classes(sheet, pool)
    _shape(sheet, pool, WRITERS[task])
    _training(sheet, pool, task)


def _shape(sheet: Sheet, pool: Pool, writer: Writer) -> None:
    channels = 3 if any(not size.startswith("1x") for size in pool.shapes) else 1
    _, height, width = map(int, pool.shapes.most_common(1)[0][0].split("x"))
    scale = min(writer.side / (height * width) ** 0.5, 1)
    rows, columns = (max(round(side * scale / GRAIN), 1) * GRAIN for side in (height, width))
    sheet.set("data", "shape", (channels, rows, columns), f"channels, height, width; {writer.sizing}")
    sheet.found["kind"] = f"images with {writer.labels}, most often {width} by {height}, scaled to {columns} by {rows}"


def _training(sheet: Sheet, pool: Pool, task: str) -> None:
    model, devices, batch = BY_TASK[task], len(pool.devices), DEFAULTS[task]["training.batch_size"]
    sheet.set("model", "name", model, f'or your own, as "file.py:Class"; see docs/{task}.md')
    sheet.set("training", "rounds", ROUNDS, "more if the validation score is still rising at the end")
    if (epochs := min(round(STEPS / ceil(pool.rows / devices / batch)), MOST_EPOCHS)) > 1:
        sheet.set("training", "epochs", epochs, "a device has few images, so it goes over them several times a round")
    sheet.set("methods.randomize", "flip", True, "false if left and right are told apart")
    sheet.found["training"] = f"{model}; {ROUNDS} rounds of {counted(devices, 'device')}; {pool.rows:,} images"
