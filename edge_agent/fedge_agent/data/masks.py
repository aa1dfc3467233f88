"""Masks: images whose pixels say the class of each pixel of another. Which files they are, and how they lie on it."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data import images
from fedge_agent.data.annotations import Annotator
from fedge_agent.data.legend import Legend, Unfit, patches, swatches
from fedge_agent.data.reading import Reading
from fedge_agent.data.sources import Source
from fedge_core.job import Data
from fedge_core.job.masks import VOID, as_written
from fedge_core.names import fold

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (*images.SUFFIXES, ".tif", ".tiff", ".gif")
FORMATS = (*images.FORMATS, "TIFF", "GIF")
MASK_FOLDER = re.compile(
    r"mask|label(?!l?ed)|annot|segmentation|trimap|ground.?truth|gt.?fine|(^|[\W_])(anns?|gt|segs?)([\W_]|$)"
)
IMAGE_FOLDER = re.compile(r"image|img|photo|frame")
WORDS = r"masks?|labels?|gt|seg|segmentation|annotation|gtfine_label(train)?ids"
MASK_NAME = re.compile(rf"[-_. ]({WORDS})$|^(mask|label|gt|seg)(?=[-_ 0-9])[-_ ]?")
IMAGE_NAME = re.compile(r"[-_. ](image|img|rgb|sat|leftimg8bit)$|^(image|img)(?=[-_ 0-9])[-_ ]?")
SLACK = 0.02  # between the proportions of an image and its mask, beyond a pixel's rounding
COMPARED = 100  # masks, by their palettes
REORDERED = (
    "has a palette in another order than other masks', so its indices are no classes; "
    'list the colours, as in data.label_values = { road = ["#804080"] }'
)


class Masks(Annotator):
    def __init__(self, data: Path, spec: Data) -> None:
        super().__init__(data, spec)
        self.type, self._legend = np.dtype((np.uint8, spec.shape[1:])), Legend(spec)

    def is_label(self, source: Source) -> bool:
        return is_mask(source)

    def stem(self, source: Source) -> str:
        return IMAGE_NAME.sub("", _bare(source))

    def image_stem(self, image: Source) -> str:
        return IMAGE_NAME.sub("", fold(image.path.stem))

    def choose(self, image: Source, files: list[Source]) -> Source:
        exact = [file for file in files if _bare(file) == fold(image.path.stem)]
        return exact[0] if len(exact) == 1 else super().choose(image, files)

    def read(
        self, reading: Reading, file: Source | None, picture: images.Picture
    ) -> tuple[NDArray[np.uint8], int] | None:
        assert reading.labels
        notes, image = reading.notes, reading.source
        if not file or not _fits(file, image):
            notes.add(1, "image", "with no mask", image)
            return None
        try:
            with file.reading():
                mask, turn = opened(file.path)
            if not self._legend.coloured and self._is_reordered(mask):
                raise Unfit(REORDERED)
            if turn is None and picture.turn is not None:
                # Some tools show an image as its EXIF turns it, and some as it is stored.
                if not _alike(mask.size, picture):
                    turn = picture.turn
                elif picture.turn not in images.SIDEWAYS or _alike(mask.size[::-1], picture):
                    notes.add(1, "mask", "to be upright, though EXIF turns the image", file, verb="took")
            if not _alike(mask.size[::-1] if turn in images.SIDEWAYS else mask.size, picture):
                raise images.Unreadable("has other proportions")
            size = self.spec.shape[1:] if turn in images.SIDEWAYS else self.spec.shape[:0:-1]
            classes, unlisted = self._legend.classes(mask, size, turn)
        except images.Unreadable as reason:
            notes.add(1, "image", f"whose mask {reason}", image)
            return None
        except Unfit as fault:
            raise file.error(*fault.args) from None
        if unlisted:
            notes.add(unlisted, "pixel", "whose value is neither in data.label_values nor in data.void", file)
        counts = np.bincount(classes.ravel(), minlength=VOID)[:VOID]
        if not counts.any():
            notes.add(1, "image", "whose mask is all void", image)
            return None
        reading.labels.met.classes.update(np.flatnonzero(counts).tolist())
        return classes, int(counts.argmax())

    def values(self, file: Source) -> list[str]:
        try:
            with file.reading():
                mask, _ = opened(file.path)
        except images.Unreadable as reason:
            raise file.error(str(reason)) from None
        return [str(as_written(value)) for value in patches(mask.convert("RGBA") if self._is_reordered(mask) else mask)]

    def _is_reordered(self, mask: "Image") -> bool:
        """A PNG optimizer, or a GIF's writer, gives each coloured mask a palette of its own."""
        pairs = own | self._swatches if (own := swatches(mask)) else own
        return any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))

    @cached_property
    def _swatches(self) -> set[tuple[int, int]]:
        files, found = [*self.files.values()], set[tuple[int, int]]()
        for file in files[:: -(-len(files) // COMPARED)]:
            with file.reading(), suppress(images.Unreadable):
                found |= swatches(opened(file.path)[0])
        return found


def is_mask(source: Source) -> bool:
    """By the nearest folder that says what it holds, by its own name, or as a PNG beside a JPEG of that name."""
    *folders, name = fold(source.name).split("/")
    if not name.endswith(SUFFIXES):
        return False
    folder = next((each for each in reversed(folders) if MASK_FOLDER.search(each) or IMAGE_FOLDER.search(each)), "")
    if MASK_FOLDER.search(folder):
        return True
    is_photo = name.endswith((".jpg", ".jpeg"))
    if MASK_NAME.search(fold(source.path.stem)):
        return not (folder and is_photo)
    return not is_photo and any(source.path.with_suffix(suffix).is_file() for suffix in (".jpg", ".jpeg", ".JPG"))


def opened(path: Path) -> tuple["Image", int | None]:
    """A mask, and the transposition that its own EXIF asks for."""
    from PIL import Image

    with path.open("rb") as file:
        try:
            mask = Image.open(file, formats=FORMATS)
            if mask.width * mask.height > images.MOST_PIXELS:
                raise Image.DecompressionBombError
            mask.load()  # which turns a TIFF, and clears its tag
            return mask, images.TURNS.get(mask.getexif().get(images.ORIENTATION, 1))
        except Image.DecompressionBombError:
            raise images.Unreadable(f"has over {images.MOST_PIXELS // 10**6} million pixels") from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise images.Unreadable("cannot be decoded") from None


def _bare(mask: Source) -> str:
    """Its name, without what marks it as a mask."""
    stem = fold(mask.path.stem)
    return MASK_NAME.sub("", stem, 1) if not mask.path.stem.endswith("_L") else stem[:-2]


def _fits(mask: Source, image: Source) -> bool:
    """img_1.jpg takes mask_1.png, but not 1.png, which may be that of 1.jpg."""
    own = _bare(mask)
    return own != fold(mask.path.stem) or own in (fold(image.path.stem), fold(image.path.name))


def _alike(size: tuple[int, ...], picture: images.Picture) -> bool:
    across, down = size[0] * picture.height, size[1] * picture.width
    return abs(across - down) <= SLACK * across + min(max(size), max(picture.width, picture.height))
