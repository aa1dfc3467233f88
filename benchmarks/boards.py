"""Sets a task's simulated time, with this machine's `fedge doctor` profile, against the real agent's.

    python benchmarks/boards.py [--sizes usual,other] [--models cnn1d,gru] [--steps 6] [--cache DIR] [--out FILE]

The real time runs from handing a training task to the agent's worker process until its result is on the disk: patching,
scoring, training, coding and saving. It is the median round, less any wait for the
processor. The first task, which loads the graphs, is shown by itself. The cost model was fitted on the usual sizes.

A virtual machine's speed can change by half within a minute, so the doctor is run just before each model.
"""

import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
from msgspec.structs import asdict

import report
import step_models
from fedge import examine_board
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.origins import source_of
from fedge_agent.runner import Runner
from fedge_agent.state import StateFolder
from fedge_agent.supervisor import Supervisor
from fedge_agent.work import Outcome, Work, WorkerSettings
from fedge_coordinator.programs.preparation import prepare
from fedge_core.job_file import parse_job
from fedge_sim.boards import BoardProfile, VirtualStopwatch
from fedge_sim.gauge import waited
from fedge_sim.references import rounds

HYPER = {"lr": 0.01, "clip": 5.0}
SECONDS, FEWEST = 1.0, 3  # of real rounds


def compiled(size: str, name: str, cache: Path) -> dict[str, bytes]:
    batch, *shape = step_models.SIZES[size][name].batch
    job = {
        "name": name,
        "data": {"kind": "arrays", "shape": shape, "classes": list(range(step_models.CLASSES)), "normalize": False},
        "model": {"name": f"{step_models.__file__}:build", "args": {"size": size, "name": name}},
        "training": {"batch_size": batch},
    }
    return prepare(parse_job(job), None, cache)[1]


def real_seconds(blobs: dict[str, bytes], folder: Path) -> list[float]:
    state, outcomes, times, starts = StateFolder(folder), SimpleQueue[Outcome](), [], []
    paths = state.shelf.folder, folder / "data.npz", folder
    worker = Supervisor(WorkerSettings("fedge_agent.worker", *map(str, paths), 1, 4 << 30), outcomes.put)

    def clock() -> float:
        return time.monotonic() - waited() - waited(str(process.pid))

    def run(work: Work) -> Outcome:
        starts.append(clock())
        worker.start(work)
        return outcomes.get()

    try:
        worker.warm_up()
        process = psutil.Process().children()[-1]
        while process.num_threads() < 2 or process.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.1)  # as an agent's worker starts long before its first task
        for progress in rounds(blobs["program"], blobs["patch/0"], HYPER, run):
            state.save_progress(progress)
            times.append(clock() - starts[-1])
            if len(times) >= FEWEST and sum(times) >= SECONDS:
                break
    finally:
        worker.abort()
    return times


def simulated_seconds(blobs: dict[str, bytes], folder: Path, profile: BoardProfile) -> list[float]:
    shelf, runner, source = StateFolder(folder).shelf, Runner(OnnxEngine()), source_of(str(folder / "data.npz"), folder)
    stopwatches = []

    def run(work: Work) -> Outcome:
        stopwatches.append(VirtualStopwatch(profile, loading=bool(work.program)))
        return runner.run(work, shelf, source, stopwatches[-1])

    list(islice(rounds(blobs["program"], blobs["patch/0"], HYPER, run), 2))
    return [stopwatch.seconds() for stopwatch in stopwatches]


def measure(size: str, name: str, steps: int, cache: Path) -> report.Row:
    blobs, (batch, *shape) = compiled(size, name, cache), step_models.SIZES[size][name].batch
    random, count = np.random.default_rng(0), steps * batch
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        x, y = random.standard_normal((count, *shape), np.float32), random.integers(step_models.CLASSES, size=count)
        np.savez(folder / "data.npz", x=x, y=y)
        profile = examine_board().profile
        first, *later = real_seconds(blobs, folder)
        simulated_first, simulated = simulated_seconds(blobs, folder, profile)
    print(f"{size} {name}: {statistics.median(later):.4f} s, simulated as {simulated:.4f} s", flush=True)
    return {
        "size": size,
        "model": name,
        "real_ms": 1000 * statistics.median(later),
        "simulated_ms": 1000 * simulated,
        "error_percent": 100 * (simulated / statistics.median(later) - 1),
        "first_real_ms": 1000 * first,
        "first_error_percent": 100 * (simulated_first / first - 1),
        "profile": asdict(profile),
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--models", default=",".join(step_models.SIZES["usual"]))
    parser.add_argument("--sizes", default=",".join(step_models.SIZES))
    parser.add_argument("--steps", type=int, default=6, help="batches of data on the device")
    parser.add_argument("--cache", type=Path, default=report.RESULTS / "graphs", help="for compiled graphs")
    arguments = parser.parse_args()

    rows = [
        measure(size, name, arguments.steps, arguments.cache)
        for size in arguments.sizes.split(",")
        for name in arguments.models.split(",")
    ]
    report.write("boards", rows, arguments.out)


if __name__ == "__main__":
    main()
