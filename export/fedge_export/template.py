"""A model's inference graph with its tensors as inputs. It is traced once, before training.

The graphs on which devices try int8, and the exported file in each precision, are all made from it. So the file is
what the devices scored, and no weights have to travel.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto
from torch import Tensor, nn

from fedge_core.errors import CompileError, first_line
from fedge_export.sketch import OPSET, UNPACKS, Sketch, attribute_of, downstream, reads, shapes_of

X = "x"
TINY = 2e-8


def template_of(module: nn.Module, examples: Tensor, outputs: Sequence[str], names: Mapping[str, str]) -> ModelProto:
    """`names` gives the input that each of the module's parameters and buffers becomes.

    It takes any batch size, unless the module's code fixes one, as `len(x)` does. Then it takes a single sample.
    """
    model = exported_graph(module, examples[:3], outputs, any_batch=True, names=names)
    if not takes_any_batch(model):
        model = exported_graph(module, examples[:1], outputs, any_batch=False, names=names)
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0] in names.values():  # it may repeat the rows of a small table
            node.name = f"{UNPACKS}/{node.output[0]}"
    return _without_batch_norm(model)


def takes_any_batch(model: ModelProto) -> bool:
    return bool(model.graph.input[0].type.tensor_type.shape.dim[0].dim_param)


def exported_graph(
    module: nn.Module, example: Tensor, outputs: Sequence[str], *, any_batch: bool, names: Mapping[str, str] = {}
) -> ModelProto:
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=[X],
                output_names=list(outputs),
                dynamic_shapes=({0: torch.export.Dim("batch")},) if any_batch else None,
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                optimize=False,  # it would work the present values into the graph
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise CompileError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program
    graph = program.model.graph
    for name in [name for name in graph.initializers if name in names]:
        value = graph.initializers.pop(name)
        if twin := next((known for known in graph.inputs if known.name == names[name]), None):
            value.replace_all_uses_with(twin)
        else:
            value.const_value, value.name = None, names[name]
            graph.inputs.append(value)
    with _epsilons_hidden(graph):
        program.optimize()
    model: ModelProto = program.model_proto
    _strip(model)
    return model


@contextmanager
def _epsilons_hidden(graph: Any) -> Iterator[None]:
    """The optimizer takes x + 1e-8 for x, after which silence has no logarithm. So it sees such constants as inputs."""
    from onnxscript import ir  # slow to load, and a run that is not calibrated has no need of it

    hidden: list[Any] = []
    for value in [*graph.initializers.values(), *(node.outputs[0] for node in graph if node.op_type == "Constant")]:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and tensor.size == 1 and 0 < abs(tensor.numpy().item()) < TINY:
            shape = ir.Shape(tensor.shape.numpy())
            stand_in = ir.Value(name=f"epsilon{len(hidden)}", shape=shape, type=ir.TensorType(tensor.dtype))
            value.replace_all_uses_with(stand_in)
            graph.inputs.append(stand_in)
            hidden.append((stand_in, ir.tensor(tensor.numpy(), name=stand_in.name)))
    yield
    for stand_in, constant in hidden:
        graph.inputs.remove(stand_in)
        stand_in.const_value = constant
        graph.register_initializer(stand_in)


def _strip(model: ModelProto) -> None:
    """The exporter leaves stack traces in the graph, with this machine's paths."""
    graphs = [model.graph]
    for graph in graphs:
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
        graphs += [field.g for node in graph.node for field in node.attribute if field.HasField("g")]


def _without_batch_norm(model: ModelProto) -> ModelProto:
    """Each that follows a layer becomes arithmetic on that layer's weights."""
    graph, sketch, shapes, varying = model.graph, Sketch(model), shapes_of(model), downstream(model, [X])
    makers = {node.output[0]: node for node in graph.node}
    readers = Counter(name for node in graph.node for name in reads(node))
    for node in graph.node:
        layer = makers.get(node.input[0]) if node.op_type == "BatchNormalization" else None
        alone = layer and readers[node.input[0]] == 1 and varying.isdisjoint([*layer.input[1:], *node.input[1:]])
        if not (layer and alone and _channels_first(layer) and not attribute_of(node, "training_mode")):
            sketch.copy(node)
            continue
        (x, weight, *bias), (_, gain, shift, mean, variance) = filter(None, layer.input), node.input
        gain = sketch("Div", gain, sketch("Sqrt", sketch("Add", variance, attribute_of(node, "epsilon", 1e-5))))
        offset = sketch("Sub", bias[0], mean) if bias else sketch("Neg", mean)
        weight = sketch("Mul", weight, sketch("Reshape", gain, [-1] + [1] * (len(shapes[weight]) - 1)))
        sketch.copy(layer, [x, weight, sketch("Add", sketch("Mul", offset, gain), shift)], node.output[:1])
    result = sketch.model(graph.output)
    result.graph.value_info.extend(graph.value_info)
    return onnx.shape_inference.infer_shapes(result)


def _channels_first(node: NodeProto) -> bool:
    """Whether it is a layer whose weight has its output channels on the first axis."""
    plain = attribute_of(node, "alpha", 1) == attribute_of(node, "beta", 1) == 1
    return node.op_type == "Conv" or (node.op_type == "Gemm" and plain and bool(attribute_of(node, "transB")))
