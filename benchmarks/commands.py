"""The cost of every command that ends by itself, and every call of the Python API, on an input and on ten times that.

A command is a whole process. Its CPU time takes in the processes that it starts, but not a coordinator or an agent that
it talks to, and its memory is the peak of the largest. A call is made in this process, which has imported torch, and
its CPU time takes in its children's; the first of its kind also pays for what that imports. Simulations use one process
and five rounds, and start with empty caches. The data is synthetic.

Beside the upkeep commands stand the tools that one would use by hand: mosquitto_passwd, which makes only the password
file, and tar with gzip, which needs the coordinator stopped and checks no database.
"""

import resource
import secrets
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any
from urllib.request import urlopen

import numpy as np
import tomllib
import torch  # noqa: F401

import fedge
import report
from fedge import Fleet
from fedge.main import app
from fedge_core.pulse import check_pulse
from loopback import HOST, Processes, free_port

FEDGE = sys.executable, "-m", "fedge"
STATES = "ok", "slipping", "blocked"
ROUNDS = "training.rounds=5"
# Three run until they are stopped, and are timed as calls. Two change the system's services.
UNTIMED = {"agent", "gateway", "dashboard", "install", "uninstall"}
# Linux hands a process's peak memory down to those that it starts, so a small one stands between.
LAUNCHER = """
import os, sys, time
began, quiet = time.monotonic(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(used.ru_utime + used.ru_stime, time.monotonic() - began, used.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timer:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str, str], report.Row] = {}
        self.grows, self.size = "", ""

    def __call__(self, command: str, call: Callable[..., Any] | None = None, *args: Any, **options: Any) -> Any:
        """Runs a command, and then the call that does the same."""
        name, result, spent = call.__name__ if call else "", None, dict.fromkeys(("cpu", "wall", "mib", "call_cpu"))
        if words := command.split():
            program = (*FEDGE, *words[1:]) if words[0] == "fedge" else words
            done = subprocess.run([sys.executable, "-S", "-c", LAUNCHER, *program], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{command} failed:\n{done.stderr}")
            spent.update(zip(spent, map(float, done.stdout.split()), strict=False))
        if call:
            before = _cpu_seconds()
            result = call(*args, **options)
            result = [*result] if isinstance(result, Iterator) else result
            spent["call_cpu"] = _cpu_seconds() - before
            if isinstance(result, fedge.Status) and result.state == "failed" and not result.stopped:
                sys.exit(f"{name} failed: {result.detail}")
        shown = " ".join(word for word in words if "=" not in word)
        row = self.rows.setdefault((self.grows, shown, name), {"grows": self.grows, "command": shown, "call": name})
        row |= {f"{key}{self.size}": value and round(value, 0 if key == "mib" else 3) for key, value in spent.items()}
        return result

    def untimed(self) -> list[str]:
        timed = {word for _, command, call in self.rows for word in (*command.split()[1:2], f"{call}()")}
        calls = [name for name in (*fedge.__all__, *dir(Fleet)) if name[0].islower()]
        return sorted({*app.commands, *(f"{name}()" for name in calls)} - timed - UNTIMED)


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def write_fans(devices: int, rows: int) -> None:
    """Each fan's current, speed and pressure at 50 Hz, as it passes through three states."""
    random, seconds, state = np.random.default_rng(0), np.arange(rows) / 50, np.arange(rows) // 500 % 3
    for device in range(devices):
        swing = np.sin(2 * np.pi * np.outer(seconds, random.normal((4, 1.1, 9), 0.2))) * (state[:, None] == (0, 1, 2))
        values = (2, 1400, 80) + (0.2, 15, 5) * (swing + random.normal(0, 0.5, (rows, 3)) + random.normal(0, 0.2, 3))
        cells = zip(seconds.tolist(), values.tolist(), state.tolist(), strict=True)
        lines = (f"{time:.2f},{a:.3f},{b:.0f},{c:.1f},{STATES[label]}\n" for time, (a, b, c), label in cells)
        (folder := Path(f"data/fan{device}")).mkdir(parents=True)
        (folder / "log.csv").write_text("time,current,speed,pressure,state\n" + "".join(lines))


def simulated(do: Timer, devices: int, rows: int) -> None:
    write_fans(devices, rows)
    fleet = Fleet("calls")
    advice = do("fedge init data", fedge.init, "data")
    job = do("", fedge.load_job, "job.toml", [ROUNDS])
    do("", fedge.parse_job, tomllib.loads(advice.text))
    options = f"job.toml --set={ROUNDS} --data=data --dir=trial --processes=1"
    do(f"fedge simulate {options}", fleet.simulate, job, "data", processes=1)
    brief = {"folds": "holdout", "seeds": 1, "budget": 1, "baselines": (), "processes": 1}
    options += " --folds=holdout --seeds=1 --budget=1 --baselines=none"
    do(f"fedge compare {options}", fleet.compare, job, "data", **brief)
    do("fedge status --dir=trial", fleet.status)
    do("fedge runs --dir=trial", fleet.runs)
    do("fedge history --dir=trial", fleet.history_csv)
    do("", fleet.history)
    do("fedge report --dir=trial --output=run.html", fleet.report, "run.html")
    do("fedge export --dir=trial --output=model.onnx", fleet.export_all, "model.onnx")
    do("fedge export --int8 --dir=trial --output=model.onnx", fleet.export, "model.onnx", int8=True)
    do("fedge predict model.onnx data", fedge.predict, "model.onnx", "data")


def enrolled(do: Timer, devices: int) -> None:
    """With its own Mosquitto configured, a labelled span for each device, and 10 kB of float32 weights for each."""
    fleet, names = Fleet("calls"), [f"pump{number}" for number in range(devices)]
    spans = [(name, "2026-03-31 14:05", "2026-03-31 16:00", "worn") for name in names]
    Path("list.csv").write_text("\n".join(("name", *names)))
    Path("spans.csv").write_text("\n".join(map(",".join, [("device", "from", "to", "label"), *spans])))
    Path("plain").write_text("".join(f"{name}:{secrets.token_hex(16)}\n" for name in names))
    do("fedge mosquitto --dir=fleet --host=hub.example", fleet.configure_mosquitto, "hub.example")
    do("fedge enroll --from list.csv --dir=fleet", fleet.enroll_many, dict.fromkeys(names))
    do("mosquitto_passwd -U plain")
    do("fedge enroll spare --dir=fleet", fleet.enroll, "spare")
    do("fedge replace spare --dir=fleet", fleet.replace, "spare")
    do("fedge revoke spare --dir=fleet", fleet.revoke, "spare")
    do("fedge topics --dir=fleet", fleet.broker_needs)
    do("fedge label --spans spans.csv --dir=fleet", fleet.label, spans)
    do("fedge labels --dir=fleet", fleet.labels)
    write_fans(3, 3000)
    job = fedge.init("data", "job.toml", holdout=[]).job
    do("fedge submit job.toml --dir=fleet", fleet.submit, job)
    do("fedge stop --dir=fleet", fleet.stop)
    do("fedge status --dir=fleet", fleet.status)
    do("fedge report --dir=fleet --output=run.html", fleet.report, "run.html")
    do("", fleet.metrics)

    def dashboard() -> None:
        """Until it has served the page and one view."""
        with fleet.dashboard(0) as served:
            for path in "view.json", "":
                urlopen(served.url + path).close()

    do("", dashboard)
    weights = np.random.default_rng(0).standard_normal((devices // 100, 250_000), np.float32)
    for folder in "fleet", "calls":
        with closing(sqlite3.connect(f"{folder}/fleet.db")) as database, database:
            database.executemany("INSERT INTO blobs VALUES (0, ?, ?)", enumerate(map(np.ndarray.tobytes, weights)))
    do("fedge backup --dir=fleet --output=fleet.tar.zst", fleet.backup, "calls.tar.zst")
    do("tar -czf fleet.tar.gz fleet")
    do("fedge restore fleet.tar.zst --check", Fleet.check_backup, "calls.tar.zst")
    do("fedge restore fleet.tar.zst --dir=restored", Fleet("restored-calls").restore, "calls.tar.zst")
    do("tar -xzf fleet.tar.gz --directory=restored")


def live(do: Timer, agents: int, rows: int) -> None:
    """Agent processes on loopback, with the embedded broker."""
    write_fans(agents, rows)
    fleet, place = Fleet("fleet"), f"{HOST}:{free_port()}"
    fedge.init("data", "job.toml", holdout=[])
    job = fedge.load_job("job.toml", [ROUNDS])
    with Processes(Path()) as processes:

        def start(name: str, data: str) -> None:
            processes.start(*FEDGE, "agent", "--join", fleet.enroll(name, broker=place), "--data", data, "--dir", name)

        for number in range(agents):
            start(f"fan{number}", f"data/fan{number}")
        command = f"fedge coordinator job.toml --once --set={ROUNDS} --dir=fleet --listen={place}"
        do(command, fleet.coordinate, job, listen=place, once=True, again=True)
        processes.start(*FEDGE, "coordinator", "--dir=fleet", f"--listen={place}")
        processes.wait_until(partial(_is_well, fleet.dir))
        processes.wait_until(lambda: all(device.state == "online" for device in fleet.status().devices))
        do("fedge init --dir fleet --output=asked.toml", fedge.init, fleet)
        do(f"fedge submit job.toml --wait --again --set={ROUNDS} --dir=fleet")
        do("", fleet.wait, fleet.submit(job, again=True))
        do("fedge deploy --dir=fleet", fleet.deploy, int8=True)
        do("fedge save --dir=fan0")
        do("fedge rollback --dir=fleet", fleet.rollback, 0)
        do("fedge health --dir=fleet")
        start("sensor", f"serial://{Path('port').absolute()}")
        do("fedge firmware data/fan0/log.csv --label=state --port=port --speed=inf")
        processes.start(*FEDGE, "firmware", "--port=port")
        do("fedge record --seconds 10 --label=ok --dir=sensor")
        for serve, options in (fedge.run_agent, {"data": "data/fan0"}), (fedge.run_gateway, {"listen": f"{HOST}:0"}):
            folder, stop = Path(serve.__name__), Event()
            Thread(target=_stop_when_well, args=(folder, stop), daemon=True).start()
            do("", serve, folder, join=fleet.enroll(folder.name, broker=place), stop=stop, **options)


def _is_well(folder: Path) -> bool:
    with suppress(fedge.FedgeError):
        check_pulse(folder, 10)
        return True
    return False


def _stop_when_well(folder: Path, stop: Event) -> None:
    while not stop.wait(0.2):
        if _is_well(folder):
            stop.set()


def alone(do: Timer) -> None:
    do("fedge --help")
    do("fedge doctor", fedge.examine_board)
    do("fedge demo")


PARTS: dict[str, list[Callable[[Timer], None]]] = {
    "devices": [partial(simulated, devices=count, rows=3000) for count in (10, 100)],
    "rows": [partial(simulated, devices=5, rows=count) for count in (15_000, 150_000)],
    "enrolled": [partial(enrolled, devices=count) for count in (1000, 10_000)],
    "agents": [partial(live, agents=count, rows=3000) for count in (2, 20)],
    "none": [alone],
}


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=[*PARTS], help="by what grows")
    options, do = parser.parse_args(), Timer()
    for grows in options.only:
        for size, part in zip(("", "_x10"), PARTS[grows], strict=False):
            do.grows, do.size = grows, size
            print(f"timing {grows}{size}", file=sys.stderr)
            with TemporaryDirectory() as folder, chdir(folder):
                part(do)
    report.write("commands", [*do.rows.values()], options.out)
    if len(options.only) == len(PARTS) and (missed := do.untimed()):
        sys.exit(f"not timed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
