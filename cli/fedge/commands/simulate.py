"""The commands that run a virtual fleet."""

from collections.abc import Sequence
from pathlib import Path

from click import IntRange, argument, option

from fedge.api import Fleet
from fedge.commands import AGAIN, FLEET, LOG_FORMAT, PATH, SET, app, conclude
from fedge.commands.show import DASHBOARD, shown
from fedge_core.job_file import load_job


@app.command()
@argument("job", type=PATH)
@option("--data", type=PATH, required=True, help="A folder with a subfolder for each device, or data to partition.")
@FLEET
@SET
@AGAIN
@option("--processes", type=IntRange(1, 1024), metavar="N", help="How many to train in, if not one for each core.")
@option("--dask", metavar="ADDRESS", help="Train on the Dask cluster with this scheduler, such as tcp://host:8786.")
@DASHBOARD
@LOG_FORMAT
def simulate(
    job: Path,
    data: Path,
    fleet: Fleet,
    overrides: Sequence[str],
    again: bool,
    processes: int | None,
    dask: str | None,
    dashboard: str | None,
) -> None:
    """Run a job on a virtual fleet."""
    from fedge.progress import watching

    loaded = load_job(job, overrides)
    with shown(fleet, dashboard), watching() as watcher:
        status = fleet.simulate(loaded, data, again=again, watcher=watcher, processes=processes, dask=dask)
    conclude(status)
