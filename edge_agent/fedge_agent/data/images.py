"""JPEG, PNG, BMP and WebP files, as upright bytes [channels, height, width]."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.reading import Reading, Rows
from fedge_core.job import Data
from fedge_core.tasks import TASKS

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
MOST_PIXELS = 40_000_000  # once a JPEG's decoder has scaled it down; each takes 4 bytes
ORIENTATION = 0x0112  # EXIF's tag
# By orientation, Pillow's transposition. Its own exif_transpose also rewrites the EXIF, and fails on odd tags.
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
SIDEWAYS = 2, 4, 5, 6


class Unreadable(Exception):
    """Its argument follows "left out 1 image"."""


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.uint8]
    width: int  # of the file's image, once upright
    height: int
    turn: int | None  # Pillow's transposition, which made it so


def read(reading: Reading) -> Iterator[Rows]:
    if picture := picture_of(reading):
        yield reading.rows(picture.pixels[None], reading.folder_labels(1))


def picture_of(reading: Reading) -> Picture | None:
    with reading.source.reading():
        try:
            return decoded(reading.source.path, reading.spec)
        except Unreadable as reason:
            reading.notes.add(1, "image", str(reason), reading.source)
            return None


def decoded(path: Path, spec: Data) -> Picture:
    from PIL import Image

    channels, height, width = spec.shape
    with path.open("rb") as file:
        try:
            image: Any = Image.open(file, formats=FORMATS)
            turn, size = _turn(image), image.size
            image.draft(None, (height, width) if turn in SIDEWAYS else (width, height))
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "PNG":
                turn = TURNS.get(image.getexif().get(ORIENTATION))
            values = fitted(image if turn is None else image.transpose(turn), channels, height, width, is_whole(spec))
            across, down = size[::-1] if turn in SIDEWAYS else size
            return Picture(values, across, down, turn)
        except Image.DecompressionBombError:
            raise Unreadable(f"of over {MOST_PIXELS // 10**6} million pixels") from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise Unreadable("that cannot be decoded") from None


def is_whole(spec: Data) -> bool:
    return TASKS[spec.task].placed


def fitted(image: "Image", channels: int, height: int, width: int, whole: bool = False) -> NDArray[np.uint8]:
    """Scaled to cover the shape and cropped at its centre, or else stretched `whole`."""
    from PIL import Image, ImageOps

    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    clear = "transparency" in image.info or image.mode in ("RGBA", "LA", "PA")
    if image.mode != (mode := "RGBA" if clear else "RGB" if channels == 3 else "L"):
        image = image.convert(mode)
    if image.size != (width, height):
        size, smoothly = (width, height), Image.Resampling.BILINEAR
        image = image.resize(size, smoothly) if whole else ImageOps.fit(image, size, smoothly)
    if clear:
        # What lies under transparent pixels is arbitrary, and often the same black as the drawing.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image).convert("RGB" if channels == 3 else "L")
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def shape_of(path: Path) -> tuple[int, int, int] | None:
    """Channels, height and width, from the file's header. None if it has none."""
    from PIL import Image

    try:
        with Image.open(path, formats=FORMATS) as image:
            width, height = image.size[::-1] if _turn(image) in SIDEWAYS else image.size
            return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return None


def size_of(path: Path) -> tuple[int, int]:
    """The width and height of an image that `decoded` has taken, once upright."""
    from PIL import Image

    with Image.open(path, formats=FORMATS) as image:
        return image.size[::-1] if TURNS.get(image.getexif().get(ORIENTATION, 1)) in SIDEWAYS else image.size


def _turn(image: "Image") -> int | None:
    """From the file's header. A PNG's EXIF may follow its pixels, so asking for that would decode them all."""
    return None if image.format == "PNG" else TURNS.get(image.getexif().get(ORIENTATION, 1))
