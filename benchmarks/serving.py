"""Serving a release: its latency and memory on a real agent, and how well it tells what it has never seen.

    python benchmarks/serving.py --data FOLDER [--tables live,faults,classes] [--seconds 10] [--out FILE]

`live`: a real agent, with all its processes on one core, reads six channels at 50 Hz from a pseudo-terminal, trains
`cnn1d` on them, and is sent the result by `fedge deploy`. A window is 128 samples, and one starts every 4. Latency runs
from writing a window's last sample to the port to reading its prediction from the agent's standard output. Memory is
the peak PSS of all the agent's processes, and CPU their sum. The last rows are after restarts with no broker.

`faults`: the HAPT job is simulated and exported, and ONNX Runtime is given its held-out subjects' windows, as they are
and with faults. `classes`: it is trained without each class in turn, and given that. The baseline calls an input
unknown if its highest probability is below that of 99.5% of the training devices' validation windows.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event, Thread

import numpy as np
import psutil

import report
import usage
import workload
from datasets import arrays
from fedge import Fleet, load_job
from fedge_agent.data import files
from fedge_agent.sensing.hand import flush
from fedge_agent.sensing.store import Store
from fedge_agent.serving.model import Model
from fedge_core.serving import NOVELTY
from fedge_learning.novelty import FALSE_ALARMS
from fedge_sim.speech import Speech
from report import Row
from sensors import CHANNELS, meanwhile, wait_until

RATE, WINDOW, STRIDE = 50, 128, 4
SPELL = 1000  # samples of each class in turn; two spells are sent at once at the start, to train on
CLASSES = ["slow", "fast"]
JOB = f"""
name = "live"
data = {{ channels = {list(CHANNELS)}, classes = {CLASSES}, window = {WINDOW}, stride = {STRIDE}, rate = {RATE} }}
training = {{ rounds = 3, min_devices = 1 }}
"""


class Sensor:
    """Notes when it writes each sample."""

    def __init__(self) -> None:
        self._board, terminal = os.openpty()
        tty.setraw(terminal)
        self.url, self.sent = f"serial://{os.ttyname(terminal)}", list[float]()
        self._speech, self._random = Speech("binary", CHANNELS, RATE, 1), np.random.default_rng(0)

    def run(self, stop: Event, head_start: int = 2 * SPELL) -> None:
        due = time.monotonic()
        for number in count():
            fast, due = number // SPELL % 2, due + (1 / RATE if number >= head_start else 1e-4)
            values = np.sin(number * (0.1 + 0.4 * fast)) + self._random.normal(0, 0.2, (1, len(CHANNELS)))
            data = self._speech.samples(np.float32(values), number, CLASSES[fast])
            if stop.wait(due - time.monotonic()):
                return
            self.sent.append(time.monotonic())
            os.write(self._board, self._speech.reminder() * (number % RATE == 0) + data)


class Board:
    def __init__(self, stack: ExitStack, core: int, *options: str) -> None:
        self.heard, self.log = list[tuple[float, dict]](), list[str]()
        command = ["taskset", "-c", str(core), sys.executable, "-m", "fedge", "agent", *options]
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        stack.callback(self.stop)
        answers = ((time.monotonic(), json.loads(line)) for line in self.process.stdout)
        for found, lines in (self.heard, answers), (self.log, self.process.stderr):
            Thread(target=found.extend, args=[lines], daemon=True).start()

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait()

    def wait_for(self, pattern: str) -> None:
        wait_until(lambda: re.search(pattern, "".join(self.log)))

    def row(self, case: str, seconds: float, sensor: Sensor) -> Row:
        skipped, cpu, began, memory = len(self.heard), usage.cpu_seconds(self.process), time.monotonic(), []
        while time.monotonic() < began + seconds:
            memory.append(usage.memory_mib(self.process))
            time.sleep(seconds / 5)
        share = (usage.cpu_seconds(self.process) - cpu) / (time.monotonic() - began)
        heard = self.heard[skipped:]
        # Rows count from where serving began. No window can have arrived before its last sample was sent.
        rows, shift = np.array([answer["row"] for _, answer in heard], int), time.monotonic() - time.time() + 0.001
        latest = np.searchsorted(sensor.sent, [answer["time"] + shift for _, answer in heard]) - 1
        lasts = rows + min(latest - rows, default=0)
        delays = [1000 * (at - sensor.sent[last]) for (at, _), last in zip(heard, lasts, strict=True)]
        median, slow = np.quantile(delays, [0.5, 0.99]).tolist() if delays else (None, None)
        steps = np.diff(rows)
        figures = {"median_ms": median, "p99_ms": slow, "windows": len(heard), "skipped": int((steps != STRIDE).sum())}
        return {"case": case, "memory_mib": max(memory), "cpu_percent": 100 * share} | figures


def live_rows(folder: Path, seconds: float) -> list[Row]:
    cores, fleet, state = sorted(os.sched_getaffinity(0)), Fleet(folder / "fleet"), folder / "agent"
    sensor, command = Sensor(), [sys.executable, "-m", "fedge"]
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
        free.close()
        os.sched_setaffinity(0, cores[:1])
        stack.callback(os.sched_setaffinity, 0, cores)
        token = fleet.enroll("board", broker=listen)
        # All that is slow happens in another process, which cannot hold up the sensor's thread here.
        coordinating = [*command, "coordinator", f"--dir={fleet.dir}", f"--listen={listen}"]
        coordinator = stack.enter_context(subprocess.Popen(coordinating, stderr=subprocess.DEVNULL))
        stack.callback(coordinator.terminate)

        def told(*arguments: str | Path) -> None:
            subprocess.run([*command, *arguments, f"--dir={fleet.dir}"], check=True, capture_output=True)

        (job := folder / "job.toml").write_text(JOB)
        board = Board(stack, cores[-1], f"--dir={state}", f"--data={sensor.url}", f"--join={token}")
        board.wait_for("sensor: reading")
        sensing = stack.enter_context(ExitStack())
        sensing.enter_context(meanwhile(sensor.run))
        wait_until(lambda: len(sensor.sent) > 2 * SPELL + RATE)
        flush(state)
        told("submit", job)
        wait_until(lambda: fleet.status().state == "done")

        rows = [board.row("recording, with no release", seconds, sensor)]
        told("deploy")
        wait_until(lambda: len(board.heard) > RATE // STRIDE)
        rows.append(board.row("serving", seconds, sensor))
        told("submit", job, "--set=training.rounds=10000", "--set=training.epochs=10")
        board.wait_for(r"run 2, round \d+: train")
        rows.append(board.row("serving while it trains", seconds, sensor))
        sensing.close()
        time.sleep(0.2)
        board.stop()
    with Store(state) as store:
        lost = len(sensor.sent) - store.counts()["stored"]
    return [*rows, *alone_rows(state, cores[-1], seconds), {"samples_not_stored": lost}]


def alone_rows(state: Path, core: int, seconds: float) -> Iterator[Row]:
    for case, predictions in ("no broker, predictions off", "off"), ("no broker, serving", "stdout"):
        with ExitStack() as stack:
            sensor = Sensor()
            board = Board(stack, core, f"--dir={state}", f"--data={sensor.url}", f"--predictions={predictions}")
            board.wait_for("sensor: reading")
            stack.enter_context(meanwhile(partial(sensor.run, head_start=0)))
            board.wait_for("serving release" if predictions == "stdout" else "cannot reach")
            time.sleep(3)  # for the samples that waited while it loaded
            yield board.row(case, seconds, sensor)


def faults(x: np.ndarray) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    noise, alive = random.standard_normal(x.shape), np.arange(6) != random.integers(6, size=(len(x), 1))
    return {
        "white noise, with the data's mean and spread": x.mean((0, 2))[:, None] + x.std((0, 2))[:, None] * noise,
        "white noise, with each window's own": x.mean(2, keepdims=True) + x.std(2, keepdims=True) * noise,
        "all zeros": 0 * x,
        "stuck at one reading": x[:, :, :1] + 0 * x,
        "one channel dead": x * alive[:, :, None],
        "m/s² for g": x * np.repeat([9.81, 1], 3)[:, None],
        "degrees for radians": x * np.repeat([1, 57.3], 3)[:, None],
        "twice the scale": 2 * x,
        "half the scale": x / 2,
    }


def unknown_rows(folder: Path, data: Path, job_file: Path, settings: list[str], without: list[str]) -> list[Row]:
    job = load_job(job_file, settings)
    each = {path.name: files.load(path, job.data, job.evaluation.validation) for path in sorted(data.iterdir())}
    unseen = [each.pop(name).all for name in job.evaluation.holdout]
    x, y = arrays(*unseen)
    validation, labels = arrays(*(one.validation for one in each.values()))

    def trained(left_out: int | None) -> Callable[..., Row]:
        classes = json.dumps([name for at, name in enumerate(job.data.classes) if at != left_out])
        fleet = workload.new_fleet(folder / f"without-{left_out}")
        fleet.simulate(load_job(job_file, [*settings, f"data.classes={classes}"]), data)
        model, small = (Model(fleet.export(fleet.dir / f"{int8}.onnx", int8=int8)) for int8 in (False, True))
        least = np.quantile(model.run(validation[labels != left_out])["probabilities"].max(1), FALSE_ALARMS)

        def row(case: str, inputs: np.ndarray) -> Row:
            exact, rounded = (one.run(np.float32(inputs)) for one in (model, small))
            found = {"fedge": exact[NOVELTY] > 1, "int8": rounded[NOVELTY] > 1}
            found["baseline"] = exact["probabilities"].max(1) < least
            return {"input": case} | {f"{name}_percent": 100 * float(marks.mean()) for name, marks in found.items()}

        return row

    if without:
        return [trained(at := job.data.classes.index(name))(f"{name}, left out", x[y == at]) for name in without]
    row = trained(None)
    rows = [row("unseen subjects", x)]
    rows.append(max((row("the worst of them", arrays(own)[0]) for own in unseen), key=lambda one: one["fedge_percent"]))
    return rows + [row(case, inputs) for case, inputs in faults(x).items()]


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--tables", default="live,faults,classes")
    parser.add_argument("--seconds", type=float, default=10, help="for each row of `live`")
    parser.add_argument("--job", type=Path, default=workload.JOB, help="for the other tables")
    parser.add_argument("--without", action="append", metavar="CLASS", help="for `classes` [default: each]")
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="SECTION.KEY=VALUE")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        if "live" in arguments.tables:
            rows += live_rows(Path(folder), arguments.seconds)
        if "faults" in arguments.tables:
            rows += unknown_rows(Path(folder), arguments.data, arguments.job, arguments.settings, [])
        if "classes" in arguments.tables:
            without = arguments.without or list(load_job(arguments.job).data.class_names)
            rows += unknown_rows(Path(folder), arguments.data, arguments.job, arguments.settings, without)
    report.write("serving", rows, arguments.out, settings=arguments.settings)


if __name__ == "__main__":
    main()
