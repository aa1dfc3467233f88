"""The commands on a fleet's folder."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from click import argument, option
from msgspec import json

from fedge import display
from fedge.api import Fleet
from fedge.commands import AGAIN, BROKER, EXPIRES, FLEET, JSON, LOG_FORMAT, PATH, RUN, SET, app, conclude, print_lines
from fedge.commands.show import DASHBOARD, shown
from fedge_coordinator.roster import read_roster
from fedge_coordinator.sheets import as_csv
from fedge_core.errors import FedgeError
from fedge_core.job_file import load_job


@app.command()
@argument("job", type=PATH, required=False)
@FLEET
@BROKER
@option("--listen", metavar="HOST:PORT", help="Where the embedded broker listens [default: 127.0.0.1:1883].")
@option("--once", is_flag=True, help="Exit when the job or a cycle ends, with status 0 only if it succeeded.")
@SET
@AGAIN
@DASHBOARD
@LOG_FORMAT
def coordinator(
    job: Path | None, fleet: Fleet, overrides: Sequence[str], dashboard: str | None, **options: Any
) -> None:
    """Run the fleet's coordinator.

    It starts or resumes JOB, and any job that is submitted. Without --broker it uses the fleet's Mosquitto, if
    `fedge mosquitto` has configured one, and otherwise starts an embedded broker.
    """
    from fedge.progress import watching

    if not job and (overrides or options["again"]):
        raise FedgeError("--set and --again need a job")
    loaded = load_job(job, overrides) if job else None
    with suppress(*() if options["once"] else (KeyboardInterrupt,)):
        with shown(fleet, dashboard), watching() as watcher:
            status = fleet.coordinate(loaded, watcher=watcher, **options)
        conclude(status)


@app.command()
@argument("name", required=False)
@FLEET
@option("--domain", help="The device's site, plant or person [default: its own name].")
@option("--from", "roster", type=PATH, metavar="FILE", help='A CSV file with a column "name", and perhaps "domain".')
@option("-o", "--output", type=PATH, help="With --from: a new file for the tokens [default: standard output].")
@option("--renew", is_flag=True, help="With --from: new tokens too for devices that have not joined, or are revoked.")
@BROKER
@EXPIRES
def enroll(
    name: str | None,
    fleet: Fleet,
    domain: str | None,
    roster: Path | None,
    output: Path | None,
    renew: bool,
    broker: str | None,
    expires: str,
) -> None:
    """Print a one-time token with which a device joins.

    With --from, enrol each new device in a list, and print their names and tokens as CSV.
    """
    if name is not None and not (roster or output or renew):
        print(fleet.enroll(name, domain, broker, expires=expires))
        return
    if name is not None or not roster:
        raise FedgeError("give either a device's name or --from FILE; -o and --renew go with --from")
    listed, logins = read_roster(roster)
    domains = {name: own or domain for name, own in listed.items()}
    with _new_file(output) if output else nullcontext(sys.stdout) as file:
        tokens = fleet.enroll_many(domains, broker, renew=renew, logins=logins, expires=expires)
        file.write(as_csv([("name", "token"), *tokens.items()]))
    if output:
        print(f"wrote {len(tokens):,} tokens to {output}")


@contextmanager
def _new_file(path: Path) -> Iterator[TextIO]:
    """Made before the tokens are, which cannot be shown twice. Its byte-order mark tells Excel that it is UTF-8."""
    path.touch(0o600, exist_ok=False)
    try:
        with path.open("w", encoding="utf-8-sig") as file:
            yield file
    except BaseException:
        path.unlink()
        raise


@app.command()
@argument("name")
@FLEET
def revoke(name: str, fleet: Fleet) -> None:
    """Shut a device out of the fleet."""
    fleet.revoke(name)
    print(f"{name} is revoked")


@app.command()
@argument("job", type=PATH)
@FLEET
@SET
@AGAIN
@option("--wait", is_flag=True, help="Follow the run to its end, and exit with status 0 only if it succeeded.")
def submit(job: Path, fleet: Fleet, overrides: Sequence[str], again: bool, wait: bool) -> None:
    """Queue a job for the fleet's coordinator."""
    run = fleet.submit(load_job(job, overrides), again=again)
    if not wait:
        print_lines(display.summary(fleet.status(run, most=0))[:1])
        return
    from fedge.progress import watching

    with watching() as watcher:
        status = fleet.wait(run, watcher)
    conclude(status)


@app.command()
@FLEET
@RUN
def stop(fleet: Fleet, run: int | None) -> None:
    """Stop the run that is going, or the standing job.

    Submitting its job again resumes it.
    """
    found = fleet.status(fleet.stop(run), most=0)
    ended = found.continual and found.continual.state == "stopped" and not found.stopped
    print(f'the standing job "{found.job}" is stopped' if ended else f"run {found.run} is stopped")


@app.command()
@FLEET
@JSON
def runs(fleet: Fleet, as_json: bool) -> None:
    """List the fleet's runs."""
    print_lines([json.encode(fleet.runs()).decode()] if as_json else display.runs(fleet.runs()))


@app.command()
@FLEET
@RUN
@JSON
def status(fleet: Fleet, run: int | None, as_json: bool) -> None:
    """Show how a run stands, and each device."""
    found = fleet.status(run, None if as_json else display.MOST_ROWS)
    print_lines([json.encode(found).decode()] if as_json else display.details(found))
