"""Two HAPT classes are added to a model that knows the other four, after the recordings of those have been deleted.

    python benchmarks/continual.py --data FOLDER [--added A,B] [--contenders ...] [--seeds 0,1,2] [--tuning]

Each contender starts from the same run and the same boards, and has the default recipe but for what it is named after.
Scores are on the held-out subjects, with the model choosing among all its classes. Joint training has all six classes'
data from the start. With --tuning the held-out subjects are not read, and a third of the others stand in for them.
"""

import logging
import shutil
import tempfile
import time
from pathlib import Path

import report
import workload
from datasets import settings_of
from fedge import Fleet, load_job
from fedge_core.job import Job
from fedge_core.job_file import changed
from report import Row
from summaries import megabytes, plus_minus

REMEMBER = 256_000  # bytes: 82 windows, where a subject has about 300
ROUNDS = 30
RECIPE = {"training.lr": 0.2, "training.server_momentum": 0.7, "training.lr_decay": "cosine", "training.clip": 5.0}


def named(more: str = "") -> dict:
    return RECIPE | {"training.method": "fedavgm+randomize+smoothing" + more}


# Tuned: the best accuracy over all classes under --tuning at seed 0, among four rates and lengths (three for replay).
CONTENDERS = {
    "fine-tuning": named(),
    "fine-tuning, tuned": named() | {"training.lr": 0.01, "training.rounds": 10},
    "distill": named("+distill"),
    "distill, tuned": named("+distill") | {"training.lr": 0.003, "training.rounds": 10},
    "replay, tuned": named("+replay") | {"training.lr": 0.1},
    "default": {},
}


def write_only(source: Path, folder: Path, classes: list[str]) -> None:
    """A subject's recordings with no row of any other class. A row with no values stands where some were."""
    folder.mkdir(parents=True)
    for path in source.glob("*.csv"):
        header, *rows = path.read_text().splitlines()
        lines, blank = [header], "," * header.count(",")
        for row in rows:
            if (line := row if row.rpartition(",")[2] in classes else blank) != blank or lines[-1] != blank:
                lines.append(line)
        (folder / path.name).write_text("\n".join(lines) + "\n")


def fleet_of(data: Path, folder: Path, subjects: list[str], job: Job, classes: list[str]) -> Path:
    folder.mkdir(parents=True)
    for name in subjects:
        if name in job.evaluation.holdout:
            (folder / name).symlink_to(data / name)
        else:
            write_only(data / name, folder / name, classes)
    return folder


def scores(fleet: Fleet, job: Job, data: Path, groups: dict[str, list[str]]) -> Row:
    began = time.process_time()
    status = fleet.simulate(job, data, processes=1)
    assert status.state == "done", status.detail
    last = next(entry.holdout for entry in reversed(fleet.history()) if entry.holdout)
    cells, names = [cell for each in last.confusions.values() for cell in each], job.data.class_names

    def accuracy(classes: list[str]) -> float | None:
        counts = [(count, truth == answer) for truth, answer, count in cells if names[truth] in classes]
        return 100 * sum(count * right for count, right in counts) / sum(c for c, _ in counts) if counts else None

    cost = {"megabytes": megabytes(status), "cpu_seconds": time.process_time() - began}
    return {name: accuracy(classes) for name, classes in groups.items()} | cost


def summary(name: str, found: list[Row], before: list[Row]) -> Row:
    row: Row = {"contender": name}
    lost = [{"lost": first["old"] - each["old"]} | each for each, first in zip(found, before, strict=True)]
    for key in "old", "lost", "new", "all", "megabytes", "cpu_seconds":
        values = [each[key] for each in lost if each[key] is not None]
        row[key] = plus_minus(values) if values else None
    return row | {"seeds": found}


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--added", default="walking_upstairs,walking_downstairs")
    parser.add_argument("--contenders", nargs="+", default=[*CONTENDERS, "joint"], help="each may end in ;KEY=VALUE")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--dir", type=Path, help="keeps the first and the joint runs, for another call")
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    job = load_job(workload.JOB, ["export.calibrate=false", f"simulation.remember={REMEMBER}"])
    subjects = sorted(path.name for path in options.data.iterdir() if path.is_dir())
    if options.tuning:
        subjects = [name for name in subjects if name not in job.evaluation.holdout]
        job = changed(job, {"evaluation.holdout": subjects[::3], "training.min_devices": 14, "training.rounds": 40})
    new = options.added.split(",")
    old = [name for name in job.data.class_names if name not in new]
    groups, found = {"old": old, "new": new, "all": old + new}, {name: [] for name in ("before", *options.contenders)}

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.dir or Path(scratch)
        data = {name: folder / "+".join(sorted(classes)) for name, classes in groups.items()}
        for name, classes in groups.items():
            if not data[name].exists():
                fleet_of(options.data, data[name], subjects, job, classes)
        for seed in map(int, options.seeds.split(",")):
            seeded, first = changed(job, {"seed": seed}), folder / f"{data['old'].name}{seed}"
            found["before"].append(scores(Fleet(first), changed(seeded, {"data.classes": old}), data["old"], groups))
            for contender in options.contenders:
                name, *more = contender.split(";")
                own = settings_of(more)
                if name == "joint":
                    row = scores(Fleet(folder / f"joint{seed}"), changed(seeded, own), data["all"], groups)
                else:
                    own = {"model.weights": "run:1", "training.rounds": ROUNDS} | CONTENDERS[name] | own
                    trial = shutil.copytree(first, Path(scratch) / "trial")
                    row = scores(Fleet(trial), changed(seeded, own), data["new"], groups)
                    shutil.rmtree(trial)
                found[contender].append(row)
                print(seed, contender, found[contender][-1], flush=True)
    rows = [summary(name, each, found["before"]) for name, each in found.items()]
    report.write("continual", rows, options.out, added=new, tuning=options.tuning)


if __name__ == "__main__":
    main()
