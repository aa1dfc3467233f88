"""WAV and FLAC files, as time series from -1 to 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedge_agent.data.rates import at_job_rate
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.sources import Source

BLOCK_VALUES = 1 << 16


@contextmanager
def opened(source: Source) -> Iterator[Any]:
    import soundfile

    with source.reading(), source.path.open("rb", buffering=0) as file:
        try:
            with soundfile.SoundFile(file.fileno(), closefd=False) as sound:
                yield sound
        except soundfile.SoundFileError:
            raise source.error("is not a WAV or FLAC file, or is damaged") from None


def blocks_of(sound: Any) -> Iterator[Any]:
    while len(values := sound.read(max(1, BLOCK_VALUES // sound.channels), "float32", always_2d=True)):
        yield values


def read(reading: Reading) -> Iterator[Rows]:
    spec, source = reading.spec, reading.source
    with opened(source) as sound:
        if not spec.rate:
            raise source.error(f"is sound, so the job must say its rate; add data.rate = {sound.samplerate}")
        if sound.channels not in (len(spec.channels), len(spec.required)):
            if len(spec.channels) > 1:
                raise source.error(f"has {sound.channels} channels, but data.channels names {len(spec.channels)}")
            reading.notes.add(1, "file", f"from {sound.channels} channels to the job's one", source, verb="mixed")
        if not sound.frames:
            reading.notes.add(1, "file", "with nothing to read", source)
        yield from at_job_rate(_rows(sound, reading), sound.samplerate, reading)


def _rows(sound: Any, reading: Reading) -> Iterator[Rows]:
    spec = reading.spec
    for values in blocks_of(sound):
        if np.isinf(values).any():
            raise reading.source.error("has an infinite value")
        if spec.optional and sound.channels == len(spec.required):
            values = np.insert(values, np.subtract(spec.optional_places, range(len(spec.optional))), np.nan, axis=1)
        elif sound.channels != len(spec.channels):
            values = values.mean(1, keepdims=True)
        yield reading.rows(values, reading.folder_labels(len(values)))
