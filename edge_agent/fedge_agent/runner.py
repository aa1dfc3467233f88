"""Carries out one task: brings the model up to date, runs the plan's stages over the data, and codes the uploads."""

import logging
from collections.abc import Hashable
from pathlib import Path
from threading import Event
from typing import Any, Protocol

import numpy as np

from fedge_agent import batches
from fedge_agent.data import files
from fedge_agent.data.samples import Dataset
from fedge_agent.state import Shelf
from fedge_agent.uploads import Diverged, release
from fedge_agent.work import Done, Failed, Outcome, Work
from fedge_core import tensors
from fedge_core.codec import decode_pieces
from fedge_core.engine import Engine
from fedge_core.errors import DataError, FedgeError, PeerError
from fedge_core.job import Data
from fedge_core.messages import MAX_NOTES, MAX_TEXT, Result
from fedge_core.pieces import applied
from fedge_core.plan import GLOBAL, HYPER, KEPT, LOCAL, MIN_SAMPLES, START, Plan, Program, Split, unpack_program
from fedge_core.tensors import Tensors, generator

log = logging.getLogger(__name__)

RESIDUAL = "residual/"


class Source(Protocol):
    def dataset(self, spec: Data, validation: float) -> Dataset:
        """The device's samples as they are now, or a `DataError`."""


class Files:
    """A file or folder, read again only when it or the job's description of it changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._loaded: dict[Hashable, Dataset] = {}

    def dataset(self, spec: Data, validation: float) -> Dataset:
        key = spec, validation, files.fingerprint(self._path)
        if key not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = files.load(self._path, spec, validation)
        return self._loaded[key]


class Runner:
    """Holds nothing of any one device, so the simulator can use one runner for many."""

    def __init__(self, engine: Engine, stop: Event | None = None) -> None:
        self._stop = stop or Event()
        self._engine = engine
        self._loaded: dict[bytes, Program] = {}

    def run(self, work: Work, shelf: Shelf, source: Source) -> Outcome:
        serial = work.task.serial
        try:
            return self._run(work, shelf, source)
        except Diverged as tensor:
            reason = f"the numbers blew up ({tensor} is not finite)"
            return Failed(serial, reason, reason, diverged=True)
        except DataError as error:
            return Failed(serial, str(error), error.public)
        except FedgeError as error:
            return Failed(serial, str(error), str(error))
        except Exception as error:
            # A library's message could quote data, so only its kind leaves the board.
            log.debug("the task failed", exc_info=True)
            kind = type(error).__name__
            return Failed(serial, f"the task failed: {kind}: {error}", f"{kind}; see the device's own log")

    def _run(self, work: Work, shelf: Shelf, source: Source) -> Done:
        task = work.task
        program = self._program(work, shelf)
        plan, job = program.plans[task.plan], program.job
        data = source.dataset(job.data, job.evaluation.validation)
        samples: dict[Split, int] = {upload.over: len(getattr(data, upload.over)) for upload in plan.uploads}
        for split, count in samples.items():
            if count < MIN_SAMPLES and split != "validation":
                raise DataError(f"the data gives {count} usable samples, and a device needs at least {MIN_SAMPLES}")

        model = _current_model(work, program, shelf)
        memory = tensors.load(_shelved(shelf, work.memory)) if work.memory else {}
        kept = {name: value for name, value in memory.items() if name.startswith(KEPT)}
        residuals = {name.removeprefix(RESIDUAL): value for name, value in memory.items() if name not in kept}

        state = self._run_stages(work, program, plan, data, model | kept)
        values = {upload.tensor: self._engine.fetch(state[upload.tensor]) for upload in plan.uploads}
        random = generator("rounding", task.seed, work.device, task.round)
        uploads, residuals = release(program, plan, values, samples, model, residuals, random)

        remembered = {RESIDUAL + name: value for name, value in residuals.items()}
        remembered |= {name: self._engine.fetch(state[name]) for name in program.tensors(KEPT)}
        blob = shelf.put(tensors.dump(remembered)) if remembered and task.plan == "train" else None
        counts = {split: count for split, count in samples.items() if count >= MIN_SAMPLES}
        notes = () if task.plan == "train" else tuple(note[:MAX_TEXT] for note in data.notes[:MAX_NOTES])
        return Done(task.serial, Result(task.serial, counts, notes), uploads, blob)

    def _program(self, work: Work, shelf: Shelf) -> Program:
        digest = work.task.program
        if work.program and shelf.put(work.program, replaceable=True) != digest:
            raise PeerError("the program does not match its hash")
        if digest not in self._loaded:
            self._loaded.clear()
            program = unpack_program(_shelved(shelf, digest))
            self._engine.load(program)
            self._loaded[digest] = program
        return self._loaded[digest]

    def _run_stages(self, work: Work, program: Program, plan: Plan, data: Dataset, given: Tensors) -> dict[str, Any]:
        task, training = work.task, program.job.training
        state: dict[str, Any] = tensors.zeros(program.tensors((LOCAL, KEPT))) | given
        state |= {START + name: value for name, value in given.items()}
        state |= {HYPER + name: np.array(value, np.float32) for name, value in task.hyper.items()}
        order, noise = (generator(purpose, task.seed, work.device, task.round) for purpose in ("order", "noise"))
        for stage in plan.stages:
            if stage.over is None:
                fold = iter([Tensors()])
            elif stage.trains:
                fold = batches.shuffled(getattr(data, stage.over), training.batch_size, training.epochs, order)
            else:
                fold = batches.in_order(getattr(data, stage.over), training.batch_size)
            for batch in fold:
                if self._stop.is_set():
                    raise FedgeError("stopped")
                state.update(batch)
                state.update(self._engine.run(stage.graph, state, noise))
        return state


def _shelved(shelf: Shelf, digest: bytes) -> bytes:
    if (data := shelf.get(digest)) is None:
        raise FedgeError("a file in the agent's folder is missing or damaged; restart the agent to have it made again")
    return data


def _current_model(work: Work, program: Program, shelf: Shelf) -> Tensors:
    layout, task = program.tensors(GLOBAL), work.task
    model = tensors.from_bytes(_shelved(shelf, task.base), layout) if task.base else tensors.zeros(layout)
    if task.base != task.model:
        for patch in work.patches:
            model = applied(decode_pieces(patch, layout), model, program.downlink)
        if shelf.put(tensors.to_bytes(model, layout), replaceable=True) != task.model:
            raise PeerError("the model, once patched, does not match its hash")
    return model
