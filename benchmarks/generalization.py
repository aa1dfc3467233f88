"""The default recipe, as it is, against FedAvg on the same model, on domains that neither saw.

FedAvg is tuned for each fold on the first seed, by the training devices' validation score. Its learning rate is halved
or doubled for as long as that raises the score. Then its rounds are doubled, at least up to the recipe's, and on for as
long as the longest run is the best. A seed on which it diverges is run again at half the rate.

Both run with compression, in simulation, through `fedge compare`; --dir keeps the trials.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import report
from domains import NAMES, benchmark
from fedge import Fleet
from summaries import deviation, megabytes

LR, ROUNDS = "training.lr", "training.rounds"
# The first learning rate and rounds, and the least and the most rounds that the search goes up to.
START = {
    "hapt": (0.1, 60, 60, 960),
    "cwru": (0.1, 30, 30, 960),
    "digits": (0.1, 15, 120, 240),
    "pacs": (0.1, 30, 30, 960),
}


def tuned(trials: Callable[..., list], lr: float, rounds: int, least: int, most: int) -> tuple[dict, list[dict]]:
    """FedAvg's settings, and each that was tried with its validation score."""
    tried = {}

    def merit(lr: float, rounds: int) -> tuple[float, float]:
        if (lr, rounds) not in tried:
            [row] = trials({"training.method": "fedavg", LR: lr, ROUNDS: rounds}, seeds=1)
            tried[lr, rounds] = row.result.validation if row.result.state == "done" else {}
        return tried[lr, rounds].get("accuracy", 0), -tried[lr, rounds].get("loss", np.inf)

    while (best := max((lr, lr * 2, lr / 2), key=partial(merit, rounds=rounds))) != lr:
        lr = best
    longest = rounds
    while longest < most and (longest < least or longest == rounds):
        longest *= 2
        rounds = longest if merit(lr, longest)[0] > merit(lr, rounds)[0] else rounds
    scores = [{"lr": key[0], "rounds": key[1], "validation": found.get("accuracy")} for key, found in tried.items()]
    return {"training.method": "fedavg", LR: lr, ROUNDS: rounds}, scores


def summary(rows: list) -> report.Row:
    """Accuracy is over all held-out samples. A domain's is its mean over the seeds."""
    scored = [(row.seed, name, found) for row in rows for name, found in row.result.domains.items()]

    def accuracy(among: list) -> float:
        return 100 * float(np.average([s.metrics["accuracy"] for s in among], weights=[s.samples for s in among]))

    seeds = [accuracy([s for seed, _, s in scored if seed == each]) for each in sorted({row.seed for row in rows})]
    domains = {name: accuracy([s for _, other, s in scored if other == name]) for _, name, _ in scored}
    return {
        "accuracy": float(np.mean(seeds)),
        "sd_seeds": deviation(seeds),
        "worst": min(domains.values()),
        "megabytes": float(np.mean([megabytes(row.result) for row in rows])),
        "parameters": rows[0].result.parameters,
        "failed": sum(row.result.state != "done" for row in rows),
        "domains": ", ".join(f"{name} {value:.1f}" for name, value in domains.items()),
    }


def measure(name: str, data: Path, folder: Path, seeds: int, methods: list[str]) -> tuple[list[report.Row], dict]:
    job, source, folds = benchmark(name, data, folder)
    compare = partial(Fleet(folder / name).compare, budget=1, baselines=(), processes=1, plots=False)
    rows, tuning = {method: [] for method in methods}, {}
    for fold in folds:

        def trials(settings: dict, seeds: int = seeds, first: int = 0, fold: str = fold) -> list:
            which = "holdout" if fold == "holdout" else {fold: folds[fold]}
            return compare(replace(job, seed=first), source, {"trial": settings}, folds=which, seeds=seeds).rows

        for method in methods:
            settings = {"training.method": method}
            if method == "fedavg":
                settings, tried = tuned(trials, *START[name])
                tuning[fold] = {"chosen": settings, "tried": tried}
            found = trials(settings)
            for place, row in enumerate(found if method == "fedavg" else ()):
                lr = settings[LR]
                while found[place].result.state == "diverged":
                    [found[place]] = trials(settings | {LR: (lr := lr / 2)}, seeds=1, first=row.seed)
                    tuning[fold][f"lr of seed {row.seed}"] = lr
            rows[method] += found
    return [{"benchmark": name, "method": method} | summary(found) for method, found in rows.items()], tuning


def main() -> None:
    parser = report.parser(__doc__, "a folder with hapt/, cwru/, mnist/ and pacs/")
    parser.add_argument("--dir", type=Path, default=report.RESULTS / "generalization", help="for the trials")
    parser.add_argument("--benchmarks", default=",".join(NAMES))
    parser.add_argument("--methods", default="default,fedavg")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows, tuning = [], {}
    for name in options.benchmarks.split(","):
        found, tuning[name] = measure(name, options.data, options.dir, options.seeds, options.methods.split(","))
        rows += found
    report.write("generalization", rows, options.out, tuning=tuning)


if __name__ == "__main__":
    main()
