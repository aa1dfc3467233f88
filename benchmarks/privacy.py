"""Accuracy under device-level differential privacy: MNIST over 1,000 simulated devices of 60 digits each.

Every device trains in every round, and the 10,000 test digits are a held-out device. With --tuning the test digits are
not read: the last 6,000 training digits are held out instead. Noise has no seed, so figures differ from run to run.
--dir keeps the runs, and an interrupted one resumes.
"""

from pathlib import Path

import numpy as np

import report
from datasets import mnist, settings_of
from fedge import Fleet, parse_job
from fedge_core.job_file import changed

JOB = {
    "name": "mnist",
    "data": {"kind": "arrays", "shape": [1, 28, 28], "classes": list(range(10))},
    "model": {"name": str(Path(__file__).with_name("digits_net.py")) + ":lean"},
    "training": {
        "method": "fedavgm",
        "rounds": 30,
        "batch_size": 10,
        "lr": 0.1,
        "lr_decay": "cosine",
        "clip": 5.0,
        "server_lr": 2,
        "server_momentum": 0.6,
    },
    "evaluation": {"holdout": ["test"], "validation": 0},
    "export": {"calibrate": False},
}


def lay_out(source: Path, folder: Path, tuning: bool) -> Path:
    x, y = mnist(source, "train")
    parts = ((x[:-6000], y[:-6000]), (x[-6000:], y[-6000:])) if tuning else ((x, y), mnist(source, "t10k"))
    for name, (images, labels) in zip(("train", "test"), parts, strict=True):
        if not (path := folder / name / "digits.npz").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, x=images, y=labels)
    return folder


def main() -> None:
    parser = report.parser(__doc__, "the folder of MNIST's four files")
    parser.add_argument("--dir", type=Path, default=report.RESULTS / "privacy")
    parser.add_argument("--epsilons", default="none,8,4,1")
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--partition", default="iid")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    data = lay_out(options.data, options.dir / ("tuning" if options.tuning else "digits"), options.tuning)
    settings = settings_of(options.set)
    job = parse_job(JOB | {"simulation": {"partition": options.partition, "devices": options.devices}})
    rows = []
    for epsilon in options.epsilons.split(","):
        privacy = {"training.schedule": "sync"} if epsilon == "none" else {"privacy.epsilon": float(epsilon)}
        fleet = Fleet(options.dir / f"{data.name}-{options.partition}-{options.devices}-{epsilon}")
        status = fleet.simulate(changed(job, privacy | settings), data, processes=options.processes)
        found = {"epsilon": epsilon, "spent": status.epsilon, "rounds": status.round}
        found |= {"accuracy_percent": 100 * status.holdout["accuracy"]}
        rows.append(found | {"megabytes_up": status.bytes_up / 1e6, "megabytes_down": status.bytes_down / 1e6})
    report.write("privacy", rows, options.out, devices=options.devices, partition=options.partition, settings=settings)


if __name__ == "__main__":
    main()
