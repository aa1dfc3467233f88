"""CPU time of `fedge compare`, against a loop that calls `fedge simulate` for each of the same trials.

Both use one process at a time and start from an empty folder. The loop keeps that folder, so it too parses the data
and compiles each graph once. Its models must have the hashes of the comparison's. `fedge compare` also draws its plots.
"""

import json
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import report
from datasets import HAPT_JOB


def fedge(*arguments: object) -> tuple[str, float]:
    """Its output, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([sys.executable, "-m", "fedge", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure(name: str, job: Path, data: Path, scratch: Path, settings: list[str], folds: str) -> report.Row:
    settings = [*settings, "training.schedule=sync"]  # or the loop's earlier runs could change a later one's pacing
    common, once = [job, "--data", data, "--processes=1", *(f"--set={each}" for each in settings)], scratch / name
    command = "compare", *common, "--dir", once, f"--folds={folds}", "--seeds=2", "--budget=1", "--baselines=none"
    output, compared = fedge(*command, "--json")
    found, looped = json.loads(output), 0.0
    for row in found["rows"]:
        holdout = json.dumps(found["folds"][row["fold"]])
        own = f"training.method={row['method']}", f"seed={row['seed']}", f"evaluation.holdout={holdout}"
        output, seconds = fedge("simulate", *common, "--dir", scratch / f"{name} loop", *(f"--set={s}" for s in own))
        assert row["result"]["model_sha256"] in output, row
        looped += seconds
    return {
        "job": name,
        "trials": len(found["rows"]),
        "compare_cpu_s": compared,
        "loop_cpu_s": looped,
        "times_faster": looped / compared,
        "resumed_when_done_cpu_s": fedge(*command)[1],
        "kept_kb_a_trial": sum(file.stat().st_size for file in once.glob("compare/trials/*"))
        / len(found["rows"])
        / 1000,
    }


def main() -> None:
    parser = report.parser(__doc__, "a folder with hapt/ and heart_disease/")
    parser.add_argument("--rounds", type=int, default=60, help="for HAPT")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        scratch, heart = Path(folder), options.data / "heart_disease"
        fedge("init", heart, "-o", job := scratch / "heart.toml")
        rows = [
            measure("heart disease", job, heart, scratch, ["evaluation.holdout=[]"], "each"),
            measure("HAPT", HAPT_JOB, options.data / "hapt", scratch, [f"training.rounds={options.rounds}"], "holdout"),
        ]
    report.write("comparing", rows, options.out)


if __name__ == "__main__":
    main()
