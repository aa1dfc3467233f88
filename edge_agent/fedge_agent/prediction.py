"""What a model says of one sample."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

UNKNOWN = "unknown"

Errors = NDArray[np.float64]  # one for each sample


class Box(Struct, gc=False):
    label: str
    score: float
    box: tuple[float, ...]  # left, top, right and bottom, in pixels


class Prediction(Struct, omit_defaults=True, gc=False):
    """A classifier gives `label` and `probabilities`, and a regression `value`."""

    file: Path | str
    row: int  # where the sample starts: its first data row, or its number in an array, counted from 1
    label: str | None = None
    probabilities: dict[str, float] | None = None
    value: float | None = None
    score: float | None = None  # of a detector of anomalies, as are the next two
    anomalous: bool | None = None  # whether that is over 1
    alarm: Literal["start", "on", "end"] | None = None
    boxes: list[Box] | None = None  # best first
    width: int | None = None  # of the image
    height: int | None = None
    shares: dict[str, float] | None = None  # of the image, by class
    mask: bytes | None = None  # a PNG at the model's size, whose values are positions in the classes
    mask_file: Path | None = None  # the same at the image's own size, if `predict` was asked to write it
    outputs: dict[str, Any] | None = None  # those that the user's own task adds
    unknown: bool | None = None  # None if the model cannot tell
    novelty: float | None = None  # above 1 it is unknown; so it is, with no novelty, if its outputs are not numbers
    time: float | None = None  # from a live source: the Unix time at which its last sample had arrived
    device: str | None = None  # from an agent, as is `release`
    release: int | None = None
