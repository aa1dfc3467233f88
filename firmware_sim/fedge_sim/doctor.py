"""Examines the board that this runs on: what it has, what stands in an agent's way, and how fast it is."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, Literal

from msgspec import Struct, convert, json

from fedge_agent.access import Account
from fedge_agent.hardware import Hardware
from fedge_agent.limits import FIRST_YEAR, Limits
from fedge_agent.settings import Settings, changed, remembered
from fedge_agent.spawning import worker_environment
from fedge_agent.state import TRAFFIC, Identity, StateFolder
from fedge_agent.supervisor import Supervisor
from fedge_agent.traffic import Traffic
from fedge_agent.work import Outcome, Work, WorkerSettings
from fedge_core.errors import FedgeError, counted
from fedge_core.tokens import Token
from fedge_sim import reach, references
from fedge_sim.boards import BoardProfile
from fedge_sim.reach import Finding

WORKER_PATIENCE = 120.0  # seconds
LEAST_DISK, LOW_DISK = 32 << 20, 512 << 20  # bytes free: for the measurements, and for a large model's copies
LEAST_MEMORY = 160 << 20  # bytes free, for the measurements
BUSY = 0.15  # of the time, spent waiting for the processor
SLOW_SAVE = 250  # milliseconds
PASSING = {"tmpfs": "is in memory", "ramfs": "is in memory", "overlay": "is an overlay, as in a container"}


class Examination(Struct, frozen=True):
    findings: list[Finding]
    profile: BoardProfile | None  # None if a fault kept the board from being measured


class Reading(Struct, frozen=True):
    rates: dict[str, float]
    waiting: float  # the share of the time in which others had the processor


def examine(
    folder: Path | None,
    hardware: Hardware,
    try_engine: Callable[[Settings], str],
    options: Mapping[str, Any] = {},
    broker: str | None = None,
    token: Token | None = None,
) -> Examination:
    """`folder` is an agent's, whose limits, disk, data and broker are then looked at too. The agent may be running.

    `options` are changes to its settings, for this examination. `broker` and `token` stand in for its own.
    """
    if folder and not folder.is_dir():
        raise FedgeError(f"there is no folder {folder}; --dir takes an agent's, and can be left out")
    settings, disk = changed(remembered(folder) if folder else Settings(), options), (folder or Path()).resolve()
    traffic = Traffic(folder / TRAFFIC, settings.daily_bytes) if folder and settings.daily_bytes else None
    limits = Limits(settings, hardware, traffic)
    findings = [*_board(hardware, limits), *_software(), *_disk(hardware, disk, lasting=bool(folder))]
    try:
        findings.append(Finding("ok", "engine", try_engine(settings)))
    except FedgeError as error:
        findings.append(Finding("fault", "engine", str(error)))
    profile = None
    if not any(finding.level == "fault" for finding in findings):
        with TemporaryDirectory(prefix=".fedge-doctor-", dir=disk) as scratch:
            try:
                findings.append(_worker(Path(scratch), limits, settings))
                reading = measure(Path(scratch), limits.threads)
            except FedgeError as error:
                findings.append(Finding("fault", "worker", str(error)))
            else:
                profile = _profile(reading, hardware, limits)
                findings += _speed(profile, reading, hardware, settings)
    findings += _health(hardware, settings)
    findings.append(Finding("ok", "limits", limits.summary()))
    if resting := limits.condition(monotonic(), working=False).resting:
        findings.append(Finding("warning", "limits", f"an agent would rest now: {resting}"))
    account, identity = Account.using(folder), StateFolder(folder).identity() if folder else None
    findings += reach.ports(hardware.ports(), account)
    if folder:
        findings += _device(identity, account)
    known = token.broker if token else identity.broker if identity else None
    if (known or broker) and (not traffic or traffic.left() > 0):
        findings.append(reach.broker(known, broker, token or (identity.token if identity else None)))
    return Examination(findings, profile)


def _board(hardware: Hardware, limits: Limits) -> Iterator[Finding]:
    cores, free = hardware.cores(), hardware.free_memory()
    yield Finding("ok", "board", f"{hardware.name()}, {counted(cores, 'core')}, {hardware.memory() >> 20} MiB")
    if free is not None and free < LEAST_MEMORY:
        yield Finding("fault", "memory", f"only {free >> 20} MiB are free; stop other programs, or the desktop")
    elif free is not None and free < 0.9 * limits.memory:
        advice = f"training may take {limits.memory >> 20}; give the agent --memory {free >> 20}, or less"
        yield Finding("warning", "memory", f"{free >> 20} MiB are free, and {advice}")
    if (year := datetime.now().year) < FIRST_YEAR:
        yield Finding("warning", "clock", f"it shows {year}; --hours needs it to be set, as by NTP")


def _software() -> Iterator[Finding]:
    machine = os.uname().machine
    if sys.maxsize < 1 << 32:
        kernel = ", on a 64-bit kernel" * ("64" in machine)
        advice = "ONNX Runtime has no build for that, so install a 64-bit system"
        yield Finding("fault", "system", f"this Python is 32-bit{kernel}; {advice}")
    else:
        yield Finding("ok", "system", f"64-bit {machine}, Python {platform.python_version()}")
    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        advice = "uninstall both, and install one"
        yield Finding("warning", "engine", f"onnxruntime and onnxruntime-gpu overwrite each other's files; {advice}")


def _disk(hardware: Hardware, folder: Path, lasting: bool) -> Iterator[Finding]:
    free = shutil.disk_usage(folder).free
    if not os.access(folder, os.W_OK):
        yield Finding("fault", "disk", f"{folder} cannot be written to; check its owner, and that it is not read-only")
    elif free < LOW_DISK:
        level: Literal["warning", "fault"] = "fault" if free < LEAST_DISK else "warning"
        yield Finding(level, "disk", f"only {free >> 20} MiB are free in {folder}; an agent needs five times its model")
    else:
        yield Finding("ok", "disk", f"{free / 2**30:.1f} GiB free in {folder}")
    if lasting and (how := PASSING.get(hardware.filesystem(folder))):
        yield Finding("warning", "disk", f"{folder} {how}; if that is cleared, the device must be enrolled again")


def _worker(scratch: Path, limits: Limits, chosen: Settings) -> Finding:
    """One task in a real worker process, under the owner's memory cap."""
    outcomes, shelf = SimpleQueue[Outcome](), StateFolder(scratch).shelf.folder
    data = str(references.write_samples(scratch))
    device = chosen.device if chosen.engine == "onnx" else "cpu"
    settings = WorkerSettings(
        "fedge_agent.worker", str(shelf), data, str(scratch), limits.threads, limits.memory, device=device
    )
    worker, began = Supervisor(settings, outcomes.put), monotonic()

    def run(work: Work) -> Outcome:
        worker.start(work)
        return outcomes.get(timeout=WORKER_PATIENCE)

    try:
        next(references.trial(references.weights(2, 16), run))
    except Empty:
        raise FedgeError(f"a trial task did not end within {WORKER_PATIENCE:.0f} s") from None
    finally:
        worker.abort()
    return Finding("ok", "worker", f"started and did a trial task in {monotonic() - began:.1f} s")


def measure(scratch: Path, threads: int) -> Reading:
    """In a process that is set up as a worker is, since its libraries' threads and allocators change the speeds."""
    command = [sys.executable, "-m", "fedge_sim.gauge", str(scratch), str(threads)]
    done = subprocess.run(command, cwd=scratch, env=worker_environment(threads), capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise FedgeError(f"the measuring ended with status {done.returncode}: {said or 'memory may have run out'}")
    return json.decode(done.stdout, type=Reading)


def _profile(reading: Reading, hardware: Hardware, limits: Limits) -> BoardProfile:
    rates = {name: float(f"{rate:.3g}") for name, rate in reading.rates.items()}
    board = {"name": hardware.name()[:64], "measured": True, "memory": limits.memory >> 20, "cores": limits.threads}
    return convert(board | rates, BoardProfile)


def _speed(profile: BoardProfile, reading: Reading, hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    speeds = f"{profile.gflops:g} GFLOP/s, {profile.large_gbs:g} GB/s, {profile.task_ms:g} ms to save a task"
    yield Finding("ok", "speed", speeds)
    if reading.waiting > BUSY:
        busy = f"other programs had the processor for {reading.waiting:.0%} of the time, which the profile leaves out"
        yield Finding("warning", "load", busy)
    if profile.task_ms > SLOW_SAVE:
        yield Finding("warning", "disk", "it is very slow to save; an SD card may be worn out")
    if settings.engine == "torch" or settings.device != "cpu":
        chosen = f"--engine {settings.engine} --device {settings.device}"
        yield Finding("warning", "speed", f"these are of the compiled graphs on the CPU, and not of {chosen}")
    elif hardware.has_gpu():
        yield Finding("ok", "speed", "its GPU is not in use; --device cuda trains on it")


def _health(hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    """Comes after the measurements, so that the board has been under load."""
    heat, battery = hardware.temperature(), hardware.battery()
    if heat is not None and settings.max_temperature and heat > settings.max_temperature - 10:
        yield Finding("warning", "temperature", f"{heat:.0f} C, so long training would have to pause; cool it better")
    else:
        yield Finding("ok", "temperature", "no sensor found" if heat is None else f"{heat:.0f} C")
    if battery:
        yield Finding("ok", "battery", f"{battery.percent}%" + ", draining" * battery.draining)
    if hardware.lacked_power():
        yield Finding("warning", "power", "the voltage has dropped since it started; use a stronger supply or cable")
    if (clock := hardware.clock_share()) < 0.9:
        advice = "check the CPU governor, the power mode (nvpmodel on a Jetson) and the cooling"
        yield Finding("warning", "speed", f"its cores are held to {clock:.0%} of their clock rate; {advice}")


def _device(identity: Identity | None, account: Account) -> Iterator[Finding]:
    if not identity:
        yield Finding("fault", "device", "no agent has started here; run `fedge agent --join TOKEN --data PATH`")
        return
    name = identity.token.device
    if identity.joined:
        yield Finding("ok", "device", f"{name} has joined its fleet")
    else:
        yield Finding("warning", "device", f"{name} has yet to be answered by its coordinator")
    yield reach.data(identity.data, account)
