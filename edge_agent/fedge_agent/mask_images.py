"""A segmenter's probabilities as a mask, and a mask as a PNG."""

from io import BytesIO

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.samples import Floats
from fedge_core.job import Data
from fedge_core.job.masks import COLOURED, values_of


def likeliest(probabilities: Floats) -> NDArray[np.uint8]:
    return np.asarray(probabilities.argmax(0), np.uint8)


def enlarged(probabilities: Floats, width: int, height: int) -> NDArray[np.uint8]:
    """The mask at another size. Probabilities are stretched, not classes, so that its edges come out smooth."""
    from PIL import Image

    mask, best = np.zeros((height, width), np.uint8), np.zeros((height, width), np.float32)
    for index in np.unique(likeliest(probabilities)).tolist():
        plane = np.asarray(Image.fromarray(probabilities[index]).resize((width, height), Image.Resampling.BILINEAR))
        mask[plane > best] = index
        np.maximum(best, plane, out=best)
    return mask


def as_png(mask: NDArray[np.uint8], spec: Data) -> bytes:
    """Its values are positions in the classes, and its palette shows them in the job's colours or in Pascal VOC's."""
    from PIL import Image

    palette = [_voc_colour(index) for index in range(len(spec.classes))]
    for value, index in reversed(values_of(spec).items()):
        if value >= COLOURED:
            palette[index] = value - COLOURED
    image, file = Image.fromarray(mask), BytesIO()
    image.putpalette(b"".join(colour.to_bytes(3, "big") for colour in palette))
    image.save(file, "PNG")
    return file.getvalue()


def from_png(file: bytes) -> NDArray[np.uint8]:
    from PIL import Image

    return np.asarray(Image.open(BytesIO(file), formats=["PNG"]))


def _voc_colour(index: int) -> int:
    """The index's bits are dealt to red, green and blue in turn, from each one's highest down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))
