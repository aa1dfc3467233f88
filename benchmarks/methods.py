"""Every method on HAPT and on Rotated MNIST: one seed, two folds, and a CNN of under 30,000 parameters.

HAPT's folds are two thirds of its training subjects; its test subjects are not read. The digits' are 0 and 75 degrees.
Each method is added to textbook FedAvg, and tried with --budget settings, among which validation data chooses. All
run with compression, in simulation, through `fedge compare`; --dir keeps the trials.
"""

from pathlib import Path

import report
from domains import benchmark
from fedge import Fleet
from fedge_learning.methods import METHODS

SMALL = {
    "hapt": ({"model.args.widths": [24, 32, 48, 64]}, {"folds": 3, "only": ["fold1", "fold2"]}),
    "digits": ({"training.rounds": 30}, {"folds": "each", "only": ["00", "75"]}),
}
APART = "mixture", "blackout", "distill", "replay"  # which need another task, other data or an earlier run
NO_NORM = {"bin": {"model.args.batch_norm": True}}  # the digits' network has no batch norm unless asked


def main() -> None:
    parser = report.parser(__doc__, "a folder with hapt/ and mnist/")
    parser.add_argument("--dir", type=Path, default=report.RESULTS / "methods", help="for the trials")
    parser.add_argument("--benchmarks", default=",".join(SMALL))
    parser.add_argument("--methods", default=",".join([*(name for name in METHODS if name not in APART), "default"]))
    parser.add_argument("--budget", type=int, default=1)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    rows = {name: {"method": name} for name in options.methods.split(",")}
    for name in options.benchmarks.split(","):
        (job, source, _), (small, folds) = benchmark(name, options.data, options.dir), SMALL[name]
        methods = {method: small | NO_NORM.get(method, {}) | {"training.method": method} for method in rows}
        once = {"seeds": 1, "budget": options.budget, "baselines": (), "processes": options.processes}
        standings = Fleet(options.dir / name).compare(job, source, methods, **folds, **once).standings
        for method, found in standings.items():
            rows[method] |= {f"{name}_percent": 100 * found.mean, f"{name}_worst": 100 * found.worst}
            rows[method] |= {f"{name}_megabytes": found.bytes / 1e6, f"{name}_failed": found.failed}
    report.write("methods", list(rows.values()), options.out, budget=options.budget)


if __name__ == "__main__":
    main()
