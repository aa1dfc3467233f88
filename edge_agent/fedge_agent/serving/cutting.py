"""Cuts a live source's blocks into a model's inputs, by the same steps as training takes on stored ones."""

from collections.abc import Callable

import numpy as np
from msgspec import json, structs
from numpy.lib.stride_tricks import sliding_window_view

from fedge_agent.data.samples import Floats, Integers
from fedge_agent.sensing.blocks import Block, Signal
from fedge_agent.sensing.conforming import Channels, check_kind, is_off_pace, measured_rate, resampler_for, true_rate
from fedge_agent.sensing.settings import Settings, is_serial
from fedge_core.job import Data
from fedge_core.job.data import stride_of
from fedge_core.tasks import TASKS

TIMED = 30.0  # seconds, about, over which a sensor's pace is measured

Inputs = tuple[Integers, Floats]  # the number of each one's first sample, counted from 1, and their values
Names = Callable[[int], tuple[str, ...]]  # of the channels of a stream that is this wide, and does not name them


class Frames:
    def __init__(self) -> None:
        self._shape: tuple[int, ...] = ()
        self._whole = False

    def check(self, spec: Data) -> None:
        from fedge_agent.camera.recorded import check_kind

        check_kind(spec)

    def suit(self, spec: Data) -> None:
        self._shape, self._whole = spec.shape, TASKS[spec.task].placed

    def push(self, first: int, block: Block) -> Inputs | None:
        from fedge_agent.camera.recorded import pixels

        return np.array([first]), pixels(block.data, self._shape, self._whole)[None].astype(np.float32)


class _Stretch:
    """Cuts windows from one unbroken run of samples, the first of which has the number `first`."""

    def __init__(self, channels: Channels, rate: float | None, first: int, spec: Data) -> None:
        self._channels, self._resampler = channels, resampler_for(rate, spec)
        self._first, self._shape, self._window = first, spec.sample_shape, spec.window or 1
        self._stride = stride_of(self._window, spec.stride)
        self._rows = np.empty((0, len(spec.channels)), np.float32)
        self._past = self._next = 0  # the row at the start of `_rows`, and that of the next window

    @property
    def next(self) -> int:
        """The number of the sample at which the next window starts."""
        return self._first + int(self._next * self._resampler.step)

    def push(self, data: bytes) -> Inputs | None:
        rows = np.concatenate([self._rows, self._resampler.push(self._channels.rows(data))])
        starts = np.arange(self._next, self._past + len(rows) - self._window + 1, self._stride)
        windows = sliding_window_view(rows, self._window, axis=0)[starts - self._past] if len(starts) else None
        self._next += len(starts) * self._stride
        spent = min(len(rows), self._next - self._past)
        self._rows, self._past = rows[spent:], self._past + spent
        if windows is None:
            return None
        numbers = self._first + starts * self._resampler.step.numerator // self._resampler.step.denominator
        return numbers, np.ascontiguousarray(windows).reshape(-1, *self._shape)


class Windows:
    """No window runs across a gap, and labels are ignored."""

    def __init__(self, url: str, names: Names) -> None:
        self._settings, self._names = Settings.parse(url), names
        self._spec: Data | None = None
        self._stretch: _Stretch | None = None
        self._assumed: float | None = None  # the stretch's rate, if only the pace of its samples vouches for that
        self._stream, self._expected = b"", 0
        self._unspent = b""  # the samples from the next window's first on, as they were sent
        self._timed, self._seconds = 0.0, 0.0

    def check(self, spec: Data) -> None:
        check_kind(spec)

    def suit(self, spec: Data) -> None:
        """If it cuts differently from the last, its first window starts where that one's next would have."""
        if not (self._spec and cuts_alike(spec, self._spec)):
            self._stretch = None
        self._spec = spec

    def push(self, first: int, block: Block) -> Inputs | None:
        """`first` is the number of the block's first sample. Raises `DataError` while the sensor does not suit."""
        if block.stream != self._stream:
            self._timed = self._seconds = 0.0
        if block.follows and (block.stream, first) == (self._stream, self._expected):
            fading = min(1.0, TIMED / max(self._seconds, 1e-9)) if self._timed > 100 else 1.0
            self._timed = fading * self._timed + block.count
            self._seconds = fading * self._seconds + block.ended - block.began
        else:
            self._stretch, self._unspent = None, b""
        self._stream, self._expected = block.stream, first + block.count
        if self._assumed and is_off_pace(round(self._timed), self._seconds, self._assumed):
            self._stretch = None

        size, data, kept, self._unspent = len(block.data) // block.count, block.data, self._unspent + block.data, b""
        if not self._stretch:
            data, self._stretch = kept, self._begun(self._expected - len(kept) // size)
        if not self._stretch:
            self._unspent = kept
            return None
        found = self._stretch.push(data)
        self._unspent = kept[len(kept) - size * max(0, self._expected - self._stretch.next) :]
        return found

    def _begun(self, first: int) -> _Stretch | None:
        """None while a rate that nobody declared is still being measured."""
        spec = self._spec
        assert spec
        signal = json.decode(self._stream, type=Signal)
        named = structs.replace(signal, channels=signal.channels or self._names(signal.width))
        channels = Channels(named, self._settings, spec.channels, spec.optional)
        measured = measured_rate(round(self._timed), self._seconds)
        if spec.rate and spec.window and not (signal.rate or measured):
            return None
        rate = true_rate(signal.rate, measured, self._settings, spec)
        self._assumed = None if signal.rate else rate
        return _Stretch(channels, rate, first, spec)


Cutter = Windows | Frames


def cutter_for(origin: str, names: Names = lambda _: ()) -> Cutter:
    return Windows(origin, names) if is_serial(origin) else Frames()


def cuts_alike(one: Data, other: Data) -> bool:
    return one is other or _cut(one) == _cut(other)


def _cut(spec: Data) -> tuple[object, ...]:
    return spec.sample_shape, spec.channels, spec.optional, stride_of(spec.window or 1, spec.stride), spec.rate
