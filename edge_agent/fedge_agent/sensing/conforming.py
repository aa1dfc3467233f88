"""How a sensor's rows become the job's: its channels by name, in its units, at its rate."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec import DecodeError, json

from fedge_agent.data.rates import MOST_DOWN, MOST_UP
from fedge_agent.data.resample import Resampler
from fedge_agent.data.samples import Floats
from fedge_agent.sensing.blocks import Signal
from fedge_agent.sensing.settings import Conversion, Settings
from fedge_core.errors import DataError, listed, resembling
from fedge_core.job import Data
from fedge_core.names import fold

TOLERANCE = 0.1  # between a rate that was only measured, and the one that it is taken for
OFF_PACE = 1.3  # the same for one run of samples, as a ratio; it is timed less well
TIMED_SECONDS, TIMED_SAMPLES = 2.0, 20  # behind a measured rate


def check_kind(spec: Data) -> None:
    if spec.kind not in ("timeseries", "table") or spec.categories:
        kind = "a table with text columns" if spec.categories else spec.kind
        raise DataError(f"a serial sensor gives rows of numbers, and the job's data is {kind}")


def measured_rate(samples: int, seconds: float) -> float | None:
    return samples / seconds if seconds >= TIMED_SECONDS and samples >= TIMED_SAMPLES else None


def signals(streams: Mapping[int, tuple[bytes, int, float]]) -> dict[int, tuple[Signal, float | None]]:
    """The serial ones among a store's streams, with their measured rates."""
    found = {}
    for number, (about, samples, seconds) in streams.items():
        with suppress(DecodeError):  # a camera's
            found[number] = json.decode(about, type=Signal), measured_rate(samples, seconds)
    return found


def latest_names(oldest_first: Iterable[Signal]) -> dict[int, tuple[str, ...]]:
    """By the number of channels."""
    return {signal.width: signal.channels for signal in oldest_first if signal.channels}


def is_off_pace(samples: int, seconds: float, rate: float) -> bool:
    """As after a change to the sketch, which the mean over the whole stream would hide."""
    measured = measured_rate(samples, seconds)
    return measured is not None and not 1 / OFF_PACE <= measured / rate <= OFF_PACE


def true_rate(declared: float | None, measured: float | None, settings: Settings, spec: Data) -> float | None:
    """The pace at which samples arrive only confirms a rate, since a recording may be sent faster than it was made."""
    if declared or not spec.rate or not spec.window:
        return declared
    for rate in filter(None, (settings.rate, spec.rate)):
        if measured is None or abs(measured / rate - 1) <= TOLERANCE:
            return rate
    raise DataError(
        f"the sensor sends about {measured:.3g} samples a second, and the job's data.rate is {spec.rate:g}; "
        "add rate= with the sensor's true rate to its URL, and it will be resampled"
    )


def resampler_for(rate: float | None, spec: Data) -> Resampler:
    """From the sensor's true rate to the job's. If either is unknown, it changes nothing."""
    if not (rate and spec.rate and spec.window):
        return Resampler(1, 1, len(spec.channels))
    if not spec.rate / MOST_UP <= rate <= spec.rate * MOST_DOWN:
        raise DataError(f"the sensor's {rate:g} samples a second are too far from the job's {spec.rate:g} to resample")
    return Resampler(rate, spec.rate, len(spec.channels))


class Channels:
    """Channels that have no names are taken in the job's order. An `optional` one that the sensor lacks is NaN."""

    def __init__(self, signal: Signal, settings: Settings, wanted: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.width = signal.width
        if not signal.channels and signal.width != len(wanted):
            raise DataError(
                f"the sensor sends {signal.width} numbers without names, and the job has {len(wanted)} "
                "channels; name them with channels= in its URL"
            )
        names = settings.renamed(signal.channels) or list(wanted)
        folded = list(map(fold, names))
        spare = set(folded).difference(map(fold, wanted))
        absent = {name for name in map(fold, optional) if name not in folded and not resembling(name, spare)}
        for name in wanted:
            if (found := folded.count(fold(name))) != 1 and (fold(name) not in absent or len(absent) == len(wanted)):
                cause = f'the sensor has {found or "no"} channel{"s" * bool(found)} "{name}"'
                hint = "rename its channels with rename=OLD:NEW in its URL"
                raise DataError(f"{cause}, only {listed(names, 12)}; {hint}", f"{cause}; {hint}")
        self._places = [0 if fold(name) in absent else folded.index(fold(name)) for name in wanted]
        self._scale, self._offset = (np.array(each)[self._places] for each in Conversion(signal.conversion).of(names))
        self.absent = [name for name in wanted if fold(name) in absent]
        self._offset = np.where([name in self.absent for name in wanted], np.nan, self._offset)

    def rows(self, data: bytes) -> Floats:
        sent = np.frombuffer(data, np.float32).reshape(-1, self.width)[:, self._places]
        rows: Floats = (sent * self._scale + self._offset).astype(np.float32)
        return rows
