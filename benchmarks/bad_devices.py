"""Accuracy on HAPT's held-out people when some of the training devices send bad updates, under each defence.

Every training device is in every round. A bad one trains as any other, and multiplies its change before coding it.
"""

import logging
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import fedge
import report
from datasets import HAPT_JOB
from fedge_agent import runner
from fedge_core.plan import GLOBAL

DEFENCES = {
    "none": ["aggregation.clip=0"],
    "default": [],
    "clip=1": ["aggregation.clip=1"],
    **{rule: [f"aggregation.rule={rule}"] for rule in ("median", "trimmed_mean", "multi_krum")},
}
CASES = [  # the share of bad devices, what they multiply by, the defence, and whether one seed will do
    *((0, 1, defence, False) for defence in ("default", "clip=1")),
    *((0.1, factor, "default", False) for factor in (1000, -1)),
    *((0.3, factor, "multi_krum", False) for factor in (-1, 1000)),
    *((0.3, -1, defence, True) for defence in ("trimmed_mean", "median", "default")),
    (0.1, 1000, "none", True),
    (0.1, -1000, "default", True),
    (0.3, -1000, "multi_krum", True),
    (0, 1, "multi_krum", True),
]


def trial(job_file: Path, data: Path, settings: list[str], share: float, factor: float, seed: int) -> list[float]:
    """The held-out accuracy and the worst person's, which are 0 if the run diverged, and the bytes sent up."""
    logging.disable(logging.WARNING)
    job = fedge.load_job(job_file)
    trainers = sorted({path.name for path in data.iterdir() if path.is_dir()} - set(job.evaluation.holdout))
    bad = np.random.default_rng(seed).permutation(trainers)[: round(share * len(trainers))]
    everyone = f"training.devices_per_round={len(trainers)}", "training.schedule=sync", "export.calibrate=false"

    class Spoilt(runner.Stages):
        def __init__(self, engine, work, program, given, stopwatch):
            super().__init__(engine, work, program, given, stopwatch)
            uploads = program.plans[work.task.plan].uploads if work.device in bad else ()
            updates = [each.tensor for each in uploads if each.privacy == "update" and each.tensor.startswith(GLOBAL)]
            self.starts = {name: given[name] for name in updates}

        def fetch(self, name):
            value, start = super().fetch(name), self.starts.get(name)
            return value if start is None else start + np.float32(factor) * (value - start)

    with TemporaryDirectory() as folder, patch.object(runner, "Stages", Spoilt):
        job = fedge.load_job(job_file, [*everyone, f"seed={seed}", *settings])
        status = fedge.Fleet(folder).simulate(job, data, processes=1)
    if status.state != "done":
        return [0, 0, status.bytes_up]
    worst = min(each["accuracy"] for each in status.holdout_domains.values())
    return [status.holdout["accuracy"], worst, status.bytes_up]


def main() -> None:
    parser = report.parser(__doc__, data="the folder that holds hapt/")
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    for share, factor, defence, once in CASES:
        run = partial(trial, HAPT_JOB, options.data / "hapt", DEFENCES[defence], share, factor)
        accuracy, worst, sent = np.array(list(map(run, range(1 if once else options.seeds)))).T
        case = {"bad": share, "factor": factor, "defence": defence, "seeds": len(accuracy), "each": accuracy.tolist()}
        rows.append(case | {"accuracy": accuracy.mean(), "worst_person": worst.mean(), "MB_up": sent.mean() / 1e6})
        print(rows[-1], flush=True)
    report.write("bad_devices", rows, options.out)


if __name__ == "__main__":
    main()
