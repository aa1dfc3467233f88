"""The job's `[privacy]` table. `guarantees.py` has what it changes and rules out in the other tables."""

from typing import Annotated, Literal

from msgspec import Meta

from fedge_core.errors import BadSetting
from fedge_core.job.section import Count, Section
from fedge_core.masking import FEWEST, MOST

LOT = 256


class Privacy(Section, frozen=True, kw_only=True):
    secure_aggregation: bool = False
    min_crowd: Annotated[int, Meta(ge=FEWEST, le=MOST)] = FEWEST  # the fewest devices in any masked sum
    epsilon: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, le=0.01)] = 1e-6
    unit: Literal["device", "sample"] = "device"  # what epsilon hides: all of a device's data, or one sample of it
    lot: Count = LOT  # under unit "sample": the samples that a step draws, on average
    public_weights: bool = False  # the run that `model.weights` names was trained on data that needs no hiding

    def __post_init__(self) -> None:
        if self.min_crowd != FEWEST and not self.secure_aggregation:
            raise BadSetting("privacy.min_crowd goes with privacy.secure_aggregation = true")
        if self.epsilon is None and (self.unit, self.delta) != ("device", 1e-6):
            raise BadSetting("privacy.delta and privacy.unit go with privacy.epsilon, which is missing")
        if self.lot != LOT and not self.per_sample:
            raise BadSetting('privacy.lot goes with privacy.unit = "sample"')

    @property
    def per_device(self) -> bool:
        """Whether there is differential privacy for devices, by noise that the coordinator adds."""
        return self.epsilon is not None and self.unit == "device"

    @property
    def per_sample(self) -> bool:
        """Whether there is differential privacy for samples, by noise that each device adds."""
        return self.epsilon is not None and self.unit == "sample"

    @property
    def scores_once(self) -> bool:
        """Whether the last model is the only one that all devices score."""
        return self.secure_aggregation or self.epsilon is not None

    @property
    def clips(self) -> bool:
        """Whether devices clip their own updates, to a bound that comes with each task."""
        return self.secure_aggregation or self.per_device
