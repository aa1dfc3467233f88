"""Images with Pascal VOC or YOLO labels, for detection. docs/detection.md has the rules."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data import images
from fedge_agent.data.annotations import Annotator
from fedge_agent.data.box_files import BoxFile, Drawn, Faulty, box_file
from fedge_agent.data.class_lists import ClassList, ClassLists
from fedge_agent.data.names import NUMBER
from fedge_agent.data.reading import Reading
from fedge_agent.data.sources import Source, find
from fedge_core.job import Data
from fedge_core.job.boxes import CLASS, COLUMNS, DIFFICULT, EMPTY

SLACK = 2.0  # pixels, by which tools' rounding may put a box past an edge
SAME_PROPORTIONS = 0.01
THINNEST = 0.5  # pixels
# What data sets keep beside their labels: lists of images, and Pascal VOC's masks, which are no samples.
LISTS = re.compile(r"(^|/)(imagesets/.*|(train|val|valid|trainval|test|readme[^/]*|license)\.txt)$")
MASKS = re.compile(r"(^|/)segmentation(class|object)\w*/")
# By Pillow's transposition, for those that turn an image on its side: whether the new x and y run backwards.
BACKWARDS = {2: (False, True), 4: (True, False), 5: (False, False), 6: (True, True)}


class Boxes(Annotator):
    def __init__(self, data: Path, spec: Data) -> None:
        super().__init__(data, spec)
        self.type = np.dtype((np.float32, (spec.box_slots, COLUMNS)))

    def is_label(self, source: Source) -> bool:
        return (name := source.name.lower()).endswith((".xml", ".txt")) or bool(MASKS.search(name))

    def shared(self) -> list[Source]:
        pictured = {self.image_stem(each) for each in self._all if each.name.lower().endswith(images.SUFFIXES)}
        lists = [each for each in self._all if LISTS.search(each.name.lower()) and self.stem(each) not in pictured]
        return self._lists.sources + lists

    def choose(self, image: Source, files: list[Source]) -> Source:
        """A converter leaves both kinds, and only Pascal VOC's says what is difficult."""
        kinds = ([file for file in files if file.name.lower().endswith(suffix)] for suffix in (".xml", ".txt"))
        best = next(filter(None, kinds), files[:1])
        return best[0] if len(best) == 1 else super().choose(image, best)

    def read(self, reading: Reading, file: Source | None, picture: images.Picture) -> tuple[NDArray[Any], int] | None:
        if not file or MASKS.search(file.name.lower()):
            reading.notes.add(1, "image", "with no label file, not even an empty one", reading.source)
            return None
        try:
            rows = self._rows(reading, file, picture)
        except Faulty as fault:
            reading.notes.add(1, "image", f"whose label file {fault.reason}", file, fault.line)
            return None
        if len(rows) > (slots := self.spec.box_slots):
            reading.notes.add(1, "image", f"with more boxes than data.max_boxes, which is {slots}", file)
            return None
        label = np.zeros((slots, COLUMNS), np.float32)
        label[:, CLASS], label[: len(rows)] = EMPTY, rows
        return label, int(np.bincount(rows[:, CLASS].astype(np.int64), minlength=1).argmax())

    def values(self, file: Source) -> list[str]:
        try:
            return [] if MASKS.search(file.name.lower()) else [str(box.label) for box in self._named(file).boxes]
        except Faulty as fault:
            raise file.error(fault.reason, line=fault.line) from None

    def numbering(self) -> list[str]:
        names = max((each.names for each in self._lists.used()), key=len, default={})
        return [names[number] for number in sorted(names)]

    def _named(self, file: Source) -> BoxFile:
        """With names in place of YOLO's numbers."""
        listed = self._lists.of(file) if file.name.lower().endswith(".txt") else None
        found = box_file(file, poses=bool(listed and listed.poses))
        return replace(found, boxes=[box._replace(label=self._name(box, listed)) for box in found.boxes])

    def _name(self, box: Drawn, listed: ClassList | None) -> str:
        """With no list, a number is a place in the job's classes, unless their labels are numbers themselves."""
        if isinstance(box.label, str) or (not listed and self._numbered):
            return str(box.label)
        names = listed.names if listed else dict(enumerate(self.spec.class_names))
        if box.label not in names:
            raise Faulty(f"has a class number beyond {listed.source.name if listed else 'data.classes'}", box.line)
        return names[box.label]

    def _rows(self, reading: Reading, file: Source, picture: images.Picture) -> NDArray[np.float64]:
        assert reading.labels
        found, size = self._named(file), np.array([picture.width, picture.height])
        rows = np.zeros((len(found.boxes), COLUMNS))
        corners = np.reshape([box.corners for box in found.boxes], (-1, 2, 2))
        if found.in_pixels:
            corners = _in_fractions(corners, found.size, picture, reading, file)
        corners = corners.clip(0, 1)
        sound = ((corners[:, 1] - corners[:, 0]) * size >= THINNEST).all(1)
        reading.labels.unit = "object"
        for row, box, usable in zip(rows, found.boxes, sound, strict=True):
            index = reading.labels.one(str(box.label), 1, file, box.line)
            if index is not None and not usable:
                reading.notes.add(1, "object", "whose box has no area inside its image", file, box.line)
            row[CLASS], row[DIFFICULT] = EMPTY if index is None or not usable else index, box.difficult
        rows[:, :4] = corners.reshape(-1, 4)
        # Some tools write an object twice, and the second could never be found.
        rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
        return np.asarray(rows[rows[:, CLASS] != EMPTY])

    @cached_property
    def _all(self) -> list[Source]:
        return [*find(self.data)]

    @cached_property
    def _lists(self) -> ClassLists:
        return ClassLists(self._all)

    @cached_property
    def _numbered(self) -> bool:
        return any(NUMBER.fullmatch(label) for label, _ in self.spec.labels)


def _in_fractions(
    corners: NDArray[Any], said: tuple[float, float] | None, picture: images.Picture, reading: Reading, file: Source
) -> NDArray[Any]:
    """`corners` is [boxes, 2, 2], in pixels. A file that gives its image another size may be right about its own."""
    real = picture.width, picture.height
    if said in (None, real) or not len(corners):
        return np.asarray(corners / real)
    assert said
    fits_said, fits_real = (bool((corners <= np.add(size, SLACK)).all()) for size in (said, real))
    if said == real[::-1] and picture.turn in BACKWARDS and (fits_said or not fits_real):
        turned = (corners / said)[:, :, ::-1]  # drawn by a tool that ignores EXIF
        return np.sort(np.where(BACKWARDS[picture.turn], 1 - turned, turned), 1)
    resized = abs(said[0] * real[1] / (said[1] * real[0]) - 1) < SAME_PROPORTIONS
    if fits_said == fits_real and not resized:
        raise Faulty("gives another <size>, and does not show whether its boxes go by that or by the image's")
    if fits_real and not fits_said:
        reading.notes.add(1, "label file", "whose boxes do not fit its <size>", file, verb="used the image's size for")
        return np.asarray(corners / real)
    reading.notes.add(1, "image", "whose label file gives another <size>", file, verb="scaled the boxes of")
    return np.asarray(corners / said)
