"""A run's model as an ONNX file that needs nothing of fedge to run."""

from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import torch
from msgspec import json

from fedge_coordinator.calibration import GIVEN, TEMPLATE
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.programs.quantizing import samples_for, traced
from fedge_coordinator.programs.sources import stored_source
from fedge_coordinator.records import RunState
from fedge_coordinator.releases.kits import compiled, kit_of
from fedge_core import tensors
from fedge_core.backbone import blob_name, weights_of
from fedge_core.errors import FedgeError
from fedge_core.job import Data
from fedge_core.plan import unpack_program
from fedge_core.tasks import TASKS
from fedge_core.tensors import Tensors
from fedge_export.anatomy import Anatomy
from fedge_export.frozen import joined
from fedge_export.half import in_float16
from fedge_export.inference import HALF_TOLERANCE, Reference, finished, for_one_batch
from fedge_export.int8 import in_int8
from fedge_export.probes import CHOSEN
from fedge_export.sketch import folded
from fedge_learning.fitting import ways_of
from fedge_learning.network import Network, in_torch
from fedge_learning.novelty import WHITENING
from fedge_learning.predictor import Predictor
from fedge_learning.source import blamed_on_model, importing
from fedge_learning.tasks.detection import Unordered

Precision = Literal["float32", "float16", "int8"]

MAX_BATCH, MAX_VALUES = 4096, 1 << 24  # of a fixed batch, which is run to check it


def exported(
    state: RunState, blobs: dict[str, bytes], precision: Precision = "float32", batch: int | None = None
) -> bytes:
    """Of an `exportable` run. It has passed ONNX's checker, and agrees with torch. `batch` fixes its batch size."""
    return _exported(state, blobs, precision, batch, None)[0]


def with_kit(state: RunState, blobs: dict[str, bytes], precision: Precision, cache: Path) -> tuple[bytes, bytes]:
    """The same file, and the kit with which boards fit it for themselves, which is empty if they do not."""
    return _exported(state, blobs, precision, None, cache)


def _exported(
    state: RunState, blobs: dict[str, bytes], precision: Precision, batch: int | None, cache: Path | None
) -> tuple[bytes, bytes]:
    job, program = state.job, unpack_program(blobs["program"])
    data = backbone.data if (backbone := program.backbone) else job.data
    most = max(1, min(MAX_BATCH, MAX_VALUES // torch.Size(data.sample_shape).numel()))
    if batch is not None and not 1 <= batch <= most:
        raise FedgeError(f"this model's batch size can be fixed at 1 to {most}, and not {batch}")
    arrays = stored_model(state, program, blobs) | (tensors.load(blobs[GIVEN]) if GIVEN in blobs else {})
    if not state.calibration.knows_novelty:
        arrays.pop(WHITENING, None)
    values = in_torch(arrays)
    source = stored_source(job, blobs)

    with importing(source), blamed_on_model("the model cannot be exported", source):
        network = Network(job, source)
        network.require(program.behaviour)
        predictor = Predictor(network, values)
        template = onnx.load_from_string(blobs[TEMPLATE]) if TEMPLATE in blobs else traced(predictor, network, values)
        del template.graph.output[len(predictor.outputs) :]
        examples = samples_for(network, values)
        align = network.task.aligned if isinstance(network.task, Unordered) else None
        reference = Reference(predictor, examples, network.task.spread(values), align)
        origin = {
            "fedge.data": json.encode(data).decode(),
            "fedge.job": job.name,
            "fedge.round": str(state.round),
            "fedge.model_sha256": state.model.hex(),
            "fedge.precision": precision,
        }
        metadata = _input_described(data) | network.task.metadata | origin
        if program.job.model.backbone:
            metadata["fedge.backbone"] = program.job.model.backbone
        model, allowances = _in_precision(template, arrays, precision, state, reference)
        reference.check(content := finished(model, metadata), allowances)
        ways = ways_of(network, job) if cache else []
        fitting = compiled(ways, job, program, values, cache) if ways else None
    samples = examples.numpy()
    if backbone:
        content = joined(backbone.graph, weights_of(backbone, partial(_part, blobs)), content)
        samples = 255 * np.random.default_rng(0).random((2, *data.shape), np.float32)
    if batch:
        return for_one_batch(content, samples[np.arange(batch) % len(samples)], allowances, align), b""
    if not fitting:
        return content, b""
    fixed = {name: value for name, value in arrays.items() if not any(name in way.fitted for way in ways)}
    opened = (
        in_int8(Anatomy(template), fixed, arrays[CHOSEN].tolist()) if precision == "int8" else folded(template, fixed)
    )
    return content, kit_of(ways, fitting, state.series, arrays, opened, content)


def _in_precision(
    template: onnx.ModelProto, arrays: Tensors, precision: Precision, state: RunState, reference: Reference
) -> tuple[onnx.ModelProto, list[float]]:
    """The model, and how far each of its outputs may be from torch's."""
    if precision == "float32":
        return folded(template, arrays), reference.allowances()
    anatomy = Anatomy(template)
    if precision == "float16":
        model = in_float16(anatomy, arrays, arithmetic=state.computes_in_float16)
        return model, reference.allowances(HALF_TOLERANCE)
    # int8 may be as far out as it was for the devices, so first the graph that they started from must be right.
    reference.check(finished(folded(template, arrays), {}), reference.allowances())
    chosen = arrays[CHOSEN].tolist()
    played = in_int8(anatomy, arrays, chosen, real=False)
    return in_int8(anatomy, arrays, chosen), reference.allowances(HALF_TOLERANCE, played, chosen=arrays[CHOSEN])


def _part(blobs: dict[str, bytes], digest: bytes) -> bytes:
    if sha256(part := blobs[blob_name(digest)]).digest() != digest:
        raise FedgeError("the run's stored backbone does not match its hash; restore the fleet's folder")
    return part


def _input_described(data: Data) -> dict[str, str]:
    if data.kind == "table":
        return {
            "input": "raw float32 values, shape [batch, features]; text as its index in categories; NaN if missing",
            "features": json.encode(data.features).decode(),
            "categories": json.encode(data.categories).decode(),
        }
    if data.window:
        optional = {"optional": json.encode(data.optional).decode()} if data.optional else {}
        absent = "; NaN for an optional channel that is absent" * bool(optional)
        return (
            {
                "input": f"raw float32 values, shape [batch, channels, window]{absent}",
                "channels": json.encode(data.channels).decode(),
                "window": str(data.window),
            }
            | ({"rate": f"{data.rate:.10g}"} if data.rate else {})
            | optional
        )
    words = f"raw float32 values, shape [batch, {', '.join(map(str, data.shape))}]"
    if data.kind == "images":
        fit = "stretched to that size" if TASKS[data.task].placed else "scaled to cover that size, centre cropped"
        words += f"; {'RGB' if data.shape[0] == 3 else 'grey'} from 0 to 255, {fit}"
    return {"input": words}
