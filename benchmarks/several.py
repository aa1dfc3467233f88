"""Runs with several models, in simulation, beside one global model and beside training alone.

    python benchmarks/several.py --data FOLDER [--tables clusters,starts,...] [--seeds 0,1,2] [--out FILE]

FOLDER holds `mnist` and `hapt`.

clusters       MNIST at four right angles. Each has 10 training devices of 300 digits from the training set, and one
               held-out device of 1,000 from the test set. A device that is alone is scored on the one of its angle.
starts         The clusters alone, after 5 rounds, on three more seeds for each, with 60 digits a device.
architectures  HAPT's 21 training subjects are dealt to three architectures. Each model is scored on all 9 held-out
               subjects.
lacking        The same, where the devices of each architecture never see one of the classes.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from math import comb
from pathlib import Path

import numpy as np
import torch

import datasets
import report
from datasets import HAPT_JOB, arrays
from fedge import Fleet, Job, Status, load_job, parse_job
from fedge_agent.data.files import load
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.several.parts import parts_of
from fedge_coordinator.store import Store
from fedge_core.job_file import changed
from fedge_core.plan import unpack_program
from fedge_learning.network import Network
from report import Row
from summaries import columns, megabytes, plus_minus

ANGLES, DEVICES, DIGITS, FEW, TESTED = (0, 90, 180, 270), 10, 300, 60, 1000
DIGITS_JOB = {
    "name": "angles",
    "data": {"kind": "arrays", "shape": [1, 28, 28], "classes": list(range(10))},
    "model": {"name": f"{Path(__file__).with_name('digits_net.py')}:net"},
    "training": {"rounds": 30, "devices_per_round": 12, "schedule": "sync"},
    "evaluation": {"holdout": [f"unseen-{angle}" for angle in ANGLES]},
    "export": {"calibrate": False},
}
ARCHITECTURES = {
    "main": {"name": "cnn1d", "args": {}},
    "small": {"name": "cnn1d", "args": {"widths": [12, 16, 24]}},
    "linear": {"name": "summary", "args": {}},
}
APART: dict[str, object] = {"teaching.share": 0}
LACKED = "walking_upstairs", "sitting", "walking_downstairs"


def write_angles(mnist: Path, folder: Path, seed: int, digits: int = DIGITS) -> Path:
    random = np.random.default_rng(seed)
    for part, name, count, size in ("train", "{}-{}", DEVICES, digits), ("t10k", "unseen-{}", 1, TESTED):
        x, y = datasets.mnist(mnist, part)
        for angle, shares in zip(ANGLES, random.choice(len(y), (len(ANGLES), count, size), False), strict=True):
            for number, rows in enumerate(shares):
                (device := folder / name.format(angle, number)).mkdir(parents=True)
                np.savez(device / "digits.npz", x=np.rot90(x[rows], angle // 90, (2, 3)), y=y[rows])
    return folder


def adjusted_rand(status: Status) -> float:
    """Hubert and Arabie (1985), of each device's true and found cluster."""
    pairs = [(one.name.removeprefix("unseen-").partition("-")[0], one.model) for one in status.devices]
    both, true, found = (sum(comb(n, 2) for n in Counter(each).values()) for each in (pairs, *zip(*pairs, strict=True)))
    expected = true * found / comb(len(pairs), 2)
    return (both - expected) / ((true + found) / 2 - expected)


def simulated(folder: Path, job: Job, data: Path, settings: Mapping[str, object]) -> Status:
    status = Fleet(folder).simulate(changed(job, settings), data, processes=1)
    assert status.state == "done", status.detail
    return status


def alone(devices: list[str], rounds: int) -> dict[str, object]:
    """In every round, and with nothing lost to compression."""
    training = {"only": devices, "rounds": rounds, "devices_per_round": None, "min_devices": None}
    return {f"training.{key}": value for key, value in training.items()} | {"wire.compression": "none"}


def cluster_trials(data: Path, scratch: Path, seed: int) -> Iterator[tuple[str, Row]]:
    angles, job = write_angles(data / "mnist", scratch / f"angles{seed}", seed), parse_job(DIGITS_JOB | {"seed": seed})
    for name, settings in {"4 clusters": {"clusters.count": 4}, "one model": {}}.items():
        status = simulated(scratch / "digits", job, angles, settings)
        row = {"accuracy": 100 * status.holdout["accuracy"], "megabytes": megabytes(status)}
        yield name, row | {"adjusted_rand": adjusted_rand(status)}
    angle = ANGLES[seed % len(ANGLES)]
    status = simulated(scratch / "digits", job, angles, alone([f"{angle}-0"], job.training.rounds))
    yield "a device alone", {"accuracy": 100 * status.holdout_domains[f"unseen-{angle}"]["accuracy"]}


def start_trials(data: Path, scratch: Path, seed: int) -> Iterator[tuple[str, Row]]:
    for own in range(3 * seed + 3, 3 * seed + 6):
        angles = write_angles(data / "mnist", scratch / f"angles{own}-few", own, FEW)
        settings = {"seed": own, "clusters.count": 4, "training.rounds": 5}
        status = simulated(scratch / "digits", parse_job(DIGITS_JOB), angles, settings)
        yield f"5 rounds, {FEW} digits a device", {"adjusted_rand": adjusted_rand(status)}


def write_lacking(hapt: Path, folder: Path, job: Job) -> Path:
    """The devices of the nth architecture lose the rows of the nth of `LACKED`."""
    for subject in hapt.iterdir():
        lacked = dict(zip(ARCHITECTURES, LACKED, strict=True))[job.model_for(subject.name, subject.name)]
        (folder / subject.name).mkdir(parents=True)
        for file in subject.glob("*.csv"):
            text = file.read_text()
            if subject.name not in job.evaluation.holdout:
                text = text.replace(f",{lacked}\n", ",\n")
            (folder / subject.name / file.name).write_text(text)
    return folder


def dealt(job: Job, hapt: Path, seed: int) -> tuple[Job, list[list[str]]]:
    """The job with its three architectures, and the devices of each."""
    names = sorted(path.name for path in hapt.iterdir() if path.name not in job.evaluation.holdout)
    order = np.random.default_rng(seed).permutation(names).tolist()
    groups = [order[start :: len(ARCHITECTURES)] for start in range(len(ARCHITECTURES))]
    models = {name: model | {"devices": own} for (name, model), own in zip(ARCHITECTURES.items(), groups, strict=True)}
    del models["main"]
    return changed(
        job, {"seed": seed, "models": models, "training.schedule": "sync", "export.calibrate": False}
    ), groups


def accuracies(folder: Path, hapt: Path, job: Job) -> Row:
    """Of each of the latest run's models, on every held-out subject."""
    x, y = arrays(*(load(hapt / name, job.data, 0).all for name in job.evaluation.holdout))
    with Store(folder) as store:
        whole = store.run().state
        parts, row = parts_of(whole, store.blobs(whole.number)), {}
    for name, (state, blobs) in parts.items():
        model = stored_model(state, unpack_program(blobs["program"]), blobs)
        with torch.no_grad():
            values = {key: torch.tensor(value) for key, value in model.items()}
            scores, _ = Network(state.job, None)(values, torch.tensor(x), train=False)
        row[name] = 100 * float(np.mean(scores.argmax(1).numpy() == y))
    return row | {"megabytes": megabytes(whole)}


def architecture_trials(data: Path, scratch: Path, seed: int) -> Iterator[tuple[str, Row]]:
    job, groups = dealt(load_job(HAPT_JOB), hapt := data / "hapt", seed)
    loners = alone([names[0] for names in groups], job.training.rounds)
    for name, settings in {"teaching": {}, "federated apart": APART, "a device alone": APART | loners}.items():
        simulated(scratch / "hapt", job, hapt, settings)
        yield name, accuracies(scratch / "hapt", hapt, job)


def lacking_trials(data: Path, scratch: Path, seed: int) -> Iterator[tuple[str, Row]]:
    job, _ = dealt(load_job(HAPT_JOB), hapt := data / "hapt", seed)
    lacking = write_lacking(hapt, scratch / f"lacking{seed}", job)
    for name, settings in {"lacking a class, teaching": {}, "lacking a class, apart": APART}.items():
        simulated(scratch / "hapt", job, lacking, settings)
        yield name, accuracies(scratch / "hapt", hapt, job)


TABLES = {
    "clusters": cluster_trials,
    "starts": start_trials,
    "architectures": architecture_trials,
    "lacking": lacking_trials,
}


def summed_up(trials: list[tuple[str, Row]]) -> list[Row]:
    rows = []
    for name in dict(trials):
        found = [row for contender, row in trials if contender == name]
        figures = {key: plus_minus(values, 2) for key, values in columns(found).items()}
        rows.append({"contender": name, "seeds": found} | figures)
    return rows


def main() -> None:
    parser = report.parser(__doc__, "the folder that holds mnist and hapt")
    parser.add_argument("--tables", default=",".join(TABLES))
    parser.add_argument("--seeds", default="0,1,2")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for table in arguments.tables.split(","):
            trials = TABLES[table]
            seeds = map(int, arguments.seeds.split(","))
            found = []
            for trial in (trial for seed in seeds for trial in trials(arguments.data, Path(scratch), seed)):
                print(*trial, flush=True)
                found.append(trial)
            rows += summed_up(found)
    report.write("several", rows, arguments.out)


if __name__ == "__main__":
    main()
