"""Few labels, and missing channels, in simulation with compression.

labels    HAPT's job with 5% of the training windows labelled, against all of them. The default recipe on the same 5%
          gets the epochs that did best on the training subjects alone, of 2, 5, 15 and 35.
digits    2,000 of MNIST's digits on five devices, 5% labelled; scored on 2,000 of its test set.
channels  HAPT with the gyroscope's columns deleted from every second training subject's files. The exported model is
          scored on the held-out subjects as they are, and with NaN in place of their gyroscopes.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomllib
import torch

import datasets
import report
from fedge import Fleet, parse_job
from fedge_agent.data.files import load
from fedge_core.runtime import open_session
from summaries import means, megabytes

HAPT = tomllib.loads(datasets.HAPT_JOB.read_text())
ACCELEROMETER, GYROSCOPE = HAPT["data"]["channels"][:3], HAPT["data"]["channels"][3:]
DIGITS = {
    "name": "digits",
    "data": datasets.MNIST_JOB["data"],
    "model": {"name": "cnn2d", "args": {"widths": [8, 16, 32]}},
    "training": {"rounds": 20},
    "evaluation": {"holdout": ["test"]},
}
FEW = {"simulation": {"labels": 0.05}}
LABELS = {
    "all labels": {},
    "5%": FEW | {"training": {"epochs": 15}},
    "5%, consistency": FEW | {"data": {"unlabelled": True}},
    "5%, pretrain": FEW | {"training": {"method": "default+pretrain"}},
}
CHANNELS = {"accelerometer only": {"data": {"channels": ACCELEROMETER}}, "optional": {"data": {"optional": GYROSCOPE}}}


def trained(fleet: Fleet, table: dict, changes: dict, data: Path, seed: int) -> dict[str, float]:
    table = datasets.merged(table, changes, {"training": {"schedule": "sync"}, "export": {"calibrate": False}})
    began = time.process_time()
    status = fleet.simulate(parse_job(table | {"seed": seed}), data, processes=1)
    costs = {"megabytes": megabytes(status), "cpu_seconds": time.process_time() - began}
    return {"accuracy": 100 * status.holdout["accuracy"]} | costs


def without_gyroscope(fleet: Fleet, data: Path) -> float:
    session, hits = open_session(fleet.export(fleet.dir / "model.onnx").read_bytes()), []
    for subject in HAPT["evaluation"]["holdout"]:
        x, y = datasets.arrays(load(data / subject, parse_job(HAPT).data, 0).all)
        x[:, 3:] = np.nan
        hits.append(session.run(None, {"x": x[:, : session.get_inputs()[0].shape[1]]})[0].argmax(1) == y)
    return 100 * float(np.concatenate(hits).mean())


def half_equipped(source: Path, folder: Path) -> Path:
    subjects = sorted(path.name for path in source.iterdir() if path.is_dir())
    bare = [name for name in subjects if name not in HAPT["evaluation"]["holdout"]][::2]
    for path in source.glob("*/*.csv"):
        rows = [line.split(",") for line in path.read_text().splitlines()]
        kept = [at for at, name in enumerate(rows[0]) if name not in GYROSCOPE or path.parent.name not in bare]
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / path.relative_to(source)).write_text("".join(",".join(row[at] for at in kept) + "\n" for row in rows))
    return folder


def digits(source: Path, folder: Path) -> Path:
    (x, y), test = datasets.mnist(source, "train"), datasets.mnist(source, "t10k")
    devices = {f"device{number}": (x[number:2000:5], y[number:2000:5]) for number in range(5)}
    for name, (images, labels) in (devices | {"test": (test[0][::5], test[1][::5])}).items():
        (folder / name).mkdir(parents=True)
        np.savez(folder / name / "digits.npz", x=images, y=labels)
    return folder


def main() -> None:
    parser = report.parser(__doc__, "a folder with hapt/ and mnist/")
    parser.add_argument("--tables", default="labels,digits,channels")
    parser.add_argument("--only", default="", help="a word in the names of the jobs to run")
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        hapt, fleet = options.data / "hapt", Fleet(Path(scratch, "fleet"))
        tables = {
            "labels": lambda: (HAPT, LABELS, hapt),
            "digits": lambda: (DIGITS, LABELS, digits(options.data / "mnist", Path(scratch, "digits"))),
            "channels": lambda: (HAPT, CHANNELS, half_equipped(hapt, Path(scratch, "half"))),
        }
        for name in options.tables.split(","):
            table, arms, data = tables[name]()
            for arm, changes in (pair for pair in arms.items() if options.only in pair[0]):
                runs = []
                for seed in range(options.seeds):
                    runs.append(trained(fleet, table, changes, data, seed))
                    runs[-1] |= {"no_gyroscope": without_gyroscope(fleet, data)} if name == "channels" else {}
                    print(name, arm, seed, runs[-1], flush=True)
                rows.append({"table": name, "job": arm, "runs": runs} | means(runs, ("accuracy", "no_gyroscope")))
    report.write("scarce", rows, options.out)


if __name__ == "__main__":
    main()
