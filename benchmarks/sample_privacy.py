"""Accuracy on HAPT's held-out subjects under sample-level privacy, beside none, in the simulator.

    python benchmarks/sample_privacy.py --data DATA/hapt [--seeds 3] [--models summary,cnn1d] [--out FILE]

Each run is examples/hapt/job.toml with its model, `privacy.epsilon` and `privacy.unit = "sample"`, and the defaults
that follow from those. No seed reaches the noise, so the private figures differ from one time to the next.
"""

import logging
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import fedge
import report
from datasets import HAPT_JOB

EPSILONS = 1, 4, 8, None


def run(data: Path, graphs: Path, model: str, epsilon: float | None, seed: int) -> tuple[float, float | None]:
    privacy = [f"privacy.epsilon={epsilon}", "privacy.unit=sample"] if epsilon else []
    job = fedge.load_job(HAPT_JOB, [f"model.name={model}", f"seed={seed}", "export.calibrate=false", *privacy])
    with TemporaryDirectory() as folder:
        Path(folder, "graphs").symlink_to(graphs)
        status = fedge.Fleet(folder).simulate(job, data, processes=1)
    return 100 * status.holdout["accuracy"], status.epsilon


def main() -> None:
    parser = report.parser(__doc__, data="the folder of HAPT's subjects")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", default="summary,cnn1d")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as graphs:
        for model in arguments.models.split(","):
            for epsilon in EPSILONS:
                runs = [run(arguments.data, Path(graphs), model, epsilon, seed) for seed in range(arguments.seeds)]
                each, spent = zip(*runs, strict=True)
                row = {"model": model, "epsilon": epsilon, "spent": epsilon and max(spent), "each": list(each)}
                rows.append(row | {"accuracy": statistics.mean(each), "least": min(each), "most": max(each)})
    report.write("sample_privacy", rows, arguments.out)


if __name__ == "__main__":
    main()
