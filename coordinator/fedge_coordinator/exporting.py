"""A run's model as an ONNX file that needs nothing of fedge to run."""

from pathlib import Path

import torch
from msgspec import json

from fedge_coordinator.lineage import stored_model
from fedge_coordinator.records import RunState
from fedge_coordinator.store import IMPORT
from fedge_core.plan import unpack_program
from fedge_export.inference import CHECKED_BATCHES, export_inference
from fedge_learning.classification import Classifier
from fedge_learning.network import MEAN, STD, Network
from fedge_learning.source import Source, blamed_on_model, importing


def exported(state: RunState, blobs: dict[str, bytes]) -> bytes:
    job, data = state.job, state.job.data
    program = unpack_program(blobs["program"])
    values = {name: torch.tensor(value) for name, value in stored_model(state, program, blobs).items()}
    imports = {name.removeprefix(IMPORT): text for name, text in blobs.items() if name.startswith(IMPORT)}
    source = Source(Path(job.model.file), blobs["source"], imports) if job.model.file else None

    noise = torch.randn(max(CHECKED_BATCHES), *data.sample_shape, generator=torch.Generator().manual_seed(0))
    axes = "channels, window" if data.window else ", ".join(map(str, data.shape))
    metadata = {
        "classes": json.encode(data.class_names).decode(),
        "input": f"raw float32 values, shape [batch, {axes}]",
        "fedge.data": json.encode(data).decode(),
        "fedge.job": job.name,
        "fedge.round": str(state.round),
        "fedge.model_sha256": state.model.hex(),
    }
    if data.window:
        metadata |= {"channels": json.encode(data.channels).decode(), "window": str(data.window)}
    with importing(source), blamed_on_model("the model cannot be exported", source):
        network, examples = Network(job, source), noise * values[STD] + values[MEAN]
        network.require(program.behaviour)
        return export_inference(Classifier(network, values), examples, "probabilities", metadata)
