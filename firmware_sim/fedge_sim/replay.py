"""A tape made of recordings: CSV or WAV files, read as an agent would read them."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedge_agent.data.describe import describe
from fedge_agent.data.formats import format_of, sources_of
from fedge_agent.data.labels import Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.reading import Reading, Rows
from fedge_core.description import Column, Description
from fedge_core.errors import FedgeError, listed, nearest
from fedge_core.job import Data
from fedge_core.names import fold
from fedge_sim.tapes import Piece, Tape

log = logging.getLogger(__name__)

SPARE_CLASSES = "(none)", "(other)"  # a job needs two, and a recording may have fewer


def replayed(path: Path, label: str | None = None, rate: float | None = None) -> Tape:
    """Every column of numbers is a channel. The board is off between files, and over a gap or a missing value."""
    found = describe(path)
    if found.format not in ("text", "wav"):
        raise FedgeError(f"{path} holds {found.format}, and a sensor replays only CSV or WAV files")
    spec, own_rate, labelled = _spec(path, found, label)
    if not (rate := rate or own_rate):
        raise FedgeError(f"{path} has no timestamps, so give its samples a second with --rate")

    def pieces() -> Iterator[Piece]:
        format, notes = format_of(path, spec), Notes()
        for source in sources_of(path, format.takes, notes):
            follows = False
            for rows in format.read(
                Reading(source, path, spec, Labels(spec, notes, "row") if labelled else None, notes)
            ):
                for piece in _pieces(rows, spec, labelled):
                    if sound := not np.isnan(piece.values).any():
                        yield Piece(piece.values, piece.label, follows and piece.follows)
                    follows = sound
        for note in notes.sentences():
            log.warning(note)

    return Tape(spec.channels, rate, pieces)


def _spec(path: Path, found: Description, label: str | None) -> tuple[Data, float | None, bool]:
    """How to read the files, their own rate, and whether they have labels."""
    column = _label_column(path, found.columns, label) if found.format == "text" else None
    time = next((each for each in found.columns if each.kind == "timestamp"), None)
    channels = tuple(each.name for each in found.columns if each.kind == "number" and each is not column)
    if not channels:
        raise FedgeError(f"{path} has no column of readings")
    names = column.values if column else found.folders if found.format == "wav" else {}
    classes = tuple({fold(name): name for name in names if name}.values())
    regression = bool(column and column.kind == "number" and not classes)
    if column and not classes and column.kind == "text":
        raise FedgeError(f"column {column.name} of {path} has too many values to be labels; choose one with --label")
    spec = Data(
        task="regression" if regression else "classification",
        classes=() if regression else (*classes, *SPARE_CLASSES[len(classes) :]),
        label=column.name if column else "",
        label_from="column" if column else "folder",
        channels=channels,
        columns=() if found.header else tuple(each.name for each in found.columns),
        time=time.name if time else None,
        units={time.name: time.unit} if time and time.unit else {},
        rate=next(iter(found.rates), None),
        window=1,
    )
    return spec, time.rate if time else spec.rate, regression or bool(classes)


def _label_column(path: Path, columns: tuple[Column, ...], name: str | None) -> Column | None:
    named = next((column for column in columns if fold(column.name) == fold(name or "label")), None)
    if name and not named:
        raise FedgeError(f'{path} has no column "{name}"; {nearest(name, [column.name for column in columns])}')
    texts = [column for column in columns if column.kind == "text"]
    if not named and len(texts) > 1:
        raise FedgeError(f"say with --label which column of {path} has the labels: {listed([t.name for t in texts])}")
    return named or next(iter(texts), None)


def _pieces(rows: Rows, spec: Data, labelled: bool) -> Iterator[Piece]:
    """Cut wherever the label changes, time breaks, or missing values begin or end."""
    missing, breaks = np.isnan(rows.values).any(1), set(rows.breaks.tolist())
    marks = np.nan_to_num(rows.labels, nan=np.inf) if rows.labels.dtype.kind == "f" else rows.labels
    changes = np.flatnonzero((marks[1:] != marks[:-1]) | (missing[1:] != missing[:-1])) + 1
    for start, stop in pairwise(sorted({0, len(marks), *breaks, *changes.tolist()})):
        value = rows.labels[start]
        if not labelled or np.isnan(value) or (spec.classes and value < 0):
            label = ""
        else:
            label = spec.class_names[value] if spec.classes else f"{value:.7g}"
        yield Piece(rows.values[start:stop], label, start not in breaks)
