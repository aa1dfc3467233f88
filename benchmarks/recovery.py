"""How long a fleet takes to get over a fault of its broker or of a link, and the bytes that this costs.

    python benchmarks/recovery.py [broker] [outages] [cuts] [slow] [--out FILE]

A real coordinator, two real agents and Mosquitto run the scenarios of tests/faults/outages.py on loopback, with no
constant changed. One agent's traffic passes a proxy that spoils and counts it. Extra bytes are that agent's, both ways,
in the phase of the fault, less those of the same phase in a run with no fault.

broker    It is killed in each phase of a run with a 22 kB model, and started again at once. The time is from its return
          to the end of that phase, with the phase's own work.
outages   The same in a download, with the broker away for 10 s and for 60 s.
cuts      A 20 MB model is cut off half-way. The time is from the fault to the next chunk, with any restart.
          Only bytes in the transfer's direction are counted.
slow      A round at 2 kB/s, while the other agent trains for five keepalives. It takes five minutes.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import report
from loopback import mosquitto
from report import Row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import toys
from faults import outages
from faults.harness import RealFleet

Play = Callable[..., Any]


@contextmanager
def player() -> Iterator[Play]:
    """Yields a function that plays a scenario on a fleet of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        waves = toys.write_fleet(Path(scratch, "waves"))

        def play(scenario: Play, *arguments: object, config: str = "") -> Any:
            folder, program = Path(tempfile.mkdtemp(dir=scratch)), mosquitto()
            with RealFleet(folder, program=program, waves=waves, config=config) as real:
                return scenario(real, *arguments)

        yield play


def costs(seen: Any, calm: Any, label: str = "{}") -> Iterator[Row]:
    for name, (phase, _) in seen.places.items():
        extra = sum(seen.frames[phase, way] - calm.frames[phase, way] for way in ("up", "down"))
        yield {"fault": label.format(name), "seconds": seen.seconds[name], "extra_kB": extra / 1000}


def broker(play: Play) -> Iterator[Row]:
    calm = play(outages.restart_the_broker, ())
    for (
        name
    ) in outages.BROKER_FAULTS:  # each in a run of its own, since a link backs off from a broker that keeps dying
        yield from costs(play(outages.restart_the_broker, [name]), calm, "broker killed: {}")


def long_outages(play: Play) -> Iterator[Row]:
    calm = play(outages.restart_the_broker, ())
    for seconds in 10, 60:
        seen = play(outages.restart_the_broker, ["task download"], seconds)
        yield from costs(seen, calm, f"broker away for {seconds} s")


def cuts(play: Play) -> Iterator[Row]:
    calm = play(outages.cut_large_transfers, (), config=outages.LIMITS)
    seen = play(outages.cut_large_transfers, config=outages.LIMITS)
    for name, place in seen.places.items():  # a phase has a fault in each direction
        extra = seen.frames[place] - calm.frames[place]
        yield {"fault": name, "seconds": seen.seconds[name], "extra_kB": extra / 1000}


def slow(play: Play) -> Iterator[Row]:
    seen = play(outages.crawl_and_train_long)
    slowly, quickly = (sum(seen.frames[phase, way] for way in ("up", "down")) for phase in ("train 2", "train 3"))
    for fault, name, extra, connections in zip(
        ("2 kB/s", "long training"),
        ("crawl", "training"),
        ((slowly - quickly) / 1000, None),
        seen.connections,
        strict=True,
    ):
        yield {"fault": fault, "seconds": seen.seconds[name], "extra_kB": extra, "connections": connections}


TABLES = {"broker": broker, "outages": long_outages, "cuts": cuts, "slow": slow}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)} [default: all]")
    options = parser.parse_args()
    if unknown := set(options.tables) - TABLES.keys():
        parser.error(f"there is no table {min(unknown)}")
    with player() as play:
        rows = [row for name in options.tables or TABLES for row in TABLES[name](play)]
    report.write("recovery", rows, options.out)


if __name__ == "__main__":
    main()
