"""Writes a trained module as one self-contained ONNX file, and checks it against torch before handing it over."""

import logging
import warnings
from collections.abc import Mapping

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedge_core.errors import CompileError
from fedge_core.runtime import open_session

OPSET, IR_VERSION = 18, 8
CHECKED_BATCHES = (1, 2, 17)
TOLERANCE = 1e-3  # on outputs between 0 and 1


def export_inference(module: nn.Module, examples: Tensor, output: str, metadata: Mapping[str, str]) -> bytes:
    """`examples` are at least 17 plausible inputs. The file takes any batch size."""
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module.eval(),
                (examples[:3],),
                input_names=["x"],
                output_names=[output],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise CompileError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program
    model = program.model_proto
    _strip(model)
    model.ir_version = IR_VERSION
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.checker.check_model(model)
    content: bytes = model.SerializeToString()
    _check(content, module, examples)
    return content


def _strip(model: onnx.ModelProto) -> None:
    """The exporter leaves stack traces in the graph, with this machine's paths."""
    graphs = [model.graph]
    for graph in graphs:
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
        graphs += [field.g for node in graph.node for field in node.attribute if field.HasField("g")]


def _check(content: bytes, module: nn.Module, examples: Tensor) -> None:
    session = open_session(content)
    if isinstance(fixed := session.get_inputs()[0].shape[0], int):
        raise CompileError(f"the model's code fixes the batch size, so its export would take only batches of {fixed}")
    for size in CHECKED_BATCHES:
        with torch.no_grad():
            expected = module(examples[:size]).numpy()
        gap = np.abs(session.run(None, {"x": examples[:size].numpy()})[0] - expected).max()
        if not gap <= TOLERANCE:
            raise CompileError(f"the exported model differs from torch by {gap:.3g} on a batch of {size}")
