"""Windows over a stream of rows. Each row is stored once, however many windows share it."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.samples import Integers, Targets
from fedge_core.job.data import stride_of


def cut(lengths: Integers, window: int, stride: int | None, done: Integers | None = None) -> tuple[Integers, Integers]:
    """Each window's run, and its first row in that run. Those within a run's first `done` rows are skipped."""
    stride = stride_of(window, stride)
    skipped = np.zeros_like(lengths) if done is None else np.maximum(0, (done - window) // stride + 1)
    count = np.maximum(0, (lengths - window) // stride + 1) - skipped
    run = np.repeat(np.arange(len(count)), count)
    return run, (np.arange(len(run)) - (np.cumsum(count) - count - skipped)[run]) * stride


def runs(blocks: Iterable[Rows]) -> Iterator[tuple[Rows, Integers, bool]]:
    """Each block, the rows at which its runs start, and whether the first of them carries on from the block before.

    A run has no break and one class, and its rows are all usable or all not.
    """
    last = None
    for rows in blocks:
        starts, ends = np.zeros(len(rows.usable), bool), rows.usable[[0, -1]].tolist()
        starts[1:] = rows.usable[1:] != rows.usable[:-1]
        if rows.labels.dtype.kind == "i":
            starts[1:] |= rows.labels[1:] != rows.labels[:-1]
            ends = list(zip(ends, rows.labels[[0, -1]].tolist(), strict=True))
        starts[rows.breaks] = True
        carries_on, starts[0], last = ends[0] == last and not starts[0], True, ends[1]
        yield rows, np.flatnonzero(starts), carries_on


class Windows:
    """Cuts one file's rows into samples. A position counts the usable rows before a sample's first."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.longest_run = 0

    def of(self, blocks: Iterable[Rows]) -> Iterator[tuple[Rows, Integers, Targets]]:
        """Each block, and the positions and labels of the samples that end in it."""
        spec, stored, so_far = self._reading.spec, 0, 0
        if not spec.window:
            for rows in blocks:
                labels = rows.labels[rows.usable]
                yield rows, np.arange(stored, stored := stored + len(labels)), labels
            return
        for rows, firsts, carries_on in runs(blocks):
            lengths = np.diff(firsts, append=len(rows.usable)) * rows.usable[firsts]
            done = np.zeros_like(lengths)
            done[0] = so_far if carries_on else 0
            run, offset = cut(done + lengths, spec.window, spec.stride, done)
            positions = (stored + np.cumsum(lengths) - lengths - done)[run] + offset
            labels = rows.labels[(firsts - done)[run] + offset + spec.window - 1]
            stored, so_far = stored + int(lengths.sum()), done[-1] + lengths[-1]
            self.longest_run = max(self.longest_run, int((done + lengths).max()))
            missing = np.isnan(labels) & (not spec.unlabelled)
            self._reading.note(missing, "window", "whose last row has no target", None)
            yield rows, positions[~missing], labels[~missing]
