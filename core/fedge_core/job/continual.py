"""The job's `[continual]` table, which makes it a standing job. docs/continual.md explains each key."""

import re
from typing import Annotated

from msgspec import Meta

from fedge_core.errors import BadSetting
from fedge_core.job.privacy import Privacy
from fedge_core.job.section import Count, Section

REPLAY = "replay"  # the method under which boards also train on the samples that they remember
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_of(text: str) -> int | None:
    """Of a time such as "12h". None if it is not one."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,8}) ?([smhd])", text.strip().lower())
    return int(match[1]) * UNITS[match[2]] if match else None


class Continual(Section, frozen=True, kw_only=True):
    new_samples: Count | None = None  # that the training devices must have gained between them
    every: str = "1h"  # the least time from the start of one cycle to the start of the next
    rounds: Count | None = None  # of each cycle after the first
    tolerance: Annotated[float, Meta(ge=0, le=100)] = 0.0  # that a cycle may lose: points, or percent of an error
    deploy: bool = False
    int8: bool = False
    keep: Annotated[int, Meta(ge=1, le=10_000)] = 10  # cycles whose runs stay on the disk

    def __post_init__(self) -> None:
        if not seconds_of(self.every):
            raise BadSetting(f'continual.every cannot be "{self.every}"; write a time such as "30m", "12h" or "7d"')
        if self.int8 and not self.deploy:
            raise BadSetting("continual.int8 goes with continual.deploy = true")
        settings = self.every, self.rounds, self.tolerance, self.deploy, self.keep
        if not self.new_samples and settings != ("1h", None, 0, False, 10):
            raise BadSetting("continual.new_samples is missing; it is how many new samples start another cycle")

    def require(self, privacy: Privacy, validation: float, calibrates: bool, several: bool) -> None:
        """What a standing job needs of the other tables."""
        refusals = {
            "privacy.epsilon: each cycle would spend the budget again on the same data": privacy.epsilon,
            "privacy.secure_aggregation: it needs each device's count of new samples, and the difference between two "
            "cycles' sums could give a few samples away": privacy.secure_aggregation,
            "several models: a cycle goes on from one": several,
            "evaluation.validation = 0: nothing would tell a worse cycle": not validation,
            "export.calibrate = false, as continual.int8 is set": self.int8 and not calibrates,
        }
        if self.stands and (reason := next((reason for reason, holds in refusals.items() if holds), None)):
            raise BadSetting(f"a standing job (continual.new_samples) cannot go with {reason}")

    @property
    def stands(self) -> bool:
        return self.new_samples is not None

    @property
    def seconds(self) -> int:
        return seconds_of(self.every) or 0
