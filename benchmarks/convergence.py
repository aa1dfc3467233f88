"""Rounds and bytes to reach 97% on MNIST's test set: 784-200-200-10, 100 devices, 10 a round, one epoch, batch 10.

The float32 rows are textbook FedAvg, which is what Flower sends, given all 600 digits of each device and the best
learning rate and server momentum from a grid, picked on a seed of its own. Their bytes are 8 for each
parameter of each update, with no headers. The default keeps its validation split, and its bytes are real frames.
"""

from itertools import product
from statistics import mean

import report
from trials import Trial, run_all

TARGET = 0.97
RATES, MOMENTA = (0.05, 0.1, 0.2), (0.0, 0.6, 0.8)
PUBLISHED = {"mnist iid": 87, "mnist non-iid": 664}  # rounds, in Table 1 of McMahan et al. (2017)
GRID_SEED = 100


def float32(lr: float, momentum: float, rounds: int) -> dict:
    training = {"method": "fedavg", "lr": lr, "server_momentum": momentum, "rounds": rounds}
    return {"training": training, "wire": {"compression": "none"}, "evaluation": {"validation": 0}}


def main() -> None:
    parser = report.parser(__doc__, "a folder that holds mnist/")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int)
    given = parser.parse_args()

    grid = list(product(RATES, MOMENTA))
    trials = (Trial(given.data, "mnist iid", GRID_SEED, float32(*point, 100), TARGET) for point in grid)
    outcomes = zip(grid, run_all(trials, given.processes), strict=True)
    found = {point: outcome.rounds for point, outcome in outcomes if outcome.accuracy >= TARGET}
    plain, best = min((point for point in found if not point[1]), key=found.get), min(found, key=found.get)

    contenders = [
        ("mnist iid", f"float32, lr {plain[0]}", float32(*plain, 200)),
        ("mnist iid", f"float32, lr {best[0]}, server momentum {best[1]}", float32(*best, 200)),
        ("mnist iid", "fedge's default", {"training": {"rounds": 100}}),
        ("mnist non-iid", "float32, lr 0.1", float32(0.1, 0.0, 1000)),
    ]
    rows = []
    for fleet, name, settings in contenders:
        trials = (Trial(given.data, fleet, seed, settings, TARGET) for seed in range(given.seeds))
        outcomes = run_all(trials, given.processes)
        sizes = [outcome.float32_bytes if "wire" in settings else outcome.bytes for outcome in outcomes]
        rows.append(
            {
                "split": fleet,
                "recipe": name,
                "seeds_that_reached": sum(outcome.accuracy >= TARGET for outcome in outcomes),
                "mean_rounds": mean(float(outcome.rounds) for outcome in outcomes),
                "most_rounds": max(outcome.rounds for outcome in outcomes),
                "published_rounds": PUBLISHED[fleet],
                "mean_mb": mean(sizes) / 1e6,
                "most_mb": max(sizes) / 1e6,
            }
        )
    report.write("convergence", rows, given.out, grid=[[*point, rounds] for point, rounds in found.items()])


if __name__ == "__main__":
    main()
