"""A file, or a folder of them, as samples of the kind that the job names."""

import logging
import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json
from msgspec.structs import replace

from fedge_agent.data import cache
from fedge_agent.data.annotations import LABEL_SUFFIXES, Annotator, annotator_for
from fedge_agent.data.arrays import TWO_WAYS
from fedge_agent.data.dividing import divided
from fedge_agent.data.formats import ALL, IMAGES, Format, format_of, sources_of
from fedge_agent.data.images import is_whole
from fedge_agent.data.labels import Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.own import Reader
from fedge_agent.data.reading import Reading
from fedge_agent.data.samples import Dataset, Samples, entries, entry_type
from fedge_agent.data.sources import whole
from fedge_agent.data.spool import Spool
from fedge_agent.data.windows import Windows
from fedge_core.errors import DataError
from fedge_core.job import Data

log = logging.getLogger(__name__)

PARSER = 3  # goes up when the same file is read differently, which empties every cache
WORTH_CACHING = 1 << 16  # bytes; less is parsed faster than a cache is opened
UNITS = {"timeseries": "row", "table": "sample", "images": "image", "arrays": "sample"}


def load(
    path: Path, spec: Data, validation: float, folder: Path | None = None, reader: Reader | None = None
) -> Dataset:
    """The samples at `path`, with the last `validation` share of each class set apart. `folder` is a cache."""
    if reader and is_whole(spec):
        raise DataError(f"{spec.task} takes images and their label files, and a reader of your own can give neither")
    format = annotator_for(path, spec) or reader or format_of(path, spec)
    cache, folder = folder, None if isinstance(format, Format) and _is_small(path, format) else folder
    if folder and spec.unlabelled:  # a release may ask for these in turn with a job that does not
        folder /= "unlabelled"
    try:
        samples, notes = _labelled(path, spec, format, folder)
        return Dataset(*divided(samples, spec, validation, folder), notes.sentences(), cache)
    except (OSError, sqlite3.Error) as error:
        cause = f"the parsed data cannot be stored ({getattr(error, 'strerror', None) or error})"
        raise DataError(f"{folder or 'the folder for temporary files'}: {cause}", cause) from None


def unlabelled(path: Path, spec: Data, reader: Reader | None = None) -> Iterator[tuple[Path, Samples]]:
    """Each file that has samples, and those samples. In place of its label each has the row, from 1, where it starts.

    What was left out is logged as warnings after the last file.
    """
    format, notes, found = reader or format_of(path, spec), Notes(), False
    annotator = annotator_for(path, spec) if format is IMAGES else None
    for source in annotator.sources(notes, labelled=False) if annotator else sources_of(path, format.takes, notes):
        reading = Reading(source, path, spec, None, Notes())
        values, numbers, starts = (Spool(type, None) for type in (_row_type(spec, format), *[np.dtype(np.int64)] * 2))
        for rows, positions, _ in Windows(reading).of(format.read(reading)):
            values.add(rows.values[rows.usable])
            numbers.add(rows.numbers[rows.usable])
            starts.add(positions)
        if starts.rows:
            found, every, firsts = True, numbers.array(), Spool(starts.row, None)
            for positions in starts.chunks():
                firsts.add(every[positions] + 1)
            yield source.path, Samples([values.array(spec.window)], starts.array(), firsts.array())
        elif spec.window and reading.count:
            reading.notes.add(1, "file", f"without {spec.window} consecutive complete rows for a window", source)
        notes.merge(reading.notes)
    if not found:
        raise whole(path).error(notes.explain("has no samples"))
    for note in notes.sentences():
        log.warning(note)


def fingerprint(path: Path, reader: Reader | None = None) -> str:
    """A value that changes when the data files do. It raises nothing, and leaves it to `load` to report faults."""
    takes = reader.takes if reader else _may_be_data
    try:
        digest = sha256(reader.version().encode() if reader else b"")
        for source in sources_of(path, takes, Notes()):
            digest.update(f"{source.name}\0{source.stamp()}\0".encode())
    except DataError as error:
        return str(error)
    return digest.hexdigest()


def _may_be_data(name: str) -> bool:
    return name.lower().endswith(LABEL_SUFFIXES) or any(format.takes(name) for format in ALL)


def _is_small(path: Path, format: Format) -> bool:
    size = 0
    for source in sources_of(path, format.takes, Notes()):
        with source.reading():
            size += source.path.stat().st_size
        # These can grow a thousandfold, and temporary files may be held in memory.
        if size >= WORTH_CACHING or not source.name.lower().endswith((".csv", ".tsv", ".txt", ".data", ".dat")):
            return False
    return True


def _row_type(spec: Data, format: Format | Reader | Annotator) -> np.dtype[Any]:
    if isinstance(format, Annotator):
        return format.row
    in_bytes = isinstance(format, Format) and format.name == "images"
    return np.dtype((np.uint8 if in_bytes else np.float32, spec.sample_shape[: 1 if spec.window else None]))


def _labelled(
    path: Path, spec: Data, format: Format | Reader | Annotator, folder: Path | None
) -> tuple[Samples, Notes]:
    data, notes, longest_run, read = whole(path), Notes(), 0, 0
    labels = Labels(spec, notes, UNITS[spec.kind])
    version = format.version() if isinstance(format, Reader) else ""
    key = json.encode([PARSER, ascii(path.absolute()), replace(spec, normalize=True), version]).decode()
    index = Spool(entry_type(labels.type), folder)
    with cache.opened(folder, key, [_row_type(spec, format), index.row]) as store:
        for source in format.sources(notes) if isinstance(format, Annotator) else sources_of(path, format.takes, notes):
            name = ascii(source.path.absolute())
            stamp = format.stamp(source) if isinstance(format, Annotator) else source.stamp()
            if not (parsed := store.get(name, stamp)):
                own = Notes()
                reading = Reading(source, path, spec, labels.fresh(own), own)
                parsed = _parsed(reading, format, store)
                store.put(name, stamp if reading.final else "", parsed)
            for chunk in store.samples.chunks(parsed.first, parsed.stop):
                index.add(chunk)
            notes.merge(parsed.notes)
            labels.met.merge(parsed.met)
            longest_run, read = max(longest_run, parsed.longest_run), read + parsed.read

    if len(labels.met.by_position) > 1:
        raise data.error(TWO_WAYS)
    if read:
        labels.check(data)
    if not index.rows:
        needs = f"data.window needs {spec.window} complete rows with one label, but the longest run has {longest_run}"
        raise data.error(
            notes.explain(needs if read and spec.window and longest_run < spec.window else "has no samples")
        )
    if spec.window and spec.classes:
        counts = (np.bincount(chunk["label"] + 1)[1:] for chunk in index.chunks())  # without the unlabelled
        cut = {label for each in counts for label in np.flatnonzero(each).tolist()}
        if lost := len(labels.met.classes - cut):
            notes.add(lost, "label", "whose runs are all shorter than a window", data)
    listed, rows = index.array(), store.rows.array(spec.window)
    if isinstance(format, Annotator):
        return Samples([rows["x"]], listed["position"], listed["label"], [rows["y"]]), notes
    return Samples([rows], listed["position"], listed["label"]), notes


def _parsed(reading: Reading, format: Format | Reader | Annotator, store: cache.Cache) -> cache.Parsed:
    assert reading.labels
    start, first, windows, source = store.rows.rows, store.samples.rows, Windows(reading), reading.source
    try:
        for rows, positions, labels in windows.of(
            format.rows(reading) if isinstance(format, Annotator) else format.read(reading)
        ):
            store.rows.add(rows.values if rows.usable.all() else rows.values[rows.usable])
            store.samples.add(entries(start + positions, labels))
    except DataError:
        # Text is read up to its last whole line, so a fault in it is real. Other files make no sense until closed.
        is_text = isinstance(format, Format) and format.name == "text" and not source.name.lower().endswith(".gz")
        if is_text or not source.is_being_written():
            raise
        reading.final, notes = False, Notes()
        notes.add(1, "file", "still being written", source)
        return cache.Parsed(0, 0, first, first, 0, notes, reading.labels.fresh(notes).met)
    if 0 < windows.longest_run < (reading.spec.window or 0):
        reading.notes.add(1, "file", "with no run as long as a window", source)
    counts = reading.count, store.rows.rows - start, first, store.samples.rows
    return cache.Parsed(*counts, windows.longest_run, reading.notes, reading.labels.met)
