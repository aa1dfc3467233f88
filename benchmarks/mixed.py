"""Wall time to 88% on HAPT's held-out subjects, with boards of mixed speed on slow links: fedge against Flower.

    python benchmarks/mixed.py --data FOLDER [--seeds N] [--flower-seeds N] [--base TIMES] [--out FILE]

Every device is a real process. A third each are 1, 3 and 10 times slower: they sleep until a task has taken that
multiple of its CPU time. A relay on loopback shapes each link to 256 kbit/s each way. Each round's model is scored
outside the fleet, and the time is that of the first to reach the target.

fedge's clock starts with the survey, so it covers sending the program, parsing the files and scoring the starting
model. Flower's starts with its first round, on windows cut beforehand. Flower has `sync`'s cohorts, and the quickest
of three learning rates. Each fedge run is also simulated, on the profile that `fedge doctor` writes here.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import curves
import environments
import fleets
import loopback
import report
import workload
from fedge import Fleet, load_job
from fedge_coordinator.store import Store
from fedge_learning.network import MODEL
from report import Row
from summaries import means

TARGET = 0.88
FLOWER_RATES = 0.1, 0.2, 0.4
SCHEDULES = "paced", "sync"


def handicap(data: Path, settings: Sequence[str]) -> fleets.Handicap:
    return fleets.Handicap(125 * workload.KBIT, workload.slowdowns(data, settings))


def reached(fleet: Fleet, data: Path) -> Row:
    point = curves.first_at(curves.curve(fleet.dir, *workload.held_out(data)), TARGET)
    last = [entry for entry in fleet.history() if entry.kind == "train"][-1]
    if not point:
        raise SystemExit(f"a run never reached {TARGET:.0%}")
    return {"rounds": point.round, "seconds": point.seconds, "training_seconds": point.training_seconds} | {
        "all_rounds_seconds": last.seconds,
        "final_accuracy": fleet.status().holdout["accuracy"],
    }


def fedge_row(folder: Path, data: Path, settings: Sequence[str]) -> Row:
    with fleets.fedge(folder, data, [*workload.datasets(data)], settings, handicap=handicap(data, settings)) as running:
        running.processes.wait_until(lambda: Fleet(folder).runs()[-1].state in ("done", "failed"), 2)
    twin = workload.new_fleet(folder.with_name(f"{folder.name}-simulated"))
    twin.simulate(load_job(workload.JOB, settings), data)
    return reached(Fleet(folder), data) | {"simulated_seconds": reached(twin, data)["all_rounds_seconds"]}


def flower_row(folder: Path, data: Path, settings: Sequence[str], cohorts: Sequence[Sequence[str]], lr: float) -> Row:
    job = workload.export(folder, data, [*settings, f"training.lr={lr}"])
    with Store(folder) as store:
        *_, (_, start) = curves.models(store)
    score = curves.scorer(load_job(workload.JOB, settings), *workload.held_out(data))
    with fleets.flower(fleets.LEGACY, job, cohorts, handicap=handicap(data, settings)) as running:
        for round in range(1, len(cohorts) + 1):
            running.wait_for(round)
            weights = np.load(running.folder / f"round{round}.npz")
            if score(start | {MODEL + name: value for name, value in weights.items()})[0] >= TARGET:
                seconds = running.ends()[round - 1] - float((running.folder / "start").read_text())
                return {"rounds": round, "seconds": seconds, "training_seconds": seconds, "lr": lr}
    raise SystemExit(f"Flower never reached {TARGET:.0%}")


def summary(name: str, runs: list[Row]) -> Row:
    spread = f"{min(run['seconds'] for run in runs):.1f} to {max(run['seconds'] for run in runs):.1f}"
    return {"contender": name, "seeds": len(runs), "range": spread, **means(runs), "runs": runs}


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--flower-seeds", type=int, default=1, help="each takes minutes")
    parser.add_argument("--base", type=float, default=1, help="slow all devices this much more, to spare shared cores")
    arguments = parser.parse_args()
    loopback.isolate("board", "flower")

    runs: dict[str, list[Row]] = {name: [] for name in (*SCHEDULES, fleets.LEGACY)}
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), arguments.data
        for seed in range(arguments.seeds):
            subprocess.run([sys.executable, "-m", "fedge", "doctor", "-o", folder / "here.toml"], check=True)
            settings = [*workload.mixed(str(folder / "here.toml"), arguments.base), f"seed={seed}"]
            for schedule in SCHEDULES:
                chosen = [*settings, f"training.schedule={schedule}"]
                runs[schedule].append(fedge_row(folder / f"{schedule}{seed}", data, chosen))
                print(schedule, runs[schedule][-1], file=sys.stderr)
            if seed < arguments.flower_seeds:
                cohorts = workload.cohorts_of(Fleet(folder / f"sync{seed}"))
                tried = [flower_row(folder / f"flower{seed}-{lr}", data, settings, cohorts, lr) for lr in FLOWER_RATES]
                runs[fleets.LEGACY].append(min(tried, key=lambda run: run["seconds"]))
                print(fleets.LEGACY, tried, file=sys.stderr)
    rows = [summary(name, each) for name, each in runs.items() if each]
    rows = [row | {"times_paced": row["seconds"] / rows[0]["seconds"]} for row in rows]
    report.write("mixed", rows, arguments.out, peer=environments.FLOWER, base=arguments.base)


if __name__ == "__main__":
    main()
