"""The command that writes a first job."""

import shlex
from pathlib import Path
from typing import Any

from click import Choice, argument, option

from fedge import starting
from fedge.api import Fleet
from fedge.commands import PATH, WAITING, app, print_lines
from fedge_core.errors import FedgeError
from fedge_core.tasks import TASKS


@app.command()
@argument("data", type=PATH, required=False)
@option("--dir", "folder", type=PATH, metavar="DIR", help="In place of DATA: ask this running fleet's devices.")
@option("-o", "--output", type=PATH, default="job.toml", show_default=True, help="The job file to write.")
@option("--label", metavar="COLUMN", help="The column to predict: its name, or its position from 1.")
@option("--folders", is_flag=True, help="Each file's class is the name of its folder.")
@option("--task", type=Choice(list(TASKS)), help="If not as the label suggests.")
@option("--normal", multiple=True, metavar="LABEL", help="Find anomalies; this label means normal. Repeatable.")
@option("--kind", type=Choice(["timeseries", "table"]), help="Of text files, if not as their rows suggest.")
@option("--holdout", multiple=True, metavar="DOMAIN", help="Hold this out, in place of a fifth of them. Repeatable.")
@option("--force", is_flag=True, help="Replace the job file if it exists.")
@WAITING
def init(data: Path | None, folder: Path | None, output: Path, holdout: tuple[str, ...], **options: Any) -> None:
    """Look at data, and write a job for it.

    DATA is a folder with a subfolder for each device, one device's folder, or a file.
    """
    source = Fleet(folder) if folder else data
    if not source or (data and folder):
        raise FedgeError("give either DATA, or --dir with a running fleet's folder")
    advice = starting.init(source, output, holdout=holdout or None, **options)
    words = ["submit", output, "--dir", folder] if folder else ["simulate", output, "--data", data, "--dir", "trial"]
    command = shlex.join(["fedge", *map(str, words)])
    print_lines([*starting.report(advice), f"wrote     {output}; try it with: {command}"])
