"""The job's `[model]` table."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from fedge_core.errors import BadSetting
from fedge_core.job.data import Data
from fedge_core.job.section import Count, Section, Text, Whole

BY_AXES = {2: "cnn1d", 3: "cnn2d"}  # of a sample
DETECTOR = "mixture"  # the model for anomalies, and the method that fits it
BY_TASK = {"segmentation": "unet", "detection": "detector"}
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)  # owner/model, and perhaps a revision


class Model(Section, frozen=True, kw_only=True):
    name: Text = "auto"
    args: dict[str, Any] = field(default_factory=dict)
    narrower: tuple[dict[str, Any], ...] = ()  # changes to `args` that give ever narrower models
    task: Text | None = None  # a class in the model's file, with a loss, metrics or answers of its own
    weights: Text | None = None
    backbone: Text | None = None  # a Hugging Face model or a folder, whose features the model takes
    unfreeze: Whole = 0  # how many of its last blocks are trained
    engine: Literal["onnx", "torch"] = "onnx"
    mel_bands: Annotated[int, Meta(ge=0, le=512)] = 0  # none: the model sees the signal itself
    mel_frame: Annotated[int, Meta(ge=16, le=8192)] = 512  # rows
    mel_hop: Count | None = None  # rows; half a frame

    def __post_init__(self) -> None:
        if self.name.endswith(".py"):
            raise BadSetting(f'model.name needs the class as well as the file, as in "{self.name}:Net"')
        if self.task and ":" not in self.name:
            raise BadSetting('model.task is a class in the model\'s own file, so model.name must be "file.py:Class"')
        if self.unfreeze and not self.backbone:
            raise BadSetting("model.unfreeze counts the last blocks of model.backbone, which is missing")
        if self.mel_frame.bit_count() > 1:
            raise BadSetting(f"model.mel_frame must be a power of two, such as {1 << self.mel_frame.bit_length()}")

    def settled(self, data: Data) -> "Model":
        """With the built-in model that suits the data, if none is named. A backbone's is one linear layer."""
        if self.unfreeze:
            return self
        if data.task == "anomaly" and self.name == "auto":
            return replace(self, name=DETECTOR)
        if self.backbone and self.name in ("auto", "mlp"):
            return replace(self, name="mlp", args={"hidden": []} | self.args)
        name = BY_TASK.get(data.task) or BY_AXES.get(len(data.sample_shape), "mlp")
        return replace(self, name=name) if self.name == "auto" else self

    @property
    def backbone_folder(self) -> Path | None:
        """None if there is no backbone, or it is on the hub."""
        name = self.backbone
        return Path(name) if name and (Path(name).exists() or not HUB_NAME.fullmatch(name)) else None

    @property
    def file(self) -> str:
        """The file of a `file.py:Class` name; empty for a built-in model."""
        return self.name.rpartition(":")[0]

    @property
    def title(self) -> str:
        """Its name without the file."""
        return self.name.rpartition(":")[2]
