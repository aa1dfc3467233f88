"""The whole run's entry for a phase, from its models'. Scores come from the pooled sums, and are no means of scores."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.records import Device, Entry, RunState, Score, confusion_of_all
from fedge_coordinator.scheduling import schedule, timings
from fedge_core import tensors
from fedge_core.learner import Learner
from fedge_core.tensors import Tensors


class Share(Struct, frozen=True):
    """One model's part in a phase, with the sums behind its scores."""

    entry: Entry
    validation: bytes | None
    domains: dict[str, bytes]  # held out

    @classmethod
    def of(cls, entry: Entry, ledger: Ledger) -> "Share":
        scored = ledger.aggregate("train" if entry.kind == "train" else "validate")
        held_out = entry.holdout.domains if entry.holdout else {}
        domains = {domain: tensors.dump(ledger.aggregate("test", domain).totals("all")) for domain in held_out}
        return cls(entry, tensors.dump(scored.totals("validation")) if entry.validation else None, domains)


def pooled(whole: RunState, shares: Sequence[Share], learner: Learner, devices: Mapping[str, Device]) -> Entry:
    entries = [share.entry for share in shares]
    counted, validation, holdout = {name for entry in entries for name in entry.counted}, None, None
    if scores := [entry.validation for entry in entries if entry.validation]:
        metrics = learner.metrics(_added(share.validation for share in shares))
        validation = Score(scores[0].round, metrics, sum(score.samples for score in scores))
    if whole.phase.kind == "score":
        missing = tuple(name for name in schedule.held_out(whole.job, devices) if name not in counted)
        holdout = _held_out(shares, learner, whole.phase.round, missing)
    return Entry(
        kind=whole.phase.kind,
        round=whole.phase.round,
        counted=tuple(sorted(counted)),
        left_out={name: why for entry in entries for name, why in entry.left_out.items()},
        validation=validation,
        holdout=holdout,
        model=whole.model,
        bytes_up=whole.bytes_up,
        bytes_down=whole.bytes_down,
        seconds=whole.seconds,
        late={name: rounds for entry in entries for name, rounds in entry.late.items()},
        work={name: work for entry in entries for name, work in entry.work.items()},
        cut=tuple(sorted(name for entry in entries for name in entry.cut)),
        timings=timings.kept({timing.device: timing for entry in entries for timing in entry.timings}),
    )


def _held_out(shares: Sequence[Share], learner: Learner, round: int, missing: tuple[str, ...]) -> Score | None:
    """A domain's devices may belong to different models."""
    scores = [share.entry.holdout for share in shares if share.entry.holdout]
    if not (names := sorted({domain for share in shares for domain in share.domains})):
        return Score(round, {}, 0, missing=missing) if missing else None
    return Score(
        round,
        learner.metrics(_added(sums for share in shares for sums in share.domains.values())),
        sum(score.samples for score in scores),
        {domain: learner.metrics(_added(share.domains.get(domain) for share in shares)) for domain in names},
        missing,
        {domain: confusion_of_all(score.confusions.get(domain, []) for score in scores) for domain in names},
        {domain: sum(score.sizes.get(domain, 0) for score in scores) for domain in names},
    )


def _added(dumps: Iterable[bytes | None]) -> Tensors:
    totals: Tensors = {}
    for dump in filter(None, dumps):
        for name, value in tensors.load(dump).items():
            totals[name] = totals.get(name, 0) + value
    return totals
