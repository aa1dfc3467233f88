"""What a serial sensor has recorded, as a device's source of samples.

Windows are read from the store a page at a time, and converted on the way. Nothing is copied to the disk, so a round
with new data costs the SD card no writes.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedge_agent.data.describe import described
from fedge_agent.data.dividing import divided
from fedge_agent.data.labels import Labels
from fedge_agent.data.notes import Notes
from fedge_agent.data.resample import Resampler
from fedge_agent.data.samples import Dataset, Floats, Integers, Samples
from fedge_agent.data.windows import cut
from fedge_agent.sensing.blocks import Signal
from fedge_agent.sensing.conforming import (
    TOLERANCE,
    Channels,
    check_kind,
    is_off_pace,
    latest_names,
    resampler_for,
    signals,
    true_rate,
)
from fedge_agent.sensing.settings import Settings
from fedge_agent.sensing.store import Missing, Store
from fedge_agent.sensing.stored import MOST_SPANS, Span, StoredSamples, StoreSource
from fedge_core.description import Description
from fedge_core.errors import DataError, listed
from fedge_core.job import Data
from fedge_core.job.data import stride_of

PAGE_BYTES = 16_000  # of the store, from a page's first window to its last
CACHE_BYTES = 8 << 20
MOST_WINDOWS = 1_000_000  # which bounds the worker's memory
LOOKED_AT = 100  # spans, for a description
NO_SERIAL = "the store holds no labelled samples of a serial sensor"


@dataclass(frozen=True)
class Stream:
    channels: Channels
    resampler: Resampler
    assumed: float | None  # its rate, if only the pace of its samples vouches for that


@dataclass
class Run:
    """Positions that windows may run across."""

    first: int
    stop: int
    stream: Stream

    @property
    def rows(self) -> int:
        """At the job's rate."""
        return self.stream.resampler.length(self.stop - self.first)


class Windows:
    """Indexed by the number of a window's first row, with the runs laid end to end."""

    def __init__(self, store: Store, runs: list[Run], spec: Data) -> None:
        self._store, self._runs = store, runs
        self._window = spec.window or 1
        self._stride = stride_of(self._window, spec.stride)
        self._lengths = np.array([run.rows for run in runs])
        self.thinned = -(-int(self._lengths.sum()) // (self._stride * MOST_WINDOWS))  # one window in this many is used
        self._stride *= self.thinned
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._steps = np.array([float(run.stream.resampler.step) for run in runs])
        self.shape = (int(self._lengths.sum()), *spec.sample_shape)
        self.longest_run = int(self._lengths.max())
        sent = max(4 * run.stream.channels.width for run in runs) * max(1.0, self._steps.max())
        self._page_rows = self._stride * max(1, int(PAGE_BYTES / sent / self._stride))
        size = 4 * len(spec.channels) * (self._page_rows + self._window)
        self._page = lru_cache(max(1, CACHE_BYTES // size))(self._read)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Integers) -> Floats:
        runs, rows = self._located(positions)
        windows = np.empty((len(positions), self.shape[1], self._window), np.float32)
        for window, run, row in zip(windows, runs.tolist(), rows.tolist(), strict=True):
            at = row % self._page_rows
            window[...] = self._page(run, row - at)[:, at : at + self._window]
        return windows.reshape(-1, *self.shape[1:])

    def positions(self) -> Integers:
        runs, rows = cut(self._lengths, self._window, self._stride)
        positions: Integers = self._starts[runs] + rows
        return positions

    def last_samples(self, positions: Integers) -> Integers:
        """The position in the store at which each window ends."""
        runs, rows = self._located(positions)
        return self._in_store(runs, (rows + self._window - 1) * self._steps[runs], -1)

    def placed(self, positions: Integers) -> tuple[Integers, int]:
        return self.last_samples(positions), int(self._stride * self._steps.min()) // 2

    def extent(self, positions: Integers) -> tuple[Integers, Integers]:
        """The positions in the store that each window's page is made from."""
        runs, rows = self._located(positions)
        rows, steps = rows - rows % self._page_rows, self._steps[runs]
        reach = np.array([run.stream.resampler.reach for run in self._runs])[runs]
        last = rows + self._page_rows - self._stride + self._window - 1
        slack = reach + (reach > 0)  # for rounding
        return self._in_store(runs, rows * steps - slack), self._in_store(runs, last * steps + slack + 1)

    def _in_store(self, runs: Integers, offsets: Floats, margin: int = 0) -> Integers:
        firsts, stops = np.array([(run.first, run.stop) for run in self._runs])[runs].T
        positions: Integers = np.clip(firsts + offsets.astype(np.int64), firsts, stops + margin)
        return positions

    def _located(self, positions: Integers) -> tuple[Integers, Integers]:
        runs = np.searchsorted(self._starts, positions, side="right") - 1
        return runs, positions - self._starts[runs]

    def _read(self, number: int, row: int) -> Floats:
        run = self._runs[number]

        def sent(first: int, stop: int) -> Floats:
            return run.stream.channels.rows(self._store.read(run.first + first, run.first + stop))

        stop = min(run.rows, row + self._page_rows - self._stride + self._window)
        return np.ascontiguousarray(run.stream.resampler.part(sent, run.stop - run.first, row, stop).T)


class Recorded(StoreSource):
    def __init__(self, url: str, folder: Path) -> None:
        self._settings = Settings.parse(url)
        super().__init__(folder, f', or have the sensor send a field named "{self._settings.label}"')

    def dataset(self, spec: Data, validation: float) -> Dataset:
        check_kind(spec)
        return super().dataset(spec, validation)

    def describe(self) -> Description:
        """Of the labelled samples, in the stream that was labelled last; or of the latest, if none has a label."""
        store, spans = self._to_describe()
        signals = self._signals(store)
        if not (spans := [span for span in spans if span[2] in signals]):
            raise DataError(NO_SERIAL)
        signal, measured = signals[newest := spans[-1][2]]
        spans = [span for span in spans if span[2] == newest]
        names = self._settings.renamed(signal.channels) or [f"channel{at + 1}" for at in range(signal.width)]
        channels, labels = Channels(self._converted(signal), self._settings, names), Counter[str]()
        for first, stop, _, label in spans:
            labels[label] += stop - first

        def blocks() -> Iterator[Floats]:
            for first, stop, _, _ in spans[:: -(-len(spans) // LOOKED_AT)]:
                with suppress(Missing):
                    yield channels.rows(store.read(first, min(stop, first + PAGE_BYTES // signal.width)))

        rate = signal.rate or self._settings.rate or (measured and float(f"{measured:.2g}"))
        return described(names, blocks(), labels, rate, labels.total() / len(spans))

    def _load(self, store: Store, spans: list[Span], spec: Data, validation: float) -> Dataset:
        source, notes = self._source, Notes()
        streams, remarks = self._streams(store, {span[2] for span in spans}, spec)
        labels, runs, last = Labels(spec, notes, "sample"), list[Run](), None
        starts, targets = list[int](), list[float]()
        for first, stop, stream, label in spans:
            if stream not in streams or (target := labels.one(label, stop - first, source)) is None:
                continue
            if (assumed := streams[stream].assumed) and is_off_pace(*store.timing(first, stop), assumed):
                notes.add(stop - first, "sample", f"that did not arrive at about {assumed:g} a second", source)
                continue
            if runs and runs[-1].stop == first and (target == last or not spec.named):
                runs[-1].stop = stop
            else:
                runs.append(Run(first, stop, streams[stream]))
            starts.append(first)
            targets.append(last := target)
        labels.check(source)
        if not runs:
            raise source.error(notes.explain("no sample can be used"))
        windows = Windows(store, runs, spec)
        if not len(positions := windows.positions()):
            cause = f"data.window needs {spec.window} unbroken samples with one label, but the longest run has "
            raise source.error(notes.explain(f"{cause}{windows.longest_run}"))
        if windows.thinned > 1:
            remarks.append(f"the store is so large that one window in {windows.thinned} is used")
        if sum(bool(span[3]) for span in spans) == MOST_SPANS:
            remarks.append(f"only the latest {MOST_SPANS:,} runs of one label are used")
        owners = np.searchsorted(starts, windows.last_samples(positions), side="right") - 1
        every = Samples([windows], positions, np.array(targets, labels.type)[owners])
        train, held, every = (StoredSamples(each, store, windows.extent) for each in divided(every, spec, validation))
        return Dataset(train, held, every, (*remarks, *notes.sentences()))

    def _streams(self, store: Store, used: set[int], spec: Data) -> tuple[dict[int, Stream], list[str]]:
        """The streams that suit the job, and remarks for `status`. If none does, the newest one's fault is raised."""
        streams, remarks = dict[int, Stream](), dict[str, None]()
        trouble = DataError(NO_SERIAL)
        for number, (signal, measured) in self._signals(store).items():
            if number not in used:
                continue
            try:
                channels = Channels(self._converted(signal), self._settings, spec.channels, spec.optional)
                rate = true_rate(signal.rate, measured, self._settings, spec)
                streams[number] = Stream(channels, resampler_for(rate, spec), None if signal.rate else rate)
                remarks |= dict.fromkeys(_remarks(signal, measured, rate, spec))
                if channels.absent:
                    remarks[f"took the sensor's samples without {listed(channels.absent, 6)}"] = None
            except DataError as error:
                trouble = error
                remarks[f"left out some of the sensor's samples: {error.public}"] = None
        if not streams:
            raise trouble
        return streams, list(remarks)

    def _signals(self, store: Store) -> dict[int, tuple[Signal, float | None]]:
        """Each serial stream and its measured rate. A header may have been missed, so the latest names stand in."""
        found = signals(store.streams())
        names = latest_names(signal for signal, _ in found.values())
        names[len(self._settings.names)] = self._settings.names
        return {
            number: (replace(signal, channels=signal.channels or names.get(signal.width, ())), measured)
            for number, (signal, measured) in found.items()
        }

    def _converted(self, signal: Signal) -> Signal:
        """Only the owner knows whether a new scale mends a mistake, or goes with a new sensor."""
        earlier, conversion = self._settings.earlier, self._settings.conversion
        if signal.conversion != conversion and earlier == "leave":
            raise DataError(
                "samples were recorded with another scale or offset; add earlier=convert to the URL to give them the "
                "present ones, or earlier=keep if theirs were right"
            )
        return replace(signal, conversion=conversion) if earlier == "convert" else signal


def _remarks(signal: Signal, measured: float | None, rate: float | None, spec: Data) -> list[str]:
    remarks = []
    if not signal.channels:
        remarks.append("the sensor's channels have no names, so they are taken in the job's order")
    if rate and spec.rate and spec.window and abs(rate / spec.rate - 1) > TOLERANCE:
        remarks.append(f"the sensor's {rate:g} samples a second are resampled to {spec.rate:g}")
    if signal.rate and measured and measured < (1 - 2 * TOLERANCE) * signal.rate:
        remarks.append(f"the sensor declares {signal.rate:g} samples a second, but only about {measured:.3g} arrive")
    return remarks
