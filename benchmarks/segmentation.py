"""Segments CamVid's streets with one drive left out: federated, pooled, and each drive alone.

    python benchmarks/segmentation.py --data CAMVID [--seeds 3] [--rows federated,pooled,alone]

CAMVID has a folder for each drive, with images/ and masks/ in SegNet's 11 classes. The data is by Brostow, Fauqueur and
Cipolla. Every row has the same model, augmentation and passes over its images, and is scored on the same unseen drive.
Pooled and alone are one device each, with no compression, and with the rates that suited pooled training best.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import report
from datasets import merged
from fedge import Fleet, parse_job
from summaries import means, megabytes

CLASSES = ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist"]
DRIVES, UNSEEN = ("0001TP", "0006R0", "0016E5"), "Seq05VD"
METRICS = "miou", "dice", "pixel_accuracy"
JOB = {
    "name": "camvid",
    "data": {"kind": "images", "task": "segmentation", "shape": [3, 48, 64], "classes": CLASSES, "void": [11]},
    "training": {"rounds": 100, "schedule": "sync"},
    "methods": {"randomize": {"flip": True}},
    "evaluation": {"holdout": [UNSEEN]},
}
ONE_DEVICE = {"training": {"lr": 0.004, "server_momentum": 0.0}, "wire": {"compression": "none"}}
POOLED = {"simulation": {"partition": "iid", "devices": 1}}


def run(data: Path, seed: int, *changes: dict) -> dict:
    table = merged(JOB | {"seed": seed, "export": {"calibrate": False}}, *changes)
    with TemporaryDirectory() as folder:
        began = time.process_time()
        status = Fleet(folder).simulate(parse_job(table), data, processes=1)
        found = {metric: 100 * status.holdout[metric] for metric in METRICS}
        found["validation_miou"] = 100 * status.validation["miou"]
        found |= {"megabytes": megabytes(status), "cpu_s": time.process_time() - began}
    print(seed, changes, found, flush=True)
    return found


def summary(name: str, runs: list[dict]) -> report.Row:
    return {"training": name, **means(runs, ["miou"]), "runs": runs}


def main() -> None:
    parser = report.parser(__doc__, "CamVid's folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", default="federated,pooled,alone")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = {
        "federated": {"federated": []},
        "pooled": {"pooled": [ONE_DEVICE, POOLED]},
        "alone": {f"{drive} alone": [ONE_DEVICE, {"training": {"only": [drive]}}] for drive in DRIVES},
    }
    asked = {name: changes for row in arguments.rows.split(",") for name, changes in rows[row].items()}
    runs = [{name: run(arguments.data, seed, *asked[name]) for name in asked} for seed in range(arguments.seeds)]
    found = [summary(name, [each[name] for each in runs]) for name in asked]
    report.write("segmentation", found, arguments.out)


if __name__ == "__main__":
    main()
