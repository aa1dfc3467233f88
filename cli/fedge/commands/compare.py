"""The command that compares methods on domains that they never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from click import Context, IntRange, Parameter, argument, option
from msgspec import json

from fedge import standings
from fedge.api import Fleet
from fedge.commands import FLEET, JSON, PATH, SET, app, print_lines
from fedge_core.errors import FedgeError
from fedge_core.job_file import load_job, value_of


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _names(_: Context, __: Parameter, given: Sequence[str]) -> list[str]:
    return [name for text in given for name in _split(text)]


def _pairs(_: Context, parameter: Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        name, _equals, values = (part.strip() for part in text.partition("="))
        if not name or not values:
            raise FedgeError(f'{parameter.opts[0]} takes {parameter.metavar}, not "{text}"')
        if pairs.setdefault(name, values) != values:
            raise FedgeError(f"{parameter.opts[0]} {name} is given twice; list all its values in one")
    return pairs


def _values(written: str) -> list[Any]:
    values = value_of(f"[{written}]")
    return values if isinstance(values, list) else [value_of(word) for word in _split(written)]


NAMES: dict[str, Any] = {"multiple": True, "callback": _names, "metavar": "A,B"}
PAIRS: dict[str, Any] = {"multiple": True, "callback": _pairs}
COUNT: dict[str, Any] = {"type": int, "metavar": "N", "show_default": True}


@app.command()
@argument("job", type=PATH)
@option("--data", type=PATH, help="A folder with a subfolder for each device. Without it, trials run on DIR's fleet.")
@FLEET
@option("--methods", **NAMES, default=["default,fedavg"], show_default=True, help="Each as in training.method.")
@SET
@option(
    "--folds",
    metavar="each|holdout|K",
    help="Leave out each domain, the job's holdout, or K groups [default: each of up to 10 domains, or else 5].",
)
@option("--group", "groups", **PAIRS, metavar="NAME=DOMAIN,DOMAIN", help="A fold of your own; * and ? match.")
@option("--only", **NAMES, help="Run only these folds.")
@option("--seeds", **COUNT, default=3, help="How many, from the job's own on.")
@option("--grid", **PAIRS, metavar="[METHOD:]KEY=VALUE,VALUE", help="Values of a job's key to choose among.")
@option("--budget", **COUNT, help="Settings that each method is tried with [default: the largest grid's, or 3].")
@option("--tuning-seeds", **COUNT, default=1, help="On how many of the seeds all settings are tried.")
@option("--untuned", **NAMES, help="Methods that run only with their own settings.")
@option("--baselines", **NAMES, default=["alone,pooled"], show_default=True, help='Or "none".')
@option("--alone", **COUNT, default=10, help="The most devices that are trained alone.")
@option("--metric", metavar="NAME", help="To choose and rank by, if not the task's first: macro_f1, rmse, dice, ...")
@option("--again", is_flag=True, help="Run the trials again that are already done.")
@option("--processes", type=IntRange(1, 1024), metavar="N", help="Trials at once, if not one for each core.")
@JSON
def compare(
    job: Path,
    fleet: Fleet,
    overrides: Sequence[str],
    folds: str | None,
    groups: dict[str, str],
    grid: dict[str, str],
    baselines: list[str],
    as_json: bool,
    **options: Any,
) -> None:
    """Score methods on domains that they never saw.

    Each domain is left out in turn. The same command resumes a comparison that was interrupted.
    """
    from fedge.progress import following

    if folds and groups:
        raise FedgeError("--group names the folds, so it cannot go with --folds")
    named = {name: _split(domains) for name, domains in groups.items()}
    with following() as follower:
        found = fleet.compare(
            load_job(job, overrides),
            folds=named or (int(folds) if folds and folds.isdecimal() else folds),
            grid={key: _values(written) for key, written in grid.items()},
            baselines=[] if baselines == ["none"] else baselines,
            follower=follower,
            **options,
        )
    print_lines([json.encode(found).decode()] if as_json else standings.report(found, fleet.dir))
    if not any(row.result.state == "done" for row in found.rows):
        raise FedgeError(f"no trial succeeded; {found.rows[0].result.reason}")
