"""A detection job's classes, from the boxes that its images have."""

from collections.abc import Iterable

from fedge_core.description import FEWEST
from fedge_core.errors import DataError, listed
from fedge_core.job.boxes import MOST_BOXES, USUAL_BOXES
from fedge_core.names import fold
from fedge_learning.advice.pool import Pool, merged
from fedge_learning.advice.sheet import Sheet

UNLISTED = "has no list of classes, so its numbers are taken for places in data.classes; give it a classes.txt"


def write(sheet: Sheet, pool: Pool) -> None:
    """Classes stay in the order of the labels' own list, so that a board which lacks the list reads them alike."""
    annotations = {device: found.annotations for device, found in pool.devices.items() if found.annotations}
    named = {device: own.values for device, own in annotations.items() if not _are_numbers(own.values)}
    for device, own in annotations.items():
        if named and own.values and device not in named:
            sheet.flag(device, UNLISTED)
    seen = merged(named.values() or (own.values for own in annotations.values()))
    fullest = max(map(list, named.values()), key=len, default=[])
    places = {fold(name): at for at, name in enumerate(fullest)}
    common = (name for name, images in seen.items() if images >= FEWEST)
    if not (names := sorted(common, key=lambda name: (places.get(fold(name), len(places)), name))):
        raise DataError(f"detection needs a class that is in at least {FEWEST} images of the training devices")
    if _are_numbers(names):
        why = "The labels' own numbers. With a classes.txt beside them, init would take its names."
        sheet.set("data", "classes", sorted(set(map(int, names))), why)
    else:
        sheet.set("data", "classes", names, "The exported model gives a box's class as its place in this list.")
    sheet.found["classes"] = f"{len(names)}: {listed([f'{name} in {seen[name]:,} images' for name in names], 12)}"
    if rare := sorted(seen.keys() - set(names)):
        sheet.problems.append(f"left out classes that are in fewer than {FEWEST} images: {listed(rare)}")
    if (most := max(own.most for own in annotations.values())) > USUAL_BOXES:
        sheet.set("data", "max_boxes", min(most, MOST_BOXES), "an image with more is left out")


def _are_numbers(names: Iterable[str]) -> bool:
    return all(name.isascii() and name.isdecimal() and len(name) < 9 for name in names)
