"""Images whose labels are files of their own, such as masks or boxes: which file is whose, and the table of readers.

Such a label covers all of its image, so the whole image is stretched to `data.shape`, and none of it is cropped.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data import images
from fedge_agent.data.notes import Notes
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.sources import Source, find
from fedge_core.job import Data
from fedge_core.names import fold
from fedge_core.tasks import TaskName

# By task: a module of this package, and its `Annotator`.
ANNOTATORS: dict[TaskName, tuple[str, str]] = {"segmentation": ("masks", "Masks"), "detection": ("boxes", "Boxes")}
LABEL_SUFFIXES = (".xml", ".txt", ".names", ".yaml", ".yml", ".tif", ".tiff", ".gif")  # besides those of images

# The parts of a folder's name that say what its files are for, and so differ between an image and its label.
ROLES = re.compile(
    r"left_?img8bit|gt_?(fine|coarse)|(jpe?g|png)?images?|imgs?|photos?|frames?|rgb|masks?|label(s|led|ed)?"
    r"|ann(ot(ation)?)?s?|seg(mentations?(class)?)?|ground.?truth|gt|xmls?|dir|[\W_]"
)


class Annotator(ABC):
    """Reads one device's images with their labels. Each is one row, with the fields `x` and `y`."""

    type: np.dtype[Any]  # of one label, with its shape

    def __init__(self, data: Path, spec: Data) -> None:
        self.data, self.spec = data, spec

    @abstractmethod
    def is_label(self, source: Source) -> bool: ...

    @abstractmethod
    def read(self, reading: Reading, file: Source | None, picture: images.Picture) -> tuple[NDArray[Any], int] | None:
        """An image's label and its main class, from its label file if it has one. None leaves the image out."""

    def values(self, file: Source) -> list[str]:
        """The classes that a label file names, whatever the job's are. Empty if it proves to be no label file."""
        return []

    def numbering(self) -> list[str]:
        """The classes that `values` has met, in the order of their numbers, if the files give them any."""
        return []

    def stem(self, source: Source) -> str:
        """What a label file's name has in common with its image's."""
        return fold(source.path.stem)

    def shared(self) -> list[Source]:
        """Files on which the meaning of every label depends."""
        return []

    @property
    def row(self) -> np.dtype[Any]:
        return np.dtype([("x", np.uint8, self.spec.shape), ("y", self.type)])

    def sources(self, notes: Notes, *, labelled: bool = True) -> Iterator[Source]:
        """The images."""
        pictures, files, others = self._listed
        for source in others:
            notes.add(1, "file", "of another type", source)
        used = {file.name for file in self.files.values()}
        for source in files if labelled else ():
            if source.name not in used:
                notes.add(1, "label file", "that no image takes", source)
        return iter(pictures)

    def stamp(self, image: Source) -> str:
        file = self.files.get(image.name)
        return " ".join([image.stamp(), *([file.name, file.stamp()] if file else []), self._shared_stamp])

    def rows(self, reading: Reading) -> Iterator[Rows]:
        if not (picture := images.picture_of(reading)):
            return
        if found := self.read(reading, self.files.get(reading.source.name), picture):
            row = np.empty(1, self.row)
            row["x"], row["y"] = picture.pixels, found[0]
            yield reading.rows(row, np.array([found[1]]))

    def choose(self, image: Source, files: list[Source]) -> Source:
        """Of several label files that fit one image."""
        raise image.error(f"has two label files, {files[0].name} and {files[1].name}; keep one")

    @cached_property
    def _shared_stamp(self) -> str:
        return " ".join(f"{source.name} {source.stamp()}" for source in self.shared())

    @cached_property
    def _listed(self) -> tuple[list[Source], list[Source], list[Source]]:
        pictures, files, others = list[Source](), list[Source](), list[Source]()
        shared = {source.name for source in self.shared()}
        for source in find(self.data):
            is_image = source.name.lower().endswith(images.SUFFIXES)
            if source.path == self.data:
                pictures.append(source)
            elif source.name not in shared:
                (files if self.is_label(source) else pictures if is_image else others).append(source)
        return pictures, files, others

    @cached_property
    def files(self) -> dict[str, Source]:
        """By image. A name that several images have, such as 0001.jpg, is looked for in the matching folder only."""
        pictures, files, _ = self._listed
        named, placed = defaultdict[str, list[Source]](list), defaultdict[tuple[str, ...], list[Source]](list)
        for file in files:
            # a.jpg.png is the label of a.jpg.
            stem = re.sub(r"\.(jpe?g|png|bmp|webp)$", "", self.stem(file))
            named[stem].append(file)
            placed[(stem, *_place(file))].append(file)
        stems, found = Counter(map(self.image_stem, pictures)), {}
        for image in pictures:
            stem = self.image_stem(image)
            if fitting := placed.get((stem, *_place(image))) or (stems[stem] == 1 and named.get(stem)):
                found[image.name] = fitting[0] if len(fitting) == 1 else self.choose(image, fitting)
        return found

    def image_stem(self, image: Source) -> str:
        return fold(image.path.stem)


def annotator_for(data: Path, spec: Data) -> Annotator | None:
    if spec.task not in ANNOTATORS:
        return None
    module, name = ANNOTATORS[spec.task]
    annotator: Annotator = getattr(import_module(f"{__package__}.{module}"), name)(data, spec)
    return annotator


def _place(source: Source) -> tuple[str, ...]:
    return tuple(filter(None, (ROLES.sub("", fold(folder)) for folder in source.name.split("/")[:-1])))
