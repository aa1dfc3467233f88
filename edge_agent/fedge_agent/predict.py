"""Runs an exported model on files or a live source, in this process, from the parts that an agent serves with."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from time import time

import numpy as np

from fedge_agent.camera.url import Camera
from fedge_agent.data import images, videos
from fedge_agent.data.files import unlabelled
from fedge_agent.data.notes import Notes
from fedge_agent.data.own import Reader
from fedge_agent.data.samples import Floats, Integers
from fedge_agent.data.sources import whole
from fedge_agent.mask_files import MaskFiles
from fedge_agent.origins import is_live, shown
from fedge_agent.prediction import Prediction
from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.capture import SerialSensor
from fedge_agent.sensing.clock import uptime
from fedge_agent.sensing.settings import is_serial
from fedge_agent.serving.alarms import Debouncer
from fedge_agent.serving.answers import Size, Unknown, given_out, predictions
from fedge_agent.serving.cutting import Inputs, cutter_for
from fedge_agent.serving.model import Model
from fedge_core.errors import FedgeError
from fedge_core.job import Data

BATCH_VALUES = 1 << 16
LARGEST_BATCH = 256


def predict(
    path: Path, data: Path | str | Reader, unknown: Unknown, device: str, masks: Path | None = None
) -> Iterator[Prediction]:
    if unknown not in ("mark", "answer"):
        raise FedgeError(f'--unknown takes mark or answer, not "{unknown}"')
    model = Model(path, device=device)
    alarms, live = Debouncer(), isinstance(data, str) and is_live(data)
    files = MaskFiles(masks, None if live else Path(data), model.spec) if masks else None

    def answered(file: Path | str, rows: Integers, x: Floats, own: Size = (None, None)) -> Iterator[Prediction]:
        outputs = model.run(x)
        alarms.mark(found := predictions(model.spec, file, rows, outputs, own), model.spec.alarms)
        for at, prediction in enumerate(found):
            if files and prediction.mask and not (prediction.unknown and unknown == "answer"):
                files.write(prediction, outputs["probabilities"][at])
        return given_out(model.spec, found, unknown)

    if isinstance(data, str) and live:
        name = shown(data)
        for (rows, x), arrived in live_inputs(data, model.spec):
            for prediction in answered(name, rows, x):
                prediction.time = arrived
                yield prediction
        return
    size = max(1, min(LARGEST_BATCH, BATCH_VALUES // prod(model.spec.sample_shape)))
    size += -size % (model.batch or 1)
    for file, samples in unlabelled(Path(data), model.spec, data if isinstance(data, Reader) else None):
        own = _size_of(file) if images.is_whole(model.spec) else (None, None)
        for start in range(0, len(samples), size):
            x, rows = samples.take(np.arange(start, min(start + size, len(samples))))
            yield from answered(file, rows, x, own)


def _size_of(file: Path) -> Size:
    if not file.name.lower().endswith(videos.SUFFIXES):
        return images.size_of(file)
    found = videos.survey(whole(file), Notes())
    return (found[0][2], found[0][1]) if found else (None, None)


def live_inputs(origin: str, spec: Data) -> Iterator[tuple[Inputs, float]]:
    """Endless: some inputs, and the Unix time at which they had arrived. Of a camera's frames, only the newest."""
    cutter, first = cutter_for(origin), 1
    cutter.check(spec)
    cutter.suit(spec)
    for block in _arrivals(origin):
        if inputs := cutter.push(first, block):
            yield inputs, round(block.ended + time() - uptime(), 3)
        first += block.count


def _arrivals(origin: str) -> Iterator[Block]:
    if is_serial(origin):
        return SerialSensor(origin).arrivals()
    Camera.parse(origin).check()
    from fedge_agent.camera.feed import CameraSensor

    return CameraSensor(origin, backlog=1).arrivals()
