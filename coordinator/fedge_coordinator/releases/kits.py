"""Compiles the kit with which each board fits a release for itself."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from msgspec import json, msgpack
from msgspec.structs import replace

from fedge_core import tensors
from fedge_core.errors import FedgeError, PeerError
from fedge_core.fitting import FitPlan, Kit
from fedge_core.job import Job
from fedge_core.plan import START, Program
from fedge_core.release_check import check_release
from fedge_core.tensors import Tensors, layout_of
from fedge_export.compiler import compile_function
from fedge_export.slots import baker_of
from fedge_learning.fitting import Way
from fedge_learning.learner import examples_for
from fedge_learning.network import Named, in_numpy
from fedge_learning.routine import Routine

SMALL = 256  # bytes of a tensor that is not worth looking for in the file


def compiled(ways: Sequence[Way], job: Job, main: Program, values: Named, cache: Path | None) -> Program:
    """The run's program, with the graphs and tensors of these ways in place of its own, and no plans."""
    whole = sum((way.routine for way in ways), Routine())
    held = {**whole.tensors, **values}
    examples = examples_for(job, held)
    key = json.encode([main.job, main.source]).decode()
    graphs = {
        name: compile_function(function, examples, cache=cache, key=f"fit {name}{key}")
        for name, function in whole.functions.items()
    }
    layout = layout_of(in_numpy(held))
    return replace(main, behaviour=(), layout=layout, plans={}, downlink={}, graphs=graphs)


def kit_of(
    ways: Sequence[Way], program: Program, series: int, values: Tensors, opened: onnx.ModelProto, content: bytes
) -> bytes:
    """`program` is theirs. `opened` is the model of the file `content`, with the fitted tensors still as inputs."""
    baker, slots = baker_of(opened, content, values)
    try:
        check_release(baked := baker.SerializeToString())
    except PeerError as error:
        raise FedgeError(f"boards would refuse to fit this model: {error}") from None
    graphs = [baker, *map(onnx.load_from_string, program.graphs.values())]
    read = {value.name.removeprefix(START) for graph in graphs for value in graph.graph.input}
    needed = {name: value for name, value in values.items() if name in read}
    places = {name: content.find(value.tobytes()) for name, value in needed.items() if value.nbytes > SMALL}
    within = {name: place for name, place in places.items() if place >= 0}
    kit = Kit(
        plans=tuple(map(_plan, ways)),
        program=replace(program, backbone=None),
        series=series,
        values=tensors.dump({name: value for name, value in needed.items() if name not in within}),
        within=within,
        baker=baked,
        slots=slots,
    )
    return msgpack.encode(kit)


def _plan(way: Way) -> FitPlan:
    return FitPlan(
        name=way.name,
        stages=way.routine.stages,
        least=dict(way.least),
        unlabelled=way.unlabelled,
        checked=way.checked,
        doubts=way.doubts,
        again=way.again,
    )
