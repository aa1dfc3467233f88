"""The devices in each of a run's sums that count samples. Two that differ by a few devices would give those away.

The survey and the score come first. `ridge`, calibration and each int8 candidate count the same samples again, so their
devices are those of each earlier sum, or differ from them by a crowd.
"""

from collections.abc import Collection

from msgspec import msgpack

from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling.selection import drawn
from fedge_core.plan import PlanName, Program

TOO_CLOSE = "its sum would differ from an earlier one by so few devices as to give their counts away"


class Census:
    def __init__(self, state: RunState, blob: bytes | None) -> None:
        self._state, self._sets = state, msgpack.decode(blob, type=list[set[str]]) if blob else []

    def dump(self) -> bytes:
        return msgpack.encode(list(map(sorted, self._sets)))

    def note(self, program: Program, plan: PlanName, names: Collection[str]) -> None:
        if (plan in ("survey", "validate") or _counts_again(program, plan)) and set(names) not in self._sets:
            self._sets.append(set(names))

    def allows(self, program: Program, plan: PlanName, names: Collection[str]) -> bool:
        crowd, earlier = self._state.job.privacy.min_crowd, self._sets if _counts_again(program, plan) else []
        return not any(0 < len(each.symmetric_difference(names)) < crowd for each in earlier)

    def thinned(self, program: Program, plan: PlanName, names: list[str]) -> list[str]:
        """As many of them as it allows."""
        while names and not self.allows(program, plan, names):
            names = drawn(self._state, names, len(names) - 1)
        return names


def _counts_again(program: Program, plan: PlanName) -> bool:
    if plan == "train":
        return not any(upload.privacy == "update" for upload in program.plans[plan].uploads)
    return plan in ("calibrate", "assess")
