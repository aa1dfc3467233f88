"""Makes a release of an exported model: its parts, and a manifest with reference answers for boards to check."""

from hashlib import sha256
from math import prod

import numpy as np
from msgspec.structs import replace

from fedge_coordinator.records import RunState
from fedge_core.errors import FedgeError, PeerError
from fedge_core.job import Data
from fedge_core.packing import compress
from fedge_core.release import MAX_PARTS, PART, KitLabel, Manifest, Reference
from fedge_core.release_check import check_release
from fedge_core.runtime import open_session
from fedge_core.tasks import TASKS
from fedge_core.tensors import Tensors

REFERENCES, TILE = 4, 61  # inputs, and the values in each channel: a prime, so that an image's rows differ
REFERENCE_VALUES = 2048  # in all, unless one input takes more
# Of the answers' scale. Processors round int8's sums differently, and a step of difference grows from layer to layer.
TOLERANCE = {"float32": 2e-3, "int8": 0.1}


def reference_of(model: bytes, data: Data, values: Tensors, tolerance: float) -> Reference:
    """The inputs are noise with the mean and deviation that the model was trained on, and hold nobody's data."""
    random, shape = np.random.default_rng(0), data.sample_shape
    width = min(TILE, prod(shape[1:]))
    size = max(1, min(REFERENCES, REFERENCE_VALUES // (shape[0] * width))), shape[0], width
    if data.kind == "images":
        tiles = random.uniform(0, 255, size)
    else:
        mean, deviation = (values[f"input/{name}"].reshape(-1, 1) for name in ("mean", "std"))
        tiles = mean + deviation * random.standard_normal(size)
    for column, categories in enumerate(data.categories.values(), len(data.channels)):
        tiles[:, column, 0] = random.integers(len(categories), size=size[0])
    reference, session = Reference(size[0], tiles.astype("<f4").tobytes(), b"", 0.0), open_session(model)
    outputs = np.concatenate([session.run(None, {"x": x[None]})[0] for x in reference.inputs(shape)])
    answers = reference.sampled(outputs).astype("<f4")
    if not np.isfinite(answers).all():
        raise FedgeError("the model's answers are not finite, so it cannot be deployed")
    rounding = 1e-5 * float(np.abs(answers).max())
    if data.watches:  # noise scores high, and a score's error grows with it
        tolerance *= max(float(answers.max()), 1.0)
    return replace(reference, answers=answers.tobytes(), tolerance=tolerance + rounding)


def packed(
    model: bytes, precision: str, run: RunState, data: Data, values: Tensors, kit: bytes = b""
) -> tuple[Manifest, list[bytes]]:
    """A release that has no number yet, and its parts. `values` are the model's tensors."""
    if (size := len(model) + len(kit)) > (MAX_PARTS - bool(kit)) * PART:
        raise FedgeError(f"the model takes {size >> 20} MiB, and a release at most {MAX_PARTS * PART >> 20}")
    try:
        check_release(model)
    except PeerError as error:
        raise FedgeError(f"boards would refuse this model: {error}") from None
    spread = 0.0 if TASKS[data.task].measure else float(values["input/target/std"].item())
    parts = [compress(file[at : at + PART], level=9) for file in (model, kit) for at in range(0, len(file), PART)]
    manifest = Manifest(
        number=0,
        run=run.number,
        round=run.round,
        precision=precision,
        model=sha256(model).digest(),
        size=len(model),
        parts=tuple(sha256(part).digest() for part in parts),
        data=data,
        validation=run.job.evaluation.validation,
        continues=run.job.continues,
        spread=spread,
        reference=reference_of(model, data, values, TOLERANCE[precision] * (spread or 1.0)),
    )
    if kit:
        private = run.job.privacy.secure_aggregation or bool(run.job.privacy.epsilon)
        manifest = replace(manifest, kit=KitLabel(sha256(kit).digest(), len(kit), private))
    return manifest, parts
