"""The coordinator's state, as plain records. What the store holds is exactly these, and a run's tensors."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from fedge_core.job import Job
from fedge_core.plan import PlanName

State = Literal["waiting", "running", "done", "failed"]
PhaseKind = Literal["survey", "score", "train"]


class Device(Struct, frozen=True):
    name: str
    domain: str
    ticket: bytes  # the hash of its token's secret
    key: bytes | None = None  # its public key, once it has joined
    revoked: bool = False


class Member(Struct, omit_defaults=True):
    """A device's part in one run."""

    domain: str
    boot: int = 0
    away: bool = False  # it missed a deadline or fell silent, and is not chosen until it is heard again
    problem: str = ""  # why it cannot do this run's work; it is tried again when its agent restarts
    counted: int = 0  # the serial of its last update that counted
    updates: int = 0
    samples: int = 0
    notes: tuple[str, ...] = ()


class Phase(Struct):
    """One request to a set of devices, and the wait for their answers."""

    kind: PhaseKind
    round: int
    serial: int = 0
    cohort: dict[str, PlanName] = field(default_factory=dict)  # empty until the phase opens


class Score(Struct, frozen=True):
    round: int  # of the model that was scored
    metrics: dict[str, float]
    samples: int
    domains: dict[str, dict[str, float]] = field(default_factory=dict)
    missing: tuple[str, ...] = ()  # devices that should be in the figure, and are not


class Entry(Struct, frozen=True):
    """A finished phase, in a run's history."""

    kind: PhaseKind
    round: int
    counted: tuple[str, ...]
    left_out: dict[str, str]  # device to reason
    validation: Score | None
    holdout: Score | None
    model: bytes
    bytes_up: int  # this and the next two are the run's totals so far
    bytes_down: int
    seconds: float


class RunState(Struct, kw_only=True):
    number: int = 0
    job: Job
    parameters: int
    normalizes: bool
    notes: tuple[str, ...] = ()
    taught: set[str] = field(default_factory=set)  # devices and domains whose data shaped the model, in any run
    series: int  # random: a restored backup can give a number to a second run, but not this
    state: State = "waiting"
    detail: str = ""
    round: int = 0  # rounds finished
    phase: Phase = field(default_factory=lambda: Phase("survey", 0))
    model: bytes
    chain: list[bytes | None]  # chain[i] is the model that the run's patch number first_patch + i applies to
    first_patch: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    validation: Score | None = None
    holdout: Score | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0

    @property
    def started(self) -> bool:
        return self.phase.kind != "survey" or bool(self.phase.serial)

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed")


# Told of each checkpoint, with the phases that it finished.
Watcher = Callable[[RunState, list[Entry]], None]
