"""The job's `[data.alarms]` table. It is part of `[data]`, and so travels in the exported file."""

from typing import Annotated

from msgspec import Meta

from fedge_core.errors import BadSetting
from fedge_core.job.section import Section

Inputs = Annotated[int, Meta(ge=1, le=100_000)]


class Alarms(Section, frozen=True, kw_only=True):
    deviations: Annotated[float, Meta(ge=1, le=20)] = 4.0  # of normal scores' logarithms
    start: Inputs = 5  # anomalous inputs, among the latest `within`
    within: Inputs | None = None
    end: Inputs = 10  # normal inputs in a row
    only: bool = False  # no prediction is given out but those at which an alarm starts or ends

    def __post_init__(self) -> None:
        if self.within and self.within < self.start:
            raise BadSetting("data.alarms.within cannot be less than data.alarms.start")

    @property
    def span(self) -> int:
        return self.within or self.start * 8 // 5
