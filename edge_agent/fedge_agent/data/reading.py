"""What every format's reader is given, and what it gives: a reader takes a `Reading` and yields `Rows`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.labels import LEFT_OUT, Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import Flags, Integers, Targets
from fedge_agent.data.sources import Source
from fedge_core.errors import listed
from fedge_core.job import Data


@dataclass(frozen=True)
class Rows:
    """Instants of a time series as [n, channels], or whole samples of any other kind."""

    values: NDArray[Any]
    labels: Targets
    usable: Flags
    numbers: Integers  # in the file, from 0
    breaks: Integers = field(default_factory=lambda: np.empty(0, np.int64))  # rows that do not follow the one before


@dataclass
class Reading:
    source: Source
    data: Path  # the device's, which holds `source`
    spec: Data
    labels: Labels | None  # None when predicting
    notes: Notes
    count: int = 0  # of the rows so far
    final: bool = True  # the same bytes will always give the same rows

    def folder_labels(self, count: int) -> Targets:
        """The labels of rows that have none of their own."""
        if not self.labels:
            return np.zeros(count, np.int64)
        label = self.labels.one(self.labels.folder_of(self.source, self.data), count, self.source)
        nothing = LEFT_OUT if self.spec.named else np.nan
        return np.full(count, nothing if label is None else label, self.labels.type)

    def lacks_labels(self) -> None:
        reason = f'with no column "{self.spec.label}" as unlabelled'
        self.notes.add(1, "file", reason, self.source, verb="took")

    def rows(self, values: NDArray[Any], labels: Targets, lines: Sequence[int] | None = None) -> Rows:
        """The file's next rows, all usable but those whose label is of no use, or with a gap in a time series."""
        usable = labels != LEFT_OUT if labels.dtype.kind == "i" else np.ones(len(labels), bool)
        if labels.dtype.kind == "f" and not self.spec.window and not self.spec.unlabelled:
            usable = ~np.isnan(labels)
            self.note(~usable, "row", "with no target", lines)
        if (self.spec.window or self.spec.optional) and np.isnan(values.min()):
            gaps = usable & self._gaps(np.isnan(values), usable, lines)
            self.note(gaps, "row", "with a missing value", lines)
            usable &= ~gaps
        self.count += len(values)
        return Rows(values, labels, usable, np.arange(self.count - len(values), self.count))

    def _gaps(self, missing: Flags, usable: Flags, lines: Sequence[int] | None) -> Flags:
        """The rows of a time series that lack a channel that they need, or all of them."""
        optional, spec = self.spec.optional_places, self.spec
        if lacking := [spec.features[place] for place in optional if missing[usable, place].any()]:
            reason = f"without {listed(lacking, 6)}"
            self.note(usable & missing[:, optional].any(axis=1), "row", reason, lines, "took")
        found = np.delete(missing, optional, axis=1).any(axis=1) if spec.required else missing.all(axis=1)
        return np.asarray(found & bool(spec.window))

    def note(self, which: Flags, unit: str, reason: str, lines: Sequence[int] | None, verb: str = "left out") -> None:
        if count := int(np.count_nonzero(which)):
            self.notes.add(count, unit, reason, self.source, lines[int(which.argmax())] if lines else None, verb)
