"""Where the contenders run: a network namespace that has only loopback, and processes that end with the benchmark."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import environments

sys.path.append(str(environments.ROOT / "tests"))
from brokers import HOST, Mosquitto, Proxy, free_port

__all__ = ["HOST", "Mosquitto", "Processes", "Proxy", "flower_variables", "free_port", "isolate", "mosquitto"]

INSIDE = "FEDGE_BENCHMARK_ISOLATED"
PATIENCE = 900  # seconds


def mosquitto() -> str:
    program = shutil.which("mosquitto", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    return program or sys.exit("this benchmark needs Mosquitto; install the package mosquitto")


def isolate(*needed: str) -> None:
    """Build these environments while there is a network, then start this command again without one."""
    if INSIDE not in os.environ:
        for name in needed:
            environments.build(name)
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {INSIDE: "1", "LOGNAME": "root"})
    _require_isolation()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def flower_variables(python: Path, home: Path) -> dict[str, str]:
    """The environment variables of every Flower process."""
    _require_isolation()
    return {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_HOME": str(home),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # Flower starts its own commands by name
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        **environments.ALLOCATOR,
    }


def _require_isolation() -> None:
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show"]))
    if others := [link["ifname"] for link in links if "UP" in link["flags"] and link["ifname"] != "lo"]:
        sys.exit(f"Flower is run only where loopback is the one interface, and {', '.join(others)} is up")


class Processes:
    """A context manager. What it started ends with it, descendants included."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs: dict[psutil.Popen, Path] = {}

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._logs):
            for member in family(process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()

    def start(self, *command: object, variables: dict[str, str] | None = None) -> psutil.Popen:
        log = self._folder / f"process{len(self._logs)}.log"
        with log.open("w") as output:
            options = {"cwd": self._folder, "env": os.environ | (variables or {}), "stdout": output, "stderr": output}
            process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
        self._logs[process] = log
        return process

    def wait_until(self, condition: Callable[[], object], every: float = 0.1) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if failed := [process for process in self._logs if process.poll()]:
                raise RuntimeError(f"a process failed:\n{self.tails(failed)}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up after {PATIENCE} s:\n{self.tails(list(self._logs))}")
            time.sleep(every)

    def idle(self) -> bool:
        """Whether they all took under a tenth of a core in the next second."""
        members = [member for process in self._logs for member in family(process)]
        before = sum(sum(member.cpu_times()[:2]) for member in members)
        time.sleep(1)
        return sum(sum(member.cpu_times()[:2]) for member in members) - before < 0.1

    def tails(self, processes: list[psutil.Popen]) -> str:
        return "\n".join(self._logs[process].read_text()[-2000:] for process in processes)


def family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
