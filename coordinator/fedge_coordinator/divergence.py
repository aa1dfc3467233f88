"""Tells when training has diverged, and which model was the last good one.

It goes by the word of most training devices, so that no minority can stop a run, and no held-out domain has a say.
"""

from collections.abc import Collection, Mapping
from math import hypot
from statistics import fmean, median_high, median_low

import numpy as np

from fedge_coordinator.aggregation.aggregate import Aggregate
from fedge_coordinator.aggregation.clipping import WITNESSES
from fedge_coordinator.aggregation.ledger import Ledger
from fedge_coordinator.lineage import Diverged
from fedge_coordinator.records import Device, Good, Norms, Phase, RunState, Vigil
from fedge_coordinator.scheduling import schedule
from fedge_core.tasks import METRICS, scored_as

WILD, FAIR = 10, 2  # times the starting model's loss, or 1 if that is more; the weights' norm goes by their squares
PATIENCE = 5  # rounds of wild models: batch norm's statistics can take a few to catch up with the weights
SLIP, COLLAPSE = 0.1, 0.4  # of accuracy or R², below the best that two readings in a row have reached


def review(state: RunState, ledger: Ledger, devices: Mapping[str, Device]) -> None:
    """Of the model that a closing phase was run on. Raises `Diverged`."""
    vigil, trainers = state.vigil, set(schedule.trainers(state))
    blown = {name: why for name, why in ledger.diverged.items() if name in trainers}
    answers = {name: answer for name, answer in ledger.answers.items() if name in trainers}
    quorum, last = min(len(trainers), WITNESSES) // 2 + 1, schedule.is_last(state)
    if len(blown) > len(answers):
        # Devices that have not shown up yet are waited for once, before those that are here are asked again.
        again, vigil.blown = vigil.blown >= trainers, vigil.blown | blown.keys()
        if (
            last
            or again
            or 2 * len(vigil.blown) > min(len(trainers) + len(schedule.unheard(state, devices)), WITNESSES)
        ):
            raise Diverged(schedule.first(blown))
        return
    if not answers:
        return
    vigil.blown = set()
    if state.phase.kind == "survey" or state.job.privacy.epsilon:  # to choose a model by exact figures would leak them
        return

    scores = {name: answer.metrics for name, answer in sorted(answers.items()) if answer.metrics}
    if scores:
        loss = median_low(each["loss"] for each in scores.values())
        vigil.loss = vigil.loss or max(loss, 1.0)
        growth, how = loss / vigil.loss, f"the validation loss rose to {loss:.3g}"
    elif state.round and (norm := _norm(ledger.aggregate("train"))):
        vigil.norm = vigil.norm or max(norm, 1.0)  # weights that start from zero have a long way to grow
        growth, how = (norm / vigil.norm) ** 0.5, f"the weights grew {norm / vigil.norm:.3g} times as large"
    else:
        growth, how = 1, ""
    if growth > WILD:
        vigil.wild, vigil.accusers = vigil.wild + 1, vigil.accusers | answers.keys()
        vigil.spike = vigil.spike or how
        if last or (vigil.wild >= PATIENCE and len(vigil.accusers) >= quorum):
            raise Diverged(how)
        return
    if vigil.loss and not scores:  # nobody has scored this model, as when all of a round's updates are late
        return
    vigil.wild, vigil.accusers = 0, set()

    skills = {name: _skill(metrics) for name, metrics in scores.items()}
    score = ledger.score("train" if state.phase.kind == "train" else "validate", "validation", state.round)
    if skills:
        skill = _pooled(vigil, skills)
        vigil.first = skill if vigil.first is None else vigil.first
        if last and skill < vigil.best - COLLAPSE:
            raise Diverged(f"the devices' validation score fell from {vigil.best:.2f} to {skill:.2f}")
        # With clipped gradients the loss can come down again, to that of a model that has died.
        if vigil.spike and skill < vigil.first + SLIP and score and _is_blind(score.metrics):
            if last:
                raise Diverged(f"{vigil.spike}, and the model is now no better than a constant answer")
            return
    if growth <= FAIR and (not skills or _levels(skills.values())[1] >= vigil.best - SLIP):
        vigil.good = Good(state.model, state.round, score)


def to_ask(state: RunState, fleet: list[str]) -> list[str]:
    """If most of a phase's devices blew up, it is for the others to show whether the model is to blame."""
    blown, privacy = state.vigil.blown, state.job.privacy
    fewest = privacy.min_crowd if privacy.secure_aggregation else 1
    if not blown or len(set(schedule.trainers(state)) - blown) < fewest:
        return fleet
    return [name for name in fleet if name not in blown]


def go_back(state: RunState, cause: Diverged) -> str:
    """Put the run's record back to its last good model, from which it can be resumed. Returns what to tell its user."""
    said, good = f"training diverged in round {state.phase.round}; lower training.lr; {cause}", state.vigil.good
    state.norms = Norms()  # or updates as long as the last ones would never be cut again
    if not good:
        state.vigil = Vigil()
        return said
    state.round, state.validation, state.upset = good.round, good.validation, True
    state.holdout = state.holdout if state.holdout and state.holdout.round == good.round else None
    state.phase = Phase("train", good.round + 1, state.phase.serial)
    state.vigil = Vigil(good, state.vigil.loss, state.vigil.norm, first=state.vigil.first)
    kept = f"the model of round {good.round}" if good.round else "the starting model"
    return f"{said}. The run stopped at its last good model, which is {kept}"


def _norm(updates: Aggregate) -> float:
    """Of the tensors that they change."""
    names = [upload.tensor for upload in updates.plan.uploads if upload.privacy == "update"]
    with np.errstate(over="ignore"):
        return hypot(*(np.linalg.norm(updates.model[name].ravel()) for name in names if name.startswith("model/")))


def _pooled(vigil: Vigil, skills: dict[str, float]) -> float:
    """With the latest of other devices, since a small round may have only those whose data is easy, or hard."""
    earlier = [(name, skill) for name, skill in vigil.skills.items() if name not in skills]
    pool = [*earlier, *skills.items()][-max(WITNESSES, len(skills)) :]
    low, high = _levels([skill for _, skill in pool])
    vigil.best, vigil.skill, vigil.skills = max(vigil.best, min(low, vigil.skill)), low, dict(pool[-WITNESSES:])
    return high


def _levels(skills: Collection[float]) -> tuple[float, float]:
    """The lower and the higher of the mean and the median. Where each device has one class, the median leaps about."""
    return min(mean := fmean(skills), median_low(skills)), max(mean, median_high(skills))


def _is_blind(metrics: Mapping[str, float]) -> bool:
    kind = scored_as(metrics)
    return _skill(metrics) < (metrics.get(kind.baseline, 0) if kind and METRICS[kind.headline].share else 0) + SLIP / 2


def _skill(metrics: Mapping[str, float]) -> float:
    kind = scored_as(metrics)
    return min(1.0, max(0.0, metrics.get(kind.headline if kind and METRICS[kind.headline].share else "r2", 0.0)))
