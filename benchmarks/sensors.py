"""Reading a serial sensor: its cost while the board trains, and what faults do to a model.

    python benchmarks/sensors.py --data FOLDER [--tables reading,hapt] [--seconds 10] [--seeds 5] [--out FILE]

`reading`: a virtual microcontroller sends 20,000 six-channel samples a second to a real agent, which trains on them
without a pause. All the agent's processes share one core; the microcontroller and the coordinator have another. The
port holds 640 KiB, like a Linux driver, and loses the rest. CPU is the recorder's, for decoding and storing.
Every stored sample is compared with what was sent. The baseline is pyserial's `readline`, `split` and `float` on the
plain lines, as fast as it can read them, with nothing stored and no training.

`hapt`: each subject's recordings go through a virtual port of their own into a store, at 50 times their rate, a third
of the subjects in each dialect. Each starts at the wrong baud rate, and has another fault every 30 s of signal. The
HAPT job is then simulated on those stores and on the files, with the same seeds. Held-out subjects are replayed too.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from math import inf
from pathlib import Path
from threading import Event, Thread

import numpy as np
import psutil

import report
import workload
from fedge import Fleet, load_job, parse_job
from fedge_agent import origins
from fedge_agent.sensing.hand import flush
from fedge_agent.sensing.port import PAUSE
from fedge_agent.sensing.store import Store
from fedge_coordinator.store import Store as FleetStore
from fedge_sim.firmware import FAULTS, Firmware, Options
from fedge_sim.fleet import Board
from fedge_sim.replay import replayed
from fedge_sim.simulation import simulate
from fedge_sim.tapes import Piece, Tape
from report import Row
from summaries import paired

RATE, CHANNELS = 20_000, ("acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z")
SECOND = np.random.default_rng(0).normal(size=(RATE, len(CHANNELS))).round(3).astype(np.float32)
TAPE = Tape(CHANNELS, RATE, lambda: (Piece(SECOND, label) for label in cycle(("walking", "sitting"))))
JOB = {
    "name": "busy",
    "data": {"channels": CHANNELS, "classes": ["walking", "sitting"], "window": 128, "rate": RATE},
    "training": {"rounds": 10_000, "epochs": 20, "min_devices": 1},
}
DIALECTS = {
    "frames of 10 samples": Options(),
    "frames of 1 sample": Options(per_frame=1),
    "name:value lines with seq and crc": Options(dialect="named"),
    "plain lines": Options(dialect="plain"),
}
READLINE = """
import serial, sys, time
port, count = serial.Serial(sys.argv[1], 115200), 0
for _ in range(10):
    port.readline()
cpu, began = time.process_time(), time.monotonic()
while (seconds := time.monotonic() - began) < 3:
    *values, label = port.readline().split(b",")
    values, count = [float(value) for value in values], count + 1
print(count, seconds, time.process_time() - cpu)
"""


@contextmanager
def meanwhile(work: Callable[[Event], object]) -> Iterator[None]:
    thread = Thread(target=work, args=[stop := Event()])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def wait_until(condition: Callable[[], object]) -> None:
    end = time.monotonic() + 120
    while not condition():
        if time.monotonic() > end:
            sys.exit("timed out")
        time.sleep(0.2)


def stored(state: Path, after: int = 0) -> list[bytes]:
    """Each labelled span's samples, once all that was sent is committed."""
    time.sleep(2 * PAUSE)  # a last plain line is held back until the sensor is seen to have stopped
    for _ in range(2):
        flush(state)
    with Store(state) as store:
        return [store.read(first, stop) for first, stop, _, _ in list(store.spans()) if first >= after]


def cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def reading_row(agent: psutil.Process, state: Path, port: Path, options: Options, seconds: float) -> Row:
    recorder, worker = (
        next(child for child in agent.children() if name in child.cmdline()[2]) for name in ("recorder", "worker")
    )
    with Store(state) as store:
        start = store.end
    with Firmware(TAPE, port, options) as board:
        with meanwhile(board.run):
            wait_until(lambda: board.counts["sent"])

            def figures() -> np.ndarray:
                written = recorder.io_counters().write_bytes
                return np.array([time.monotonic(), board.counts["sent"], cpu(recorder), cpu(worker), written])

            before = figures()
            time.sleep(seconds)
            elapsed, sent, recording, training, written = (figures() - before).tolist()
        rows = np.frombuffer(b"".join(stored(state, start)), np.float32).reshape(-1, len(CHANNELS))
    # The first of the plain lines is always dropped, since it may have lost its start.
    expected = SECOND[np.arange(options.dialect == "plain", board.counts["sent"]) % RATE]
    return {
        "samples_a_second": sent / elapsed,
        "percent_of_a_core": 100 * recording / elapsed,
        "microseconds_a_sample": 1e6 * recording / sent,
        "training_percent": 100 * training / elapsed,
        "lost": len(expected) - len(rows),
        "all_exact": np.array_equal(rows, expected),
        "most_kib_waiting": board.wire.longest_backlog >> 10,
        "disk_bytes_a_sample": written / sent,
        "recorder_mib": recorder.memory_full_info().pss / 2**20,
    }


def reading_rows(folder: Path, seconds: float) -> list[Row]:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    fleet, state, port, ready = Fleet(folder / "fleet"), folder / "agent", folder / "port", Event()
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        stack.enter_context(meanwhile(lambda stop: fleet.coordinate(listen="127.0.0.1:0", stop=stop, ready=ready.set)))
        wait_until(ready.is_set)
        command = ["taskset", "-c", str(cores[-1]), sys.executable, "-m", "fedge", "agent", f"--dir={state}"]
        command += [f"--data=serial://{port}?rate={RATE}", f"--join={fleet.enroll('board')}"]
        agent = stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(agent.terminate)
        with Firmware(TAPE, port, Options()) as board:
            with meanwhile(board.run):
                wait_until(lambda: board.counts["sent"] > 2 * RATE)
            stored(state)
        fleet.submit(parse_job(JOB))
        wait_until(lambda: fleet.status().round)
        rows = [
            {"reader": f"fedge, {name}"} | reading_row(agent, state, port, options, seconds)
            for name, options in DIALECTS.items()
        ]
    with Firmware(TAPE, port, Options(dialect="plain", speed=inf)) as board, meanwhile(board.run):
        count, elapsed, used = map(float, subprocess.check_output([sys.executable, "-c", READLINE, port]).split())
    figures = {"samples_a_second": count / elapsed, "percent_of_a_core": 100 * used / elapsed}
    figures["microseconds_a_sample"] = 1e6 * used / count
    return [*rows, dict.fromkeys(rows[0]) | {"reader": "pyserial readline, plain lines"} | figures]


def replay(subject: Path, state: Path, dialect: str) -> Counter[str]:
    tape = replayed(subject, rate=50)
    options = Options(dialect=dialect, speed=50, faults=tuple(FAULTS), fault_every=30)
    state.mkdir()
    with Firmware(tape, state / subject.name, options) as board, origins.recording(board.url, state):
        board.run(Event())
        spans = stored(state)
    pieces = list(tape.pieces())
    original = b"".join(piece.values.tobytes() for piece in pieces)
    return Counter(
        faults=sum(board.counts[fault] for fault in FAULTS) + 1,
        labelled_in_files=sum(len(piece.values) for piece in pieces if piece.label),
        labelled_in_stores=sum(map(len, spans)) // (4 * len(tape.channels)),
        runs=len(spans),
        runs_not_in_the_files=sum(span not in original for span in spans),
    )


def hapt_rows(folder: Path, data: Path, seeds: int, settings: list[str]) -> list[Row]:
    subjects = sorted(path for path in data.iterdir() if path.is_dir())
    states, dialects = [folder / path.name for path in subjects], ("binary", "named", "plain")
    with ThreadPoolExecutor(len(subjects)) as pool:
        counts = list(pool.map(replay, subjects, states, cycle(dialects)))
    rows: list[Row] = [
        {"dialect": dialect} | {key: sum(each[key] for each in counts[at::3]) for key in counts[0]}
        for at, dialect in enumerate(dialects)
    ]
    boards = {state.name: Board(state.name, origins.source_of("serial://port", state)) for state in states}
    scores: dict[str, list[float]] = {"files": [], "serial ports with faults": []}
    for seed in range(seeds):
        job = load_job(workload.JOB, [*settings, f"seed={seed}"])
        files, ports = (workload.new_fleet(folder / f"{name}{seed}") for name in ("files", "ports"))
        files.simulate(job, data, processes=1)
        with FleetStore(ports.dir, create=True) as store:
            simulate(store, job, boards, b"", False, None)
        for found, fleet in zip(scores.values(), (files, ports), strict=True):
            found.append(100 * fleet.status().holdout["accuracy"])
        print(f"seed {seed}:", *(f"{name} {found[-1]:.2f}%" for name, found in scores.items()), file=sys.stderr)
    for name, found in scores.items():
        row = {"hapt_from": name, "holdout_percent": statistics.mean(found)}
        rows.append(row | paired(found, scores["files"]) | {"seeds": found})
    return rows


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--tables", default="reading,hapt")
    parser.add_argument("--seconds", type=float, default=10, help="for each dialect")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, help="in place of the job's, for a quick trial")
    arguments = parser.parse_args()
    rows, settings = [], [f"training.rounds={arguments.rounds}"] if arguments.rounds else []
    with tempfile.TemporaryDirectory() as folder:
        if "reading" in arguments.tables:
            rows += reading_rows(Path(folder), arguments.seconds)
        if "hapt" in arguments.tables:
            rows += hapt_rows(Path(folder), arguments.data, arguments.seeds, settings)
    report.write("sensors", rows, arguments.out)


if __name__ == "__main__":
    main()
