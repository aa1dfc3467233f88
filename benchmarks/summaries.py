"""Sums up the runs of one contender, a run for each seed. Every deviation is the sample's."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from report import Row


def deviation(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def plus_minus(values: Sequence[float], decimals: int = 1) -> str:
    spread = "" if (found := deviation(values)) is None else f" ± {found:.{decimals}f}"
    return f"{fmean(values):.{decimals}f}{spread}"


def columns(runs: Sequence[Row]) -> dict[str, list[Any]]:
    return {key: [run[key] for run in runs] for key in runs[0]}


def means(runs: Sequence[Row], deviations: Collection[str] = ()) -> Row:
    """Of each figure. Those named in `deviations` are followed by theirs."""
    row: Row = {}
    for key, values in columns(runs).items():
        row[key] = fmean(values)
        if key in deviations:
            row[f"{key}_deviation"] = deviation(values)
    return row


def paired(figures: Sequence[float], baseline: Sequence[float], name: str = "points_gained") -> Row:
    """The mean gain over the baseline's run with the same seed, and that mean's standard error."""
    gains = [figure - base for figure, base in zip(figures, baseline, strict=True)]
    spread = deviation(gains)
    return {name: fmean(gains), "standard_error": spread and spread / len(gains) ** 0.5}


def megabytes(run: Any) -> float:
    """Both ways, from a run's status, state or result."""
    return (run.bytes_up + run.bytes_down) / 1e6
