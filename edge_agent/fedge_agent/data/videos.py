"""Video files, as `data.rate` images a second. A row is one such period of the video."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedge_agent.camera.url import check_installed
from fedge_agent.data.images import fitted, is_whole
from fedge_agent.data.notes import Notes
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.sources import Source

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".wmv", ".flv"
RATE = 1.0  # where the job gives none
WHOLE = 10_000  # pixels: a side that no video is scaled down to


def read(reading: Reading) -> Iterator[Rows]:
    channels, height, width = reading.spec.shape
    for period, picture in _pictures(reading.source, reading.spec.rate or RATE, height, width, reading.notes):
        values = fitted(picture, channels, height, width, is_whole(reading.spec))
        rows = reading.rows(values[None], reading.folder_labels(1))
        yield replace(rows, numbers=np.array([period]))


def survey(source: Source, notes: Notes) -> tuple[tuple[int, int, int], int] | None:
    """The first frame's shape, and the images that its duration promises. None if it has no frame."""
    for _, picture in _pictures(source, RATE, WHOLE, WHOLE, notes):
        from fedge_agent.camera.sampling import open_file

        with open_file(source.path) as container:
            return (3, picture.height, picture.width), max(1, round((container.duration or 0) / 1e6 * RATE))
    return None


def _pictures(source: Source, rate: float, height: int, width: int, notes: Notes) -> Iterator[tuple[int, "Image"]]:
    check_installed()
    from av import FFmpegError

    from fedge_agent.camera.sampling import Sampler, Unusable, open_file

    counts, reason, found = Counter[str](), "cannot be decoded", False
    with source.reading():
        source.path.open("rb").close()  # for the system's own word on a file that may not be read
    try:
        with open_file(source.path) as container:
            sampler = Sampler(container, 1 / rate, counts, live=False)
            for period, frame in sampler.frames():
                found = True
                yield period, sampler.picture(frame, height, width)
    except FFmpegError:
        counts["corrupt"] += 1
    except Unusable as fault:
        reason = str(fault)
    if not found:
        notes.add(1, "video", f"whose content {reason}", source)
    elif counts["corrupt"]:
        notes.add(counts["corrupt"], "part", "of a video because of damage", source)
