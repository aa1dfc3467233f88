"""From descriptions of devices' data to a commented job: the rules of `fedge init`. docs/init.md lists them.

Nothing here reads a file or imports torch. The descriptions may be whole, or only what may leave a board.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedge_core.description import FEWEST, Description
from fedge_core.errors import DataError, JobError, listed, printable, resembling
from fedge_core.job import Data, Job
from fedge_core.job_file import parse_job
from fedge_core.names import fold
from fedge_core.tasks import TASKS, TaskName
from fedge_learning.advice import annotated, anomalies, columns, holdout, recipe, samples, target
from fedge_learning.advice.pool import Pool, commonest
from fedge_learning.advice.sheet import Sheet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMATS = {"text": "text files", "wav": "WAV files", "images": "images", "arrays": "NPZ files"}
TOPICS = "kind", "channels", "text", "missing", "left out", "label", "task", "classes", "held out", "training"


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the user has said. Whatever is None is worked out from the data."""

    label: str | None = None  # a column's name, or its position from 1
    folders: bool = False  # a file's class is the name of its folder
    task: TaskName | None = None
    normal: Sequence[str] = ()  # the labels that mean normal running
    kind: Literal["timeseries", "table"] | None = None
    holdout: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.label and self.folders:
            raise JobError("--label names a column, so it cannot go with --folders")
        if self.normal and self.task not in (None, "anomaly"):
            raise JobError(f"--normal is for anomalies, so it cannot go with --task {self.task}")
        for key, choices in ("task", tuple(TASKS)), ("kind", ("timeseries", "table")):
            if getattr(self, key) not in (None, *choices):
                raise JobError(f"--{key} is {' or '.join(choices)}")


@dataclass(frozen=True)
class Advice:
    job: Job
    text: str  # of the job file
    found: dict[str, str]  # by topic
    devices: dict[str, Description]
    problems: tuple[str, ...]


def advise(
    name: str,
    devices: Mapping[str, Description],
    wishes: Wishes,
    domains: Mapping[str, str] | None = None,
    problems: Sequence[str] = (),
    lone: bool = False,
) -> Advice:
    """Raises `DataError` if no job can be made.

    A device that is not in `domains` is its own. `lone` says that the data is one device's, with no folder around it.
    """
    sheet = Sheet()
    sheet.problems += problems
    if placed := annotated.task_of(devices, wishes.task, wishes.folders or bool(wishes.normal)):
        devices = {device: annotated.labelled(found, placed) for device, found in devices.items()}
    everyone = _usable(sheet, devices)
    domain_of = {device: (domains or {}).get(device, device) for device in devices}
    first = annotated.target(everyone) if placed else _target(everyone, wishes)
    unlabelled = bool(first.column and first.column.missing > 0.5)
    for device in everyone.devices:
        if not first.is_on(device):
            sheet.flag(
                device, f"has fewer than {FEWEST} labelled samples, so it cannot take part in a job that needs labels"
            )
            unlabelled = True
    if not (labelled := {device: found for device, found in everyone.devices.items() if first.is_on(device)}):
        raise DataError(f"no device has {FEWEST} labelled samples, which is the fewest that one can train on")
    everyone = Pool(labelled)
    held = holdout.choose(everyone, first, domain_of, wishes.holdout)

    # Held-out data has no part in the choices from here on.
    pool = Pool({device: found for device, found in everyone.devices.items() if domain_of[device] not in held})
    sheet.remark("", "Written by fedge init. docs/job.md explains each key.")
    sheet.set("", "name", printable(name)[:100] or "job")
    if placed:
        annotated.write(sheet, pool, placed)
    else:
        goal = target.among(pool, first, wishes.task)
        layout = samples.write(sheet, pool, goal, wishes.kind)
        if goal.watched:
            anomalies.write(sheet, pool, goal, layout, wishes.normal, asked=bool(wishes.task))
        else:
            target.write(sheet, pool, goal)
            if unlabelled and goal.counts and layout.kind in ("timeseries", "images"):
                sheet.offer("data", "unlabelled", True, "Samples and devices with no labels can train too:")
            recipe.write(sheet, pool, goal, layout)
    if held:
        why = "These never train, and show how the model does on sites that it has not seen."
        sheet.set("evaluation", "holdout", held, why)
        sheet.found["held out"] = listed(held, 12)
    else:
        sheet.offer("evaluation", "holdout", ["site"], "Domains named here never train, and only score the model:")

    if lone:
        why = "Lets fedge simulate take one device's data. A real fleet ignores it."
        sheet.set("simulation", "partition", "domain", why)

    text = sheet.text()
    try:
        job = parse_job(tomllib.loads(text))
    except JobError as error:
        raise DataError(f"no job fits this data: {error}") from None
    for device, found in everyone.devices.items() if pool.format == "text" else ():
        _flag_lacking(sheet, job.data, device, found)
    topics = {topic: printable(sheet.found[topic]) for topic in TOPICS if topic in sheet.found}
    return Advice(job, text, topics, dict(devices), tuple(map(printable, sheet.all_problems())))


def _flag_lacking(sheet: Sheet, data: Data, device: str, found: Description) -> None:
    own = {fold(column.name) for column in found.columns}
    spare = [data.label] * data.watches  # without labels, all is taken for normal
    lacking = [column for column in data.used_columns if fold(column) not in own and column not in spare]
    for column in lacking:
        if like := resembling(fold(column), own):
            sheet.flag(device, f"has {like} where others have {column}; rename it, if they are the same")
            lacking = [*filter(column.__ne__, lacking)]
    if needed := [column for column in lacking if column not in data.optional]:
        unless = " unless data.optional lists that" * (set(needed) <= set(data.features))
        sheet.flag(device, f"has no column {listed(needed)}, so it cannot take part{unless}")
    elif lacking:
        sheet.flag(device, f"has no column {listed(lacking)}, and takes part without")


def values_needed(devices: Mapping[str, Description], wishes: Wishes) -> tuple[str, ...]:
    """The only columns whose values need leave the boards, found from descriptions that have none."""
    if annotated.task_of(devices, wishes.task, wishes.folders or bool(wishes.normal)):
        return ()
    pool = _usable(Sheet(), devices)
    label = _target(pool, wishes).column
    return tuple(column.name for column in (label, *columns.categorical(pool, label)) if column)


def holds_classes(subfolders: Mapping[str, Description], wishes: Wishes) -> bool:
    """Whether a folder with these subfolders is one device's, with a subfolder for each class, and not a fleet's."""
    pool = Pool(subfolders)
    if wishes.label or len(subfolders) < 2 or len(pool.folders) > 1:
        return False
    named = {*anomalies.NORMAL_NAMES, *map(fold, wishes.normal)}.intersection(map(fold, subfolders))
    if (wishes.task == "anomaly" or wishes.normal) and not wishes.folders:
        return bool(named)
    if wishes.folders or pool.format in ("wav", "images"):
        return True
    try:
        target.find(pool, None, False, None)
    except target.NoLabel:
        used, _ = columns.sift(pool, None)
        recordings = all(column.kind == "number" for column in used) and columns.is_signal(pool, used, None)
        numbered = len({re.sub(r"[\d\W_]", "", name) for name in subfolders}) == 1  # pump1, pump2
        return not numbered and (recordings or pool.format == "arrays")
    return False


def _target(pool: Pool, wishes: Wishes) -> target.Target:
    """Data that has no labels is taken for normal running, unless it was meant to have some."""
    if wishes.task == "anomaly" or wishes.normal:
        return anomalies.find(pool, wishes.label, wishes.folders, wishes.normal)
    try:
        return target.find(pool, wishes.label, wishes.folders, wishes.task)
    except target.NoLabel:
        if wishes.task or wishes.folders:
            raise
        return anomalies.UNLABELLED


def _usable(sheet: Sheet, devices: Mapping[str, Description]) -> Pool:
    for device, found in devices.items():
        for problem in found.problems:
            sheet.flag(device, problem)
        if found.rows < FEWEST:
            sheet.flag(device, f"has fewer than {FEWEST} samples, so it cannot take part")
    if not (large := {device: found for device, found in devices.items() if found.rows >= FEWEST}):
        raise DataError(f"no device has {FEWEST} samples, which is the fewest that one can train on")
    common = commonest((_form(found), 1) for found in large.values())
    for device, found in large.items():
        if _form(found) != common:
            sheet.flag(device, f"has {_form(found)}, where the others have {common}")
    return Pool({device: found for device, found in large.items() if _form(found) == common})


def _form(found: Description) -> str:
    return FORMATS[found.format] + (f" with {'a' if found.header else 'no'} header" if found.format == "text" else "")
