"""The job: what to train, on which data, and how. `job_file.py` reads one from TOML; docs/job.md explains each key."""

from collections import Counter
from math import prod
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=1, le=10**9)]
Whole = Annotated[int, Meta(ge=0, le=10**9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Text = Annotated[str, Meta(min_length=1)]

MAX_SAMPLE_VALUES = 2**24


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of the job file."""


class Data(Section, frozen=True, kw_only=True):
    kind: Literal["timeseries", "arrays"] = "timeseries"
    classes: Annotated[tuple[Text | int, ...], Meta(min_length=2, max_length=1000)]
    label: Text = "label"
    channels: tuple[Text, ...] = ()
    window: Count | None = None
    stride: Count | None = None
    shape: tuple[Count, ...] = ()
    normalize: bool = True

    def __post_init__(self) -> None:
        needed, unused = ("channels", "window"), ("shape",)
        for key in ("shape",) if self.kind == "arrays" else needed:
            if not getattr(self, key):
                raise ValueError(f'data.{key} is needed when data.kind is "{self.kind}"')
        for key in (*needed, "stride") if self.kind == "arrays" else unused:
            if getattr(self, key):
                raise ValueError(f'data.{key} has no meaning when data.kind is "{self.kind}"')
        for what, names in ("data.classes", self.class_names), ("data.channels and data.label", self.columns):
            [(name, times)] = Counter(name.strip().casefold() for name in names).most_common(1)
            if times > 1:
                raise ValueError(f'"{name}" appears {times} times in {what}')
        if prod(self.sample_shape) > MAX_SAMPLE_VALUES:
            raise ValueError(f"a sample of shape {list(self.sample_shape)} has more than {MAX_SAMPLE_VALUES} values")

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.classes))

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.channels, self.label)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample. Its first axis is the channels."""
        return (len(self.channels), self.window) if self.window else self.shape


class Model(Section, frozen=True, kw_only=True):
    name: Text = "cnn1d"
    args: dict[str, Any] = field(default_factory=dict)
    weights: Text | None = None
    engine: Literal["onnx", "torch"] = "onnx"

    def __post_init__(self) -> None:
        if self.name.endswith(".py"):
            raise ValueError(f'model.name needs the class as well as the file, as in "{self.name}:Net"')

    @property
    def file(self) -> str:
        """The file of a `file.py:Class` name; empty for a built-in model."""
        return self.name.rpartition(":")[0]


class Training(Section, frozen=True, kw_only=True):
    """A setting left as None takes the method's value."""

    method: Text | None = None
    schedule: Literal["paced", "sync"] = "paced"
    rounds: Whole = 30
    devices_per_round: Count | None = None
    min_devices: Count | None = None
    deadline: Positive = 600.0
    epochs: Count = 1
    batch_size: Annotated[int, Meta(ge=1, le=65536)] = 32
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Positive | None = None
    lr_decay: Literal["cosine", "none"] | None = None
    momentum: Fraction | None = None
    weight_decay: Fraction = 0.0
    clip: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    server_lr: Positive = 1.0
    server_momentum: Fraction | None = None
    ridge_penalty: Positive = 0.01

    @property
    def devices_needed(self) -> int:
        """Training devices that must be online for a run to start."""
        return self.min_devices or self.devices_per_round or 1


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
            raise ValueError('wire.keep goes with a fixed width, such as wire.compression = "8bit"')
        if self.update_bytes and self.compression == "none":
            raise ValueError('wire.update_bytes cannot be met with wire.compression = "none"')


class Simulation(Section, frozen=True, kw_only=True):
    domains: dict[Text, tuple[Text, ...]] = field(default_factory=dict)


class Job(Section, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=100)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    data: Data
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    evaluation: Evaluation = field(default_factory=Evaluation)
    wire: Wire = field(default_factory=Wire)
    simulation: Simulation = field(default_factory=Simulation)
