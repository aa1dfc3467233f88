"""Starts real fleets on loopback, fedge's and Flower's. Each stays connected after its last round, until it is left."""

import json
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

import workload
from environments import python_of
from fedge import load_job
from loopback import HOST, Mosquitto, Processes, Proxy, flower_variables, free_port, mosquitto

HERE = Path(__file__).resolve().parent
FLOWER_SIDE = HERE / "flower_side"
FEDGE, LEGACY, MESSAGES = "fedge", "Flower, legacy gRPC", "Flower, Message API"


@dataclass(frozen=True)
class Handicap:
    rate: int  # bytes a second each way, on each device's link
    slowdowns: Mapping[str, float]  # by device


@dataclass
class Running:
    processes: Processes
    folder: Path
    device: psutil.Process  # the first device, whose Python is the caller's choice
    proxy: Proxy | None  # in front of the training devices, if bytes are counted
    ends: Callable[[], list[float]]  # when each round so far ended, in seconds

    def wait_for(self, round: int, every: float = 0.25) -> None:
        self.processes.wait_until(lambda: len(self.ends()) >= round, every)

    def durations(self) -> list[float]:
        """Of each round but the first."""
        return [end - start for start, end in pairwise(self.ends())]

    def step_seconds(self) -> float:
        """The first device's CPU time in training steps so far, if it is `timed`."""
        return sum(_numbers(self.folder / "steps"))


@contextmanager
def fedge(
    folder: Path,
    data: Path,
    names: Sequence[str],
    settings: Sequence[str],
    *,
    first: str = "board",
    count: bool = False,
    timed: bool = False,
    handicap: Handicap | None = None,
) -> Iterator[Running]:
    """Mosquitto, a coordinator with its fleet in `folder`, and agents. `first` is the first agent's environment."""
    fleet, job = workload.new_fleet(folder), load_job(workload.JOB, settings)
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(mosquitto()))
        proxy = stack.enter_context(Proxy(broker.port, handicap and handicap.rate)) if count or handicap else None
        processes = stack.enter_context(Processes(folder))
        tokens = [
            fleet.enroll(name, broker=(broker if count and name in job.evaluation.holdout else proxy or broker).url)
            for name in names
        ]
        if not handicap:
            fleet.submit(job)
        coordinator = processes.start(sys.executable, "-m", "fedge", "coordinator", "--dir=.", "--broker", broker.url)
        processes.wait_until(coordinator.net_connections)
        agents = []
        for name, token in zip(names, tokens, strict=True):
            command = [python_of("board" if agents else first), "-m", "fedge", "agent"]
            variables = {}
            if timed and not agents:
                variables = {"PYTHONPATH": str(HERE / "fedge_side" / "timer"), "STEP_TIMES": str(folder / "steps")}
            arguments = ["--join", token, "--data", data / name, "--dir", name]
            if handicap:
                variables = {
                    "PYTHONPATH": str(HERE / "fedge_side" / "brake"),
                    "SLOWDOWN": str(handicap.slowdowns[name]),
                }
                arguments += ["--nice", 0]  # or the benchmark's own relays would slow it further
            agents.append(processes.start(*command, *arguments, variables=variables))
        if handicap:  # boards do not share the two cores on which they all start up here
            processes.wait_until(lambda: all(device.state == "online" for device in fleet.status().devices), 1)
            processes.wait_until(processes.idle)
            fleet.submit(job)

        def ends() -> list[float]:
            if (status := fleet.runs()[-1]).state == "failed":
                raise RuntimeError(f"fedge's run failed: {status.detail}")
            return [entry.seconds for entry in fleet.history() if entry.kind == "train"]

        yield Running(processes, folder, agents[0], proxy, ends)


@contextmanager
def flower(
    path: str,
    job: Path,
    cohorts: Sequence[Sequence[str]],
    *,
    first: str = "flower",
    count: bool = False,
    timed: bool = False,
    handicap: Handicap | None = None,
) -> Iterator[Running]:
    """Flower on the `job` that `workload.export` wrote. On the Message API, every cohort must be the whole fleet."""
    folder, port = Path(tempfile.mkdtemp(dir=job.parent)), free_port()
    names = sorted({name for cohort in cohorts for name in cohort})
    (folder / "cohorts.json").write_text(json.dumps(cohorts))
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(port, handicap and handicap.rate)) if count or handicap else None
        processes = stack.enter_context(Processes(folder))
        address = f"{HOST}:{proxy.port if proxy else port}"

        def start(environment: str, program: str, *arguments: object, home: str = "home") -> psutil.Popen:
            python = python_of(environment)
            variables = flower_variables(python, folder / home) | {"JOB": str(job), "RUN": str(folder)}
            variables |= {"STEP_TIMES": str(folder / "steps")} if timed else {}
            variables |= {"SLOWDOWNS": json.dumps(handicap.slowdowns)} if handicap else {}
            return processes.start(python.with_name(program), *arguments, variables=variables)

        if path == LEGACY:
            start("flower", "python", FLOWER_SIDE / "legacy_server.py", f"{HOST}:{port}")
            processes.wait_until(lambda: _listening(port))
            devices = [start(first, "python", FLOWER_SIDE / "legacy_client.py", address, *names)]
        else:
            start("flower", "flower-superlink", "--insecure", "--host", HOST, "--port", port)
            processes.wait_until(lambda: _listening(port))
            devices = []
            for name in names:
                options = "--superlink", address, "--port", free_port(), "--node-config", f'name="{name}"'
                environment = "flower" if devices else first
                devices.append(start(environment, "flower-supernode", "--insecure", *options, home=name))
            (folder / "home").mkdir(exist_ok=True)
            link = f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{HOST}:{port}"\ninsecure = true\n'
            (folder / "home" / "config.toml").write_text(link)
            start("flower", "flwr", "run", FLOWER_SIDE, "here")
        yield Running(processes, folder, devices[0], proxy, lambda: _numbers(folder / "rounds"))


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))


def _numbers(file: Path) -> list[float]:
    return [float(line) for line in file.read_text().split()] if file.exists() else []
