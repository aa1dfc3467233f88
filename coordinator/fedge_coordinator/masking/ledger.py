"""A phase's answers under masks: who gave them, and each circle's sums once they have been opened."""

from collections.abc import Collection, Mapping
from types import MappingProxyType

from fedge_coordinator.aggregation.ledger import Answer, Ledger
from fedge_coordinator.records import Score
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_core.masking.contents import Sums
from fedge_core.messages import Result
from fedge_core.plan import PlanName, Split
from fedge_core.tensors import Tensors


class MaskedLedger(Ledger):
    _sums: Mapping[PlanName, Sums] = MappingProxyType({})

    def add(self, name: str, assignment: Assignment, result: Result, uploads: bytes) -> None:
        """A device has dealt its shares, which its circle has taken."""
        self.answers[name] = Answer(assignment.serial, Result(result.serial, {}, ()), 0, 1.0, {})
        self.left_out.pop(name, None)

    def settle(self, serial: int, sums: dict[PlanName, Sums], names: dict[PlanName, list[str]]) -> None:
        """Who is in each circle now, and the sums of those that are open. `serial` is that of the first step."""
        self._sums, self.answers = sums, {}
        for plan, members in names.items():
            metrics = self._learner.metrics(sums[plan].totals) if plan in sums.keys() - {"test"} else {}
            for name in members:
                self.answers[name] = Answer(serial, Result(serial, {}, ()), 0, 1.0, {}, metrics)
                self.left_out.pop(name, None)

    def close(self) -> None:
        """Nothing is held back."""

    def totals(self, plan: PlanName) -> Tensors:
        return dict(self._sums[plan].totals) if plan in self._sums else {}

    def score(self, plan: PlanName, split: Split, round: int, missing: Collection[str] = ()) -> Score | None:
        sums = self._sums.get(plan)
        if not sums or not (metrics := self._learner.metrics(sums.totals)):
            return Score(round, {}, 0, missing=tuple(missing)) if missing else None
        return Score(round, metrics, sums.samples[split], missing=tuple(missing))
