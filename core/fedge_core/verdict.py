"""When evidence shows a release to be worse, and when it is enough to pass one. docs/rollout.md gives the reasons."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from fedge_core.job import Data
from fedge_core.job.data import stride_of
from fedge_core.release import Bounds, Evidence, Fitted, Gap
from fedge_core.tasks import TASKS

# Standard errors. A fleet has many more boards than canaries, and so more chances of a false alarm.
CANARY, FLEET, CONFIDENT = 2.33, 3.09, 1.28  # one-sided: 1%, 0.1% and 10%
MARGIN = 0.05  # a loss of this much beyond the tolerance must be ruled out
FEWEST = 30  # samples, over all canaries
NOTICEABLE = 5.0  # milliseconds; a release that adds less is not slower


class Doubt(NamedTuple):
    reason: str
    thin: bool = True  # more evidence could settle it


def same_input(one: Data, other: Data) -> bool:
    keys = "kind", "task", "channels", "categories", "window", "shape", "rate", "units"
    return all(getattr(one, key) == getattr(other, key) for key in keys)


def overlap_of(spec: Data) -> float:
    """How many samples go to an independent one, since windows share rows."""
    return max(1.0, spec.window / stride_of(spec.window, spec.stride)) if spec.window else 1.0


def lag(evidence: Evidence, spec: Data) -> str:
    """Says so if the release would fall behind a live sensor, unless the one that is served does as badly."""
    period = 1000 * stride_of(spec.window, spec.stride) / spec.rate if spec.rate and spec.window else 0.0
    if period and evidence.milliseconds > max(period, 1.2 * evidence.milliseconds_before):
        return f"it takes {evidence.milliseconds:,.1f} ms a window, and one comes every {period:,.1f} ms"
    return ""


def harm(evidence: Evidence, bounds: Bounds, sure: float) -> str:
    """How one board's evidence shows, by `sure` standard errors, that the release is worse. Empty if it does not."""
    gap, balanced = evidence.gap, evidence.balanced
    if _lost(gap) > max(_allowed(evidence, bounds), sure * gap.noise):
        return described(evidence)
    if balanced and _lost(balanced) > max(bounds.tolerance, sure * balanced.noise):
        return (
            f"balanced accuracy {1 - balanced.new:.1%} against {1 - balanced.old:.1%} on {evidence.samples:,} samples"
        )
    now, before = evidence.milliseconds, evidence.milliseconds_before
    if evidence.kind == "shadow" and now > max(bounds.slowdown * before, before + NOTICEABLE):
        return f"it takes {now:,.1f} ms a sample against {before:,.1f} ms"
    return ""


def doubt(found: Sequence[Evidence], bounds: Bounds) -> Doubt | None:
    """Why all the canaries' evidence together does not pass the release. None if it does."""
    if not (groups := _by_kind(found)):
        return Doubt("no canary has evidence")
    for group in groups:
        if group.kind != "chance" and _lost(group.gap) > _allowed(group, bounds):
            return Doubt(f"it is worse over all canaries: {described(group)}", thin=group.samples < FEWEST)
    doubts = [_thinness(group, bounds) for group in groups]
    return Doubt(doubts[0]) if all(doubts) else None


def _thinness(group: Evidence, bounds: Bounds) -> str:
    lost, noise = _lost(group.gap), group.gap.noise
    if group.samples < FEWEST:
        cure = "name more with --canary, held-out boards too, or train with a larger evaluation.validation"
        return f"the canaries have {group.samples} samples between them, and {FEWEST} are needed; {cure}"
    if group.kind == "chance":
        return "" if -lost > CANARY * noise else f"it is not shown to be better than chance: {described(group)}"
    if lost + CONFIDENT * noise > _allowed(group, bounds) + MARGIN:
        return f"there are too few samples to rule out that it is worse: {described(group)}"
    return ""


def summary(found: Sequence[Evidence]) -> str:
    return "; ".join(map(described, _by_kind(found)))


def pooled(found: Sequence[Evidence]) -> Evidence:
    """Of one kind."""
    samples = sum(each.samples for each in found)
    shares = [(each.samples / max(samples, 1), each.gap) for each in found]
    gap = Gap(
        sum(share * gap.new for share, gap in shares),
        sum(share * gap.old for share, gap in shares),
        sqrt(sum((share * gap.noise) ** 2 for share, gap in shares)),
    )
    return Evidence(found[0].kind, samples, gap, None, found[0].task, any(each.trained for each in found))


def described(evidence: Evidence) -> str:
    gap, samples = evidence.gap, f"{evidence.samples:,} samples" + " that it trained on" * evidence.trained
    measure = TASKS[evidence.task].measure
    if evidence.kind == "shadow":
        differs = f"disagrees on {gap.new:.1%}" if measure else f"differs by {gap.new:.2f} deviations"
        return f"in shadow it {differs}, over {samples}"
    by = " by chance" * (evidence.kind == "chance")
    if not measure:
        return f"error {gap.new:.3f} deviations against {gap.old:.3f}{by} on {samples}"
    return f"{measure} {1 - gap.new:.1%} against {1 - gap.old:.1%}{by} on {samples}"


def of_fit(fitted: Fitted) -> str:
    scores = f"; {described(fitted.evidence)}" if fitted.evidence else ""
    if fitted.way:
        return f"serves its own model ({fitted.way} on {fitted.samples:,} samples){scores}"
    return f"serves the global model, as {fitted.note}{scores}"


def _by_kind(found: Sequence[Evidence]) -> list[Evidence]:
    """The strongest kind first. To beat chance counts only where there is nothing else to compare with."""
    served, shadow, chance = ([each for each in found if each.kind == kind] for kind in ("served", "shadow", "chance"))
    return [pooled(group) for group in ((served, shadow) if served or shadow else (chance,)) if group]


def _lost(gap: Gap) -> float:
    return gap.new - gap.old


def _allowed(evidence: Evidence, bounds: Bounds) -> float:
    return bounds.disagreement if evidence.kind == "shadow" else bounds.tolerance
