"""What slow and absent devices cost the model, on HAPT's held-out subjects, in simulation.

    python benchmarks/flaky.py --data FOLDER [--tables rare,dropouts,schedules] [--seeds N] [--out FILE]

The fleet is mixed.py's, of simulated Pi 4s: a third each 1, 3 and 10 times slower, on links of 256 kbit/s.

rare       One class's labels are removed from all training devices but the slowest third. Each class has its turn, with
           each seed. The figure is that class's recall, against `sync` on the same data.
dropouts   Each device in each round vanishes, with probability 0.3, as soon as it has its task. One that is back for
           the next round may still be given that task again; after 10 s, about three rounds, it is lost.
schedules  Each schedule and way of selecting, with as many updates as `sync` takes.
"""

import csv
import statistics
import tempfile
from collections.abc import Collection, Sequence
from itertools import count, product
from pathlib import Path

import curves
import report
import workload
from fedge import load_job
from fedge_coordinator.store import Store
from report import Row
from summaries import paired

JOB = load_job(workload.JOB)
SYNC = "training.schedule=sync"
SCHEDULES = {
    "sync": [SYNC],
    "paced": [],
    "async": ["training.schedule=async", "training.buffer=4", "training.rounds=105"],
    **{f"paced, {name}": [f"training.selection={name}"] for name in ("uniform", "resources", "utility")},
}
DROPOUTS = {
    "no drop-outs": [],
    "30% drop out, for the round": ["simulation.dropout=0.3"],
    "30% drop out, for 10 s": ["simulation.dropout=0.3", "simulation.dropout_seconds=10"],
}


class Lab:
    def __init__(self, folder: Path, data: Path) -> None:
        self.folder, self.data, self._numbers = folder, data, count()
        self._score = curves.scorer(JOB, *workload.held_out(data))
        self._done: dict[tuple[object, ...], Row] = {}

    def run(self, seed: int, settings: Sequence[str], data: Path | None = None) -> Row:
        if (key := (seed, data, *settings)) not in self._done:
            fleet = workload.new_fleet(self.folder / f"fleet{next(self._numbers)}")
            job = load_job(workload.JOB, [*workload.mixed(), f"seed={seed}", *settings])
            status = fleet.simulate(job, data or self.data)
            with Store(fleet.dir) as store:
                *_, (_, model) = curves.models(store)
            updates = [device.updates for device in status.devices if not device.holdout]
            accuracy, recalls = self._score(model)
            self._done[key] = {"accuracy": 100 * accuracy, "recalls": recalls, "seconds": status.seconds} | {
                "updates": sum(updates),
                "fewest_updates": min(updates),
            }
        return self._done[key]

    def without(self, label: str, keepers: Collection[str]) -> Path:
        """A copy of the data in which only these training devices have rows of this class."""
        copy = self.folder / f"data{next(self._numbers)}"
        for path in self.data.glob("*/*.csv"):
            (target := copy / path.relative_to(self.data)).parent.mkdir(parents=True, exist_ok=True)
            keeps = path.parent.name in (*keepers, *JOB.evaluation.holdout)
            with path.open(newline="") as source, target.open("w", newline="") as sink:
                csv.writer(sink).writerows(
                    ["" if cell == label and not keeps else cell for cell in row] for row in csv.reader(source)
                )
        return copy


def against(name: str, figures: Sequence[float], baseline: Sequence[float]) -> Row:
    row = {"case": name, "runs": len(figures), "percent": statistics.mean(figures)}
    return row | paired(figures, baseline) | {"each": list(figures)}


def rare_rows(lab: Lab, seeds: int) -> list[Row]:
    recalls: dict[str, list[float]] = {"sync": [], "paced": []}
    for seed, (index, label) in enumerate(pair for _, pair in product(range(seeds), enumerate(JOB.data.classes))):
        slowdowns = workload.slowdowns(lab.data, [*workload.mixed(), f"seed={seed}"])
        data = lab.without(str(label), [name for name, slowdown in slowdowns.items() if slowdown == 10])
        for name, found in recalls.items():
            found.append(100 * lab.run(seed, SCHEDULES[name], data)["recalls"][index])
    return [against(f"the slow devices' class, {name}", found, recalls["sync"]) for name, found in recalls.items()]


def compared(lab: Lab, seeds: int, cases: dict[str, list[str]]) -> list[Row]:
    """Against the first case."""
    runs = {name: [lab.run(seed, settings) for seed in range(seeds)] for name, settings in cases.items()}
    accuracies = {name: [run["accuracy"] for run in each] for name, each in runs.items()}
    return [
        against(name, accuracies[name], next(iter(accuracies.values())))
        | {key: statistics.mean(run[key] for run in each) for key in ("seconds", "updates", "fewest_updates")}
        for name, each in runs.items()
    ]


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--tables", default="rare,dropouts,schedules")
    parser.add_argument("--seeds", type=int, default=5, help="for `rare`, two fifths as many for each class")
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        lab, seeds = Lab(Path(folder), arguments.data), arguments.seeds
        if "rare" in arguments.tables:
            rows += rare_rows(lab, max(1, 2 * seeds // 5))
        if "dropouts" in arguments.tables:
            rows += compared(lab, seeds, DROPOUTS)
        if "schedules" in arguments.tables:
            rows += compared(lab, seeds, SCHEDULES)
    report.write("flaky", rows, arguments.out)


if __name__ == "__main__":
    main()
