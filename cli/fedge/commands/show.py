"""The commands that show a fleet, with or without its coordinator."""

from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from click import option

from fedge import display
from fedge.api import Fleet
from fedge.commands import FLEET, LOG_FORMAT, PATH, RUN, app
from fedge.showing import require_something
from fedge_coordinator.dashboard.access import PLACE, PLACE_VARIABLE

DASHBOARD = option(
    "--dashboard",
    metavar="[HOST:]PORT",
    envvar=PLACE_VARIABLE,
    show_envvar=True,
    help="Serve a live page and /metrics. A port alone is on loopback; anywhere else it asks for a token.",
)


def shown(fleet: Fleet, place: str | None) -> AbstractContextManager[object]:
    return fleet.dashboard(place) if place else nullcontext()


@app.command()
@FLEET
@option("--listen", metavar="[HOST:]PORT", default=PLACE, show_default=True, help="Off loopback it asks for a token.")
@LOG_FORMAT
def dashboard(fleet: Fleet, listen: str) -> None:
    """Serve a fleet's live page and /metrics, whether or not its coordinator runs."""
    require_something(fleet.dir)
    with suppress(KeyboardInterrupt), fleet.dashboard(listen) as served:
        served.wait()


@app.command()
@FLEET
@option("-o", "--output", type=PATH, required=True, metavar="FILE", help="The file to write, such as report.html.")
@RUN
@option("--comparison", is_flag=True, help="Of the last `fedge compare`, which is the default if DIR has no run.")
def report(fleet: Fleet, output: Path, run: int | None, comparison: bool) -> None:
    """Write a run or a comparison as one HTML file."""
    fleet.report(output, run, comparison=comparison)
    print(f"wrote {output} ({display.size(output.stat().st_size)})")


@app.command()
@FLEET
@option("-o", "--output", type=PATH, metavar="FILE", help="Such as history.csv [default: standard output].")
@RUN
def history(fleet: Fleet, output: Path | None, run: int | None) -> None:
    """Print a run's rounds and scores as CSV."""
    text = fleet.history_csv(output, run)
    print(f"wrote {output}\n" if output else text, end="")
