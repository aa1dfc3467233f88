"""The "timeseries" kind: windows cut from tables."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedge_agent.data.labels import Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import UNLABELLED, Integers, Samples
from fedge_agent.data.sources import Source
from fedge_agent.data.table import read_table
from fedge_agent.data.windows import Windows
from fedge_core.job import Data


def labelled(data: Source, sources: Sequence[Source], spec: Data, notes: Notes) -> Samples:
    labels = Labels(spec.class_names, notes, "row")
    windows = _windows(spec)
    count = sum(len(windows.add(read_table(source, spec, labels, notes))) for source in sources)
    labels.check(data)
    if not count:
        cause = f"data.window needs {windows.window} complete rows with one label, but the longest run has "
        raise data.error(notes.explain(f"{cause}{windows.longest_run}"))
    samples = windows.samples()
    if lost := len(labels.seen) - int(np.count_nonzero(np.bincount(samples.labels))):
        notes.add(lost, "label", "whose runs are all shorter than a window", data)
    return samples


def unlabelled(source: Source, spec: Data, notes: Notes) -> Iterator[tuple[Integers, Samples]]:
    windows = _windows(spec)
    starts = windows.add(read_table(source, spec, None, notes))
    if len(starts):
        samples = windows.samples()
        yield starts, Samples(samples.parts, samples.positions, np.full(len(starts), UNLABELLED))
    else:
        notes.add(1, "file", f"without {windows.window} consecutive complete rows for a window", source)


def _windows(spec: Data) -> Windows:
    channels, window = spec.sample_shape
    return Windows(channels, window, spec.stride)
