"""A file, or a folder of them, as samples of the kind that the job names."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedge_agent.data import arrays, timeseries
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import Dataset, Integers, Samples
from fedge_agent.data.sources import Source, find, whole
from fedge_agent.data.split import split
from fedge_core.errors import DataError
from fedge_core.job import Data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kind:
    suffixes: tuple[str, ...]
    labelled: Callable[[Source, Sequence[Source], Data, Notes], Samples]
    unlabelled: Callable[[Source, Data, Notes], Iterator[tuple[Integers, Samples]]]


KINDS = {
    "timeseries": Kind((".csv", ".tsv"), timeseries.labelled, timeseries.unlabelled),
    "arrays": Kind((".npz",), arrays.labelled, arrays.unlabelled),
}


def load(path: Path, spec: Data, validation: float) -> Dataset:
    """The labelled samples at `path`, with the last `validation` share of each class set apart."""
    kind, notes = KINDS[spec.kind], Notes()
    samples = kind.labelled(whole(path), _sources(path, kind.suffixes, notes), spec, notes)
    return Dataset(*split(samples, validation, spec.window or 1), samples, notes.sentences())


def unlabelled(path: Path, spec: Data) -> Iterator[tuple[Path, Integers, Samples]]:
    """Each file that has samples, the row or sample number (from 1) at which each starts, and the samples.

    Labels are not read. What was left out is logged as warnings after the last file.
    """
    kind, notes = KINDS[spec.kind], Notes()
    found = False
    for source in _sources(path, kind.suffixes, notes):
        for starts, samples in kind.unlabelled(source, spec, notes):
            found = True
            yield source.path, starts + 1, samples
    if not found:
        raise whole(path).error(notes.explain("has no samples"))
    for note in notes.sentences():
        log.warning(note)


def fingerprint(path: Path) -> Hashable:
    """A value that changes when the data files do. It raises nothing, and leaves it to `load` to report faults."""
    suffixes = [suffix for kind in KINDS.values() for suffix in kind.suffixes]
    try:
        stats = [(source.name, source.path.stat()) for source in _sources(path, suffixes, Notes())]
    except (DataError, OSError) as error:
        return str(error)
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_mode) for name, stat in stats)


def _sources(path: Path, suffixes: Sequence[str], notes: Notes) -> list[Source]:
    """The files to read. One that the owner named is read whatever its suffix."""
    endings = " or ".join(suffixes)
    chosen = []
    for source in find(path):
        if source.path == path or source.path.suffix.lower() in suffixes:
            chosen.append(source)
        else:
            notes.add(1, "file", f"whose name does not end in {endings}", source)
    if not chosen:
        raise whole(path).error(notes.explain(f"has no {endings} files"))
    return chosen
