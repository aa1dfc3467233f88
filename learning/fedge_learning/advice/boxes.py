"""A detection job's classes, shape and training, from the boxes that its images have."""

from math import ceil

from fedge_core.description import FEWEST
from fedge_core.errors import DataError, listed
from fedge_core.job.boxes import MOST_BOXES, STRIDE, USUAL_BOXES
from fedge_learning.advice.pool import Pool, merged
from fedge_learning.advice.sheet import Sheet

SIDE = 222  # pixels, of a square with the same area; 640 by 480 becomes 256 by 192
BATCH, STEPS, MOST_EPOCHS, ROUNDS = 4, 16, 4, 60  # STEPS in a round, for a typical device


def write(sheet: Sheet, pool: Pool) -> None:
    annotations = [found.annotations for found in pool.devices.values() if found.annotations]
    seen = merged(each.values for each in annotations)
    if not (names := sorted(name for name, images in seen.items() if images >= FEWEST)):
        raise DataError(f"detection needs a class that is in at least {FEWEST} images of the training devices")
    if all(name.isascii() and name.isdecimal() and len(name) < 9 for name in names):
        why = "The labels' own numbers. With a classes.txt beside them, init would take its names."
        sheet.set("data", "classes", sorted(set(map(int, names))), why)
    else:
        sheet.set("data", "classes", names, "The exported model gives a box's class as its place in this list.")
    sheet.found["classes"] = f"{len(names)}: {listed([f'{name} in {seen[name]:,} images' for name in names], 12)}"
    if rare := sorted(seen.keys() - set(names)):
        sheet.problems.append(f"left out classes that are in fewer than {FEWEST} images: {listed(rare)}")
    if (most := max(each.most for each in annotations)) > USUAL_BOXES:
        sheet.set("data", "max_boxes", min(most, MOST_BOXES), "an image with more is left out")

    channels = 3 if any(not size.startswith("1x") for size in pool.shapes) else 1
    _, height, width = map(int, pool.shapes.most_common(1)[0][0].split("x"))
    scale = min(SIDE / (height * width) ** 0.5, 1)
    shape = channels, *(max(round(side * scale / STRIDE), 1) * STRIDE for side in (height, width))
    sheet.set("data", "shape", shape, "channels, height, width; the smallest objects should be 12 pixels across in it")
    sheet.found["kind"] = f"images with boxes, most often {width} by {height}, scaled to {shape[2]} by {shape[1]}"

    devices = len(pool.devices)
    sheet.set("model", "name", "detector", 'or your own, as "file.py:Class"; see docs/detection.md')
    sheet.set("training", "rounds", ROUNDS, "more if the validation score is still rising at the end")
    if (epochs := min(max(round(STEPS / ceil(pool.rows / devices / BATCH)), 1), MOST_EPOCHS)) > 1:
        sheet.set("training", "epochs", epochs, "a device has few images, so it goes over them several times a round")
    sheet.set("methods.randomize", "flip", True, "false if left and right are told apart")
    sheet.found["training"] = (
        f"detector; {ROUNDS} rounds of {devices} device{'s' * (devices > 1)}; {pool.rows:,} images"
    )
