"""The coordinator's state, as plain records. What the store holds is exactly these, and a run's tensors."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct, field

from fedge_coordinator.scheduling.pace import Link, Speed
from fedge_core.account import Account
from fedge_core.job import Job
from fedge_core.plan import Calibrating, PlanName, Split
from fedge_core.requests import Asks, Finding

State = Literal["waiting", "running", "done", "failed"]
PhaseKind = Literal["survey", "score", "train", Calibrating]
Confusion = list[tuple[int, int, int]]  # true class, answer and count, wherever that is not zero


class Device(Struct, frozen=True, gc=False):
    name: str
    domain: str
    ticket: bytes  # the hash of its token's secret
    key: bytes | None = None  # its public key, once it has joined
    revoked: bool = False
    expires: int | None = None  # its token: Unix time; 0 once it has; or minus its life, until the clock is set


class Posted(Struct, frozen=True):
    """A request to a device."""

    number: int
    device: str
    asks: Asks
    finding: Finding | None = None  # once it has replied


class Member(Struct, omit_defaults=True, gc=False):
    """A device's part in one run."""

    domain: str
    model: str = ""  # that it belongs to, in a run with several
    board: bytes = b""  # the start of its key, which tells a replacement from the board before
    boot: int = 0
    labelled: int | None = None  # the samples that a live sensor had given when it was last heard
    away: bool = False  # it missed a deadline, fell silent or is resting, and is not chosen until it is heard again
    problem: str = ""  # why it cannot do this run's work; it is tried again on a restart or new samples
    lapse: str = ""  # why its latest task came to nothing, if it did
    cuts: int = 0  # of its updates, those that were too long
    cut: str = ""  # how the latest of them was
    doubt: float = 0.0  # under Multi-Krum: how much farther from the others its updates have been, of late
    capped: int = 0  # the samples that its latest update counted for, if it claimed more
    counted: int = 0  # the serial of its last update that counted
    updates: int = 0
    credit: float = 0.0  # the same, less their discounts for lateness
    samples: int = 0
    devices: int = 1  # that it stands for, if it is a gateway
    notes: tuple[str, ...] = ()  # its own, on its data
    remarks: tuple[str, ...] = ()  # the coordinator's
    withheld: str = ""  # as in its latest result
    link: Link | None = None
    speed: Speed | None = None
    update_bytes: int | None = None  # that it is to keep to, since its link had it miss a deadline under `sync`
    loss: float | None = None  # on its validation data, of the latest model that it scored
    turn: int = 0  # of the fleet's turns, the next in which it is due
    asked: int = 0  # the last round for which it was chosen
    entered: float = 0.0  # the run's `fair_share` when it came
    setbacks: int = 0  # times that it has run out of memory
    variant: str = ""  # how its program differs from the job's
    charged: float = 0.0  # the cost in privacy of the phases that it was chosen for
    account: Account | None = None  # its own, under sample-level privacy

    @property
    def limits(self) -> tuple[str, ...]:
        """Remarks on those that its updates have met."""
        cut = f"{self.cuts} of its {self.updates} updates had to be cut to the median norm, last {self.cut}"
        capped = f"it claims {self.samples:,} samples, and counts for {self.capped:,}; see aggregation.weight"
        return (cut,) * bool(self.cuts) + (capped,) * bool(self.capped)


class Phase(Struct):
    """One request to a set of devices, and the wait for their answers."""

    kind: PhaseKind
    round: int
    serial: int = 0
    cohort: dict[str, PlanName] = field(default_factory=dict)  # empty until the phase opens
    deadline: float | None = None  # seconds from its opening


class Score(Struct, frozen=True):
    round: int  # of the model that was scored
    metrics: dict[str, float]
    samples: int
    domains: dict[str, dict[str, float]] = field(default_factory=dict)
    missing: tuple[str, ...] = ()  # devices that should be in the figure, and are not
    confusions: dict[str, Confusion] = field(default_factory=dict)  # by domain
    sizes: dict[str, int] = field(default_factory=dict)  # each domain's samples
    devices: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)  # a cycle's: samples and metrics


class Timing(Struct, frozen=True, array_like=True, gc=False):
    """One task, in milliseconds."""

    device: str
    start: int  # on the run's clock
    download: int
    work: int
    upload: int

    @property
    def milliseconds(self) -> int:
        return self.download + self.work + self.upload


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
    late: dict[str, int] = field(default_factory=dict)  # by how many rounds a counted update was, if any
    work: dict[str, float] = field(default_factory=dict)  # the share of the job's steps behind one, if not 1
    cut: tuple[str, ...] = ()  # whose updates were too long, and were cut to the median
    timings: tuple[Timing, ...] = ()  # of some of its tasks


class Norms(Struct, frozen=True):
    """How long updates have been of late, for each group of uploads."""

    medians: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)  # the highest medians; the weights' at a learning rate of 1
    latest: dict[str, dict[str, float]] = field(default_factory=dict)  # of the last few devices, oldest first


class Good(Struct, frozen=True):
    """A model to go back to."""

    model: bytes
    round: int
    validation: Score | None = None


class Vigil(Struct):
    """What divergence is told by. Figures are the median device's."""

    good: Good | None = None
    loss: float = 0.0  # of the starting model
    norm: float = 0.0  # of the weights after the first round, in a run without validation
    skills: dict[str, float] = field(default_factory=dict)  # accuracy or R² of the last few devices, oldest first
    skill: float = 0.0  # of those together, as last read
    best: float = 0.0
    first: float | None = None  # of the starting model
    spike: str = ""  # how the first wild reading was
    wild: int = 0  # readings in a row
    accusers: set[str] = field(default_factory=set)  # the devices behind them
    blown: set[str] = field(default_factory=set)  # whose numbers blew up, in the latest phases in which most did


class Candidate(Struct, frozen=True):
    """An int8 model, as devices scored it beside the float one. A classifier's error is its share of wrong answers."""

    in_float: tuple[int, ...]  # layers
    devices: int
    samples: int
    float_error: float
    error: float
    apart: float  # the share of answers that differ, or their mean distance


class Calibration(Struct):
    """What a run's last phases have found. Its scales are in a blob."""

    problem: str = ""  # why there is no int8 model, if not for its scores
    layers: tuple[str, ...] = ()
    bounds: tuple[tuple[float, float], ...] = ()  # within which each tensor with a scale is known to lie
    over: Split = "validation"  # what candidates are scored on
    devices: tuple[str, ...] = ()  # that are still taking part
    fits_float16: bool | None = None
    knows_novelty: bool = False
    ranking: tuple[int, ...] = ()  # layers, the most sensitive first
    candidates: tuple[Candidate, ...] = ()
    passed: bool = False  # whether the last of them is good enough
    bytes: int = 0  # up and down


class Stint(Struct, frozen=True):
    """One run's part in a model."""

    run: int
    rounds: int
    devices: int  # whose updates counted
    method: str
    samples_shared: bool


class Budget(Struct):
    """Of device-level privacy, in costs as `privacy/accountant.py` has them."""

    inherited: float  # with the starting model
    total: float  # that a device may be charged in this run
    most: float = 0.0  # that any has been
    round: float = 0.0  # the cost of one, once training has begun
    survey: float = 0.0  # of all its passes
    score: float = 0.0  # kept for the validation at the end
    cohort: int = 0  # what the sum of a round's updates is divided by
    open: float = 0.0  # the cost of the latest phase to open; if it is 0, nothing of that phase may be used
    ticket: int = 0  # as in that phase's tasks


class Chosen(Struct, frozen=True):
    """The last time that all of a clustered run's training devices chose their models."""

    round: int | None = None
    settled: bool = False  # so few moved that they are not asked again


class RunState(Struct, kw_only=True):
    number: int = 0
    job: Job
    parameters: int
    normalizes: bool
    notes: tuple[str, ...] = ()
    taught: set[str] = field(default_factory=set)  # devices and domains whose data shaped the model, in any run
    known: set[str] = field(default_factory=set)  # the classes that it has had samples of, in any run
    earlier: tuple[Stint, ...] = ()  # the runs that its starting model came from, oldest first
    cycle: int = 0  # of a standing job: those before this one
    series: int  # random: a restored backup can give a number to a second run, but not this
    state: State = "waiting"
    detail: str = ""
    round: int = 0  # rounds finished
    phase: Phase = field(default_factory=lambda: Phase("survey", 0))
    model: bytes
    chain: list[bytes | None]  # chain[i] is the model that the run's patch number first_patch + i applies to
    first_patch: int = 0
    anchor: bytes | None = None  # a stored model, from which patches lead to the last good one
    norms: Norms = field(default_factory=Norms)
    vigil: Vigil = field(default_factory=Vigil)
    members: dict[str, Member] = field(default_factory=dict)
    turn: int = 0  # times that the whole fleet has been gone through
    fair_share: float = 0.0  # each device's credit so far, had all had as much
    update_bytes: float = 0.0  # of a typical update that had no budget
    bound: float | None = None  # to which devices clip, once `privacy/bounds.py` has moved it
    budget: Budget | None = None
    epsilon: float | None = None  # that the model has spent, under differential privacy
    validation: Score | None = None
    holdout: Score | None = None
    calibration: Calibration = field(default_factory=Calibration)
    samples_shared: bool = False  # whether any upload that counted belonged to a single sample
    upset: bool = False  # since the last round a board was replaced, or the run was restored from a backup
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    # A run with several models has no tensors itself, and `model` is a hash of theirs. `several/parts.py` gives each.
    models: "dict[str, RunState]" = field(default_factory=dict)  # without their members
    chosen: Chosen = field(default_factory=Chosen)

    @property
    def started(self) -> bool:
        return self.phase.kind != "survey" or bool(self.phase.serial)

    @property
    def stints(self) -> tuple[Stint, ...]:
        devices, method = sum(member.updates > 0 for member in self.members.values()), self.job.training.method
        return *self.earlier, Stint(self.number, self.round, devices, method or "default", self.samples_shared)

    @property
    def computes_in_float16(self) -> bool:
        """Whether its activations are known to fit, or else its input is at least normalized."""
        fits = self.calibration.fits_float16
        return self.job.data.normalize if fits is None else fits

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed")


def new_series() -> int:
    return secrets.randbits(31) | 1 << 31


def confusion_of_all(confusions: Iterable[Confusion]) -> Confusion:
    cells = Counter[tuple[int, int]]()
    for true, answer, count in itertools.chain.from_iterable(confusions):
        cells[true, answer] += count
    return [(*cell, count) for cell, count in sorted(cells.items())]


# Told of each checkpoint, with the phases that it finished.
Watcher = Callable[[RunState, list[Entry]], None]
