"""Detection on BCCD's blood smears (the BCCD authors, MIT licence): four devices, pooled data, and a device alone.

    python benchmarks/detection.py --data DATA/bccd [--seeds 3] [--rows federated,pooled,alone] [--out FILE]

Every fifth image is on a device that only scores. The others are dealt to four devices in the order of their names,
a quarter each. Pooled training is one device with the same training images, and with nothing lost to compression.
With --tune that fifth is not used at all, and every sixth of the other images is scored in its place.
"""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import fedge
import report
from datasets import settings_of
from fedge_core.job_file import changed
from summaries import means, megabytes

DEVICES = 4
JOB = {
    "name": "bccd",
    "data": {"kind": "images", "task": "detection", "shape": [3, 120, 160], "classes": ["RBC", "WBC", "Platelets"]},
    "training": {"rounds": 80, "schedule": "sync"},
    "methods": {"randomize": {"flip": True}},
    "evaluation": {"holdout": ["test"], "validation": 0.0},
    "export": {"calibrate": False},
}
ONE_DEVICE = {  # the best of those tried on pooled data
    "wire.compression": "none",
    "training.lr": 0.0035,
    "training.momentum": 0.9,
    "training.server_lr": 1.0,
    "training.server_momentum": 0.0,
}
ROWS = {"federated": {}, "pooled": ONE_DEVICE, "alone": ONE_DEVICE}


def lay_out(source: Path, folder: Path, row: str, seed: int = 0, *, tune: bool = False) -> None:
    """Each seed has another device alone."""
    images = sorted((source / "JPEGImages").iterdir())
    scored, images = images[::5], [image for at, image in enumerate(images) if at % 5]
    if tune:
        scored, images = images[::6], [image for at, image in enumerate(images) if at % 6]
    places = dict.fromkeys(scored, "test")
    for at, image in enumerate(images):
        device = at * DEVICES // len(images)
        if row != "alone" or device == seed % DEVICES:
            places[image] = "all" if row == "pooled" else f"lab{device + 1}"
    for image, device in places.items():
        for file in image, source / "Annotations" / f"{image.stem}.xml":
            link = folder / device / file.parent.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def run(source: Path, graphs: Path, row: str, seed: int, settings: dict, tune: bool) -> dict[str, float]:
    job, began = changed(fedge.parse_job(JOB), ROWS[row] | settings | {"seed": seed}), time.process_time()
    with TemporaryDirectory() as folder:
        lay_out(source, Path(folder, "data"), row, seed, tune=tune)
        Path(folder, "fleet").mkdir()
        Path(folder, "fleet", "graphs").symlink_to(graphs)
        status = fedge.Fleet(Path(folder, "fleet")).simulate(job, Path(folder, "data"), processes=1)
    found = {name: 100 * status.holdout[name] for name in ("map", "map50")}
    found |= {"megabytes": megabytes(status), "cpu_seconds": time.process_time() - began}
    print(row, seed, {name: round(value, 2) for name, value in found.items()}, flush=True)
    return found


def main() -> None:
    parser = report.parser(__doc__, data="BCCD's folder, with JPEGImages and Annotations")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", default=",".join(ROWS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tune", action="store_true")
    arguments, rows = parser.parse_args(), []
    settings = settings_of(arguments.set)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as graphs:
        for name in arguments.rows.split(","):
            seeds = range(arguments.seeds)
            runs = [run(arguments.data, Path(graphs), name, seed, settings, arguments.tune) for seed in seeds]
            rows.append({"training": name, **means(runs, ("map", "map50")), "runs": runs})
    report.write("detection", rows, arguments.out, job=JOB, settings=settings)


if __name__ == "__main__":
    main()
