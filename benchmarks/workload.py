"""The HAPT job, and the same job written out for Flower: fedge's own splits, normalization and starting weights."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from datasets import HAPT_JOB, arrays
from fedge import Fleet, load_job
from fedge_agent.data import files
from fedge_agent.data.samples import Dataset
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.store import Store
from fedge_core.plan import unpack_program
from fedge_learning.choice import settled
from fedge_learning.front import MEAN, STD
from fedge_learning.learner import JobLearner
from fedge_learning.network import MODEL, Network
from fedge_sim.population import kinds_of

JOB = HAPT_JOB
DATA = "the HAPT folder, with a subfolder for each subject"
KBIT = 256  # a second, on a slow link


@cache
def datasets(data: Path) -> dict[str, Dataset]:
    job = load_job(JOB)
    folders = sorted(path for path in data.iterdir() if path.is_dir())
    return {path.name: files.load(path, job.data, job.evaluation.validation) for path in folders}


def trainers(data: Path) -> list[str]:
    holdout = load_job(JOB).evaluation.holdout
    return [name for name in datasets(data) if name not in holdout]


def typical(data: Path, count: int) -> list[str]:
    """The training devices nearest to the median in samples, the median one first."""
    sizes = {name: len(datasets(data)[name].train) for name in trainers(data)}
    median = np.median(list(sizes.values()))
    return sorted(sizes, key=lambda name: abs(sizes[name] - median))[:count]


def cut_down(devices: int, per_round: int) -> list[str]:
    """The settings that fit the job to a few training devices."""
    return [f"training.min_devices={devices}", f"training.devices_per_round={per_round}", "evaluation.holdout=[]"]


def held_out(data: Path) -> tuple[np.ndarray, np.ndarray]:
    return arrays(*(datasets(data)[name].all for name in load_job(JOB).evaluation.holdout))


def mixed(board: str = "pi-4", base: float = 1) -> list[str]:
    """The settings of a simulated fleet with a third each of its boards 1, 3 and 10 times slower, on slow links."""
    thirds = ", ".join(f"{{share = 0.3333, slowdown = {base * slowdown}}}" for slowdown in (1, 3, 10))
    link = f"simulation.links.shaped={{down_kbit = {KBIT}, up_kbit = {KBIT}, latency_ms = 1}}"
    return [f"simulation.board={json.dumps(board)}", f"simulation.groups=[{thirds}]", link, "simulation.link=shaped"]


def slowdowns(data: Path, settings: Sequence[str]) -> dict[str, float]:
    """Which device the simulator takes to be how slow."""
    kinds = kinds_of({name: name for name in datasets(data)}, load_job(JOB, settings))
    return {name: kind.slowdown for name, kind in kinds.items()}


def new_fleet(folder: Path) -> Fleet:
    """Fleets in the same parent folder share compiled graphs, which spares the benchmarks' time."""
    graphs = folder.parent / "graphs"
    graphs.mkdir(parents=True, exist_ok=True)
    folder.mkdir()
    (folder / "graphs").symlink_to(graphs)
    return Fleet(folder)


def cohorts_of(fleet: Fleet) -> list[Sequence[str]]:
    return [entry.counted for entry in fleet.history() if entry.kind == "train"]


def export(folder: Path, data: Path, settings: Sequence[str], cohorts: Sequence[Sequence[str]] = ()) -> Path:
    """Write what `flower_side/task.py` reads. Samples are windowed and normalized here, at no cost to Flower."""
    job = settled(load_job(JOB, settings))
    training = job.training
    if training.optimizer != "sgd" or training.momentum or training.weight_decay:
        raise SystemExit("the job's optimizer is not plain SGD; bring flower_side/task.py into line with it")

    # A run of no rounds ends with the starting weights and the fleet's normalization.
    fleet = new_fleet(folder)
    number = fleet.simulate(load_job(JOB, [*settings, "training.rounds=0"]), data).run
    with Store(fleet.dir) as store:
        blobs = store.blobs(number)
        model = stored_model(store.run(number).state, unpack_program(blobs["program"]), blobs)

    network = Network(job, None)
    weights = {name.removeprefix(MODEL): model[name] for name in network.trained}
    np.savez(folder / "start.npz", **weights)
    for name, dataset in datasets(data).items():
        saved = {}
        for split in "train", "validation", "all":
            x, saved[f"{split}_y"] = arrays(getattr(dataset, split))
            saved[f"{split}_x"] = (x - model[MEAN]) / model[STD]
        np.savez(folder / f"{name}.npz", **saved)
    probe = torch.randn(4, *job.data.sample_shape)
    with torch.no_grad():
        scores = network.with_values({name: torch.tensor(value) for name, value in model.items()})(probe)
    np.savez(folder / "probe.npz", x=probe.numpy(), scores=scores.numpy())

    learner = JobLearner(job, normalizes=True)
    recipe = {key: getattr(training, key) for key in ("epochs", "batch_size", "clip", "lr", "server_momentum")}
    recipe["decay"] = [learner.hyper(round)["lr"] / training.lr for round in range(1, training.rounds + 1)]
    devices = {"trainers": trainers(data), "holdout": job.evaluation.holdout, "cohorts": cohorts}
    (folder / "job.json").write_text(json.dumps(recipe | devices | {"seed": job.seed}))
    return folder
