"""The job's `[aggregation]` table: how far one device can move the model. docs/bad-devices.md explains each key."""

from typing import Annotated, Literal

from msgspec import Meta

from fedge_core.errors import BadSetting
from fedge_core.job.section import Section

Multiple = Annotated[float, Meta(ge=0, le=1e9)]  # of the median device's; 0 for no limit


class Aggregation(Section, frozen=True, kw_only=True):
    rule: Literal["mean", "median", "trimmed_mean", "multi_krum"] = "mean"
    bad: Annotated[float, Meta(gt=0, lt=0.5)] = 0.3  # the share of a round's updates that a robust rule allows for
    clip: Multiple = 3.0
    weight: Multiple = 10.0

    def __post_init__(self) -> None:
        for key in "clip", "weight":
            if 0 < getattr(self, key) < 1:
                raise BadSetting(f"aggregation.{key} is a multiple of the median: 1 or more, or 0 for no limit")

    @property
    def robust(self) -> bool:
        return self.rule != "mean"
