"""The `fedge` command: parses arguments, calls the API, and turns errors into one line and an exit status."""

import logging
import os
import signal
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated

from msgspec import json
from typer import Argument, Exit, Option, Typer

from fedge import api, display
from fedge_coordinator.status import Status
from fedge_core.errors import FedgeError
from fedge_core.job_file import load_job

COORDINATOR_EXTRA = {"torch", "onnx", "onnxscript", "safetensors", "threadpoolctl", "amqtt"}

app = Typer(
    help="Federated learning for edge boards: train over MQTT, test on unseen sites, export to ONNX.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Dir = Annotated[Path, Option("--dir", metavar="DIR", help="The folder that holds the fleet: keys, devices and runs.")]
JobFile = Annotated[Path, Argument(metavar="JOB", help="The job's TOML file.")]
Set = Annotated[list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key of the job.")]
Again = Annotated[bool, Option("--again", help="Start a new run even if this job already has one.")]
Run = Annotated[int | None, Option(metavar="N", min=1, max=10**9, help="The run's number, if not the latest.")]
Broker = Annotated[str | None, Option(metavar="URL", help="The MQTT broker, such as mqtts://user@host?ca=ca.pem.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class Engine(str, Enum):
    onnx = "onnx"
    torch = "torch"


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("fedge"))
        raise Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(dir: Annotated[Path | None, Option(help="An empty folder to work in [default: fedge-demo].")] = None) -> None:
    """Train on synthetic machines, with no set-up."""
    from fedge.demo import demo
    from fedge.progress import watching

    with watching() as watcher:
        report = demo(dir, watcher)
    _print(["", *report])


@app.command()
def simulate(
    job: JobFile,
    data: Annotated[Path, Option(help="A folder with a subfolder for each device.")],
    dir: Dir,
    set: Set = None,
    again: Again = False,
) -> None:
    """Run a job on a virtual fleet, on this machine."""
    from fedge.progress import watching

    with watching() as watcher:
        status = api.Fleet(dir).simulate(load_job(job, set or ()), data, again=again, watcher=watcher)
    _conclude(status)


@app.command()
def coordinator(
    dir: Dir,
    job: Annotated[Path | None, Argument(metavar="[JOB]", help="A job to start or resume.")] = None,
    broker: Broker = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where the embedded broker listens [default: 127.0.0.1:1883].")
    ] = None,
    once: Annotated[bool, Option("--once", help="Exit when the job ends, with status 0 only if it succeeded.")] = False,
    set: Set = None,
    again: Again = False,
) -> None:
    """Run the fleet's coordinator. Without --broker it starts an embedded one."""
    from fedge.progress import watching

    if not job and (set or again):
        raise FedgeError("--set and --again need a job")
    loaded = load_job(job, set or ()) if job else None
    with suppress(*() if once else (KeyboardInterrupt,)):
        with watching() as watcher:
            fleet = api.Fleet(dir)
            status = fleet.coordinate(loaded, broker=broker, listen=listen, once=once, again=again, watcher=watcher)
        _conclude(status)


@app.command()
def enroll(
    name: Annotated[str, Argument(metavar="NAME", help="The device's name.")],
    dir: Dir,
    domain: Annotated[str | None, Option(help="Its site, plant or person [default: its own name].")] = None,
    broker: Broker = None,
) -> None:
    """Print a one-time token with which a device joins."""
    print(api.Fleet(dir).enroll(name, domain, broker))


@app.command()
def revoke(name: Annotated[str, Argument(metavar="NAME", help="The device's name.")], dir: Dir) -> None:
    """Shut a device out of the fleet."""
    api.Fleet(dir).revoke(name)
    print(f"{name} is revoked")


@app.command()
def agent(
    dir: Annotated[Path, Option(metavar="STATE", help="The folder that holds this device's key and state.")],
    join: Annotated[str | None, Option(metavar="TOKEN", envvar="FEDGE_TOKEN", help="From `fedge enroll`.")] = None,
    data: Annotated[Path | None, Option(help="The file or folder of this device's samples.")] = None,
    broker: Broker = None,
    engine: Annotated[Engine, Option(help="What runs the training.")] = Engine.onnx,
    model: Annotated[Path | None, Option(help="For --engine torch: this board's copy of the model file.")] = None,
    device: Annotated[str | None, Option(help="For --engine torch: such as cuda [default: cpu].")] = None,
    threads: Annotated[int, Option(min=1, max=1024, help="Threads to train with.")] = 1,
    memory: Annotated[
        int | None, Option(metavar="MIB", min=64, max=2**30, help="Cap for training [default: 75% of the board's].")
    ] = None,
) -> None:
    """Run a device's agent. Later starts need only --dir."""
    with suppress(KeyboardInterrupt):
        api.run_agent(
            dir,
            join=join,
            data=data,
            broker=broker,
            engine=engine.value,
            model=model,
            device=device,
            threads=threads,
            memory_mib=memory,
        )


@app.command()
def submit(job: JobFile, dir: Dir, set: Set = None, again: Again = False) -> None:
    """Queue a job for the fleet's coordinator."""
    fleet = api.Fleet(dir)
    _print(display.summary(fleet.status(fleet.submit(load_job(job, set or ()), again=again)))[:1])


@app.command()
def stop(dir: Dir, run: Run = None) -> None:
    """Stop the run that is going. Submitting its job again resumes it."""
    print(f"run {api.Fleet(dir).stop(run)} is stopped")


@app.command()
def runs(dir: Dir, as_json: AsJson = False) -> None:
    """List the fleet's runs."""
    found = api.Fleet(dir).runs()
    _print([json.encode(found).decode()] if as_json else display.runs(found))


@app.command()
def status(dir: Dir, run: Run = None, as_json: AsJson = False) -> None:
    """Show how a run stands, and each device."""
    found = api.Fleet(dir).status(run)
    _print([json.encode(found).decode()] if as_json else display.details(found))


@app.command()
def export(
    dir: Dir,
    output: Annotated[Path, Option("-o", "--output", help="The file to write.")] = Path("model.onnx"),
    run: Run = None,
) -> None:
    """Write a run's model as one ONNX file."""
    print(f"wrote {output} ({display.size(api.Fleet(dir).export(output, run).stat().st_size)})")


@app.command()
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A file from `fedge export`.")],
    input: Annotated[Path, Argument(metavar="INPUT", help="A data file, or a folder of them.")],
) -> None:
    """Print a line of JSON for each window or sample in the input."""
    _print(json.encode(prediction, enc_hook=str).decode() for prediction in api.predict(model, input))


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
    sys.stdout.flush()


def _conclude(status: Status) -> None:
    _print(display.summary(status)[status.state != "done" :] if status.round or status.state == "done" else [])
    if status.state != "done":
        raise FedgeError(f"run {status.run} did not finish: {status.detail}")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(kind + self.format(record), file=sys.stderr, flush=True)


def _set_up_logging() -> None:
    level = logging.DEBUG if os.environ.get("FEDGE_DEBUG") else logging.INFO
    for package in "fedge", "fedge_core", "fedge_agent", "fedge_coordinator", "fedge_export", "fedge_sim":
        logging.getLogger(package).addHandler(_Stderr())
        logging.getLogger(package).setLevel(level)
        logging.getLogger(package).propagate = False


def main() -> None:
    _set_up_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fedge")
    except (FedgeError, OSError, sqlite3.DatabaseError, ModuleNotFoundError) as error:
        if os.environ.get("FEDGE_DEBUG"):
            raise
        sys.exit(f"error: {_explained(error)}")


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, sqlite3.DatabaseError):
        return f"the fleet's store cannot be used: {error}"
    if isinstance(error, ModuleNotFoundError) and error.name in COORDINATOR_EXTRA:
        return f'this command needs {error.name}; in fedge\'s source folder, run: pip install ".[coordinator]"'
    return str(error)
