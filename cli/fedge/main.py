"""The `fedge` command: parses arguments, calls the API, and turns errors into one line and an exit status."""

import logging
import os
import signal
import sqlite3
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click import IntRange, argument, option
from msgspec import json

from fedge import api, display
from fedge_coordinator.status import Status
from fedge_core.errors import FedgeError
from fedge_core.job_file import load_job

COORDINATOR_EXTRA = {"torch", "onnx", "onnxscript", "safetensors", "threadpoolctl", "amqtt", "rich"}
PATH = click.Path(path_type=Path)

FLEET = option(
    "--dir",
    "fleet",
    required=True,
    metavar="DIR",
    callback=lambda _, __, folder: api.Fleet(folder),
    help="The fleet's folder: keys, devices and runs.",
)
SET = option("--set", "overrides", multiple=True, metavar="SECTION.KEY=VALUE", help="Override a key of the job.")
AGAIN = option("--again", is_flag=True, help="Start a new run even if this job already has one.")
RUN = option("--run", type=IntRange(1, 10**9), metavar="N", help="The run's number, if not the latest.")
BROKER = option("--broker", metavar="URL", help="The MQTT broker, such as mqtts://user@host?ca=ca.pem.")
JSON = option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedge", message="%(version)s")
def app() -> None:
    """Federated learning for edge boards: train over MQTT, test on unseen sites, export to ONNX."""


@app.command()
@option("--dir", "folder", type=PATH, help="An empty folder to work in [default: fedge-demo].")
def demo(folder: Path | None) -> None:
    """Train on synthetic machines, with no set-up."""
    from fedge.demo import demo
    from fedge.progress import watching

    with watching() as watcher:
        report = demo(folder, watcher)
    _print(["", *report])


@app.command()
@argument("job", type=PATH)
@option("--data", type=PATH, required=True, help="A folder with a subfolder for each device.")
@FLEET
@SET
@AGAIN
def simulate(job: Path, data: Path, fleet: api.Fleet, overrides: Sequence[str], again: bool) -> None:
    """Run a job on a virtual fleet, on this machine."""
    from fedge.progress import watching

    with watching() as watcher:
        status = fleet.simulate(load_job(job, overrides), data, again=again, watcher=watcher)
    _conclude(status)


@app.command()
@argument("job", type=PATH, required=False)
@FLEET
@BROKER
@option("--listen", metavar="HOST:PORT", help="Where the embedded broker listens [default: 127.0.0.1:1883].")
@option("--once", is_flag=True, help="Exit when the job ends, with status 0 only if it succeeded.")
@SET
@AGAIN
def coordinator(job: Path | None, fleet: api.Fleet, overrides: Sequence[str], **options: Any) -> None:
    """Run the fleet's coordinator.

    It starts or resumes JOB, and any job that is submitted. Without --broker it starts an embedded one.
    """
    from fedge.progress import watching

    if not job and (overrides or options["again"]):
        raise FedgeError("--set and --again need a job")
    loaded = load_job(job, overrides) if job else None
    with suppress(*() if options["once"] else (KeyboardInterrupt,)):
        with watching() as watcher:
            status = fleet.coordinate(loaded, watcher=watcher, **options)
        _conclude(status)


@app.command()
@argument("name")
@FLEET
@option("--domain", help="The device's site, plant or person [default: its own name].")
@BROKER
def enroll(name: str, fleet: api.Fleet, domain: str | None, broker: str | None) -> None:
    """Print a one-time token with which a device joins."""
    print(fleet.enroll(name, domain, broker))


@app.command()
@argument("name")
@FLEET
def revoke(name: str, fleet: api.Fleet) -> None:
    """Shut a device out of the fleet."""
    fleet.revoke(name)
    print(f"{name} is revoked")


@app.command()
@option("--dir", type=PATH, required=True, metavar="STATE", help="The folder that holds this device's key and state.")
@option("--join", metavar="TOKEN", envvar="FEDGE_TOKEN", show_envvar=True, help="From `fedge enroll`.")
@option("--data", type=PATH, help="The file or folder of this device's samples.")
@BROKER
@option("--engine", type=click.Choice(["onnx", "torch"]), default="onnx", help="What runs the training.")
@option("--model", type=PATH, help="For --engine torch: this board's copy of the model file.")
@option("--device", help="For --engine torch: such as cuda [default: cpu].")
@option("--threads", type=IntRange(1, 1024), default=1, metavar="N", help="Threads to train with.")
@option("--memory", "memory_mib", type=IntRange(128, 2**30), metavar="MIB", help="Cap for training [default: 75%].")
def agent(**options: Any) -> None:
    """Run a device's agent.

    Later starts need only --dir.
    """
    with suppress(KeyboardInterrupt):
        api.run_agent(**options)


@app.command()
@argument("job", type=PATH)
@FLEET
@SET
@AGAIN
def submit(job: Path, fleet: api.Fleet, overrides: Sequence[str], again: bool) -> None:
    """Queue a job for the fleet's coordinator."""
    _print(display.summary(fleet.status(fleet.submit(load_job(job, overrides), again=again)))[:1])


@app.command()
@FLEET
@RUN
def stop(fleet: api.Fleet, run: int | None) -> None:
    """Stop the run that is going.

    Submitting its job again resumes it.
    """
    print(f"run {fleet.stop(run)} is stopped")


@app.command()
@FLEET
@JSON
def runs(fleet: api.Fleet, as_json: bool) -> None:
    """List the fleet's runs."""
    _print([json.encode(fleet.runs()).decode()] if as_json else display.runs(fleet.runs()))


@app.command()
@FLEET
@RUN
@JSON
def status(fleet: api.Fleet, run: int | None, as_json: bool) -> None:
    """Show how a run stands, and each device."""
    _print([json.encode(fleet.status(run)).decode()] if as_json else display.details(fleet.status(run)))


@app.command()
@FLEET
@option("-o", "--output", type=PATH, default="model.onnx", show_default=True, help="The file to write.")
@RUN
def export(fleet: api.Fleet, output: Path, run: int | None) -> None:
    """Write a run's model as one ONNX file."""
    print(f"wrote {output} ({display.size(fleet.export(output, run).stat().st_size)})")


@app.command()
@argument("model", type=PATH)
@argument("input", type=PATH)
def predict(model: Path, input: Path) -> None:
    """Run an exported model on a file or folder.

    Prints a line of JSON for each window or sample.
    """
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
