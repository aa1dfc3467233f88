"""Draws a comparison. It uses no window and none of pyplot's state, so a caller's own figures are left alone."""

import warnings
from collections.abc import Callable, Mapping
from io import BytesIO
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedge import display
from fedge.standings import heading, is_share, score
from fedge_coordinator.comparison import sheet
from fedge_coordinator.comparison.records import BASELINES, Comparison
from fedge_core import tasks
from fedge_core.disk import write_atomically

METHOD, BASELINE, WORST = "#1f6fb2", "#808080", "#c8402f"
MOST_MATRICES, MOST_NAMED, MOST_WRITTEN = 6, 40, 12  # the last two are classes
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}  # so that users' names stay text


def draw(found: Comparison, folder: Path) -> None:
    plots = {sheet.PLOT: _standings} | ({sheet.CONFUSION_PLOT: _confusions} if found.classes else {})
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        for name, plot in plots.items():
            plot(found).savefig(image := BytesIO(), format="png", dpi=130)
            write_atomically(folder / name, image.getvalue(), private=False)


def _standings(found: Comparison) -> Figure:
    standings, metric = found.standings, found.metric
    figure = Figure(figsize=(12, 1.9 + 0.45 * len(standings)), layout="constrained")
    scores, gaps, traffic, time = figure.subplots(1, 4, sharey=True, width_ratios=(5, 3, 1.5, 1.5))
    scale, unit = (100, ", %") if is_share(metric) else (1, "")
    for place, (name, each) in enumerate(standings.items()):
        colour = BASELINE if name in BASELINES else METHOD
        values, first = scale * np.array(list(each.domains.values())), place == 0
        scores.plot(values, [place + 0.2] * len(values), "o", color=colour, alpha=0.35, ms=4, label="domain" * first)
        scores.plot(scale * each.worst, place + 0.2, "o", color=WORST, ms=4, label="worst domain" * first)
        mean, label = scale * each.mean, "mean, and its deviation over domains" * first
        scores.errorbar(mean, place, xerr=scale * (each.spread or 0), fmt="D", color=colour, capsize=3, label=label)
        scores.text(mean, place - 0.14, score(metric, each.mean), ha="center", va="bottom")
        if gap := each.difference:
            gaps.errorbar(scale * gap.mean, place, xerr=scale * (gap.margin or 0), fmt="D", color=colour, capsize=3)
    names = [name + f"\n({each.failed} failed)" * bool(each.failed) for name, each in standings.items()]
    scores.set_yticks(range(len(names)), names)
    scores.set_ylim(len(names) - 0.5, -0.7)
    scores.set_xlabel(f"{tasks.metric(metric).title} on unseen domains{unit}")
    gaps.axvline(0, color="black", linewidth=0.8)
    gaps.set_xlabel(f"difference from {found.reference}, with its 95% interval")
    methods = {place: each for place, (name, each) in enumerate(standings.items()) if name not in BASELINES}
    _bars(traffic, {place: each.bytes for place, each in methods.items()}, display.size, "traffic")
    _bars(time, {place: each.seconds for place, each in methods.items()}, display.duration, "fleet time")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    figure.suptitle(heading(found))
    figure.legend(loc="outside lower left", ncols=3, frameon=False)
    return figure


def _bars(axes: Axes, values: Mapping[int, float], words: Callable[[float], str], title: str) -> None:
    bars = axes.barh(list(values), list(values.values()), 0.45, color=METHOD, alpha=0.6)
    axes.bar_label(bars, [words(value) for value in values.values()], padding=3)
    axes.set(xlim=(0, 1.7 * max(values.values(), default=0) or 1), xticks=[], xlabel=title)


def _confusions(found: Comparison) -> Figure:
    """The reference method's is always among them."""
    kept = sorted(found.standings, key=lambda name: name != found.reference)[:MOST_MATRICES]
    names, classes = [name for name in found.standings if name in kept], found.classes
    columns, side = min(len(names), 3 if len(names) != 4 else 2), 2.5 + 0.3 * min(len(classes), 20)
    rows = ceil(len(names) / columns)
    figure = Figure(figsize=(side * columns, side * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        counts = np.zeros((len(classes), len(classes)))
        for true, answer, count in found.standings[name].confusion:
            counts[true, answer] = count
        shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="answer", ylabel="true class")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        if len(classes) <= MOST_NAMED:
            axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
            axes.set_yticks(range(len(classes)), classes)
        for y, x in np.argwhere(shares >= 0.5).tolist() if len(classes) <= MOST_WRITTEN else ():
            colour = "white" if shares[y, x] > 55 else "black"
            axes.text(x, y, f"{shares[y, x]:.0f}", ha="center", va="center", color=colour)
    figure.suptitle("Answers on unseen domains, in percent of each class")
    return figure
