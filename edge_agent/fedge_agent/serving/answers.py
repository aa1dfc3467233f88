"""A model's outputs as predictions."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import DecodeError, json
from msgspec.structs import replace

from fedge_agent.data.samples import Integers
from fedge_agent.prediction import Prediction
from fedge_agent.tasks import Outputs, answers_for
from fedge_core.errors import FedgeError
from fedge_core.job import Data
from fedge_core.serving import NOVELTY

# What to do about an input unlike the training data: only mark the prediction, or withhold its label or value too.
Unknown = Literal["mark", "answer"]
Size = tuple[int | None, int | None]  # width and height


encoded = json.Encoder(enc_hook=str).encode


def spec_of(description: str, name: str) -> Data:
    try:
        return json.decode(description, type=Data)
    except DecodeError as error:
        raise FedgeError(f"{name} describes its input in a way that this fedge cannot read ({error})") from None


def predictions(
    spec: Data, file: Path | str, rows: Integers, outputs: Outputs, size: Size = (None, None)
) -> list[Prediction]:
    """Outputs that are not numbers, as after an overflow, are never passed off as an answer."""
    task, sound = answers_for(spec), np.ones(len(rows), bool)
    given_shapes = {name: () if name == NOVELTY else values.shape[1:] for name, values in outputs.items()}
    for name, shape in (given_shapes | task.shapes).items():
        if name not in outputs or outputs[name].shape != (len(rows), *shape):
            given = f"has the shape {list(outputs[name].shape)}" if name in outputs else "is missing"
            raise FedgeError(f'the model\'s output "{name}" {given}, which does not suit its description')
    for name in task.shapes:
        sound &= np.isfinite(outputs[name]).reshape(len(rows), -1).all(1)
    found = [Prediction(file, row, width=size[0], height=size[1]) for row in rows.tolist()]
    usable = [each for each, well in zip(found, sound.tolist(), strict=True) if well]
    outputs = outputs if sound.all() else {name: values[sound] for name, values in outputs.items()}
    task.fill(usable, outputs)
    if more := {name: values.tolist() for name, values in outputs.items() if name not in (*task.shapes, NOVELTY)}:
        for each, *values in zip(usable, *more.values(), strict=True):
            each.outputs = dict(zip(more, values, strict=True))
    if NOVELTY in outputs:
        for each, novelty in zip(usable, np.nan_to_num(outputs[NOVELTY], nan=1e9, posinf=1e9).tolist(), strict=True):
            each.novelty, each.unknown = novelty, novelty > 1
    for at in np.flatnonzero(~sound).tolist():
        found[at] = task.withheld(Prediction(file, found[at].row, unknown=True))
    return found


def given_out(spec: Data, found: Iterable[Prediction], unknown: Unknown) -> Iterator[Prediction]:
    """This comes last, since a shadow compares what the models really answered."""
    task = answers_for(spec)
    if spec.alarms.only:
        found = (each for each in found if each.alarm in ("start", "end"))
    for each in found:
        yield task.withheld(replace(each, outputs=None)) if each.unknown and unknown == "answer" else each
