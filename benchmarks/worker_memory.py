"""The most memory that a real worker takes over the tasks of a run, as its cap counts it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from fedge_agent.supervisor import Supervisor
from fedge_agent.work import Done, Work, WorkerSettings
from fedge_coordinator.aggregation.aggregate import Aggregate, Terms
from fedge_coordinator.lineage import Lineage
from fedge_coordinator.records import RunState
from fedge_core.learner import Tally
from fedge_core.messages import Task
from fedge_core.plan import Program, pack_program, unpack_program
from fedge_learning.learner import JobLearner

WORKERS = {"onnx": "fedge_agent.worker", "torch": "fedge.torch_worker"}
SAMPLES = 80
CLASSES = 4  # of the job's, so that each has the samples that ridge asks for


def peak(
    state: RunState, blobs: dict[str, bytes], program: Program, engine: str, cap: int, *, trains: bool, threads: int = 1
) -> int | None:
    """None if it runs out. It gets the model from a seed, from patches, and whole, as after a long absence."""
    state, main, packed = deepcopy(state), unpack_program(blobs["program"]), pack_program(program)
    lineage, learner = Lineage(state, main, blobs), JobLearner(state.job, state.normalizes)
    held = carried = None
    plans = ("survey", "validate", "train", "train", "train", "validate") if trains else ("test",) * 3
    with _worker(state, engine, cap, threads) as (supervisor, outcomes):
        before = set(psutil.Process().children())
        for serial, plan in enumerate(plans, 1):
            if serial == len(plans) - trains:
                held, state.chain = None, [b"forgotten"] * len(state.chain)
            base, patches = lineage.catch_up(held)
            hyper, held = learner.hyper(1), state.model
            task = Task(serial, None, 1, 1, serial, plan, 0, hyper, 0, sha256(packed).digest(), base, held)
            supervisor.start(Work("board", task, packed if serial == 1 else b"", patches, carried))
            if not isinstance(done := outcomes.get(), Done):
                assert done.trouble == "memory", done.reason
                return None
            carried = done.memory or carried
            if plan in ("train", "test"):
                totals = _update(main, program, lineage, done) if trains else _noise(main)
                tally = Tally(totals, main.plans["train"].uploads, lineage.model, lineage.memory, 1)
                lineage.advance(learner.propose("train", tally))
        [process] = set(psutil.Process().children()) - before
        sizes = {name: int(kb) << 10 for name, kb in re.findall(r"Vm(\w+):\s*(\d+)", _status(process))}
    # Linux keeps the peak of all mappings only. Those that the cap leaves out, such as code, stay as they are.
    return sizes["Peak"] - (sizes["Size"] - sizes["Data"])


def _status(process: psutil.Process) -> str:
    return Path(f"/proc/{process.pid}/status").read_text()


def _update(main: Program, program: Program, lineage: Lineage, done: Done) -> dict[str, np.ndarray]:
    """With noise where the board does not train, as other devices would."""
    aggregate = Aggregate(main, "train", lineage.model, 1)
    aggregate.count(aggregate.read(done.result.samples, done.uploads, Terms(program, lineage.model)), {})
    totals = aggregate.totals()
    if program.form.partial:
        totals |= {name: totals.get(name, 0) + noise for name, noise in _noise(main).items()}
    return totals


def _noise(main: Program) -> dict[str, np.ndarray]:
    """Of low rank in part, as real changes are."""
    random, noise = np.random.default_rng(0), {}
    for name, spec in main.plans["train"].upload_layout(main.layout).items():
        rows = spec.shape[0] if spec.shape else 1
        left, right = (random.standard_normal(shape, np.float32) for shape in ((rows, 8), (8, spec.size // rows)))
        noise[name] = 1e-5 * ((left @ right).reshape(spec.shape) + random.standard_normal(spec.shape, np.float32))
    return noise


@contextmanager
def _worker(state: RunState, engine: str, cap: int, threads: int) -> Iterator[tuple[Supervisor, SimpleQueue]]:
    job, outcomes = state.job, SimpleQueue()
    with TemporaryDirectory() as folder:
        (shelf := Path(folder, "shelf")).mkdir()
        x = np.random.default_rng(0).standard_normal((SAMPLES, *job.data.sample_shape), np.float32)
        np.savez(data := Path(folder, "data.npz"), x=x, y=np.arange(SAMPLES) % CLASSES)
        model = job.model.file if engine == "torch" else None
        settings = WorkerSettings(WORKERS[engine], str(shelf), str(data), folder, threads, cap, model or None)
        supervisor = Supervisor(settings, outcomes.put)
        try:
            yield supervisor, outcomes
        finally:
            supervisor.abort()
