"""Samples that are read from the store as they are needed, while the recorder goes on adding and evicting."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from fedge_agent.data.samples import Dataset, Flags, Floats, Integers, Samples
from fedge_agent.data.sources import Source
from fedge_agent.data.unlabelled import has_label
from fedge_agent.sensing.store import FILE, Missing, Store
from fedge_core.errors import DataError
from fedge_core.job import Data
from fedge_core.job.data import stride_of

MOST_SPANS = 100_000  # which bounds the worker's memory
MOST_UNLABELLED = 100_000  # samples, the latest; more would only have the labelled ones thinned out with them

Span = tuple[int, int, int, str]


class StoreSource(ABC):
    """A source of samples that is loaded again when those of use to the job change. `hint` is another way to label."""

    def __init__(self, folder: Path, hint: str = "") -> None:
        self._folder, self._hint = folder, hint
        self._source = Source(folder / FILE, "the sensor's store")
        self._store: Store | None = None
        self._loaded: dict[Hashable, Dataset] = {}

    def dataset(self, spec: Data, validation: float) -> Dataset:
        store, spans = self._spans(spec)
        key = msgpack.encode(spec), validation, hash(tuple(spans))
        if key not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = self._load(store, spans, spec, validation)
        return self._loaded[key]

    @abstractmethod
    def _load(self, store: Store, spans: list[Span], spec: Data, validation: float) -> Dataset: ...

    def _to_describe(self) -> tuple[Store, list[Span]]:
        """The labelled spans, or all if there are none."""
        try:
            return self._spans()
        except DataError:
            return self._spans(Data(kind="arrays", task="anomaly", shape=(1,)))

    def _spans(self, spec: Data | None = None) -> tuple[Store, list[Span]]:
        """Oldest first. Those that have no label are among them if the job takes such samples."""
        if self._store and self._store.replaced:
            self._store.close()
            self._store, self._loaded = None, {}
        store = self._store = self._store or Store(self._folder)
        spans = list(deque(store.spans(), MOST_SPANS))
        if spec and spec.blank is not None:
            window = spec.window or 1
            bare = deque((span for span in _unlabelled(store) if span[1] - span[0] >= window), MOST_SPANS)
            room = (MOST_UNLABELLED - 1) * stride_of(window, spec.stride) + window
            spans = sorted([*spans, *_latest(reversed(bare), room)])
        if spans:
            return store, spans
        if not store.counts()["stored"]:
            raise self._source.error("no samples have come from the sensor yet")
        raise self._source.error(f"nothing is labelled yet; use `fedge record` or `fedge label`{self._hint}")


def _unlabelled(store: Store) -> Iterator[Span]:
    spans = store.spans()
    span = next(spans, None)
    for first, stop, stream in store.runs():
        while span and span[0] < stop:
            if first < span[0]:
                yield first, span[0], stream, ""
            first, span = max(first, span[1]), next(spans, None)
        if first < stop:
            yield first, stop, stream, ""


def _latest(newest_first: Iterable[Span], room: int) -> Iterator[Span]:
    for first, stop, stream, label in newest_first:
        if room <= 0:
            return
        yield max(first, stop - room), stop, stream, label
        room -= stop - first


class Placed(Protocol):
    def placed(self, positions: Integers) -> tuple[Integers, int]:
        """As `Samples.places`."""


class StoredSamples(Samples):
    """Where a sample has gone since the round began, another of these with its label stands in for it.

    `parts` raise `Missing`. `extent` gives the first position in the store of each sample, and the one after its last.
    """

    def __init__(self, samples: Samples, store: Store, extent: Callable[[Integers], tuple[Integers, Integers]]) -> None:
        super().__init__(samples.parts, samples.positions, samples.labels)
        self._store, self._extent = store, extent
        self._stand_ins: Integers | None = None
        self._left = len(samples)

    def take(self, indices: NDArray[np.integer[Any]]) -> tuple[Floats, Any]:
        while True:
            try:
                return super().take(indices if self._stand_ins is None else self._stand_ins[indices])
            except Missing:
                self._find_stand_ins()

    def where(self, chosen: Flags | Integers) -> "StoredSamples":
        return StoredSamples(super().where(chosen), self._store, self._extent)

    def places(self) -> tuple[Integers, int]:
        positions, reach = cast(Placed, self.parts[0]).placed(self.positions[:])
        return positions + self._store.origin, reach

    def _find_stand_ins(self) -> None:
        there = _within(*self._extent(self.positions[:]), (run[:2] for run in self._store.runs()))
        before, self._left = self._left, int(there.sum())
        if not 0 < self._left < before:
            raise DataError("the store overflowed during the round; give the sensor's URL a larger store=")
        labels = self.labels[:]
        kinds = labels if labels.dtype.kind == "i" else has_label(labels)
        self._stand_ins = np.arange(len(labels))
        for kind in np.unique(kinds[~there]):
            gone, alike = np.flatnonzero(~there & (kinds == kind)), np.flatnonzero(there & (kinds == kind))
            self._stand_ins[gone] = np.resize(alike if len(alike) else np.flatnonzero(there), len(gone))


def _within(firsts: Integers, stops: Integers, spans: Iterable[tuple[int, int]]) -> NDArray[np.bool_]:
    """Which ranges lie inside the spans, where those that touch count as one."""
    edges, times = np.unique(np.fromiter(spans, np.dtype((np.int64, 2))), return_counts=True)
    edges = edges[times == 1]
    place = np.searchsorted(edges, firsts, side="right")
    inside: NDArray[np.bool_] = (place % 2 == 1) & (place == np.searchsorted(edges, stops, side="left"))
    return inside
