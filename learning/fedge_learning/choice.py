"""From `training.method`, such as "default+fedprox", to methods that go together, each with its settings."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from msgspec.structs import asdict, replace

from fedge_core.errors import BadSetting, JobError, nearest
from fedge_core.job import Job
from fedge_core.job.own_method import OwnMethod, entries
from fedge_core.job_file import parse_section
from fedge_learning.method import Method
from fedge_learning.methods import METHODS
from fedge_learning.own_method import loaded
from fedge_learning.private_recipe import model_for
from fedge_learning.recipe import ANY_LOSS, Recipe, recipe_for

DEFAULT = "default"
TEXTBOOK = {"lr": 0.1, "momentum": 0.0, "server_lr": 1.0, "server_momentum": 0.0, "lr_decay": "none"}
ADAMW = {"lr": 0.002, "momentum": 0.9}


def settled(job: Job) -> Job:
    """The job with its methods and their values spelt out. A run stores this, so new defaults never change it."""
    job = with_own(replace(job, model=model_for(job)))
    methods, recipe = _chosen(job)
    for name in job.methods:
        _settings(_named(name, "methods", job), job)
    defaults, fixed = TEXTBOOK | dict(recipe.defaults), dict[str, Any]()
    for method in methods:
        defaults |= {} if method.name in recipe.methods else method.defaults
        fixed |= method.fixed
    defaults |= ADAMW | dict(recipe.adamw) if job.training.optimizer == "adamw" else {}
    missing = {key: value for key, value in defaults.items() if getattr(job.training, key) is None}
    training = replace(job.training, **(missing | fixed), method="+".join(method.name for method in methods))
    settings = {method.name: asdict(_settings(method, job)) for method in methods}
    own = tuple(own for own in job.own_methods if own.name in settings)
    data = replace(job.data, unlabelled=any(method.unlabelled for method in methods))
    if job.data.unlabelled and not data.unlabelled:
        able = " or ".join(f'"{method.name}"' for method in METHODS.values() if method.unlabelled)
        raise JobError(f'data.unlabelled: "{training.method}" learns only from labels; add {able} to training.method')
    try:
        job = replace(job, data=data, training=training, methods=settings, own_methods=own)
    except BadSetting as error:
        raise JobError(f'training.method "{training.method}" does not suit this job: {error}') from None
    for method in methods:
        if method.obstacle and (reason := method.obstacle(job)):
            raise JobError(f'training.method "{method.name}" {reason}')
        if job.model.task and method.name in METHODS and method.name not in ANY_LOSS:
            raise JobError(f'training.method "{method.name}" relies on the built-in loss, which model.task changes')
        if job.aggregation.robust and not method.steps:
            raise JobError(f'training.method "{method.name}" sends sums, on which aggregation.rule cannot vote')
    return job


def with_own(job: Job, others: Iterable[str] = ()) -> Job:
    """The job, holding the files that it names, and those that `others` name as further values of training.method."""
    held = {own.name: own for own in job.own_methods}
    for entry in (entry for text in (job.training.method or "", *others) for entry in entries(text)):
        if (own := OwnMethod.named(entry, tuple(held.values()))) and not own.name:
            name = loaded(own).name
            if name in (*METHODS, DEFAULT) or name in held:
                other = f"also in {held[name].file}" if name in held else "built in"
                raise JobError(f'training.method: {own.file} defines "{name}", which is {other}; rename it')
            held[name] = replace(own, name=name)
    return replace(job, own_methods=tuple(held.values()))


def methods_of(job: Job) -> list[tuple[Method[Any], Any]]:
    """In the order in which they apply."""
    return [(method, _settings(method, job)) for method in _chosen(job)[0]]


def grid_of(job: Job) -> dict[str, Sequence[Any]]:
    """Job keys that the named methods would have tuned, and values to try. The default recipe's need no tuning."""
    methods, recipe = _chosen(job)
    return {key: values for m in methods if m.name not in recipe.methods for key, values in m.grid.items()}


def _chosen(job: Job) -> tuple[list[Method[Any]], Recipe]:
    """The methods, and what the default recipe has in them. A method that is named takes over the recipe's role."""
    job, names = with_own(job), dict.fromkeys(entries(job.training.method or DEFAULT))
    methods = [*{m.name: m for m in (_named(n, "training.method", job) for n in names if n != DEFAULT)}.values()]
    for first, second in combinations(methods, 2):
        if reason := _clash(first, second):
            raise JobError(f'training.method: "{first.name}" cannot go with "{second.name}": {reason}')
    recipe = recipe_for(job) if DEFAULT in names else Recipe()
    added = [METHODS[name] for name in recipe.methods if name not in names]
    added = [own for own in added if not any(_clash(own, method) for method in methods)]
    table = {name: place for place, name in enumerate(METHODS)}
    methods = sorted(methods + added, key=lambda method: (method.order, table.get(method.name, len(table))))
    return methods or [METHODS["fedavg"]], Recipe(tuple(method.name for method in added), recipe.defaults, recipe.adamw)


def _named(name: str, key: str, job: Job) -> Method[Any]:
    if own := OwnMethod.named(name, job.own_methods):
        return loaded(replace(own, name=""))
    if name not in METHODS:
        known = [*METHODS, *(own.name for own in job.own_methods)]
        raise JobError(f'{key}: there is no method "{name}"; {nearest(name, known)}')
    return METHODS[name]


def _clash(first: Method[Any], second: Method[Any]) -> str:
    if first.beside_any or second.beside_any:
        return ""
    if alone := [method.name for method in (first, second) if not method.steps]:
        return f"{alone[0]} takes no training steps, so there is nothing for another method to change"
    if {first.unlabelled, second.unlabelled} == {True, False}:
        return "one takes unlabelled samples, and the other needs a label for each"
    return next((f"each would be {role}" for role in first.roles if role in second.roles), "")


def _settings(method: Method[Any], job: Job) -> Any:
    settings = parse_section(job.methods.get(method.name, {}), method.settings, f"methods.{method.name}.")
    return method.settle(job, settings) if method.settle else settings
