"""Puts a model's scores into words."""

from collections.abc import Mapping

from fedge_coordinator.status import Status
from fedge_core.job.personal import ADAPTED, PERSONAL
from fedge_core.tasks import METRICS, TASKS, Kind, is_own, metric, scored_as

MARGIN = 0.02  # by which a model must beat the trivial answer: in a share, such as accuracy, or as a share of its error


def metrics(values: Mapping[str, float]) -> str:
    kind = scored_as(values)
    parts = [_named(name, values[name], 2 if _pooled(values) else 1) for name in METRICS if name in values]
    parts += [f"R² {values['r2']:.3f}"] if "r2" in values else []
    parts += [_named(name, value) for name, value in values.items() if is_own(name)]
    said = ", ".join([*parts, f"loss {values['loss']:.3f}" if "loss" in values else "with privacy noise"])
    return f"the devices' mean {said}" if kind and not _pooled(values) else said


def headline(values: Mapping[str, float], decimals: int = 2) -> str:
    if not (kind := scored_as(values)):
        return f"loss {values['loss']:.3f}" if "loss" in values else ""
    return _named(kind.headline, values[kind.headline], decimals).removeprefix("accuracy ")


def summary(status: Status) -> list[str]:
    lines = []
    if status.validation:
        lines.append(f"validation  {metrics(status.validation)} (round {status.validation_round})")
        lines += _own(PERSONAL, status.validation, "on validation, with each device's own model")
    if status.holdout:
        lines.append(f"held out    {metrics(status.holdout)} (round {status.holdout_round})")
        if len(domains := status.holdout_domains) > 1:
            worst = max(domains, key=lambda domain: _error(domains[domain]))
            lines.append(f"            worst of {len(domains)} domains: {worst}, {headline(domains[worst])}")
        lines += _own(ADAPTED, status.holdout, "held out, after each device adapted without labels")
    if kind := _pooled(scored := status.holdout or status.validation):
        score, where = _named(kind.headline, scored[kind.baseline]), "held out" if status.holdout else "on validation"
        lines.append(f"baseline    {score} {where}, by always {kind.trivial}")
    if status.state == "done" and (kind := _pooled(status.validation)) and _is_trivial(status.validation, kind):
        remedy = "" if kind is TASKS["anomaly"] else "; try a lower training.lr"
        lines.append(f"warning     this is no better than always {kind.trivial}{remedy}")
    elif status.state == "done" and (kind := _pooled(status.holdout)) and _is_trivial(status.holdout, kind):
        lines.append(f"warning     on the held-out domains this is no better than always {kind.trivial}")
    return lines


def _own(start: str, values: Mapping[str, float], how: str) -> list[str]:
    own = {name.removeprefix(f"{start}_"): value for name, value in values.items() if name.startswith(f"{start}_")}
    return [f"{start:<12}{metrics(own)} {how}"] if own else []


def _named(name: str, value: float, decimals: int = 2) -> str:
    return f"{metric(name).title} {metric(name).shown(value, decimals)}"


def _pooled(values: Mapping[str, float]) -> Kind | None:
    """Their task, if they are over all the samples. Under privacy they may be means of the devices' own scores."""
    return kind if (kind := scored_as(values)) and kind.baseline in values else None


def _is_trivial(values: Mapping[str, float], kind: Kind) -> bool:
    score, baseline = values[kind.headline], values[kind.baseline]
    return score < baseline + MARGIN if METRICS[kind.headline].share else score > (1 - MARGIN) * baseline


def _error(values: Mapping[str, float]) -> float:
    return METRICS[kind.headline].error(values[kind.headline]) if (kind := scored_as(values)) else 0.0
