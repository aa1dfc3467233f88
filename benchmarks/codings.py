"""What each coding saves and loses against the same recipe uncompressed, over paired seeds, in simulation.

The default was chosen on HAPT's training subjects and IID MNIST, in runs of up to 60 rounds, and without CWRU.
"""

from statistics import mean

import report
from summaries import paired
from trials import Trial, run_all

FIXED = [{"compression": f"{bits}bit"} for bits in (8, 4, 2, 1)] + [{"compression": "4bit", "keep": 0.02}]
# The fleet, its rounds, and the codings to try beside "none" and "auto".
CASES = {
    "hapt": ("hapt", 60, FIXED),
    "cwru": ("cwru", 30, []),
    "cwru-150": ("cwru", 150, []),
    "non-iid": ("mnist non-iid", 200, []),
    "long": ("hapt", 500, []),
}


def main() -> None:
    parser = report.parser(__doc__, "a folder that holds hapt/, cwru/ and mnist/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int)
    given = parser.parse_args()

    rows = []
    for fleet, rounds, others in map(CASES.get, given.cases):
        exact = None
        for wire in {"compression": "none"}, {"compression": "auto"}, *others:
            settings = {"training": {"rounds": rounds}, "wire": wire}
            outcomes = run_all(
                (Trial(given.data, fleet, seed, settings) for seed in range(given.seeds)), given.processes
            )
            scores = [100 * outcome.accuracy for outcome in outcomes]
            exact = exact or scores
            rows.append(
                {
                    "fleet": fleet,
                    "rounds": rounds,
                    "coding": ", keep ".join(map(str, wire.values())),
                    "diverged": scores.count(0),
                    "accuracy": mean(scores),
                    **paired(scores, exact),
                    "mb": mean(outcome.bytes for outcome in outcomes) / 1e6,
                    "times_fewer_than_float32": mean(outcome.float32_bytes / outcome.bytes for outcome in outcomes),
                    "by_seed": scores,
                }
            )
    report.write("codings", rows, given.out)


if __name__ == "__main__":
    main()
