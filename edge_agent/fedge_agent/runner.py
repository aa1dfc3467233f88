"""Carries out one task: brings the model up to date, runs the plan's stages over the data, and codes the uploads."""

import logging
from dataclasses import replace as changed
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fedge_agent import overtime
from fedge_agent.batches import remarks
from fedge_agent.carried import RESIDUAL, recalled, renewed
from fedge_agent.continual.source import Keeper
from fedge_agent.data.samples import Dataset
from fedge_agent.discretion import UNFIT
from fedge_agent.failures import OUT_OF_MEMORY, excerpt, lacks_memory, only_kind
from fedge_agent.origins import Source
from fedge_agent.patching import current_model, packed_program
from fedge_agent.private import Spending, apart
from fedge_agent.shelf import Shelf, shelved
from fedge_agent.stages import Stages
from fedge_agent.stopwatch import RealStopwatch, Stopwatch
from fedge_agent.uploads import Diverged, let_out
from fedge_agent.veil import SAMPLES, veiled
from fedge_agent.work import Done, Failed, Outcome, Work
from fedge_core import tensors
from fedge_core.engine import Engine
from fedge_core.errors import DataError, FedgeError, PeerError
from fedge_core.masking.contents import Contents
from fedge_core.messages import MAX_NOTES, MAX_TEXT, Effort, Result, Task
from fedge_core.plan import KEPT, MIN_SAMPLES, OWN, Program, Split, unpack_program
from fedge_core.room import lacks_room
from fedge_core.tensors import Tensors, generator

if TYPE_CHECKING:
    from fedge_agent.features import Extractor

log = logging.getLogger(__name__)


class Runner:
    """Holds nothing of any one device, so the simulator can use one runner for many."""

    def __init__(self, engine: Engine, *, consent: bool = False, threads: int = 1) -> None:
        """`consent` is that of the board's owner, to uploads that belong to single samples.

        `threads` are for a backbone and for calibration, which ONNX Runtime runs whatever the engine.
        """
        self._engine = self._trainer = engine
        self._consent, self._threads = consent, threads
        self._extractor: Extractor | None = None
        self._spending: Spending | None = None  # of the task in hand
        self._loaded: dict[bytes, Program] = {}

    def run(self, work: Work, shelf: Shelf, source: Source, stopwatch: Stopwatch | None = None) -> Outcome:
        outcome = self._attempt(work, shelf, source, stopwatch or RealStopwatch())
        spending, self._spending = self._spending, None
        if not spending:
            return outcome
        if isinstance(outcome, Failed):
            return replace(outcome, account=spending.closed())
        return replace(outcome, result=replace(outcome.result, account=spending.closed()))

    def _attempt(self, work: Work, shelf: Shelf, source: Source, stopwatch: Stopwatch) -> Outcome:
        serial = work.task.serial
        try:
            return self._run(work, shelf, source, stopwatch)
        except Diverged as tensor:
            reason = f"the numbers blew up ({excerpt(tensor)} is not finite)"
            return Failed(serial, reason, reason, "diverged")
        except DataError as error:
            discreet = work.task.masking or work.task.budget
            return Failed(serial, str(error), UNFIT if discreet else error.public, full=lacks_room(error))
        except Exception as error:
            log.debug("the task failed", exc_info=True)
            kind, said = type(error).__name__, excerpt(error)
            if lacks_memory(error):
                return Failed(serial, f"the worker ran out of memory ({kind}: {said})", OUT_OF_MEMORY, "memory")
            if isinstance(error, FedgeError):
                return Failed(serial, said, said)
            return Failed(serial, f"the task failed: {kind}: {said}", only_kind(error), full=lacks_room(error))

    def _run(self, work: Work, shelf: Shelf, source: Source, stopwatch: Stopwatch) -> Done:
        task = work.task
        overtime.allow(None)  # reading takes as long as the owner's data needs
        program = self._program(work, shelf)
        plan, veil, data, samples = program.plans[task.plan], work.veil, None, dict(SAMPLES)
        if not (veil and veil.blank):
            data, samples = self._read(work, program, shelf, source, stopwatch)
        if data and task.budget:
            self._spending = Spending(program.job, work, data.train)
            samples = {split: self._spending.account.samples * (split != "validation") for split in samples}

        model = current_model(work, program, shelf)
        if plan.corners:
            # Copies throughout, so that the whole model's memory is given back.
            model = {name: value.copy() for name, value in (model | recalled(model, plan.corners)).items()}
        own = program.tensors(KEPT) if task.plan == "train" else {}
        kept = recalled(_carried(work, shelf), own) if own else {}
        if task.plan == "validate" and work.memory and (offsets := program.tensors(OWN)):
            kept = recalled(tensors.load(shelved(shelf, work.memory)), offsets)

        stages = Stages(self._engine, work, program, model | kept, stopwatch)
        effort = stages.run(plan, data, self._spending, None if task.budget else source) if data else Effort()
        values = {upload.tensor: stages.fetch(upload.tensor) for upload in plan.uploads}
        kept = {name: stages.fetch(name) for name in own}
        del stages
        if veil:
            values = veiled(veil, plan, plan.upload_layout(program.layout), values, model, trains=task.plan == "train")
            samples = dict(SAMPLES)

        carried = _carried(work, shelf)
        kept, residuals = renewed(carried, kept), recalled(carried, plan.upload_layout(program.layout), RESIDUAL)
        del carried
        random = generator("rounding", task.seed, work.device, task.round)
        wish, consent = task.allowance.size, self._consent
        coded = partial(let_out, consent=consent, bound=task.bound, contents=_contents(program, task))
        uploads, residuals = coded(program, plan, values, samples, model, residuals, random, wish)
        del model

        carried = {RESIDUAL + name: value for name, value in residuals.items()} | kept
        blob = shelf.put(tensors.dump(carried)) if carried and task.plan == "train" else None
        counts = {split: count for split, count in samples.items() if count >= MIN_SAMPLES}
        said = (
            data.notes + remarks(data.train, program.job.data)
            if data and task.plan != "train" and not task.budget
            else ()
        )
        notes = tuple(note[:MAX_TEXT] for note in said[:MAX_NOTES])
        stopwatch.coded(program, plan)
        effort = replace(effort, total=round(1000 * stopwatch.seconds()))
        asked = task.plan != "test" and any(each.needs_consent for each in program.plans.values())
        withheld = work.device if asked and not consent else ""
        result = Result(
            task.serial, counts, notes, effort, shares_samples=consent and plan.needs_consent, withheld=withheld
        )
        return Done(task.serial, replace(result, forgot=bool(own) and work.forgot), uploads, blob)

    def _program(self, work: Work, shelf: Shelf) -> Program:
        digest = work.task.program
        if work.program or digest not in self._loaded:
            packed = packed_program(work, shelf)
            if digest not in self._loaded:
                self._loaded.clear()
                program = unpack_program(packed)
                self._engine = _calibrator(self._threads) if program.calibrates else self._trainer
                self._engine.load(program)
                self._extractor = _extractor_of(program, self._threads)
                self._loaded[digest] = program
        return self._loaded[digest]

    def _read(
        self, work: Work, program: Program, shelf: Shelf, source: Source, stopwatch: Stopwatch
    ) -> tuple[Dataset, dict[Split, int]]:
        """The data, and its samples in each split that the plan's uploads are over."""
        task, job, plan = work.task, program.job, program.plans[work.task.plan]
        if (job.privacy.per_sample and task.plan != "test") != bool(task.budget):
            raise PeerError("the task and its job disagree on sample-level privacy")
        spec = program.backbone.data if program.backbone else job.data
        if isinstance(source, Keeper) and task.plan != "test" and not task.budget:
            data = source.for_run(spec, job, task.series)
        else:
            data = source.dataset(apart(spec) if task.budget else spec, job.evaluation.validation)
        overtime.allow(job.training.deadline)
        samples: dict[Split, int] = {upload.over: len(getattr(data, upload.over)) for upload in plan.uploads}
        for split, count in samples.items():
            if count < MIN_SAMPLES and split != "validation":
                which = "labelled" if split == "all" and spec.unlabelled else "usable"
                raise DataError(f"the data gives {count} {which} samples, and a device needs at least {MIN_SAMPLES}")
        if self._extractor:
            # A device that trains has all its features ready after its first task, which alone is given time for that.
            splits: tuple[Split, ...] = ("all",) if task.plan == "test" else ("train", "validation")
            splits += tuple(stage.over for stage in plan.stages if stage.over)
            if not program.calibrates:
                stopwatch.met(program, max(len(data.all), len(data.train) + len(data.validation)))
            data = changed(self._extractor.features(data, splits, partial(shelved, shelf)), practice=data.practice)
        return data, samples


def _contents(program: Program, task: Task) -> Contents | None:
    if program.job.privacy.secure_aggregation != bool(task.masking):
        raise PeerError("the task and its job disagree on secure aggregation")
    return Contents(program, task.plan, task.masking.size, task.round, task.bound) if task.masking else None


def _calibrator(threads: int) -> Engine:
    from fedge_agent.onnx_engine import OnnxEngine  # loads ONNX Runtime, as below

    return OnnxEngine(threads)


def _extractor_of(program: Program, threads: int) -> "Extractor | None":
    if not program.backbone:
        return None
    from fedge_agent.features import Extractor  # loads ONNX Runtime, which a gateway has no use for

    return Extractor(program.backbone, program.job.data.shape, threads)


def _carried(work: Work, shelf: Shelf) -> Tensors:
    return tensors.load(shelved(shelf, work.memory)) if work.memory and work.task.plan == "train" else {}
