"""Writing and rewriting whole ONNX models: adding nodes, dropping what is unused, and working out what is constant."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from fedge_core.runtime import open_session
from fedge_core.tensors import Array

OPSET, IR_VERSION = 18, 8
UNPACKS = "unpack"  # starts the name of a node that expands stored weights, and so must stay in the file


class Sketch:
    """Nodes in the making, beside the inputs and constants of the model that they start from."""

    def __init__(self, model: ModelProto) -> None:
        self.inputs = {value.name: value for value in model.graph.input}
        self._nodes: list[NodeProto] = []
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._known: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        self._names = map("t{}".format, count())
        self._opsets = model.opset_import
        self._taken = {*self.inputs, *self._constants, *(name for node in model.graph.node for name in node.output)}

    def __call__(self, op: str, *inputs: Any, out: str | None = None, **attributes: Any) -> str:
        """Adds a node, and gives its output. An input that is not a name is a constant, in float32 or int64."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._nodes.append(helper.make_node(op, names, [out := out or self.fresh()], **attributes))
        return out

    def fresh(self) -> str:
        return next(name for name in self._names if name not in self._taken)

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        if (key := (array.dtype.str, array.shape, array.tobytes())) not in self._known:
            self._known[key] = self.fresh()
            self.settle({self._known[key]: array})
        return self._known[key]

    def given(self, name: str, like: Array) -> str:
        self.inputs[name] = declared(name, like)
        return name

    def copy(self, node: NodeProto, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> None:
        self._nodes.append(new := NodeProto())
        new.CopyFrom(node)
        new.input[:], new.output[:] = inputs or node.input, outputs or node.output
        if new.output[:] != node.output[:]:  # it may stand beside its original, and no two nodes may share a name
            new.name = f"{UNPACKS}/{new.output[0]}" if node.name.startswith(UNPACKS) else ""

    def inline(self, model: ModelProto, fed: Mapping[str, str]) -> dict[str, str]:
        """Adds a whole model, whose inputs are ours but for those that are `fed`. Gives its values' new names."""
        graph = onnx.version_converter.convert_version(model, OPSET).graph
        self.inputs |= {value.name: value for value in graph.input if value.name not in fed}
        names = {"": "", **{value.name: value.name for value in graph.input}, **fed}
        for tensor in graph.initializer:
            self.settle({names.setdefault(tensor.name, self.fresh()): numpy_helper.to_array(tensor)})
        for node in graph.node:
            made = [names.setdefault(name, self.fresh()) for name in node.output]
            if node.op_type == "Constant":  # the converter's, for axes that became inputs
                self.settle({made[0]: numpy_helper.to_array(attribute_of(node, "value"))})
            else:
                self.copy(node, [names[name] for name in node.input], made)
        return names

    def model(self, outputs: Iterable[ValueInfoProto]) -> ModelProto:
        """With only what these outputs need."""
        outputs, nodes = list(outputs), list[NodeProto]()
        needed = {value.name for value in outputs}
        for node in reversed(self._nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                nodes.append(node)
                needed.update(reads(node))
        inputs = [value for name, value in self.inputs.items() if name in needed and name not in self._constants]
        constants = [tensor for name, tensor in self._constants.items() if name in needed]
        graph = helper.make_graph(nodes[::-1], "model", inputs, outputs, constants)
        return ModelProto(ir_version=IR_VERSION, graph=graph, opset_import=self._opsets)

    def settle(self, values: Mapping[str, Array]) -> None:
        self._constants |= {name: numpy_helper.from_array(value, name) for name, value in values.items()}


def declared(name: str, value: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever the graphs within it read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)
        yield from (value.name for value in attribute.g.output)


def downstream(model: ModelProto, names: Iterable[str]) -> set[str]:
    """These tensors, and all that depend on them."""
    found = set(names)
    for node in model.graph.node:
        if not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found


def with_outputs(model: ModelProto, outputs: Iterable[ValueInfoProto]) -> ModelProto:
    sketch = Sketch(model)
    for node in model.graph.node:
        sketch.copy(node)
    return sketch.model(outputs)


def folded(model: ModelProto, values: Mapping[str, Array]) -> ModelProto:
    """With these inputs as constants, and all that follows from constants worked out."""
    graph, sketch = model.graph, Sketch(model)
    kept = [node.output[0] for node in graph.node if node.name.startswith(UNPACKS)]
    varying = downstream(model, [*kept, *(value.name for value in graph.input if value.name not in values)])
    nodes = [node for node in graph.node if not varying.isdisjoint(node.output)]
    read = {*(name for node in nodes for name in reads(node)), *(value.name for value in graph.output)}
    if wanted := [name for node in graph.node for name in node.output if name in read and name not in varying]:
        constant = with_outputs(model, (ValueInfoProto(name=name) for name in wanted))
        feed = {value.name: values[value.name] for value in constant.graph.input}
        sketch.settle(dict(zip(wanted, open_session(constant.SerializeToString()).run(wanted, feed), strict=True)))
    sketch.settle({name: value for name, value in values.items() if name in read})
    for node in nodes:
        sketch.copy(node)
    result = sketch.model(graph.output)
    result.metadata_props.extend(model.metadata_props)
    return result


def with_batch(model: ModelProto, size: int) -> ModelProto:
    """For one batch size, with the arithmetic on shapes done, which few toolchains but ONNX Runtime can do."""
    fixed = ModelProto()
    fixed.CopyFrom(model)
    del fixed.graph.value_info[:]
    for end in (*fixed.graph.input, *fixed.graph.output):
        for axis in end.type.tensor_type.shape.dim[:1]:
            if not axis.HasField("dim_value"):
                axis.dim_value = size
    while True:
        shapes = shapes_of(onnx.shape_inference.infer_shapes(fixed, data_prop=True))
        asking = [node for node in fixed.graph.node if node.op_type == "Shape" and all(shapes.get(node.input[0], [0]))]
        if not asking:
            return fixed
        for node in asking:
            span = {attribute.name: attribute.i for attribute in node.attribute}
            value = np.array(shapes[node.input[0]][span.get("start") : span.get("end")], np.int64)
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(value)))
        fixed = folded(fixed, {})


def shapes_of(model: ModelProto) -> dict[str, list[int]]:
    """As far as the model declares them. An axis of unknown length has 0."""
    graph = model.graph
    kinds = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    shapes = {name: [axis.dim_value for axis in t.shape.dim] for name, t in kinds.items() if t.HasField("shape")}
    return shapes | {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def attribute_of(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
