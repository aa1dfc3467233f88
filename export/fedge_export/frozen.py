"""A frozen module as a graph for devices, with its weights quantized and apart from it; and the way back to one file.

Only the weights are quantized: to 8 bits, each output channel on a grid of its own. The arithmetic stays in
float32, so it cannot saturate on any processor, and needs no data to calibrate it.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fedge_core.backbone import FEATURES, PIXELS
from fedge_core.errors import CompileError, PeerError
from fedge_core.graph_check import check_graph
from fedge_core.tensors import Array, Tensors
from fedge_export.inference import Reference
from fedge_export.sketch import IR_VERSION, attribute_of, declared
from fedge_export.template import exported_graph

SMALL = 64  # values; a float tensor of no more stays in the graph
FEW = 1 << 14  # weights; a layer of no more costs few bytes and suffers much from rounding, so it stays in float32


def frozen_graph(module: nn.Module, examples: Tensor) -> tuple[bytes, Tensors]:
    """The graph, for one image, and the weights that it takes as inputs."""
    model = exported_graph(module, examples[:2], [FEATURES], any_batch=True)
    graph = model.graph
    if not graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise CompileError("torch can export it for only one batch size")
    reference = Reference(module, examples, float(module(examples[:1]).std()))
    reference.check(model.SerializeToString(), reference.allowances(), (1, len(examples)))

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    axes = _channel_axes(graph)
    weights, unpacking, kept = dict[str, Array](), [], []
    for name, value in constants.items():
        if value.dtype != np.float32 or value.size <= SMALL:
            kept.append(numpy_helper.from_array(value, name))
        elif name in axes and value.ndim > 1 and value.size > FEW:
            weights[name + "/levels"], weights[name + "/steps"] = _quantized(value, axes[name])
            unpacking += [
                helper.make_node("Cast", [name + "/levels"], [name + "/floats"], to=TensorProto.FLOAT),
                helper.make_node("Mul", [name + "/floats", name + "/steps"], [name]),
            ]
        else:
            weights[name] = value
    # Like with like, which compresses better.
    weights = dict(sorted(weights.items(), key=lambda item: item[1].dtype != np.int8))

    for node in graph.node:
        node.ClearField("name")
    ends = [declared(PIXELS, examples[:1].numpy()), declared(FEATURES, module(examples[:1]).numpy())]
    inputs = [ends[0], *(declared(name, value) for name, value in weights.items())]
    # ONNX Runtime works back from a node's latest input. So with these nodes first, each weight is unpacked only
    # when it is needed, and one at a time takes up memory.
    graph = helper.make_graph([*unpacking, *graph.node], "backbone", inputs, ends[1:], kept)
    opsets = [opset for opset in model.opset_import if not opset.domain]
    content: bytes = onnx.ModelProto(ir_version=IR_VERSION, graph=graph, opset_import=opsets).SerializeToString()
    try:
        check_graph(content)
    except PeerError as error:
        raise CompileError(str(error)) from None
    return content, weights


def joined(frozen: bytes, weights: Mapping[str, Array], rest: bytes) -> bytes:
    """One model for any batch size, in which `rest` takes the frozen graph's features, and gives its metadata."""
    first, model = onnx.load_from_string(frozen).graph, onnx.load_from_string(rest)
    first.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    del first.input[1:]
    first.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    first = onnx.compose.add_prefix_graph(first, "backbone/", rename_inputs=False, inplace=True)
    second = onnx.compose.add_prefix_graph(model.graph, "model/", rename_outputs=False)
    seam = [(first.output[0].name, second.input[0].name)]
    model.graph.CopyFrom(onnx.compose.merge_graphs(first, second, seam, name="model", doc_string=""))
    onnx.checker.check_model(model)
    content: bytes = model.SerializeToString()
    return content


def _channel_axes(graph: onnx.GraphProto) -> dict[str, int]:
    """For each tensor that weighs a product or a convolution, the axis of its output channels."""
    axes = {}
    for node in graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            axes[node.input[1]] = 0 if node.op_type == "Conv" or attribute_of(node, "transB") else -1
    return axes


def _quantized(weight: Array, axis: int) -> tuple[Array, Array]:
    """Levels and steps."""
    largest = np.abs(weight).max(tuple(set(range(weight.ndim)) - {axis % weight.ndim}), keepdims=True)
    steps = np.maximum(largest / np.float32(127), np.float32(1e-20))
    return np.ascontiguousarray(np.rint(weight / steps), np.int8), steps
