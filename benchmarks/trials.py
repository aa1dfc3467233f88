"""Runs jobs through the simulator, in parallel, and measures their accuracy and their training devices' bytes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomllib
import torch

import datasets
from fedge import parse_job
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.status import status
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit
from fedge_core.job import Job
from fedge_core.plan import unpack_program
from fedge_learning.network import Network
from fedge_sim.fleet import VirtualFleet
from fedge_sim.simulation import boards_in

TEXTBOOK_ROUNDS = {"schedule": "sync", "selection": "uniform"}  # as in the papers, and the same for each coding


@dataclass(frozen=True)
class Trial:
    data: Path  # holds hapt/, cwru/ and mnist/
    fleet: str  # "hapt", "cwru", "mnist iid" or "mnist non-iid"
    seed: int
    settings: dict = field(default_factory=dict)  # sections of the job, merged into the fleet's own
    target: float | None = None  # for MNIST: stop at the first round whose test accuracy is this or more


@dataclass(frozen=True)
class Outcome:
    accuracy: float  # on held-out domains, or MNIST's test set
    rounds: int
    bytes: int  # all frames to and from training devices, from joining on
    float32_bytes: int


def run_all(trials: Iterable[Trial], processes: int | None) -> list[Outcome]:
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        return list(pool.map(run, trials))


def run(trial: Trial) -> Outcome:
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch, Store(Path(scratch, "fleet"), create=True) as store:
        folder, table = _lay_out(trial, Path(scratch, "data"))
        job = parse_job(datasets.merged(table, trial.settings, {"training": TEXTBOOK_ROUNDS}) | {"seed": trial.seed})
        number, sent = submit(store, job), []
        test = _mnist_test(trial, job, store) if trial.fleet.startswith("mnist") else None
        reached = []

        def link(device: str, frame: bytes) -> list[float]:
            if device not in job.evaluation.holdout:
                sent.append(len(frame))
            return [0.01]

        def watcher(_, entries) -> None:
            if trial.target and entries and not reached and test() >= trial.target:
                reached.append(sum(sent))
                with Store(store.folder) as operator:
                    operator.set_stopped(number, True)

        VirtualFleet(store, boards_in(folder, job)[0], OnnxEngine, link=link, watcher=watcher).run(number)
        found = status(store, number)
        accuracy = test() if test else found.holdout.get("accuracy", 0.0)  # a run that diverged has no score
        return Outcome(accuracy, found.round, reached[0] if reached else sum(sent), found.bytes_float32)


def _lay_out(trial: Trial, folder: Path) -> tuple[Path, dict]:
    if trial.fleet == "hapt":
        return trial.data / "hapt", tomllib.loads(datasets.HAPT_JOB.read_text())
    if trial.fleet == "cwru":
        return folder, datasets.cwru_fleet(trial.data / "cwru", folder)
    return folder, datasets.mnist_fleet(trial.data / "mnist", folder, iid=trial.fleet == "mnist iid")


def _mnist_test(trial: Trial, job: Job, store: Store) -> Callable[[], float]:
    """Scores the stored model on the test set, outside the fleet, so that scoring costs no device any bytes."""
    x, y = datasets.mnist(trial.data / "mnist", "t10k")
    network, digits = Network(job, None), torch.tensor(x).float()

    def test() -> float:
        state = store.run().state
        blobs = store.blobs(state.number)
        model = stored_model(state, unpack_program(blobs["program"]), blobs)
        scores, _ = network({name: torch.tensor(value) for name, value in model.items()}, digits, train=False)
        return float(np.mean(scores.argmax(1).numpy() == y))

    return test
