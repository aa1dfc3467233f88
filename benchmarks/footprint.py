"""What a device needs: disk, memory and idle CPU, against Flower.

    python benchmarks/footprint.py --data FOLDER [--rounds N] [--idle 30] [--out FILE]

The measured device holds HAPT's median training subject, in an environment that no other process uses. fedge runs the
HAPT job cut down to three devices, one a round, so the device sits out two rounds in three as it does in the full
fleet. Flower's device keeps nothing between rounds, and is alone in its fleet. Memory is the peak PSS of all the
device's processes, sampled from their start to the last round. Idle CPU is measured after that, still connected.
"""

import tempfile
import time
from pathlib import Path

import environments
import fleets
import loopback
import report
import usage
import workload
from fedge import load_job
from report import Row

MESSAGE_ROUNDS = 3
SETTLE = 3.0  # seconds for the job's last messages, before the device counts as idle


def measure(name: str, environment: str, running: fleets.Running, rounds: int, idle: float) -> Row:
    samples = []

    def sample_until(condition) -> None:
        running.processes.wait_until(lambda: samples.append(usage.memory_mib(running.device)) or condition(), 0.005)

    sample_until(lambda: len(running.ends()) >= rounds)
    settled = time.monotonic() + SETTLE
    sample_until(lambda: time.monotonic() > settled)
    cpu, start = usage.cpu_seconds(running.device), time.monotonic()
    running.processes.wait_until(lambda: time.monotonic() > start + idle, 1)
    return {
        "contender": name,
        "installed_mib": environments.installed_bytes(environments.python_of(environment)) / 2**20,
        "peak_memory_mib": max(samples),
        "idle_memory_mib": usage.memory_mib(running.device),
        "idle_cpu_percent": 100 * (usage.cpu_seconds(running.device) - cpu) / (time.monotonic() - start),
        "sampling": {"rounds": rounds, "memory_samples": len(samples), "idle_s": idle},
    }


def device_rows(folder: Path, data: Path, settings: list[str], idle: float) -> list[Row]:
    names, rounds = workload.typical(data, 3), load_job(workload.JOB, settings).training.rounds
    small = settings + workload.cut_down(3, 1)
    environments.evict("board-alone")
    rows = []
    # The kernel maps more of a library's pages when it already holds them, as it does on a second start.
    for name, seconds in (fleets.FEDGE, idle), (f"{fleets.FEDGE}, started again", 1):
        with fleets.fedge(folder / f"fleet{len(rows)}", data, names, small, first="board-alone") as running:
            rows.append(measure(name, "board-alone", running, rounds, seconds))
    job = workload.export(folder / "job", data, settings)
    for path, length in (fleets.LEGACY, -(-rounds // 3)), (fleets.MESSAGES, MESSAGE_ROUNDS):
        environments.evict("flower-alone")
        with fleets.flower(path, job, [names[:1]] * length, first="flower-alone") as running:
            rows.append(measure(path, "flower-alone", running, length, idle))
    for row in rows:
        row["disk_times_fedge"] = row["installed_mib"] / rows[0]["installed_mib"]
        row["memory_times_fedge"] = row["peak_memory_mib"] / rows[0]["peak_memory_mib"]
    return rows


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--rounds", type=int, help="in place of the job's, for a quick trial")
    parser.add_argument("--idle", type=float, default=30, help="seconds; fedge's heartbeat comes every 30")
    arguments = parser.parse_args()
    loopback.isolate("board", "board-alone", "flower", "flower-alone")

    settings = [f"training.rounds={arguments.rounds}"] if arguments.rounds else []
    with tempfile.TemporaryDirectory() as folder:
        rows = device_rows(Path(folder), arguments.data, settings, arguments.idle)
    report.write("footprint", rows, arguments.out, peer=environments.FLOWER, settings=settings)


if __name__ == "__main__":
    main()
