"""A large fleet, through a real Mosquitto with its default limits, to a real `fedge coordinator` process.

Each device is the agent's state machine, with its own key and MQTT connection. Devices do not train. Each replays a
real result, which the agent's runner makes once for each plan from one of the data's subfolders, and answers at once,
so a round's updates arrive together. In order:

  join       all devices ask to join at the same moment
  rounds     the job; CPU is all of the coordinator's from the first round to the last, over the updates
  heartbeat  idle devices say hello, each with a changed temperature, which the coordinator stores
  restart    the coordinator is killed and started again, until it has every device online

No update is lost if the devices that answered each round are exactly those that the coordinator's history counts.
Under `sync`, where an update's weight is just its samples, the model is also compared with a float64 sum of what the
devices sent. The command fails if either check does.
"""

import resource
import signal
import sqlite3
import sys
import tempfile
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import monotonic

import numpy as np
import psutil
from msgspec.structs import replace

import report
from datasets import HAPT_JOB
from fedge import Fleet, load_job
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.origins import Source, source_of
from fedge_agent.runner import Runner
from fedge_agent.shelf import Shelf
from fedge_agent.work import Done, Work
from fedge_coordinator.database import FILE
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.machine import HELLOS
from fedge_coordinator.store import Store
from fedge_core import tensors
from fedge_core.codec import decode_pieces
from fedge_core.pieces import applied
from fedge_core.plan import unpack_program
from loopback import PATIENCE, Mosquitto, Processes, mosquitto
from swarm import Swarm

SETTINGS = "devices", "connections", "cohort", "rounds", "schedule", "kill", "set"


class Replay:
    """The devices' answers, and their own account of them."""

    def __init__(self, fleet: Fleet, folders: list[Path], scratch: Path, on_rounds: Callable[[], None]) -> None:
        """`on_rounds` is called when the first round has begun, and again when the last has ended."""
        self.answered: dict[int, set[str]] = defaultdict(set)  # by round
        self.results: dict[str, list[Done]] = {}  # by plan
        self._fleet, self._on_rounds = fleet, on_rounds
        self._runner, self._shelf = Runner(OnnxEngine()), Shelf(scratch / "shelf", durable=False)
        self._sources = [source_of(str(folder), scratch / folder.name) for folder in folders]
        self._models: list[np.ndarray] = []  # before the first round and after the last
        with Store(fleet.dir) as store:
            self._training = store.run().state.job.training
            self._program = unpack_program(store.blobs(1)["program"])
        for source in self._sources:  # now, so that reading files is no part of what is timed
            source.dataset(self._program.job.data, self._program.job.evaluation.validation)
        self._trained = [upload.tensor for upload in self._program.plans["train"].uploads if upload.privacy == "update"]

    def __call__(self, work: Work) -> Done:
        task = work.task
        if task.plan not in self.results:
            if task.plan == "calibrate":  # of the last model, whose patches the runner has not followed
                with Store(self._fleet.dir) as store:
                    self._shelf.put(store.blobs(1)["model"])
            self.results[task.plan] = [self._real(work, source) for source in self._sources]
        ended = task.plan != "train" and task.round == self._training.rounds
        if (task.plan == "train" and not self._models) or (ended and len(self._models) == 1):
            self._on_rounds()
            self._models.append(self._unrounded_model())
        if task.plan == "train":
            self.answered[task.round].add(work.device)
        done = self.results[task.plan][self._source(work.device)]
        return Done(task.serial, replace(done.result, serial=task.serial), done.uploads, None)

    def sum_check(self) -> tuple[float, float]:
        """How far the model is from FedAvgM over what was sent, and the least that losing an update would move it."""
        layout = self._program.plans["train"].upload_layout(self._program.layout)
        zero, results = {name: np.zeros(spec.shape, spec.dtype) for name, spec in layout.items()}, self.results["train"]
        updates = np.stack([self._flat(applied(decode_pieces(done.uploads, layout), zero, {})) for done in results])
        samples = np.array([done.result.samples["train"] for done in results])
        expected, velocity, least = self._models[0], 0.0, np.inf
        for _, names in sorted(self.answered.items()):
            weights = samples * np.bincount([*map(self._source, names)], minlength=len(samples))
            mean = weights @ updates / weights.sum()
            change = mean - expected if self._program.job.wire.compression == "none" else mean  # then they are weights
            velocity = self._training.server_momentum * velocity + change
            expected = expected + self._training.server_lr * velocity
            least = min(least, *(np.linalg.norm(updates - mean, axis=1) * samples / (weights.sum() - samples)))
        return float(np.linalg.norm(self._models[1] - expected)), float(self._training.server_lr * least)

    def _real(self, work: Work, source: Source) -> Done:
        if not isinstance(outcome := self._runner.run(work, self._shelf, source), Done):
            sys.exit(f"the real {work.task.plan} task failed: {outcome.reason}")
        return outcome

    def _source(self, name: str) -> int:
        return int(name.rpartition("-")[2]) % len(self._sources)

    def _flat(self, values: tensors.Tensors) -> np.ndarray:
        return np.concatenate([values[name].ravel() for name in self._trained], dtype=np.float64)

    def _unrounded_model(self) -> np.ndarray:
        """With what the coding of its patches has held back."""
        with Store(self._fleet.dir) as store, store.transaction(writes=False):
            state, blobs = store.run().state, store.blobs(1)
        model, owed = stored_model(state, self._program, blobs), tensors.load(blobs["residuals"])
        return self._flat({name: model[name].astype(np.float64) + owed.get(name, 0) for name in self._trained})


def cpu(process: psutil.Process) -> float:
    """Seconds, to the nanosecond, where `cpu_times` counts in ticks."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


def peak_mib(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Trial:
    def __init__(self, options: Namespace, folder: Path, processes: Processes, broker: Mosquitto) -> None:
        self._options, self._processes, self._broker = options, processes, broker
        self._fleet, self._mosquitto = Fleet(folder / "fleet"), psutil.Process(broker.process.pid)
        self._spent = 0.0  # CPU seconds of coordinators that were killed
        self._marks: list[dict[str, float]] = []

    def rows(self) -> list[report.Row]:
        options, fleet, devices = self._options, self._fleet, self._options.devices
        tokens = fleet.enroll_many(dict.fromkeys(f"device-{n}" for n in range(devices)), self._broker.url)
        sizes = f"min_devices={devices}", f"devices_per_round={options.cohort}", f"rounds={options.rounds}"
        settings = [*(f"training.{size}" for size in sizes), f"training.schedule={options.schedule}"]
        fleet.submit(load_job(options.job, [*settings, "evaluation.holdout=[]", *options.set]))
        folders = sorted(path for path in options.data.iterdir() if path.is_dir())
        replay = Replay(fleet, folders, fleet.dir.parent, lambda: self._marks.append(self._meters()))

        connections, empty = options.connections or devices, self._mosquitto.memory_info().rss
        with Swarm(self._broker.address, [*tokens.values()], connections, replay) as self._swarm:
            each = (self._mosquitto.memory_info().rss - empty) / connections
            self._start()
            self._until(lambda: self._ask("SELECT count(*) FROM runs WHERE instr(record, CAST('are online' AS BLOB))"))
            bare, before = self._coordinator.memory_info().rss / 2**20, self._meters()
            self._swarm.switch_on()
            self._until(self._all_online)
            rows = [self._stage("join", before, self._meters(), devices)]

            if options.kill:
                self._until(lambda: replay.answered.get(options.kill))
                self._restart()
            self._until(lambda: self._ask("SELECT finished FROM runs"))
            if (status := fleet.status()).state != "done":
                sys.exit(f"the run failed: {status.detail}")
            rows.append(self._stage("update", *self._marks, sum(map(len, replay.answered.values()))))
            peak, before = peak_mib(self._coordinator), self._meters()
            self._swarm.beat(min(devices, 5 * HELLOS), HELLOS)
            self._swarm.run_for(0.3)
            after = self._meters()
            rows.append(self._stage("heartbeat", before, after, after["frames_up"] - before["frames_up"]))

            before = self._restart()
            self._until(self._all_online)
            rows.append(self._stage("restart", before, self._meters(), devices))

        memory = {"coordinator_before_joining_MiB": bare, "coordinator_peak_MiB": peak}
        memory |= {"broker_peak_MiB": peak_mib(self._mosquitto), "broker_bytes_per_connection": each}
        memory["broker_dropped_frames"] = "being dropped" in self._broker.log()
        return [*rows, memory, self._account(replay)]

    def _start(self) -> None:
        command = "-m", "fedge", "coordinator", "--dir", self._fleet.dir, "--broker", self._broker.url
        self._coordinator = self._processes.start(sys.executable, *command)

    def _restart(self) -> dict[str, float]:
        self._spent += cpu(self._coordinator)
        self._coordinator.kill()
        self._coordinator.wait()
        with closing(sqlite3.connect(self._fleet.dir / FILE)) as db, db:
            db.execute("UPDATE devices SET online = 0")  # or a wait for them would end before it has started
        self._start()
        return self._meters() | {"coordinator": self._spent}

    def _ask(self, query: str) -> int:
        """Cheaper than `status`, which would take from the processes that are being timed."""
        with closing(sqlite3.connect(self._fleet.dir / FILE)) as db:
            return db.execute(query).fetchone()[0]

    def _all_online(self) -> bool:
        return not self._ask("SELECT EXISTS (SELECT 1 FROM devices WHERE NOT online)")

    def _until(self, condition: Callable[[], object]) -> None:
        deadline = monotonic() + PATIENCE
        while not condition():
            if self._coordinator.poll() is not None or monotonic() > deadline:
                sys.exit(f"the coordinator stopped or stalled:\n{self._processes.tails([self._coordinator])}")
            self._swarm.run_for(0.1)

    def _meters(self) -> dict[str, float]:
        clocks = {"wall": monotonic(), "coordinator": self._spent + cpu(self._coordinator)}
        clocks["broker"] = cpu(self._mosquitto)
        return dict.fromkeys(("frames_up", "frames_down", "bytes_up", "bytes_down"), 0) | self._swarm.tally | clocks

    @staticmethod
    def _stage(name: str, before: dict[str, float], after: dict[str, float], count: int) -> report.Row:
        each = {key: (after[key] - before[key]) / count for key in after}
        row = {"for_each": name, "count": count, "seconds_in_all": each["wall"] * count}
        row |= {"coordinator_CPU_ms": 1000 * each["coordinator"], "broker_CPU_ms": 1000 * each["broker"]}
        return row | {key: each[key] for key in ("frames_up", "frames_down", "bytes_up", "bytes_down")}

    def _account(self, replay: Replay) -> report.Row:
        history = self._fleet.history()
        rounds = [(entry, entry.seconds - last.seconds) for last, entry in pairwise(history) if entry.kind == "train"]
        sent = Counter((name, round) for round, names in replay.answered.items() for name in names)
        counted = Counter((name, e.round - e.late.get(name, 0)) for e, _ in rounds for name in e.counted)
        row = {"updates_sent": sent.total(), "counted": counted.total(), "lost": (sent - counted).total()}
        row |= {"late": sum(len(entry.late) for entry, _ in rounds)}
        if self._options.schedule == "sync":
            row["error_of_the_sum"], row["one_lost_update_would_make"] = replay.sum_check()
        seconds = [seconds for _, seconds in rounds]
        return row | {"median_round_s": median(seconds), "longest_round_s": max(seconds)}


def main() -> None:
    parser = report.parser(__doc__, data="a folder with a subfolder for each real device, such as HAPT's")
    parser.add_argument("--job", type=Path, default=HAPT_JOB)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--connections", type=int, help="fewer than the devices, if file descriptors are short")
    parser.add_argument("--cohort", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--schedule", choices=("paced", "sync", "async"), default="sync")
    parser.add_argument("--kill", type=int, metavar="ROUND", help="kill and restart the coordinator in this round too")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a new folder for the fleet and the log, which is not deleted")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (options.connections or options.devices) + 100:
        parser.error(f"a process may open only {most} files here; raise `ulimit -Hn`, or give --connections")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch, Mosquitto(mosquitto()) as broker:
        folder = (options.keep or Path(scratch) / "trial").absolute()
        folder.mkdir()
        with Processes(folder) as processes:
            rows = Trial(options, folder, processes, broker).rows()
    settings = {key: getattr(options, key) for key in SETTINGS}
    report.write("scale", rows, options.out, **settings)
    account = rows[-1]
    if account["lost"] or account["counted"] != account["updates_sent"]:
        sys.exit("the coordinator did not count exactly the updates that were sent")
    if account.get("error_of_the_sum", 0) > account.get("one_lost_update_would_make", 0) / 2:
        sys.exit("the model is not the sum of the updates that were sent")


if __name__ == "__main__":
    main()
