"""Finds the constants of an exported file that follow from some of its tensors, and the graph that makes them."""

from collections.abc import Iterator, Mapping

import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from fedge_core.errors import CompileError
from fedge_core.fitting import SLOT
from fedge_core.runtime import open_session
from fedge_core.tensors import Array
from fedge_export.sketch import UNPACKS, Sketch, downstream, reads
from fedge_export.template import X


def baker_of(opened: ModelProto, content: bytes, values: Mapping[str, Array]) -> tuple[ModelProto, tuple[int, ...]]:
    """That graph, and where each of its outputs stands in `content`.

    `opened` is the model of that file, with those tensors still as inputs.
    """
    graph, sketch = opened.graph, Sketch(opened)
    live = downstream(opened, [X, *(node.output[0] for node in graph.node if node.name.startswith(UNPACKS))])
    moved = downstream(opened, [value.name for value in graph.input if value.name != X]) - live
    read = (name for node in graph.node if not live.isdisjoint(node.output) for name in reads(node))
    if not (names := [name for name in dict.fromkeys(read) if name in moved]):
        raise CompileError("the exported model does not depend on the tensors that boards are to fit")
    for node in graph.node:
        sketch.copy(node)
    ends = [sketch("Identity", name, out=f"{SLOT}{number}") for number, name in enumerate(names)]
    baker = sketch.model(ValueInfoProto(name=end) for end in ends)

    feed = {value.name: values[value.name] for value in baker.graph.input}
    made, held = (
        open_session(baker.SerializeToString()).run(ends, feed),
        [*_constants(onnx.load_from_string(content).graph)],
    )
    return baker, tuple(_place(name, value, held, content) for name, value in zip(names, made, strict=True))


def _constants(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from _constants(attribute.g)


def _place(name: str, value: Array, held: list[TensorProto], content: bytes) -> int:
    """A loop over the batch, or a backbone, puts a prefix on each name. A tensor's values are its last field."""
    found = [each for each in held if f"/{each.name}".endswith(f"/{name}") and each.raw_data == value.tobytes()]
    if len(found) != 1 or content.count(record := found[0].SerializeToString()) != 1:
        raise CompileError(f"the exported model has no one place for {name}, so boards cannot fit it")
    return content.index(record) + len(record) - value.nbytes
