"""The memory that a program's worker takes, as its cap counts it: all that is allocated, whether touched or not.

A task patches the model, runs graphs, and codes its uploads, and the largest of the three counts. The figures are for a
worker under `fedge_core.thrift`, and `benchmarks/small_boards.py` compares them with real workers.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

import onnx

from fedge_core.backbone import PART
from fedge_core.codings import Adaptive, Coding, Exact, Fixed, Statistic
from fedge_core.plan import GLOBAL, KEPT, LOCAL, Backbone, EngineName, Need, Needs, Plan, PlanName, Program, Spec
from fedge_core.tensors import Layout, nbytes
from fedge_core.thrift import STACK

MIB = 1 << 20
BASE = {"onnx": 90 * MIB, "torch": 300 * MIB}  # Python, the libraries, and a few MiB of samples
BLAS = 32 * MIB  # OpenBLAS's buffer, taken at NumPy's first matrix product
NODE = 7 << 10  # what ONNX Runtime holds for each operator of a graph
PACKING = 1.3  # for the gaps that it leaves between tensors
ARENA = 3.5  # for a backbone's, which doubles as it grows
MARGIN = 1.15  # for the gaps in the heap
TORCH_THREAD = 8 * MIB  # its stack, and its buffers for matrix products
SLACK = 64 * MIB  # without thrift: the first block of ONNX Runtime's arena, and the heap's spare

Running = Mapping[PlanName, float]  # the most bytes that any one graph of a plan takes


class Activations(NamedTuple):
    """Bytes a sample, under torch."""

    training: int
    scoring: int


class Graph(NamedTuple):
    scratch: int  # the most bytes that its inner tensors take at once
    outputs: int
    nodes: int


def under_onnx(program: Program) -> Need:
    graphs = {name: measured(model) for name, model in program.graphs.items()}
    used = {
        name: [graphs[graph] for stage in plan.stages for graph in (stage.graph, stage.then) if graph]
        for name, plan in program.plans.items()
    }
    running = {name: max(PACKING * graph.scratch + graph.outputs for graph in some) for name, some in used.items()}
    loaded = [NODE * sum(graph.nodes for graph in some) for some in (graphs.values(), used["test"])]
    return _need(program, "onnx", program.job.training.batch_size, running, *loaded)


def under_torch(program: Program, activations: Activations, batch: int) -> Need:
    # A step holds the gradients, their clipped copies, and the new values.
    return _need(program, "torch", batch, _running(program, activations, batch, 1, 3))


def guessed(outline: Program, activations: Activations, batch: int, swell: float) -> Needs:
    """Before a program is compiled: for its graphs, on the low side."""
    needs: Needs = {"torch": under_torch(outline, activations, batch)}
    if outline.job.model.engine == "onnx":
        needs["onnx"] = _need(outline, "onnx", batch, _running(outline, activations, batch, swell, 1))
    return needs


def _running(program: Program, activations: Activations, batch: int, swell: float, copies: int) -> Running:
    changed = _size(program.plans["train"].upload_layout(program.layout).values()) + _own(program)
    training = [name for name, plan in program.plans.items() if name == "train" or any(s.trains for s in plan.stages)]
    running = dict.fromkeys(program.plans, swell * batch * activations.scoring)
    running["survey"] = 8 * _batch(program, batch)  # a few copies in float64
    return running | dict.fromkeys(training, swell * batch * activations.training + copies * changed)


def swell(main: Program, activations: Activations) -> float:
    """How the activations of a model's graphs compare with torch's, on the low side."""
    if "step" not in main.graphs:
        return 0.5
    step = measured(main.graphs["step"])
    ratio = (step.scratch - 2 * step.outputs) / (main.job.training.batch_size * activations.training)
    return 0.8 * min(max(ratio, 0.5), 2)


def _need(
    program: Program, engine: EngineName, batch: int, running: Running, loaded: int = 0, loaded_to_score: int = 0
) -> Need:
    model, plan = program.tensors(GLOBAL), program.plans["train"]
    whole, seen, kept = (
        _size(model.values()),
        _size((model | plan.corners).values()),
        _size(program.tensors(KEPT).values()),
    )
    uploads = plan.upload_layout(program.layout)
    sent, codings = _size(uploads.values()), {upload.tensor: upload.coding for upload in plan.uploads}
    masked = program.job.privacy.secure_aggregation
    lossy = masked or any(isinstance(coding, Adaptive | Fixed) for coding in codings.values())

    # Besides the model: a snapshot being expanded, or the pieces of a patch and one tensor's terms.
    patching = whole + max(2 * whole, _decoding(program.downlink, model))
    stages = {
        name: (seen + kept + sent + _own(program) if name == "train" else whole)
        + running[name]
        + 2 * _batch(program, batch)
        for name in program.plans
    }
    coding = seen + kept + (_masking(plan, uploads) if masked else _coding(codings, uploads))
    saving = 3 * (kept + sent * lossy)

    # A task's patches are held to its end, and those of a device that has been away are as large as the model.
    base = BASE[engine] + whole
    base += BLAS * any(isinstance(coding, Adaptive) for coding in (*codings.values(), *program.downlink.values()))
    extracting = _extracting(program.backbone) if program.backbone else 0
    training = round(MARGIN * max(extracting, patching, coding, saving, *stages.values()))
    scoring = round(MARGIN * max(extracting, patching, stages["test"]))
    thread = TORCH_THREAD if engine == "torch" else len(program.graphs) * STACK + MIB  # each graph has its own threads
    ample = base + loaded + 3 * training + SLACK
    return Need(base + loaded + training, base + loaded_to_score + scoring, ample, thread)


def _extracting(backbone: Backbone) -> float:
    """The weights, the part of them that is being expanded, and the graph at work."""
    graph = measured(backbone.graph)
    return _size(backbone.layout.values()) + 3 * PART + ARENA * graph.scratch + NODE * graph.nodes


def _decoding(codings: Mapping[str, Coding], layout: Layout) -> float:
    """Beyond the model. A piece takes three words for each element that it changes, and its streams more."""
    sizes = {name: nbytes(layout[name]) for name, coding in codings.items() if isinstance(coding, Adaptive | Fixed)}
    pieces = sum(size * (1 + 4 * _density(codings[name])) for name, size in sizes.items())
    return pieces + 3 * max(sizes.values(), default=0)


def _coding(codings: Mapping[str, Coding], layout: Layout) -> float:
    """The changes, their residuals, the pieces and their streams; and what finding one matrix's factors takes."""
    whole = sum(4 * nbytes(layout[name]) for name, coding in codings.items() if isinstance(coding, Exact | Statistic))
    lossy = [name for name, coding in codings.items() if isinstance(coding, Adaptive | Fixed)]
    factored = [nbytes(layout[name]) for name, coding in codings.items() if isinstance(coding, Adaptive)]
    pieces = sum(nbytes(layout[name]) * (3 + 8 * _density(codings[name])) for name in lossy)
    return whole + pieces + 4 * max(factored, default=0)


def _masking(plan: Plan, layout: Layout) -> float:
    """An update, its subset's lots and its transform; and a statistic's digits, which are copied twice."""
    return sum(nbytes(layout[upload.tensor]) * (7 if upload.privacy == "update" else 20) for upload in plan.uploads)


def _density(coding: Coding) -> float:
    """Roughly, the share of elements that are sent."""
    return min(1.0, coding.bits / 8) if isinstance(coding, Adaptive) else 1.0


def _own(program: Program) -> int:
    """The optimizer's state, and other sums."""
    return _size(program.tensors(LOCAL).values())


def _batch(program: Program, batch: int) -> int:
    return 4 * batch * prod(program.job.data.sample_shape)


def _size(specs: Iterable[Spec]) -> int:
    return sum(map(nbytes, specs))


@lru_cache(16)
def measured(model: bytes) -> Graph:
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), data_prop=True).graph

    def size(value: onnx.ValueInfoProto) -> int:
        kind = value.type.tensor_type
        each = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        return each * prod(axis.dim_value for axis in kind.shape.dim)

    inner = {value.name: size(value) for value in graph.value_info}
    nodes = _in_running_order(graph)
    owner = dict[str, str]()  # of a tensor that is only a view
    for node in nodes:
        if node.op_type == "Reshape":
            owner[node.output[0]] = owner.get(node.input[0], node.input[0])
    readers = Counter(owner.get(name, name) for node in nodes for name in node.input)
    live = peak = 0
    for node in nodes:
        live += sum(inner.get(name, 0) for name in node.output if name not in owner)
        peak = max(peak, live)
        for name in node.input:
            readers[name := owner.get(name, name)] -= 1
            live -= 0 if readers[name] else inner.get(name, 0)
    return Graph(peak, sum(map(size, graph.output)), len(nodes))


def _in_running_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """ONNX Runtime's: depth first from the last node, and to the latest input first."""
    nodes = list(graph.node)
    maker = {name: number for number, node in enumerate(nodes) for name in node.output}
    sources = [sorted({maker[name] for name in node.input if name in maker}) for node in nodes]
    stack = [(number, False) for number in sorted(set(range(len(nodes))).difference(*sources))]
    seen, order = set[int](), []
    while stack:
        number, ready = stack.pop()
        if ready:
            order.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            stack += [(number, True), *((source, False) for source in sources[number])]
    return order
