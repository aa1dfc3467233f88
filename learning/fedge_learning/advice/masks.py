"""A segmentation job's classes, from the values that its masks hold."""

from itertools import pairwise

from fedge_core.errors import DataError, listed
from fedge_core.job.masks import COLOURED, VOID, as_written, pixel_value
from fedge_learning.advice.pool import Pool, added
from fedge_learning.advice.sheet import Sheet

WHITES = {255, 65535}
APART = 16  # grey levels


def write(sheet: Sheet, pool: Pool) -> None:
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
    if VOID in values and all(b - a >= APART for a, b in pairwise(values)):  # shades to see, of which white is one
        numbers = values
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
    if void := [value for value in values if value not in numbers]:
        sheet.set("data", "void", void, "pixels with these values are neither learnt from nor scored")
    else:
        why = "If one of the values marks pixels that nobody labelled, take its class out, and list it here:"
        sheet.offer("data", "void", [as_written(numbers[-1 if dense else 0])], why)
    sheet.found["classes"] = f"{len(numbers)}, of the masks' values {listed([str(as_written(v)) for v in numbers], 12)}"
