"""Runs an exported model on files, with ONNX Runtime alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import DecodeError, json

from fedge_agent.data.files import unlabelled
from fedge_core.errors import FedgeError
from fedge_core.job import Data
from fedge_core.runtime import open_session

BATCH = 64


@dataclass(frozen=True)
class Prediction:
    file: Path
    row: int  # where the sample starts: its first data row, or its number in an array, counted from 1
    label: str
    probabilities: dict[str, float]


def predict(model: Path, data: Path) -> Iterator[Prediction]:
    content = model.read_bytes()
    try:
        session = open_session(content)
    except Exception:  # ONNX Runtime's errors have no closer base class
        raise FedgeError(f"{model} is not an ONNX model that this version of ONNX Runtime can load") from None
    try:
        spec = json.decode(session.get_modelmeta().custom_metadata_map["fedge.data"], type=Data)
    except (KeyError, DecodeError):
        raise FedgeError(f"{model} does not describe its input, so it did not come from `fedge export`") from None

    classes, name = spec.class_names, session.get_inputs()[0].name
    for file, rows, samples in unlabelled(data, spec):
        for start in range(0, len(samples), BATCH):
            indices = np.arange(start, min(start + BATCH, len(samples)))
            found = session.run(None, {name: samples.take(indices)[0]})[0]
            for row, best, each in zip(rows[indices].tolist(), found.argmax(1).tolist(), found.tolist(), strict=True):
                yield Prediction(file, row, classes[best], dict(zip(classes, each, strict=True)))
