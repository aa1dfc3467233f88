"""The Python API of `fedge init`: from data to a job file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Literal

from fedge import display
from fedge.api import Fleet
from fedge_coordinator.asking import WAIT, descriptions
from fedge_coordinator.enrolment import real_fleet
from fedge_core.description import Description
from fedge_core.disk import require_place, write_atomically
from fedge_core.errors import DataError, FedgeError, listed, printable
from fedge_core.tasks import TaskName

if TYPE_CHECKING:
    from fedge_learning.advice import Advice, Wishes

MOST_DEVICES, MOST_PROBLEMS = 32, 20  # that a report lists


def init(
    data: Path | str | Fleet,
    output: Path | str | None = None,
    *,
    label: str | None = None,
    folders: bool = False,
    task: TaskName | None = None,
    normal: Sequence[str] = (),
    kind: Literal["timeseries", "table"] | None = None,
    holdout: Sequence[str] | None = None,
    force: bool = False,
    wait: float = WAIT,
) -> "Advice":
    """A job for a fleet's folder, one device's, a file, or what a running `Fleet`'s devices hold.

    It is written to `output`, if that is given.
    """
    from fedge_learning.advice import Wishes

    if output is not None:
        check_output(Path(output), force)
    holdout = [holdout] if isinstance(holdout, str) else holdout
    normal = [normal] if isinstance(normal, str) else normal
    wishes = Wishes(label=label, folders=folders, task=task, normal=normal, kind=kind, holdout=holdout)
    advice = _from_devices(data, wishes, wait) if isinstance(data, Fleet) else _advised(Path(data), wishes)
    if output is not None:
        save(advice, Path(output), force)
    return advice


def check_output(output: Path, force: bool) -> None:
    require_place(output)
    if (output.exists() or output.is_symlink()) and not force:
        raise FedgeError(f"{output} exists; name another file, or replace it with --force")


def save(advice: "Advice", output: Path, force: bool) -> None:
    check_output(output, force)
    write_atomically(output, advice.text.encode(), private=False)


def _from_devices(fleet: Fleet, wishes: "Wishes", wait: float) -> "Advice":
    from fedge_learning.advice import advise, values_needed

    with real_fleet(fleet.dir) as store:
        found, problems = descriptions(store, wait)
        if shown := values_needed(found, wishes):
            found, problems = descriptions(store, wait, shown)
        domains = {name: device.domain for name, device in store.devices().items()}
    return advise(fleet.dir.resolve().name, found, wishes, domains, problems)


def _advised(data: Path, wishes: "Wishes") -> "Advice":
    from fedge_agent.data.annotated_survey import annotations_of
    from fedge_agent.data.describe import describe
    from fedge_agent.data.formats import ALL
    from fedge_learning.advice import advise, holds_classes
    from fedge_sim.folders import subfolders

    if not data.exists():
        raise DataError(f"there is no file or folder {data}")
    name = re.sub(r"(\.\w+)?(\.gz)?$", "", data.name) if data.is_file() else data.resolve().name
    devices, faults = {}, {}
    for device, folder in (subfolders(data) if data.is_dir() else {}).items():
        try:
            devices[device] = describe(folder)
        except DataError as fault:
            faults[device] = fault
    annotated = any(found.annotations for found in devices.values()) and not wishes.folders
    # One device's images/ and masks/ are no devices.
    if not annotated and any(found.format == "images" for found in devices.values()) and annotations_of(data):
        devices = {}
    if devices and (annotated or not holds_classes(devices, wishes)):
        problems = [f"{device} cannot take part: {fault}" for device, fault in faults.items()]
        beside = sorted(path.name for path in data.iterdir() if path.is_file() and not path.name.startswith("."))
        if loose := [file for file in beside if any(format.takes(file) for format in ALL)]:
            problems.append(f"these files are in no device's folder, and are left out: {listed(loose)}")
        return advise(name, devices, wishes, problems=problems)
    return advise(name, {name: describe(data)}, wishes, lone=True)


def report(advice: "Advice") -> Iterator[str]:
    """What was found, as lines for a terminal."""
    devices, problems = advice.devices, advice.problems
    for topic, text in advice.found.items():
        yield f"{topic:<10}{text}"
    yield ""
    unit = {"images": "images", "arrays": "samples"}.get(advice.job.data.kind, "rows")
    rows = [(printable(name), found.files, _count(found)) for name, found in list(devices.items())[:MOST_DEVICES]]
    yield from display.table(("device", "files", unit), rows)
    if len(devices) > len(rows):
        sizes = sorted(found.rows for found in devices.values())
        yield f"all {len(devices)} have from {sizes[0]:,} to {sizes[-1]:,} {unit}; the median is {median(sizes):,.0f}"
    yield ""
    yield from (f"problem   {problem}" for problem in problems[:MOST_PROBLEMS])
    if len(problems) > MOST_PROBLEMS:
        yield f"problem   and {len(problems) - MOST_PROBLEMS} more"
    if not problems:
        yield "problems  none found"


def _count(found: Description) -> str:
    return f"{'about ' * found.estimated}{found.rows:,}"
