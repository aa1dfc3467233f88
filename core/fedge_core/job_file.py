"""Reads a job from TOML, with `--set` overrides, and says in the job's own terms what is wrong with a bad one."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import fields, replace

from fedge_core.errors import JobError, listed, nearest
from fedge_core.job import Job, Privacy, Section, guarantees, spatial
from fedge_core.job.model import HUB_NAME
from fedge_core.job.own_method import entries
from fedge_core.job.several import Architecture
from fedge_core.job.simulation import Traits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T", bound=Traits)
S = TypeVar("S", bound=Section)

RUN_PREFIX = "run:"
PLAIN_WORDS = {
    " | null": "",
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`int | str`": "text or a whole number",
    "`bool`": "true or false",
    "`array`": 'a list such as ["a", "b"]',
    "`object`": "a table",
}


def load_job(path: Path | str, overrides: Sequence[str] = ()) -> Job:
    """A file named in the job is found from the job's folder; one named in an override, from the current folder."""
    path = Path(path)
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise JobError(f"cannot read the job file {path}: {error.strerror}") from None
    except ValueError as error:
        raise JobError(f"{path} is not valid TOML in UTF-8: {error}") from None

    overridden = [_override(table, text) for text in overrides]
    try:
        job = parse_job({"name": path.stem} | table)
    except JobError as error:
        raise JobError(f"{path}: {error}") from None
    return _anchored(job, path.parent, overridden)


def changed(job: Job, settings: Mapping[str, Any]) -> Job:
    """With these values for keys such as "training.lr". A file that one names is found from the current folder."""
    table = to_builtins(job)
    for name, section in table.items():
        if isinstance(section, dict):
            table[name] = {key: value for key, value in section.items() if value is not None}
    if any(key.startswith("privacy.") for key in settings):
        # A job does not say which of its values were written down, so those that are the defaults count as left out.
        plain = Job(name=job.name, data=job.data)
        for key in {*guarantees.KEYS, *spatial.defaults(job.data.task, plain.privacy)}:
            section, _, last = key.partition(".")
            if attrgetter(key)(job) == _defaults(job.data.task, job.privacy).get(key, attrgetter(key)(plain)):
                table[section].pop(last, None)
    for key, value in settings.items():
        _put(table, key, value)
    return _anchored(parse_job(table), Path(), ())


def model_named(job: Job) -> str:
    """Of the several in the run that `model.weights` names, as in "run:3/small". Empty if it names none."""
    weights = job.model.weights or ""
    return weights.partition("/")[2] if weights.startswith(RUN_PREFIX) else ""


def value_of(written: str) -> Any:
    """As in TOML, and a bare word is a string."""
    try:
        return tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        return written


def _anchored(job: Job, home: Path, overridden: Sequence[str]) -> Job:
    def anchored(key: str, file: str) -> str:
        return str(((Path() if key in overridden else home) / Path(file).expanduser()).resolve())

    model = job.model
    if model.file:
        model = replace(model, name=anchored("model.name", model.file) + model.name.removeprefix(model.file))
    if model.weights and not model.weights.startswith(RUN_PREFIX):
        model = replace(model, weights=anchored("model.weights", model.weights))
    if model.backbone:
        folder = anchored("model.backbone", model.backbone)
        if Path(folder).exists() or not HUB_NAME.fullmatch(model.backbone):
            model = replace(model, backbone=folder)

    models = dict(job.models)
    for name, entry in models.items():
        if (entry.weights or "").startswith(RUN_PREFIX):
            raise JobError(f"models.{name}.weights names a file; with a run in model.weights, all models start from it")
        file, _, maker = (entry.name or "").rpartition(":")
        named = f"{anchored(f'models.{name}.name', file)}:{maker}" if file else entry.name
        weights = entry.weights and anchored(f"models.{name}.weights", entry.weights)
        models[name] = replace(entry, name=named, weights=weights)
    job = replace(job, models=models)

    if method := job.training.method:
        method = "+".join(entries(method, Path() if "training.method" in overridden else home))
        job = replace(job, training=replace(job.training, method=method))

    def placed(traits: T, key: str) -> T:
        def board(name: str) -> str:
            return anchored(key, name) if Path(name).suffix else name

        if isinstance(traits.board, dict):
            return replace(traits, board={board(name): share for name, share in traits.board.items()})
        return replace(traits, board=traits.board and board(traits.board))

    groups = tuple(placed(group, "simulation.groups") for group in job.simulation.groups)
    return replace(job, model=model, simulation=replace(placed(job.simulation, "simulation.board"), groups=groups))


def parse_job(table: Mapping[str, Any]) -> Job:
    """With the defaults that its task and its privacy call for, and refused if a choice goes against either."""
    filled = deepcopy(dict(table))
    tables = {name: section for name, section in filled.items() if isinstance(section, dict)}
    privacy = parse_section(tables.get("privacy", {}), Privacy, "privacy.")
    for key, value in _defaults(tables.get("data", {}).get("task"), privacy).items():
        section, _, last = key.partition(".")
        if value is not None and isinstance(filled.setdefault(section, {}), dict):
            filled[section].setdefault(last, value)
    job = parse_section(filled, Job, "")
    if job.teaching.share and not job.models:
        raise JobError("teaching.share goes with several architectures, as in [models.small]")
    spatial.require(job)
    guarantees.require(job)
    return job


def _defaults(task: object, privacy: Privacy) -> dict[str, Any]:
    return spatial.defaults(task, privacy) | guarantees.defaults(privacy)


def parse_section(table: Mapping[str, Any], section: type[S], prefix: str) -> S:
    """`prefix` is what comes before its keys in a job, such as "training."."""
    _check_keys(table, section, prefix)
    try:
        return convert(table, section)
    except ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        key = prefix + where.rstrip("`")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            raise JobError(f"{key.rstrip('.')}.{missing[1]} is missing".lstrip(".")) from None
        if not problem.startswith("Expected"):
            raise JobError(problem) from None
        for word, plain in PLAIN_WORDS.items():
            problem = problem.replace(word, plain)
        raise JobError(f"{key}: e{problem[1:]}") from None


def _override(table: dict[str, Any], text: str) -> str:
    key, equals, written = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise JobError(f'--set takes section.key=VALUE, not "{text}"')
    _put(table, key, value_of(written))
    return key


def _put(table: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise JobError(f'--set {key}: "{section}" is not a section')
    table[last] = value


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def _all_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for field in fields(section):
        yield prefix + field.name
        if _is_section(field.type):
            yield from _all_keys(field.type, f"{prefix}{field.name}.")


@cache
def _kinds(section: type[Section]) -> dict[str, Any]:
    """Working them out is slow, and methods' settings are parsed in every round."""
    return {field.name: field.type for field in fields(section)}


def _check_keys(table: Mapping[str, Any], section: type[Section], prefix: str) -> None:
    """Find the mistakes for which we can name the right spelling: unknown keys, and words outside a fixed choice."""
    kinds = _kinds(section)
    for key, value in table.items():
        if key not in kinds:
            elsewhere = [full for full in _all_keys(Job) if full.rpartition(".")[2] == key]
            hint = f'did you mean "{elsewhere[0]}"?' if elsewhere else nearest(key, kinds, prefix)
            hint = hint if kinds or elsewhere else "that table has none"
            raise JobError(f'unknown key "{prefix}{key}"; {hint}')
        if _is_section(kinds[key]) and isinstance(value, dict):
            _check_keys(value, kinds[key], f"{prefix}{key}.")
        if kinds[key] == dict[str, Architecture] and isinstance(value, dict):
            for name, entry in value.items():
                if not isinstance(entry, dict):
                    raise JobError(f"{key}.{name}: each model has a table, as in [{key}.small]; or is [model] meant?")
                parse_section(entry, Architecture, f"{key}.{name}.")
        for kind in (kinds[key], *get_args(kinds[key])):
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise JobError(f'{prefix}{key} cannot be "{value}"; choose from {listed(get_args(kind), 20)}')
