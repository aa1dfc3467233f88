"""A segmentation job's classes, shape and training, from the values that its masks hold."""

from math import ceil

from fedge_core.errors import DataError, listed
from fedge_core.job.masks import COLOURED, VOID, as_written, pixel_value
from fedge_learning.advice.pool import Pool, added
from fedge_learning.advice.sheet import Sheet

SIDE = 112  # pixels, of a square with the same area
BATCH, STEPS, MOST_EPOCHS, ROUNDS = 8, 16, 4, 60  # STEPS in a round, for a typical device
WHITES = {255, 65535}


def write(sheet: Sheet, pool: Pool) -> None:
    _classes(sheet, pool)
    channels = 3 if any(not size.startswith("1x") for size in pool.shapes) else 1
    _, height, width = map(int, pool.shapes.most_common(1)[0][0].split("x"))
    scale = min(SIDE / (height * width) ** 0.5, 1)
    shape = channels, *(max(round(side * scale / 8), 1) * 8 for side in (height, width))
    sheet.set("data", "shape", shape, "channels, height, width; larger finds thinner things, and trains more slowly")
    sheet.found["kind"] = f"images with masks, most often {width} by {height}, scaled to {shape[2]} by {shape[1]}"

    devices = len(pool.devices)
    sheet.set("model", "name", "unet", 'or your own, as "file.py:Class"; see docs/segmentation.md')
    sheet.set("training", "rounds", ROUNDS, "more if the validation score is still rising at the end")
    if (epochs := min(max(round(STEPS / ceil(pool.rows / devices / BATCH)), 1), MOST_EPOCHS)) > 1:
        sheet.set("training", "epochs", epochs, "a device has few images, so it goes over them several times a round")
    sheet.set("methods.randomize", "flip", True, "false if left and right are told apart")
    sheet.found["training"] = f"unet; {ROUNDS} rounds of {devices} device{'s' * (devices > 1)}; {pool.rows:,} images"


def _classes(sheet: Sheet, pool: Pool) -> None:
    seen = added(found.annotations.values for found in pool.devices.values() if found.annotations)
    values = sorted({value for value in map(pixel_value, seen) if value is not None})
    if values and values[-1] >= COLOURED:
        # A mask that happens to have only greys is described by numbers.
        values = sorted({value if value >= COLOURED else COLOURED + min(value, 255) * 0x010101 for value in values})
    numbers = [value for value in values if value not in WHITES]
    if set(numbers) <= {0} and len(values) > len(numbers):
        sheet.set("data", "classes", ["background", "object"], "black and white in the masks; any names will do")
        sheet.found["classes"] = "2: black and white"
        return
    if not 2 <= len(numbers) <= VOID:
        raise DataError(f"segmentation needs 2 to {VOID} classes, and the training devices' masks have {len(numbers)}")
    # A gap is most likely a class that the training devices seldom see.
    dense = numbers[0] >= 0 and numbers[-1] < min(2 * len(numbers), VOID)
    numbers = list(range(numbers[-1] + 1)) if dense else numbers
    names = [f"class{value if value < COLOURED else at}" for at, value in enumerate(numbers)]
    why = "In the order of the masks' values, from 0." if dense else "In the order of the model's outputs."
    sheet.set("data", "classes", names, f"{why} Any names will do{', if changed below too' * (not dense)}.")
    if not dense:
        sheet.set("data", "label_values", {name: [as_written(v)] for name, v in zip(names, numbers, strict=True)})
    if void := [value for value in values if value in WHITES]:
        sheet.set("data", "void", void, "pixels with these values are neither learnt from nor scored")
    else:
        why = "If one of the values marks pixels that nobody labelled, take its class out, and list it here:"
        sheet.offer("data", "void", [as_written(numbers[-1 if dense else 0])], why)
    sheet.found["classes"] = f"{len(numbers)}, of the masks' values {listed([str(as_written(v)) for v in numbers], 12)}"
