"""What a comparison is asked for, and what it finds."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field, json

from fedge_coordinator.records import Confusion
from fedge_core import tasks
from fedge_core.job import Job

ALONE, POOLED = BASELINES = "alone", "pooled"

Settings = dict[str, Any]  # by job key


@dataclass(frozen=True)
class Design:
    """As the options of `fedge compare`."""

    methods: Sequence[str] | Mapping[str, Settings]
    folds: str | int | Mapping[str, Sequence[str]] | None
    only: Collection[str]
    seeds: int
    grid: Mapping[str, Sequence[Any]]
    budget: int | None
    tuning_seeds: int
    untuned: Collection[str]
    baselines: Collection[str]
    alone: int
    metric: str


class Trial(Struct, frozen=True):
    """One run to make."""

    job: Job
    pooled: bool  # its training devices' data is all on one
    key: str  # the same for trials that would give the same result
    work: float  # about in proportion to its time


class Scored(Struct, frozen=True):
    """On one held-out domain."""

    metrics: dict[str, float]
    samples: int
    confusion: Confusion


class Result(Struct, frozen=True, kw_only=True):
    state: Literal["done", "diverged", "failed"]
    reason: str = ""
    trained: bool = False  # all its rounds were made
    validation: dict[str, float] = field(default_factory=dict)  # of the final model, on the training devices
    holdout: dict[str, float] = field(default_factory=dict)  # over all held-out samples
    domains: dict[str, Scored] = field(default_factory=dict)  # where the final model has none, the untrained model's
    parameters: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0  # on the fleet, real or simulated
    wall_seconds: float = 0.0
    model_sha256: str = ""
    notes: tuple[str, ...] = ()
    imports: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file that the user's model imported


class Row(Struct, frozen=True):
    """A trial in its place in a comparison."""

    method: str
    fold: str
    device: str  # that trained alone
    seed: int
    settings: Settings
    chosen: bool  # its settings are those that validation chose, so it counts in the standings
    result: Result


class Difference(Struct, frozen=True):
    """From the reference method, on the same domains and seeds."""

    mean: float
    margin: float | None  # half the width of its 95% interval
    wins: int  # domains on which it is better
    domains: int
    error_ratio: float | None


class Standing(Struct, frozen=True, kw_only=True):
    """A method's chosen trials, summed up. Scores are in the comparison's metric."""

    domains: dict[str, float]  # each the mean over seeds
    mean: float  # over domains
    spread: float | None  # their standard deviation
    seed_spread: float | None  # that of each seed's mean
    weighted: float  # the mean with each domain weighted by its samples
    worst: float
    worst_domain: str
    metrics: dict[str, float]  # the mean of each
    confusion: Confusion
    difference: Difference | None
    trials: int
    failed: int  # of those
    bytes: float  # this and the next two are means over those that did not fail
    seconds: float
    wall_seconds: float


class Comparison(Struct, frozen=True, kw_only=True):
    job: str
    simulated: bool
    metric: str
    classes: tuple[str, ...]
    folds: dict[str, tuple[str, ...]]
    seeds: tuple[int, ...]
    reference: str
    standings: dict[str, Standing]  # by method, and then by baseline
    rows: list[Row]
    notes: tuple[str, ...]


class Progress(Struct, frozen=True):
    done: int
    total: int
    seconds_left: float | None
    row: Row | None  # that has just been finished


Follower = Callable[[Progress], None]


def error(metric: str, score: float) -> float:
    """Less is better, and none is perfect."""
    return tasks.metric(metric).error(score)


def describe(settings: Settings) -> str:
    return " ".join(f"{key}={json.encode(value).decode()}" for key, value in settings.items())
