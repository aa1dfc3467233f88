"""What gateways save, what they lose, and what they cost, on the HAPT job.

    python benchmarks/gateways.py --data FOLDER [--tables accuracy,cost] [--seeds 5] [--devices 10,100,1000]

accuracy  The 21 training subjects, enrolled directly or behind three gateways of seven, with the same seeds. A round
          takes all of them, or a third: seven devices, or one site. The real state machines exchange real frames on a
          virtual clock. Upstream bytes are all frames between the coordinator and those who train.
cost      A real `fedge gateway` and a real coordinator, with Mosquitto on both sides. The site's devices are the
          agent's state machine, each on a connection of its own. They replay real results, and answer at once. CPU is
          all of the gateway's from the first round to the last, over its devices' updates. The command fails if an
          update that was sent is not counted.
"""

import os
import resource
import statistics
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

import report
from datasets import HAPT_JOB
from fedge import Fleet, load_job
from loopback import Mosquitto, Processes, mosquitto
from report import Row
from scale import Replay, cpu, peak_mib
from sites import TOP, Sites
from summaries import paired
from swarm import Swarm

SITES = 3


def trial(options: Namespace, everyone: bool, gateways: bool, seed: int) -> Row:
    holdout = load_job(HAPT_JOB).evaluation.holdout
    names = sorted(path.name for path in options.data.iterdir() if path.is_dir() and path.name not in holdout)
    tree = {f"site{n}": names[n::SITES] for n in range(SITES)} if gateways else dict(zip(names, names, strict=True))
    sizes = f"min_devices={len(tree)}", f"devices_per_round={len(tree) // (1 if everyone else SITES)}"
    job = load_job(HAPT_JOB, [f"seed={seed}", *(f"training.{size}" for size in sizes), *options.set])
    sent = Counter[str]()

    def link(sender: str, receiver: str, frame: bytes) -> list[float]:
        if sender not in holdout and receiver not in holdout:
            sent["up" if receiver == TOP else "down" if sender == TOP else "site"] += len(frame)
        return [0.01]

    everybody = tree | dict(zip(holdout, holdout, strict=True))
    with tempfile.TemporaryDirectory() as folder, Sites(Path(folder), options.data, everybody) as sites:
        sites.link = link
        return {"accuracy": 100 * sites.run(job).holdout["accuracy"], **sent}


def accuracy_rows(options: Namespace) -> list[Row]:
    cases = [(everyone, gateways) for everyone in (True, False) for gateways in (False, True)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        running = {case: [pool.submit(trial, options, *case, seed) for seed in range(options.seeds)] for case in cases}
        found = {case: [each.result() for each in trials] for case, trials in running.items()}
    rows = []
    for (everyone, gateways), seeds in found.items():
        ours, flat = ([seed["accuracy"] for seed in each] for each in (seeds, found[everyone, False]))
        mean = {key: statistics.mean(seed.get(key, 0) for seed in seeds) for key in ("accuracy", "up", "down", "site")}
        rows.append(
            {
                "a_round": "everyone" if everyone else "a third",
                "fleet": "gateways" if gateways else "flat",
                "holdout_percent": mean["accuracy"],
                **paired(ours, flat),
                "upstream_bytes_up": round(mean["up"]),
                "upstream_bytes_down": round(mean["down"]),
                "bytes_within_sites": round(mean["site"]),
                "seeds": seeds,
            }
        )
    return rows


def cost_row(options: Namespace, devices: int, folder: Path) -> Row:
    fleet, site, marks = Fleet(folder / "fleet"), Fleet(folder / "site"), []
    with Mosquitto(mosquitto()) as broker, Processes(folder) as processes:

        def start(*arguments: object) -> psutil.Popen:
            return processes.start(sys.executable, "-m", "fedge", *arguments, "--broker", broker.url)

        def meter() -> None:
            status = fleet.status()
            marks.append((cpu(gateway), status.bytes_up + status.bytes_down))

        token = fleet.enroll("site", broker=broker.url)
        tokens = site.enroll_many(dict.fromkeys(f"device-{n}" for n in range(devices)), broker.url)
        settings = "min_devices=1", "devices_per_round=1", "schedule=sync", f"rounds={options.rounds}"
        overrides = [*(f"training.{key}" for key in settings), "evaluation.holdout=[]", *options.set]
        fleet.submit(load_job(HAPT_JOB, overrides))
        replay = Replay(fleet, sorted(path for path in options.data.iterdir() if path.is_dir()), folder, meter)
        with Swarm(broker.address, [*tokens.values()], devices, replay) as swarm:
            start("coordinator", "--dir", fleet.dir)
            gateway = start("gateway", "--dir", site.dir, "--join", token)
            swarm.switch_on()
            processes.wait_until(lambda: swarm.run_for(0.5) or fleet.status().state in ("done", "failed"), 0)
        if (status := fleet.status()).state != "done":
            sys.exit(f"the run failed: {status.detail}\n{processes.tails([gateway])}")
        peak = peak_mib(gateway)
    counted = {entry.round: set(entry.counted) for entry in site.history() if entry.kind == "train"}
    if counted != replay.answered or fleet.status().devices[0].updates != options.rounds:
        sys.exit("the gateway did not count exactly the updates that were sent")
    seconds, traffic = (after - before for before, after in zip(*marks, strict=True))
    return {
        "devices": devices,
        "CPU_ms_a_round": 1000 * seconds / options.rounds,
        "CPU_ms_an_update": 1000 * seconds / sum(map(len, counted.values())),
        "peak_MiB": peak,
        "upstream_bytes_a_round": round(traffic / options.rounds),
    }


def main() -> None:
    parser = report.parser(__doc__, data="HAPT's folder, with a subfolder for each subject")
    parser.add_argument("--tables", default="accuracy,cost")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--devices", default="10,100,1000", help="the sizes of site whose cost is measured")
    parser.add_argument("--rounds", type=int, default=20, help="over which cost is measured")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    options = parser.parse_args()

    rows = accuracy_rows(options) if "accuracy" in options.tables else []
    if "cost" in options.tables:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        for devices in map(int, options.devices.split(",")):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(cost_row(options, devices, Path(folder)))
    report.write("gateways", rows, options.out, settings=options.set, rounds=options.rounds)


if __name__ == "__main__":
    main()
