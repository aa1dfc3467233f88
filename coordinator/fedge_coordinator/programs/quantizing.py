"""The two halves of a run's calibration: the program for its devices, and what the coordinator makes of their sums."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

import numpy as np
import torch
from msgspec import json, structs
from onnx import ModelProto, load_model_from_string

from fedge_coordinator.calibration import PROGRAM, TEMPLATE, Finding
from fedge_coordinator.records import Calibration, Candidate, RunState
from fedge_coordinator.releases.fitness import cost
from fedge_core.errors import CompileError, FedgeError, first_line
from fedge_core.job import Job
from fedge_core.plan import (
    GLOBAL,
    MIN_SAMPLES,
    Calibrating,
    Need,
    Plan,
    PlanName,
    Program,
    Split,
    Stage,
    pack_program,
)
from fedge_core.tasks import TASKS
from fedge_core.tensors import Array, layout_of
from fedge_export import half, probes, ranges
from fedge_export.anatomy import Anatomy
from fedge_export.cache import cached
from fedge_export.compiler import compile_function
from fedge_export.inference import CHECKED_BATCHES, Reference, finished
from fedge_export.int8 import STEPS, ZEROS
from fedge_export.sketch import folded
from fedge_export.template import takes_any_batch, template_of
from fedge_learning import novelty
from fedge_learning.forms import with_batch
from fedge_learning.learner import example_batch
from fedge_learning.network import Named, Network, in_numpy, in_torch
from fedge_learning.predictor import Predictor
from fedge_learning.routine import Routine
from fedge_learning.tasks import task_of

log = logging.getLogger(__name__)

BATCHES = MIN_SAMPLES, 5, 2, 1  # each goes evenly into the fewest samples that may be counted
BATCH_VALUES = 1 << 21  # activations
COUNTED, SCORED, RANKED = 200, 2000, 30  # the most samples of each device

Parts = tuple[dict[PlanName, Routine], dict[str, bytes]]  # of a program: its plans, and their graphs


def samples_for(network: Network, values: Named) -> torch.Tensor:
    return network.front.examples(values, max(CHECKED_BATCHES), torch.Generator().manual_seed(0))


def traced(predictor: Predictor, network: Network, values: Named) -> ModelProto:
    return template_of(predictor, samples_for(network, values), predictor.outputs, predictor.names)


def _template(network: Network, job: Job, main: Program, values: Named, cache: Path) -> ModelProto:
    """torch's exporter takes longer to load and to run than all the rest of a small job's preparation."""
    predictor = Predictor(network, values)

    def check(template: bytes) -> None:
        reference = Reference(predictor, samples_for(network, values), network.task.spread(values))
        model = folded(load_model_from_string(template), in_numpy(values))
        reference.check(finished(model, {}), reference.allowances())

    # `behaviour` stands for whatever else the model's code depends on, such as the files that it imports.
    key = json.encode(["template", job.data, job.model, main.source, main.behaviour]).decode()
    kept = cached(cache, key, values, lambda: traced(predictor, network, values).SerializeToString(), check)
    return load_model_from_string(kept)


def calibration_for(
    network: Network, job: Job, main: Program, values: Named, cache: Path
) -> tuple[Calibration, dict[str, bytes]]:
    """Its record and its blobs. A model that cannot be calibrated can still be trained."""
    calibration, blobs = Calibration(), dict[str, bytes]()
    gauged = TASKS[job.data.task].novelty
    values = {**values, **(novelty.Gauge(network).placeholders() if gauged else {})}
    with _noting_trouble(calibration):
        anatomy = Anatomy(_template(network, job, main, values, cache))
        blobs[TEMPLATE] = anatomy.template.SerializeToString()
        most = BATCH_VALUES // anatomy.activations if takes_any_batch(anatomy.template) else 1
        job = with_batch(job, next((size for size in BATCHES if size <= most), 1))
        routines, graphs = dict[PlanName, Routine](), dict[str, bytes]()
        with _noting_trouble(calibration):
            routines, graphs = _for_int8(anatomy, job, *_judge(network, job, values))
            calibration.layers = tuple(layer.name for layer in anatomy.layers.values())
            calibration.bounds = tuple(anatomy.bounds.get(name, (-inf, inf)) for name in anatomy.points)
        with suppress(CompileError):  # the model is for the torch engine
            more, compiled = _for_novelty(network, job, values, cache, main.source) if gauged else ({}, {})
            routines |= {name: routines.get(name, Routine()) + routine for name, routine in more.items()}
            graphs |= compiled
        if routines:
            blobs[PROGRAM] = pack_program(_program(main, job.training.batch_size, routines, graphs))
    return calibration, blobs


@contextmanager
def _noting_trouble(calibration: Calibration) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch's exporter, and a user's model under it, may raise anything
        log.debug("no calibration", exc_info=True)
        calibration.problem = first_line(error)
        calibration.layers = ()
        log.warning("this model can be trained, but not exported in int8: %s", calibration.problem)


def _judge(network: Network, job: Job, values: Named) -> tuple[bytes, Array]:
    """The graph that holds int8's answers against float32's, and zeros for its sums."""
    task, examples = network.task, {**values, **example_batch(job, values)}
    with torch.no_grad():
        answers = task.answers(values, network(values, examples["batch/x"], train=False)[0])
    exact, rounded = ([f"{side}{at}" for at in range(len(answers))] for side in (probes.EXACT, probes.ROUNDED))
    for names, shift in (exact, 0), (rounded, 1):
        examples |= {name: answer.roll(shift, 0) for name, answer in zip(names, answers, strict=True)}
    zeros = np.zeros(2 + 2 * len(task.marks(examples, answers)))

    def judge(tensors: Named) -> dict[str, torch.Tensor]:
        one, other, mask = [tensors[name] for name in exact], [tensors[name] for name in rounded], tensors["batch/mask"]
        apart, gap = (task.apart(one, other) * mask).sum(1).double().split(1)
        found = torch.cat(
            [mask.sum(0, keepdim=True).double(), apart, task.marks(tensors, one), task.marks(tensors, other)]
        )
        return {probes.ERRORS: tensors[probes.ERRORS] + found, probes.GAP: gap}

    return compile_function(judge, examples | {probes.ERRORS: torch.tensor(zeros)}), zeros


def _for_int8(anatomy: Anatomy, job: Job, judge: bytes, errors: Array) -> Parts:
    if not anatomy.layers:
        raise FedgeError("the model has no convolution or linear layer")
    batch, zeros = job.training.batch_size, probes.tensors(anatomy) | {probes.ERRORS: errors}
    graphs = {
        "count": probes.counting(anatomy, batch),
        "compare": probes.comparing(anatomy, batch, judge),
        "turn": probes.turning(anatomy),
    }

    def summing(tensor: str, over: Split, *stages: Stage) -> Routine:
        return Routine({}, in_torch(zeros), stages).sending([tensor], over)

    each_alone = (Stage("turn"), Stage("compare", "train", most=RANKED)) * len(anatomy.layers)
    return {
        "calibrate": summing(probes.COUNTS, "train", Stage("count", "train", most=COUNTED)),
        "assess": summing(probes.ERRORS, "validation", Stage("compare", "validation", most=SCORED)),
        "rank": summing(probes.GAPS, "train", *each_alone),
    }, graphs


def _for_novelty(network: Network, job: Job, values: Named, cache: Path, source: str | None) -> Parts:
    routines: dict[PlanName, Routine] = {"calibrate": novelty.gathering(network), "assess": novelty.measuring(network)}
    both, key = routines["calibrate"] + routines["assess"], json.encode([job.model, job.methods, source]).decode()
    examples = {**values, **both.tensors, **example_batch(job, values)}
    graphs = {name: compile_function(fn, examples, cache=cache, key=name + key) for name, fn in both.functions.items()}
    return {name: routine.staged(most=SCORED) for name, routine in routines.items()}, graphs


def _program(main: Program, batch: int, routines: dict[PlanName, Routine], graphs: dict[str, bytes]) -> Program:
    own = sum(routines.values(), Routine()).tensors
    # Any device that has trained may try. One that runs out of memory is only left out.
    need = Need(0, 0, max(need.ample for need in main.needs.values()), 0)
    return structs.replace(
        main,
        job=with_batch(main.job, batch),
        behaviour=(),
        layout=main.tensors(GLOBAL) | layout_of(in_numpy(own)),
        plans={name: Plan(routine.stages, routine.uploads) for name, routine in routines.items()},
        graphs=graphs,
        needs={"onnx": need, "torch": need},
    )


def judge(state: RunState, finding: Finding) -> Calibrating | None:
    calibration, totals, given = state.calibration, finding.totals, finding.given
    if state.phase.kind == "calibrate":
        given |= novelty.fitted(state.job, totals)
    elif not calibration.candidates and novelty.WHITENING in given:
        given |= (settled := novelty.settled(given, totals))
        calibration.knows_novelty = bool(settled)
    if calibration.layers:
        return _next_for_int8(state, finding)
    return "assess" if state.phase.kind == "calibrate" else None


def _next_for_int8(state: RunState, finding: Finding) -> Calibrating | None:
    """All layers are tried in int8 first. Then the most sensitive 1, 2, 4 and so on are left in float."""
    calibration, totals, given = state.calibration, finding.totals, finding.given
    layers, in_float = len(calibration.layers), 0
    if state.phase.kind == "calibrate":
        steps, zeros = zip(*map(ranges.grid, totals[probes.COUNTS], calibration.bounds), strict=True)
        given |= {STEPS: np.array(steps, np.float32), ZEROS: np.array(zeros, np.uint8)}
        peaks = filter(None, map(ranges.peak, totals[probes.COUNTS]))
        calibration.fits_float16 = all(half.SAFE[0] <= peak <= half.SAFE[1] for peak in peaks)
    elif state.phase.kind == "rank":
        calibration.ranking, in_float = tuple(np.argsort(-totals[probes.GAPS], kind="stable").tolist()), 1
    elif probes.ERRORS not in totals or totals[probes.ERRORS][0] < MIN_SAMPLES:
        calibration.problem = f"none of the devices that answered has {MIN_SAMPLES} validation samples"
        return None
    else:
        (samples, apart), marks = totals[probes.ERRORS][:2].tolist(), np.split(totals[probes.ERRORS][2:], 2)
        exact, rounded = (task_of(state.job.data).error(each, samples) for each in marks)
        left = tuple(np.flatnonzero(~given[probes.CHOSEN]).tolist())
        candidate = Candidate(left, finding.devices, round(samples), exact, rounded, apart / samples)
        calibration.candidates += (candidate,)
        calibration.passed = cost(candidate, state.job) <= state.job.export.tolerance + 1e-9
        if calibration.passed or len(left) == layers - 1:
            return None
        if not calibration.ranking:
            return "rank"
        in_float = min(2 * len(left), layers - 1)
    given[probes.CHOSEN] = ~np.isin(np.arange(layers), calibration.ranking[:in_float])
    return "assess"
