"""Bytes and accuracy on the HAPT job with default settings, against Flower.

    python benchmarks/hapt.py --data FOLDER [--tables bytes,accuracy] [--rounds N] [--seeds 5] [--out FILE]

Bytes are the TCP payload on the training devices' sockets, from their first connection to the end of the job, counted
by a proxy. fedge runs on 30 agents through Mosquitto. Flower's legacy path runs the same cohorts in full. Its Message
API runs a few rounds on one device, and the rest is extrapolated, leaving out the polling of devices that sit a round
out. Flower has no TLS, and is spared the normalization and scoring that fedge's figure includes.

Accuracy is on the held-out subjects after the last round. For each seed, Flower gets fedge's starting weights and
cohorts. Its learning rate and server momentum are the grid's best on the training devices' validation data, at seed 0.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch

import environments
import fleets
import loopback
import report
import workload
from fedge import Fleet, load_job
from report import Row
from summaries import paired

GRID = tuple(product((0.2, 0.4, 0.8, 1.6), (0.3, 0.6, 0.9)))  # learning rate, server momentum
MESSAGE_ROUNDS = 3


def byte_rows(folder: Path, data: Path, settings: list[str]) -> list[Row]:
    fleet, trainers = Fleet(folder / "real"), workload.trainers(data)
    rounds = load_job(workload.JOB, settings).training.rounds
    with fleets.fedge(fleet.dir, data, list(workload.datasets(data)), settings, count=True) as running:
        running.wait_for(rounds)
        running.processes.wait_until(lambda: fleet.status().state == "done")
        counts = {fleets.FEDGE: (running.proxy.up, running.proxy.down, "measured")}
    status, cohorts = fleet.status(), workload.cohorts_of(fleet)
    updates = sum(map(len, cohorts))
    formula = updates * 4 * status.parameters
    counts["float32 weights alone"] = formula, formula, f"{updates} updates of {status.parameters:,} weights"

    job = workload.export(folder / "job", data, settings)
    with fleets.flower(fleets.LEGACY, job, cohorts, count=True) as running:
        running.wait_for(rounds)
        counts[fleets.LEGACY] = running.proxy.up, running.proxy.down, "measured"

    with fleets.flower(fleets.MESSAGES, job, [trainers[:1]] * MESSAGE_ROUNDS, count=True) as running:
        running.wait_for(1, 0.002)
        first = running.proxy.up, running.proxy.down
        running.wait_for(MESSAGE_ROUNDS, 0.002)
        last = running.proxy.up, running.proxy.down
    # A device's first round carries its joining and the app.
    joined = len({name for cohort in cohorts for name in cohort})
    scaled = (
        joined * a + (updates - joined) * (b - a) // (MESSAGE_ROUNDS - 1) for a, b in zip(first, last, strict=True)
    )
    counts[fleets.MESSAGES] = *scaled, f"extrapolated from {MESSAGE_ROUNDS} updates"

    ours = sum(counts[fleets.FEDGE][:2])
    rows = [
        {"contender": name, "bytes_up": up, "bytes_down": down, "bytes": up + down}
        | {"times_fedge": (up + down) / ours, "how": how}
        for name, (up, down, how) in counts.items()
    ]
    rows[0]["run"] = {"holdout": status.holdout, "payload_up": status.bytes_up, "payload_down": status.bytes_down}
    return rows


def simulated(folder: Path, data: Path, settings: list[str], seed: int) -> Row:
    """fedge's scores for a seed. Flower's job for that seed is left in the folder."""
    torch.set_num_threads(1)
    settings, fleet = [*settings, f"seed={seed}"], workload.new_fleet(folder / f"simulated{seed}")
    status = fleet.simulate(load_job(workload.JOB, settings), data)
    workload.export(folder / f"job{seed}", data, settings, workload.cohorts_of(fleet))
    return {"validation": fleet.history()[-1].validation.metrics["accuracy"], "holdout": status.holdout["accuracy"]}


def flower_scores(folder: Path, seed: int, choice: tuple[float, float]) -> Row:
    python = environments.python_of("flower")
    variables = os.environ | loopback.flower_variables(python, folder) | {"JOB": str(folder / f"job{seed}")}
    command = [python, fleets.FLOWER_SIDE / "accuracy.py", *map(str, choice)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def accuracy_rows(folder: Path, data: Path, settings: list[str], seeds: int) -> list[Row]:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        running = [pool.submit(simulated, folder, data, settings, seed) for seed in range(seeds)]
        running[0].result()
        trials = {choice: pool.submit(flower_scores, folder, 0, choice) for choice in GRID}
        ours = [each.result() for each in running]
        best = max(trials, key=lambda choice: trials[choice].result()["validation"])
        running = [trials[best], *(pool.submit(flower_scores, folder, seed, best) for seed in range(1, seeds))]
        theirs = [each.result() for each in running]

    def row(name: str, recipe: str, found: list[Row]) -> Row:
        holdout = [100 * scores["holdout"] for scores in found]
        return {
            "contender": name,
            "settings": recipe,
            "holdout_percent": statistics.mean(holdout),
            "lowest": min(holdout),
            "highest": max(holdout),
            **paired(holdout, [100 * scores["holdout"] for scores in ours], "points_over_fedge"),
            "seeds": found,
        }

    if not all(min(tried) < chosen < max(tried) for chosen, tried in zip(best, zip(*GRID, strict=True), strict=True)):
        print(f"warning: Flower's best settings, {best}, are on the grid's edge; widen GRID", file=sys.stderr)
    grid = [[*choice, trial.result()["validation"]] for choice, trial in trials.items()]
    tuned = row("Flower, FedAvgM", "lr {}, server momentum {}".format(*best), theirs) | {"grid": grid}
    return [row(fleets.FEDGE, "default", ours), tuned]


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--tables", default="bytes,accuracy")
    parser.add_argument("--rounds", type=int, help="in place of the job's, for a quick trial")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    loopback.isolate("board", "flower")

    rows, settings = [], [f"training.rounds={arguments.rounds}"] if arguments.rounds else []
    with tempfile.TemporaryDirectory() as folder:
        if "bytes" in arguments.tables:
            rows += byte_rows(Path(folder), arguments.data, settings)
        if "accuracy" in arguments.tables:
            rows += accuracy_rows(Path(folder), arguments.data, settings, arguments.seeds)
    report.write("hapt", rows, arguments.out, peer=environments.FLOWER, settings=settings)


if __name__ == "__main__":
    main()
