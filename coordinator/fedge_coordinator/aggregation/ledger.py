"""The answers that a phase has had: what each counts for, their sums, and the scores in them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt

from fedge_coordinator.aggregation.aggregate import Aggregate, Terms
from fedge_coordinator.aggregation.clipping import Clipping, Cuts
from fedge_coordinator.aggregation.contribution import Contribution
from fedge_coordinator.aggregation.robust import Ballot
from fedge_coordinator.aggregation.shares import Shares
from fedge_coordinator.privacy import bounds
from fedge_coordinator.records import Confusion, Member, RunState, Score, Timing
from fedge_coordinator.scheduling import schedule
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_coordinator.scheduling.pacing import MAX_WORK, MIN_WORK
from fedge_core.learner import BY_DOMAIN, CONFUSION, OUTLINE, Learner
from fedge_core.messages import Result
from fedge_core.plan import PlanName, Program, Split
from fedge_core.tensors import Tensors

MAX_WEIGHT = 4.0  # the most by which a device's weight makes up for how seldom, or how often, it takes part


@dataclass(frozen=True, slots=True)
class Answer:
    serial: int
    result: Result
    late: int  # rounds
    weight: float
    own: Tensors  # the device's sums
    metrics: dict[str, float] = field(default_factory=dict)  # of the model, on its validation samples


class Ledger:
    def __init__(self, state: RunState, program: Program, model: Tensors, learner: Learner) -> None:
        self.answers: dict[str, Answer] = {}
        self.left_out: dict[str, str] = {}  # device to reason
        self.diverged: dict[str, str] = {}  # those of them whose numbers blew up
        self.cut: dict[str, float] = {}  # by what factor a device's update was too long
        self.capped: dict[str, int] = {}  # the samples that a device counts for, if it claims more
        self.timings: dict[str, Timing] = {}
        self._state, self._program, self._model, self._learner = state, program, model, learner
        self._aggregates: dict[tuple[PlanName, str | None], Aggregate] = {}  # by plan, and by held-out domain
        self._shares: Shares | None = None

    @cached_property
    def _clipping(self) -> Clipping:
        return Clipping(self._state, self._learner.hyper(self._state.round + 1).get("lr") or 1)

    @cached_property
    def _ballot(self) -> Ballot | None:
        settings = self._state.job.aggregation
        return Ballot(settings, self.aggregate("train").layout, self._state.members) if settings.robust else None

    def weigh(self, memory: Tensors) -> None:
        """Ask for the domains' weights, unless updates have already been added under them."""
        if self._learner.weighs and not self.answers:
            trainers = {name: self._state.members[name] for name in schedule.trainers(self._state)}
            # One that has been away for longer than its weight can make up for leaves its part to the others.
            here = {name: one for name, one in trainers.items() if not one.away or self._owed(one) <= MAX_WEIGHT}
            self._shares = Shares(here, self._learner, memory, self._clipping.most_samples)

    def aggregate(self, plan: PlanName, domain: str | None = None) -> Aggregate:
        if (plan, domain) not in self._aggregates:
            self._aggregates[plan, domain] = Aggregate(self._program, plan, self._model, len(self._state.members))
        return self._aggregates[plan, domain]

    def add(self, name: str, assignment: Assignment, result: Result, uploads: bytes) -> None:
        """Raises `PeerError`, and changes nothing, if the uploads are unusable."""
        assert assignment.variant
        state, plan, samples = self._state, assignment.plan, result.samples
        member, late, terms = state.members[name], 0, Terms(assignment.variant.program, assignment.base)
        if plan == "train":
            late, weight, most = state.round + 1 - assignment.round, self._weight(member), self._clipping.most_samples
            if self._shares:
                weight *= self._shares.each_sample(name, member.domain, min(samples.get("train", 0), most))
            terms = Terms(terms.program, terms.base, weight, self._discount(assignment, late) / _work(result), most)
            if late:  # its scores are of an older model
                samples = {split: count for split, count in samples.items() if split != "validation"}
        read = self.aggregate(plan).read(samples, uploads, terms)
        if state.budget and plan != "test":
            bounds.require_kept(read, assignment.task.bound if assignment.task else None)
        if plan == "train":
            self._count(self._clipping.take(name, read))
        else:
            self.aggregate(plan).count(read, {})
        if plan == "test":
            self.aggregate(plan, member.domain).count(read, {})
        metrics = self._learner.metrics(read.own) if plan in ("train", "validate", "probe") else {}
        if state.job.training.selection == "utility":
            member.loss = metrics.get("loss", member.loss)
        if (count := read.samples.get("train", 0)) == terms.most < samples.get("train", 0):
            self.capped[name] = count
        kept = "" if plan in ("survey", "probe") else (OUTLINE, BY_DOMAIN)
        own = {key: value for key, value in read.own.items() if key.startswith(kept)}
        self.answers[name] = Answer(assignment.serial, result, late, terms.weight * count, own, metrics)
        self.left_out.pop(name, None)

    def close(self) -> None:
        """No more updates will come: add those that were held back, and keep their lengths for the next round."""
        if self._state.phase.kind == "train" and self.answers:
            self._count(self._clipping.release())
            self._state.norms = self._clipping.norms()
            if self._ballot:
                self._ballot.close()
            self._state.upset |= any(answer.result.forgot for answer in self.answers.values())

    def _count(self, updates: Iterable[tuple[str, Contribution, Cuts]]) -> None:
        for name, contribution, cuts in updates:
            self.aggregate("train").count(contribution, cuts)
            if self._ballot:
                self._ballot.add(name, contribution, cuts)
            if cuts:
                self.cut[name] = 1 / min(cuts.values())

    def totals(self, plan: PlanName) -> Tensors:
        """As FedNova (Wang et al., 2020): updates are averaged per unit of work, and scaled to the mean work done."""
        aggregate = self.aggregate(plan)
        totals, answers = aggregate.totals(), self.answers.values()
        if plan == "train" and self._ballot:
            totals |= self._ballot.totals()
        if any(_work(answer.result) != 1 for answer in answers):
            work = sum(a.weight * _work(a.result) for a in answers) / sum(a.weight for a in answers)
            for upload in aggregate.plan.uploads:
                if (upload.reduce, upload.privacy) == ("mean", "update") and upload.tensor in totals:
                    totals[upload.tensor] *= work
        return totals

    def by_domain(self) -> dict[str, Tensors]:
        domains: dict[str, Tensors] = {}
        for name, answer in sorted(self.answers.items()):  # a fixed order, as these additions are rounded
            for key, value in answer.own.items():
                if key.startswith(BY_DOMAIN):
                    sums = domains.setdefault(self._state.members[name].domain, {})
                    sums[key] = sums.get(key, 0) + value
        return domains

    @property
    def lag(self) -> float:
        """The mean of the rounds by which the answers are late."""
        answers = self.answers.values()
        return sum(answer.weight * answer.late for answer in answers) / (sum(answer.weight for answer in answers) or 1)

    def score(self, plan: PlanName, split: Split, round: int, missing: Collection[str] = ()) -> Score | None:
        metrics = {
            domain: self._learner.metrics(aggregate.totals(split))
            for (scored, domain), aggregate in self._aggregates.items()
            if scored == plan
        }
        if not (pooled := metrics.pop(None, {})) and not missing:
            return None
        samples = self.aggregate(plan).samples[split] if pooled else 0
        domains = {domain: self.aggregate(plan, domain) for domain in sorted(filter(None, metrics))}
        confusions = {domain: _confusion(each.totals(split)) for domain, each in domains.items()}
        sizes = {domain: each.samples.get(split, 0) for domain, each in domains.items()}
        answers = self.answers.items() if plan == "validate" and self._state.job.continual.stands else ()
        each = {name: (one.result.samples.get(split, 0), one.metrics) for name, one in answers if one.metrics}
        return Score(round, pooled, samples, {d: metrics[d] for d in domains}, tuple(missing), confusions, sizes, each)

    def _weight(self, member: Member) -> float:
        """A device that is often late or away counts for more each time, so that the quick ones do not prevail."""
        training = self._state.job.training
        if training.schedule == "sync" and training.selection in ("turns", "uniform"):
            return 1.0
        return min(max(self._owed(member), 1 / MAX_WEIGHT), MAX_WEIGHT)

    def _owed(self, member: Member) -> float:
        return (self._state.fair_share - member.entered + 1) / (member.credit + 1)

    def _discount(self, assignment: Assignment, late: int) -> float:
        """For lateness, and for the learning rate's decay in the meantime."""
        if not late:
            return 1.0
        then, now = (self._learner.hyper(round).get("lr") for round in (assignment.round, assignment.round + late))
        return (min(1.0, now / then) if then and now else 1.0) * freshness(late)


def freshness(late: int) -> float:
    """FedBuff's discount (Nguyen et al., 2022)."""
    return 1 / sqrt(1 + late)


def _confusion(totals: Tensors) -> Confusion:
    if (counts := totals.get(CONFUSION)) is None:
        return []
    return [(int(row), int(column), round(counts[row, column])) for row, column in zip(*counts.nonzero(), strict=True)]


def _work(result: Result) -> float:
    """A few steps are mostly noise, which is not to be scaled up any further."""
    return min(max(result.effort.work, MIN_WORK), MAX_WORK)
