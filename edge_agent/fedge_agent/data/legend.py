"""What the values of a mask's pixels mean. Where a mask could mean two things, it is refused."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.samples import Integers
from fedge_core.job import Data
from fedge_core.job.masks import COLOURED, VOID, as_written, pixel_value, values_of

if TYPE_CHECKING:
    from PIL.Image import Image

WHITES = 255, 65535
SHADES = 4  # between black and white, from which on they are a smooth edge and not classes
BLUR = 40  # how far a JPEG moves a colour, away from edges
UNLISTED = -1
LOOKED_AT = 256  # pixels a side, when there is no job


class Unfit(Exception):
    """Its arguments are the cause, and the same without the mask's values if it quotes any."""


class Legend:
    def __init__(self, spec: Data) -> None:
        count = len(spec.classes)
        self._void = {value: VOID for each in spec.void if (value := pixel_value(each)) is not None}
        listed = values_of(spec)
        self.coloured = any(value >= COLOURED for value in listed)
        self._by_position = listed == {index: index for index in range(count)}
        self._binary = self._by_position and count == 2 and not self._void.keys() & WHITES
        self._meanings = dict.fromkeys(WHITES, 1 if self._binary else VOID) | listed | self._void
        self._count = count

    def classes(self, mask: "Image", size: tuple[int, ...], turn: int | None) -> tuple[NDArray[np.uint8], int]:
        """Each pixel's class, at that width and height and then turned, and how many had a value that is not listed."""
        small = shrunk(mask, size, turn)
        values = colours(small) if self.coloured else self._numbers(mask, small)
        found, places, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
        meanings = np.array([self._meanings.get(value, UNLISTED) for value in found.tolist()])
        if self.coloured and mask.format == "JPEG":
            meanings = self._nearest(found)
        if self._by_position and found.tolist() == [0, 255] and 255 not in self._void and self._count > 2:
            raise Unfit(
                f"is black and white, for {self._count} classes; if white means no class, set data.void = [255]"
            )
        unlisted = np.where(meanings == UNLISTED, counts, 0)
        if unlisted.any() and (self._by_position or 2 * unlisted.sum() > values.size):
            raise self._stranger(int(found[unlisted.argmax()]))
        return np.where(unlisted, VOID, meanings).astype(np.uint8)[places].reshape(values.shape), int(unlisted.sum())

    def _numbers(self, mask: "Image", small: "Image") -> Integers:
        if small.mode == "P" and not self._is_of_greys(small):
            return np.asarray(small, np.int64)
        if self._binary and (alpha := _cut_out(small)) is not None:
            return alpha
        values = numbers(small, lossy=mask.format == "JPEG")
        if self._binary and values.max() < COLOURED and not small.mode.startswith(("I", "F")):
            shades = {value for value, count in enumerate(mask.convert("L").histogram()) if count}
            smooth = mask.format == "JPEG" or np.count_nonzero(_is_shade(np.array([*shades]))) >= SHADES
            if smooth and max(shades) >= 255 - BLUR:
                return np.where(np.isin(values, list(self._void)), values, values > 127)
            if shades >= {1, 255}:
                raise Unfit(
                    "has both 1 and 255 for two classes; if 255 marks pixels with no class, set data.void = [255]"
                )
        if mask.format == "JPEG" and values.any():
            raise Unfit("is a JPEG, which blurs the numbers of classes into each other; save masks as PNG")
        return values

    def _is_of_greys(self, mask: "Image") -> bool:
        """A PNG optimizer gives a grey mask a palette, in an order of its own."""
        greys = set(mask.getpalette() or ())
        known = greys <= self._meanings.keys() or (
            self._binary and len(greys) >= SHADES + 2 and 1 not in np.asarray(mask)
        )
        return _has_greys(mask) and (known or not self._by_position)

    def _nearest(self, found: Integers) -> Integers:
        known = np.array([value for value in self._meanings if value >= COLOURED])
        gaps = np.abs(_channels(found)[:, None] - _channels(known)).max(2)
        meanings = np.array([self._meanings[value] for value in known.tolist()])
        return np.where(gaps.min(1) <= BLUR, meanings[gaps.argmin(1)], UNLISTED)

    def _stranger(self, value: int) -> Unfit:
        if value >= COLOURED and not self.coloured:
            cure = 'but the job gives none; list them, as in data.label_values = { road = ["#804080"] }'
            return Unfit(f"has colours such as {as_written(value)}, {cure}", f"has colours, {cure}")
        cure = "is no class; give it to one in data.label_values, or list it in data.void"
        if self._by_position:
            cure = f"is not among 0 to {self._count - 1}, the positions in data.classes, and so {cure}"
        return Unfit(f"has the value {as_written(value)}, which {cure}", f"has a value that {cure}")


def patches(mask: "Image") -> list[int]:
    """The values that cover some area, as a job would list them. Empty if it looks like a photograph."""
    small, lossy = shrunk(mask, (min(mask.width, LOOKED_AT), min(mask.height, LOOKED_AT))), mask.format == "JPEG"
    if _cut_out(small) is not None:
        return [0, 255]
    values = np.asarray(small, np.int64) if small.mode == "P" and not _has_greys(small) else numbers(small, lossy=lossy)
    shades = np.unique(values)
    flat, two_toned = _flat(values), np.mean((values < BLUR) | (values > 255 - BLUR)) > 0.9
    if two_toned and 255 - BLUR <= shades[-1] <= 255 and (lossy or np.count_nonzero(_is_shade(shades)) >= SHADES):
        return [0, 255]
    return [] if lossy or 4 * flat.size < values.size else np.unique(flat).tolist()


def _is_shade(values: Integers) -> NDArray[np.bool_]:
    """Well between black and white, so that a few classes numbered from 0 are none."""
    return (values >= BLUR) & (values < 255)


def _flat(values: Integers) -> Integers:
    """Those of the pixels that are the same as the next one down and the next across."""
    inner = values[:-1, :-1]
    return np.asarray(inner[(inner == values[1:, :-1]) & (inner == values[:-1, 1:])])


def _has_greys(mask: "Image") -> bool:
    """Whether its palette has nothing else."""
    palette = np.array(mask.getpalette() or [0, 0, 1]).reshape(-1, 3)
    return bool((palette == palette[:, :1]).all())


def swatches(mask: "Image") -> set[tuple[int, int]]:
    """The indices and colours of a palette that is not all grey, less any colour that pads it."""
    if mask.mode != "P" or _has_greys(mask):
        return set()
    palette = np.reshape(mask.getpalette() or (), (-1, 3)) @ [1 << 16, 1 << 8, 1]
    found, places, counts = np.unique(palette, return_index=True, return_counts=True)
    return set(zip(places[counts == 1].tolist(), found[counts == 1].tolist(), strict=True))


def shrunk(mask: "Image", size: tuple[int, ...], turn: int | None = None) -> "Image":
    from PIL import Image

    small = mask.resize((size[0], size[1]), Image.Resampling.NEAREST)
    return small if turn is None else small.transpose(Image.Transpose(turn))


def colours(mask: "Image") -> Integers:
    """What is transparent is black."""
    rgba = np.asarray(mask.convert("RGBA"), np.int64)
    return np.asarray(COLOURED + (rgba[..., :3] @ [1 << 16, 1 << 8, 1]) * (rgba[..., 3] > 127), np.int64)


def numbers(mask: "Image", *, lossy: bool = False) -> Integers:
    """A grey mask's values, in however many channels it is stored. Any other's colours."""
    if mask.mode.startswith(("I", "F")):
        return np.asarray(np.nan_to_num(np.asarray(mask), nan=VOID).round().clip(-(2**31), 2**31), np.int64)
    found = colours(mask)
    channels = _channels(found)
    return channels[..., 1] if np.ptp(channels, axis=-1).max() <= BLUR * lossy else found


def _cut_out(mask: "Image") -> Integers | None:
    """One colour on a clear ground: 1 where it is, even if it is black."""
    rgba = np.asarray(mask.convert("RGBA")) if mask.mode in ("RGBA", "LA") else None
    if rgba is None or (solid := rgba[..., 3] > 127).all() or (rgba[solid, :3] != rgba[solid, :3][:1]).any():
        return None
    found: Integers = solid.astype(np.int64)
    return found


def _channels(colours: Integers) -> Integers:
    return np.asarray(colours[..., None] >> np.array([16, 8, 0]) & 255)
