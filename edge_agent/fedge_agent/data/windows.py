"""Windows over a stream of rows. Each row is stored once, however many windows share it."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedge_agent.data.samples import UNLABELLED, Floats, Integers, Samples


class Windows:
    """Collects recordings, and cuts windows inside their runs of one class."""

    def __init__(self, channels: int, window: int, stride: int | None) -> None:
        self.window = window
        self.longest_run = 0
        self._channels = channels
        self._stride = stride or max(1, window // 2)
        # A bytearray grows in place, where joining blocks would need twice the memory.
        self._values = bytearray()
        self._stored = 0
        self._starts: list[Integers] = []
        self._classes: list[Integers] = []

    def add(self, blocks: Iterable[tuple[Floats, Integers]]) -> Integers:
        """Adds one recording. Returns the row of that recording, from 0, at which each of its windows starts."""
        firsts, classes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        rows, current = 0, UNLABELLED
        for values, labels in blocks:
            self._values += values[labels != UNLABELLED].tobytes()
            changes = np.flatnonzero(np.diff(labels, prepend=current))
            firsts.append(rows + changes)
            classes.append(labels[changes])
            rows, current = rows + len(labels), labels[-1]
        first, label = np.concatenate(firsts), np.concatenate(classes)
        length = np.where(label == UNLABELLED, 0, np.diff(first, append=rows))
        stored_at = self._stored + np.cumsum(length) - length
        self._stored += int(length.sum())
        self.longest_run = max(self.longest_run, int(length.max(initial=0)))

        count = np.maximum(0, (length - self.window) // self._stride + 1)
        run = np.repeat(np.arange(len(count)), count)
        offset = (np.arange(len(run)) - (np.cumsum(count) - count)[run]) * self._stride
        self._starts.append(stored_at[run] + offset)
        self._classes.append(label[run])
        starts: Integers = first[run] + offset
        return starts

    def samples(self) -> Samples:
        """Every window, as [channels, window]. There must be at least one."""
        rows = np.frombuffer(self._values, np.float32).reshape(-1, self._channels)
        view = sliding_window_view(rows, self.window, axis=0)
        return Samples([view], np.concatenate(self._starts), np.concatenate(self._classes))
