"""The job's `[data]` table: what a sample is."""

from collections import Counter
from collections.abc import Iterable
from math import nan, prod
from typing import Annotated, Literal

from msgspec import Meta, field

from fedge_core.errors import BadSetting, nearest
from fedge_core.job import masks
from fedge_core.job.alarms import Alarms
from fedge_core.job.boxes import MOST_BOXES, USUAL_BOXES, USUAL_SCORE
from fedge_core.job.section import Count, Positive, Section, Text
from fedge_core.names import fold
from fedge_core.tasks import TASKS, TaskName

MAX_SAMPLE_VALUES = 2**24
UNLABELLED = -1  # in place of a class
NORMAL, ANOMALOUS = 0, 1  # the labels of anomaly detection
CONTAMINATION = 0.05
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

Values = Annotated[tuple[Text | int | float, ...], Meta(min_length=1, max_length=1000)]

# For each kind, the keys that it needs and the others that it takes.
KEYS = {
    "timeseries": (("channels", "window"), ("stride", "columns", "time", "optional")),
    "table": ((), ("channels", "categories", "columns", "optional")),
    "images": (("shape",), ()),
    "arrays": (("shape",), ()),
}


class Data(Section, frozen=True, kw_only=True):
    kind: Literal["timeseries", "table", "images", "arrays"] = "timeseries"
    task: TaskName = "classification"
    classes: Annotated[tuple[Text | int, ...], Meta(max_length=1000)] = ()
    label: Text = "label"
    label_from: Literal["column", "folder"] = "column"  # WAV files and images have only their folder
    label_values: dict[Text, Values] = field(default_factory=dict)  # by class: other labels that mean it
    max_boxes: Annotated[int, Meta(ge=1, le=MOST_BOXES)] | None = None  # in an image's label, and in its answer
    min_score: Annotated[float, Meta(gt=0, le=1)] | None = None  # of a box that is served
    void: Annotated[tuple[Text | int, ...], Meta(max_length=1000)] = ()  # a mask's values that mean no class
    channels: tuple[Text, ...] = ()
    optional: tuple[Text, ...] = ()  # of those, or of a table's text columns: what a device may lack
    categories: dict[Text, Values] = field(default_factory=dict)  # by text column of a table
    columns: tuple[Text, ...] = ()  # of files that have no header
    time: Text | None = None  # the column of timestamps
    window: Count | None = None
    stride: Count | None = None
    shape: Annotated[tuple[Count, ...], Meta(max_length=16)] = ()
    rate: Positive | None = None  # samples a second
    units: dict[Text, Text] = field(default_factory=dict)  # by column
    normalize: bool = True
    unlabelled: bool = False  # samples with no label train too
    normal: Annotated[tuple[Text | int, ...], Meta(max_length=1000)] = ()  # labels; any other marks an anomaly
    contamination: Annotated[float, Meta(ge=0, le=0.3)] = CONTAMINATION  # of what passes for normal, at most
    alarms: Alarms = Alarms()

    def __post_init__(self) -> None:
        self._check_labels()
        self._check_kind()
        masks.check(self)
        self._check_optional()
        for key in "max_boxes", "min_score":
            if getattr(self, key) and self.task != "detection":
                raise BadSetting(f'data.{key} has no meaning when data.task is "{self.task}"')
        _distinct(self.used_columns, "data.channels and data.label" + " and data.categories" * bool(self.categories))
        _distinct(self.columns, "data.columns")
        for column, values in self.categories.items():
            _distinct(map(str, values), f"data.categories.{column}")
        columns = set(map(fold, self.columns))
        for name in self.used_columns if columns else ():
            if fold(name) not in columns:
                raise BadSetting(f'"{name}" is not among data.columns; {nearest(name, self.columns[:10_000])}')
        if self.time and self.units.get(self.time, "s") not in SECONDS:
            raise BadSetting(f"data.units.{self.time} must be one of {', '.join(SECONDS)}")
        if prod(self.sample_shape) > MAX_SAMPLE_VALUES:
            raise BadSetting(f"a sample of shape {list(self.sample_shape)} has more than {MAX_SAMPLE_VALUES} values")

    def _check_kind(self) -> None:
        needed, optional = KEYS[self.kind]
        for key in needed:
            if not getattr(self, key):
                raise BadSetting(f'data.{key} is needed when data.kind is "{self.kind}"')
        for key in "channels", "window", "stride", "shape", "categories", "columns", "time", "optional":
            if getattr(self, key) and key not in needed + optional:
                raise BadSetting(f'data.{key} has no meaning when data.kind is "{self.kind}"')
        if self.kind == "table" and not self.features:
            raise BadSetting('data.channels or data.categories is needed when data.kind is "table"')
        if self.kind == "images" and (len(self.shape) != 3 or self.shape[0] not in (1, 3)):
            raise BadSetting("data.shape must be [3, height, width] for colour images, or [1, height, width] for grey")

    def _check_optional(self) -> None:
        _distinct(self.optional, "data.optional")
        for name in self.optional:
            if fold(name) not in map(fold, self.features):
                raise BadSetting(f'"{name}" in data.optional is not a channel; {nearest(name, self.features)}')

    def _check_labels(self) -> None:
        task = TASKS[self.task]
        if self.kind not in task.data:
            raise BadSetting(f'data.task "{self.task}" needs data.kind to be {" or ".join(task.data)}')
        for key, default in ("normal", ()), ("contamination", CONTAMINATION), ("alarms", Alarms()):
            if getattr(self, key) != default and not self.watches:
                raise BadSetting(f'data.{key} goes with data.task = "anomaly"')
        if self.watches and self.classes:
            raise BadSetting('data.task = "anomaly" has no data.classes; list the normal ones in data.normal')
        if not task.classes:
            for key in "classes", "label_values":
                if getattr(self, key):
                    raise BadSetting(f'data.{key} has no meaning when data.task is "{self.task}"')
            return
        if not self.classes:
            raise BadSetting('data.classes is missing; list the classes, or set data.task = "regression"')
        if len(self.classes) < task.classes:
            raise BadSetting(f"data.classes must list at least {task.classes} classes")
        _distinct(self.class_names, "data.classes")
        for name in self.label_values:
            if name not in self.class_names:
                raise BadSetting(f'"{name}" in data.label_values is not a class; {nearest(name, self.class_names)}')
        _distinct((label for label, _ in self.labels), "data.classes and data.label_values")

    @property
    def watches(self) -> bool:
        """Whether it is for anomalies, where a sample is normal unless its label says otherwise."""
        return self.task == "anomaly"

    @property
    def named(self) -> bool:
        """Whether labels are names, which become whole numbers."""
        return bool(self.classes) or self.watches

    @property
    def in_column(self) -> bool:
        """Whether labels are read from the column `label`."""
        return self.label_from == "column" and (bool(self.normal) or not self.watches)

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.classes))

    @property
    def labels(self) -> list[tuple[str, int]]:
        """Each label that means a class, and that class's position."""
        return [(str(label), NORMAL) for label in self.normal] + [
            (label, index)
            for index, name in enumerate(self.class_names)
            for label in dict.fromkeys([name, *map(str, self.label_values.get(name, ()))])
        ]

    @property
    def blank(self) -> float | None:
        """The label of a sample that has none, or None if it is left out."""
        if self.watches:
            return NORMAL
        if not self.unlabelled:
            return None
        return UNLABELLED if self.classes else nan

    @property
    def box_slots(self) -> int:
        return self.max_boxes or USUAL_BOXES

    @property
    def least_score(self) -> float:
        return self.min_score or USUAL_SCORE

    @property
    def features(self) -> tuple[str, ...]:
        """The columns that make a sample, in its order."""
        return (*self.channels, *self.categories)

    @property
    def optional_places(self) -> list[int]:
        """Among the features."""
        optional = set(map(fold, self.optional))
        return [place for place, name in enumerate(self.features) if fold(name) in optional] if optional else []

    @property
    def required(self) -> tuple[str, ...]:
        """The features that every device must have."""
        places = set(self.optional_places)
        return tuple(name for place, name in enumerate(self.features) if place not in places)

    @property
    def used_columns(self) -> tuple[str, ...]:
        label = [self.label] if self.in_column else []
        return (*self.features, *label, *([self.time] if self.time else []))

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample. Its first axis is the channels, or a table's features."""
        if self.kind == "table":
            return (len(self.features),)
        return (len(self.channels), self.window) if self.window else self.shape


def stride_of(window: int, stride: int | None) -> int:
    return stride or max(1, window // 2)


def _distinct(names: Iterable[str], where: str) -> None:
    for name, times in Counter(map(fold, names)).most_common(1):
        if times > 1:
            raise BadSetting(f'"{name}" appears {times} times in {where}')
