"""The job: what to train, on which data, and how. `job_file.py` reads one from TOML; docs/job.md explains each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from fedge_core.errors import BadSetting
from fedge_core.job import several
from fedge_core.job.aggregation import Aggregation
from fedge_core.job.continual import REPLAY, Continual
from fedge_core.job.data import Data
from fedge_core.job.model import Model
from fedge_core.job.own_method import OwnMethod, entries
from fedge_core.job.personal import Personal
from fedge_core.job.privacy import Privacy
from fedge_core.job.section import Count, Fraction, Positive, Section, Text, Whole
from fedge_core.job.several import MAIN, Architecture, Clusters, Teaching
from fedge_core.job.simulation import Simulation

__all__ = ["Data", "Evaluation", "Export", "Job", "Model", "Privacy", "Section", "Simulation", "Training", "Wire"]


class Training(Section, frozen=True, kw_only=True):
    """A setting left as None takes the method's value."""

    method: Text | None = None
    schedule: Literal["paced", "async", "sync"] = "paced"
    selection: Literal["turns", "uniform", "resources", "utility"] = "turns"
    rounds: Whole = 30
    devices_per_round: Count | None = None
    buffer: Count | None = None
    min_devices: Count | None = None
    only: frozenset[Text] = frozenset()  # the devices that may train; all, if it is empty
    deadline: Positive = 600.0
    epochs: Count = 1
    batch_size: Annotated[int, Meta(ge=1, le=65536)] = 32
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Positive | None = None
    lr_decay: Literal["cosine", "none"] | None = None
    momentum: Fraction | None = None
    weight_decay: Fraction = 0.0
    clip: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    server_lr: Positive | None = None
    server_momentum: Fraction | None = None

    def __post_init__(self) -> None:
        if self.buffer and self.schedule != "async":
            raise BadSetting('training.buffer goes with training.schedule = "async"')
        if self.buffer and self.devices_per_round and self.buffer > self.devices_per_round:
            raise BadSetting("training.buffer cannot be more than training.devices_per_round")

    @property
    def devices_needed(self) -> int:
        """Training devices that must be online for a run to start."""
        return self.min_devices or self.devices_per_round or 1

    def cohort_among(self, devices: int) -> int:
        """How many of so many devices a round asks."""
        return min(self.devices_per_round or devices, devices)

    def buffer_for(self, cohort: int) -> int:
        """The updates that close a round under `async`."""
        return min(self.buffer or -(-cohort // 2), cohort)


class Evaluation(Section, frozen=True, kw_only=True):
    holdout: tuple[Text, ...] = ()
    validation: Annotated[float, Meta(ge=0, le=0.5)] = 0.15
    every: Count | None = None


class Wire(Section, frozen=True, kw_only=True):
    compression: Literal["auto", "none", "8bit", "4bit", "2bit", "1bit"] = "auto"
    keep: Annotated[float, Meta(gt=0, le=1)] = 1.0
    update_bytes: Count | None = None

    def __post_init__(self) -> None:
        if self.keep < 1 and not self.compression.endswith("bit"):
            raise BadSetting('wire.keep goes with a fixed width, such as wire.compression = "8bit"')
        if self.update_bytes and self.compression == "none":
            raise BadSetting('wire.update_bytes cannot be met with wire.compression = "none"')


class Export(Section, frozen=True, kw_only=True):
    calibrate: bool = True
    tolerance: Annotated[float, Meta(ge=0, le=100)] = 1.0  # what int8 may cost: points of accuracy, or percent of MAE


class Job(Section, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    data: Data
    model: Model = field(default_factory=Model)
    models: dict[str, Architecture] = field(default_factory=dict)  # in its place, for some devices
    clusters: Clusters = field(default_factory=Clusters)
    teaching: Teaching = field(default_factory=Teaching)
    training: Training = field(default_factory=Training)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)  # each method's own settings, by its name
    own_methods: tuple[OwnMethod, ...] = ()  # filled in from the files that training.method names
    aggregation: Aggregation = field(default_factory=Aggregation)
    evaluation: Evaluation = field(default_factory=Evaluation)
    wire: Wire = field(default_factory=Wire)
    privacy: Privacy = field(default_factory=Privacy)
    personal: Personal = field(default_factory=Personal)
    export: Export = field(default_factory=Export)
    continual: Continual = field(default_factory=Continual)
    simulation: Simulation = field(default_factory=Simulation)

    def __post_init__(self) -> None:
        self.continual.require(self.privacy, self.evaluation.validation, self.export.calibrate, self.has_several)
        several.check(self.models, self.clusters, self.model)
        if self.clusters.count > 1 and self.training.rounds == 1:
            raise BadSetting("clusters.count needs two rounds or more, as the first only finds the clusters")
        if self.aggregation.robust and (self.wire.keep < 1 or self.wire.update_bytes):
            raise BadSetting(
                f'aggregation.rule = "{self.aggregation.rule}" needs dense updates, '
                "so it cannot go with wire.keep or wire.update_bytes"
            )

    @property
    def has_several(self) -> bool:
        return bool(self.models) or self.clusters.count > 1

    @property
    def parts(self) -> dict[str, "Job"]:
        """A job for each of its architectures."""
        models = {MAIN: self.model} | {name: entry.over(self.model) for name, entry in self.models.items()}
        return {name: replace(self, model=model, models={}) for name, model in models.items()}

    def model_for(self, device: str, domain: str) -> str:
        """The name of a device's architecture."""
        return several.named_for({name: entry.devices for name, entry in self.models.items()}, device, domain) or MAIN

    @property
    def replays(self) -> bool:
        return REPLAY in entries(self.training.method or "")

    @property
    def continues(self) -> bool:
        """Whether its devices keep to a split that lasts from run to run."""
        return self.continual.stands or self.replays

    def trains(self, device: str, domain: str) -> bool:
        return domain not in self.evaluation.holdout and (not self.training.only or device in self.training.only)
