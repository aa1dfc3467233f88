"""The settings that each method is tried with: the user's grid, filled up to an equal budget from built-in ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain, islice, product
from math import prod
from typing import Any

from msgspec import json, to_builtins

from fedge_coordinator.comparison.records import BASELINES, Design, Settings, describe
from fedge_core.errors import FedgeError, JobError, nearest
from fedge_core.job import Job
from fedge_core.job_file import changed
from fedge_learning.choice import grid_of, methods_of, settled, with_own

BUDGET, MAX_BUDGET = 3, 1000
LR = "training.lr"
# Powers of ten that the job's own rate is multiplied by: wide steps first, and then the gaps between them.
LR_POWERS = 0, -0.5, 0.5, -1, 1, -0.25, 0.25, -0.75, 0.75, -1.5, -1.25, -2, 1.25, -1.75, 1.5
# What says which trial it is, and what it is scored on.
FIXED = (
    "name",
    "seed",
    "evaluation",
    "simulation",
    "training.only",
    "data.task",
    "data.classes",
    "data.label",
    "data.normal",
)
METHOD = "training.method"

Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Point:
    job: Job
    settings: Settings  # the values that it runs with, of the keys that are tuned


def points_of(job: Job, design: Design) -> dict[str, list[Point]]:
    """For each method and baseline, with the untuned settings first if they are among them."""
    arms = _arms(job, design)
    grids = _grids(design.grid, arms)
    for name in design.untuned:
        if name not in arms:
            raise FedgeError(f'--untuned: "{name}" is not being compared; {nearest(name, arms)}')
    given = {name: list(_distinct(arms[name], _product(grid))) for name, grid in grids.items()}
    for scoped in design.grid:
        scope, _, key = scoped.rpartition(":")
        if not any(key in given[name][0].settings for name in ([scope] if scope else arms)):
            raise FedgeError(f"--grid {scoped}: that is not a setting of {scope or 'any method that is compared'}")
    largest = max(map(len, given.values()))
    budget = design.budget or (largest if largest > 1 else BUDGET)

    points = {}
    for name, arm in arms.items():
        if name in design.untuned:
            points[name] = [Point(arm, {})]
        elif len(given[name]) >= budget:
            drawn = sorted(given[name], key=lambda point: sha256(json.encode(point.settings)).digest())[:budget]
            points[name] = [point for point in given[name] if point in drawn]
        else:
            built_in = {key: values for key, values in _built_in(arm).items() if key not in grids[name]}
            wanted = (own | extra for extra in _nearest_first(built_in) for own in _product(grids[name]))
            points[name] = list(islice(_distinct(arm, wanted), budget))
    return points


def _arms(job: Job, design: Design) -> dict[str, Job]:
    methods = design.methods
    if not methods or isinstance(methods, str):
        raise FedgeError("--methods needs a list of one or more methods")
    if not isinstance(methods, Mapping):
        # The usual reference takes steps, which a detector of anomalies does not.
        methods = {name: {METHOD: name} for name in methods if not (job.data.watches and name == "fedavg")}
    if not methods:
        raise FedgeError('data.task = "anomaly" has only one method; compare its settings with --grid')
    job, arms = with_own(job, [str(settings.get(METHOD, "")) for settings in methods.values()]), dict[str, Job]()
    for name, settings in methods.items():
        if name in BASELINES:
            raise FedgeError(f'"{name}" is a baseline, which --baselines names')
        _refuse_fixed(settings.keys() - {METHOD})
        settled(arms.setdefault(name, changed(job, settings)))
    return arms | {name: job for name in BASELINES if name in design.baselines}


def _grids(grid: Grid, arms: Mapping[str, Job]) -> dict[str, dict[str, Sequence[Any]]]:
    """A key for one method, written "METHOD:KEY", takes the place of the same key for all."""
    grids: dict[str, dict[str, Sequence[Any]]] = {name: {} for name in arms}
    for scoped, values in sorted(grid.items(), key=lambda item: ":" in item[0]):
        scope, _, key = scoped.rpartition(":")
        _refuse_fixed([key])
        if scope and scope not in arms:
            raise FedgeError(f'--grid {scoped}: "{scope}" is not being compared; {nearest(scope, arms)}')
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise FedgeError(f"--grid {scoped} needs a list of one or more values")
        for name in [scope] if scope else arms:
            grids[name][key] = values
    for name, own in grids.items():
        if (size := prod(map(len, own.values()))) > MAX_BUDGET:
            raise FedgeError(f"the grid for {name} has {size:,} points, and the limit is {MAX_BUDGET:,}")
    return grids


def _refuse_fixed(keys: Iterable[str]) -> None:
    for key in keys:
        if any(f"{key}.".startswith(f"{fixed}.") or fixed.startswith(f"{key}.") for fixed in (*FIXED, METHOD)):
            raise FedgeError(f"{key} cannot be tuned, as it says what is compared; give it one value with --set")


def _built_in(job: Job) -> dict[str, list[Any]]:
    """Each key's values, from the job's own outwards."""
    table, axes = to_builtins(settled(job)), dict[str, list[Any]]()
    if all(method.steps for method, _ in methods_of(job)):
        lr = _value(table, LR)
        axes[LR] = [float(f"{lr * 10**power:.2g}") if power else lr for power in LR_POWERS]
    for key, values in grid_of(job).items():
        own = _value(table, key)
        middle = values.index(own) if own in values else (len(values) - 1) / 2
        others = sorted((value for value in values if value != own), key=lambda v: abs(values.index(v) - middle))
        axes[key] = [own, *others]
    return axes


def _nearest_first(axes: Grid) -> Iterator[Settings]:
    """In an order that a larger budget only adds to, and in which the keys take turns."""

    def spending(keys: Sequence[str], steps: int) -> Iterator[Settings]:
        if not keys:
            yield from [{}] * (steps == 0)
            return
        for step in reversed(range(min(steps + 1, len(axes[keys[0]])))):
            yield from ({keys[0]: axes[keys[0]][step]} | rest for rest in spending(keys[1:], steps - step))

    return chain.from_iterable(spending(list(axes), steps) for steps in range(1 + sum(map(len, axes.values()))))


def _product(grid: Grid) -> Iterator[Settings]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _distinct(job: Job, wanted: Iterable[Settings]) -> Iterator[Point]:
    """Settings that a method has no use for make no new point."""
    seen = set()
    for settings in wanted:
        try:
            whole = settled(point := changed(job, settings))
        except JobError as problem:
            raise JobError(f"in the grid, at {describe(settings)}: {problem}") from None
        if (identity := json.encode(whole, order="deterministic")) not in seen:
            seen.add(identity)
            table = to_builtins(whole)
            yield Point(point, {key: value for key in settings if (value := _value(table, key)) is not None})


def _value(table: Any, key: str) -> Any:
    for part in key.split("."):
        table = table.get(part) if isinstance(table, dict) else None
    return table
