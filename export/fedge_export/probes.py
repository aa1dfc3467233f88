"""The graphs with which devices calibrate int8 and score it. They take the model that each device already holds.

int8 is played out in float32: the same roundings as in the exported file, but no processor's own integer kernels.
"""

from collections.abc import Mapping
from copy import deepcopy
from math import log

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto

from fedge_core.graph_check import check_graph
from fedge_core.plan import OUTPUT
from fedge_core.tensors import Tensors
from fedge_export.anatomy import Anatomy
from fedge_export.builder import short_names
from fedge_export.int8 import Rewrite
from fedge_export.ranges import BINS, OCTAVES, PER_OCTAVE
from fedge_export.sketch import Sketch, declared, with_batch
from fedge_export.template import X

CHOSEN = "given/chosen"  # for each layer, whether it is in int8
COUNTS = "local/int8/counts"  # each point's histogram
# The samples' number and how far the two models' answers are apart; then the float model's marks, and the int8 one's.
ERRORS = "local/int8/errors"
EXACT, ROUNDED = "local/int8/exact/", "local/int8/rounded/"  # and an output's number, for the graph that judges them
GAP = "local/int8/gap"  # which that gives beside `ERRORS`: the batch's squared differences
TURN = "local/int8/turn"  # 0 to score `CHOSEN`, and else the one layer to have in int8, counted from 1
GAPS = "local/int8/gaps"  # for each layer, the squared differences that it alone makes to the outputs


def tensors(anatomy: Anatomy) -> Tensors:
    return {
        COUNTS: np.zeros((len(anatomy.points), 2, BINS), np.int64),
        TURN: np.zeros((), np.int64),
        GAPS: np.zeros(len(anatomy.layers), np.float64),
    }


def counting(anatomy: Anatomy, batch: int) -> bytes:
    """Counts each channel's largest and smallest value in each sample, which is far less work than all of them.

    A batch with padding is left out, since nothing says on which axis an inner tensor has its samples.
    """
    sketch, parts = _begun(anatomy), list[tuple[str, str]]()
    for name in anatomy.points:
        axes = list(range(2, len(anatomy.shapes[name])))
        extremes = [sketch(op, name, axes) for op in ("ReduceMax", "ReduceMin")] if axes else [name]
        values = sketch("Concat", *(sketch("Reshape", each, [-1]) for each in extremes), axis=0)
        parts.append((values, sketch("Expand", 2 * BINS * len(parts), sketch("Shape", values))))
    values, starts = (sketch("Concat", *each, axis=0) for each in zip(*parts, strict=True))
    octaves = sketch("Div", sketch("Log", sketch("Abs", values)), log(2))
    bins = sketch("Clip", sketch("Mul", sketch("Add", octaves, float(OCTAVES)), float(PER_OCTAVE)), 0.0, BINS - 1.0)
    places = sketch("Add", sketch("Cast", bins, to=TensorProto.INT64), starts)
    places = sketch("Add", places, sketch("Where", sketch("Less", values, 0.0), BINS, 0))
    whole = sketch("Cast", sketch("ReduceMin", _mask(sketch, batch)), to=TensorProto.INT64)
    old = tensors(anatomy)[COUNTS]
    flat, ones = sketch("Reshape", sketch.given(COUNTS, old), [-1]), sketch("Expand", whole, sketch("Shape", places))
    counts = sketch("Reshape", sketch("ScatterElements", flat, places, ones, reduction="add"), old.shape)
    return _finished(sketch, anatomy, {COUNTS: counts}, batch)


def comparing(anatomy: Anatomy, batch: int, judge: bytes) -> bytes:
    """Runs the model in float32 and in int8 on the same samples. `judge` is a graph that rewrites `ERRORS`."""
    sketch, graph, own, layers = _begun(anatomy), anatomy.template.graph, tensors(anatomy), len(anatomy.layers)
    turn, chosen = sketch.given(TURN, own[TURN]), sketch.given(CHOSEN, np.zeros(layers, bool))
    alone = sketch("Equal", turn, np.arange(1, layers + 1))
    chosen = sketch("Or", alone, sketch("And", chosen, sketch("Equal", turn, 0)))
    switches = [sketch("Gather", chosen, layer) for layer in range(layers)]
    rewrite = Rewrite(sketch, anatomy, switches.__getitem__)
    for node in graph.node:
        if node.output[0] in anatomy.varying:
            rewrite.add(node, [name and sketch.fresh() for name in node.output])

    judging = onnx.load_from_string(judge)
    answers = {f"{EXACT}{at}": out.name for at, out in enumerate(graph.output)}
    answers |= {f"{ROUNDED}{at}": rewrite.now.get(out.name, out.name) for at, out in enumerate(graph.output)}
    judged, ends = sketch.inline(judging, answers), {end.name: end for end in judging.graph.output}
    gaps = sketch("Mul", judged[OUTPUT + GAP], sketch("Cast", alone, to=TensorProto.DOUBLE))
    sketch("Identity", judged[OUTPUT + ERRORS], out=OUTPUT + ERRORS)
    gaps = sketch("Add", sketch.given(GAPS, own[GAPS]), gaps)
    return _finished(sketch, anatomy, {GAPS: gaps}, batch, ends[OUTPUT + ERRORS])


def turning(anatomy: Anatomy) -> bytes:
    sketch = Sketch(anatomy.template)
    return _finished(sketch, anatomy, {TURN: sketch("Add", sketch.given(TURN, tensors(anatomy)[TURN]), 1)}, 1)


def _begun(anatomy: Anatomy) -> Sketch:
    sketch = Sketch(anatomy.template)
    sketch.inputs["batch/x"] = deepcopy(sketch.inputs.pop(X))
    sketch.inputs["batch/x"].name = "batch/x"
    sketch("Identity", "batch/x", out=X)
    for node in anatomy.template.graph.node:
        sketch.copy(node)
    return sketch


def _mask(sketch: Sketch, batch: int) -> str:
    return sketch.given("batch/mask", np.ones(batch, np.float32))


def _finished(sketch: Sketch, anatomy: Anatomy, writes: Mapping[str, str], batch: int, *more: ValueInfoProto) -> bytes:
    """With short names, since every device fetches it."""
    own = tensors(anatomy)
    outputs = [declared(sketch("Identity", value, out=OUTPUT + name), own[name]) for name, value in writes.items()]
    model, fresh = with_batch(sketch.model([*outputs, *more]), batch), short_names()
    graph = model.graph
    names = {"": ""} | {value.name: value.name for value in (*graph.input, *graph.output)}
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, next(fresh))
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.setdefault(name, next(fresh)) for name in node.output]
    check_graph(content := model.SerializeToString(deterministic=True))
    return bytes(content)
