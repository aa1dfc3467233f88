"""A job that finds anomalies: for data with no labels, or with labels of which some mean normal running."""

from collections.abc import Sequence
from dataclasses import replace

from fedge_core.errors import DataError, listed, nearest
from fedge_core.names import fold
from fedge_learning.advice import target
from fedge_learning.advice.pool import Pool, merged
from fedge_learning.advice.samples import Layout
from fedge_learning.advice.sheet import Sheet
from fedge_learning.advice.target import Target

NORMAL_NAMES = "normal", "healthy", "ok", "good", "baseline", "none", "0", "false"
BACKBONE = "facebook/dinov2-small"
UNLABELLED = Target(None, {}, watched=True)


def find(pool: Pool, label: str | None, folders: bool, normal: Sequence[str]) -> Target:
    """Folders may be days and a last column a sensor's, so those are labels only if one of them means normal."""
    try:
        found = target.find(pool, label, folders, "classification" if label or normal else None)
    except target.NoLabel:
        if not (normal or folders):
            return UNLABELLED
        if len(pool.folders) != 1:
            raise DataError(
                "--normal and --folders need labels, and none were found; name their column with --label"
            ) from None
        found = target.of_folders(pool)
    named = found.column and found.reason != target.LAST
    obvious = not (found.column and found.column.kind != "text") and any(
        fold(n) in NORMAL_NAMES for n in _labels(found)
    )
    return replace(found, watched=True) if named or obvious or normal or folders else UNLABELLED


def write(sheet: Sheet, pool: Pool, goal: Target, layout: Layout, normal: Sequence[str], asked: bool) -> None:
    sheet.set("data", "task", "anomaly", "learns normal running, and raises alarms; see docs/anomalies.md")
    sheet.found["task"] = "anomaly detection"
    if goal.counts:
        _write_normal(sheet, pool, goal, normal)
    else:
        sheet.offer("data", "normal", ["healthy"], "All data is taken for normal. To score on labelled faults, add:")
        sheet.found["label"] = "none, so all the data is taken for normal running"
    if not asked and not goal.counts:
        names = [column.name for column in pool.columns.values() if column.kind in ("number", "text")]
        other = "to tell classes apart, lay the files out as DATA/DEVICE/CLASS/FILE"
        other = f"to predict a column, give --label with one of {listed(names, 30)}" if pool.format == "text" else other
        sheet.problems.append(f"no label was found, so this job finds anomalies; {other}")
    if layout.kind == "images":
        sheet.set("model", "backbone", BACKBONE, "anomalies are found in its features; each board is sent 20 MB once")
    elif layout.is_sound:
        sheet.offer("model", "mel_bands", 64, "For sound, in place of 48 even bands:")
    samples = float(f"{pool.rows * layout.samples_per_row:.2g}")
    sheet.found["training"] = f"a mixture of Gaussians, from sums; about {samples:,.0f} samples in all"


def _write_normal(sheet: Sheet, pool: Pool, goal: Target, asked: Sequence[str]) -> None:
    labels = _labels(goal)
    for name in asked:
        if fold(name) not in map(fold, labels):
            raise DataError(f'--normal: no sample has the label "{name}"; {nearest(name, labels)}')
    normal = list(asked) or [name for name in labels if fold(name) in NORMAL_NAMES] or [_commonest(pool, goal)]
    guessed = not asked and (len(labels) > 1 or fold(labels[0]) not in NORMAL_NAMES)
    if not goal.column:
        sheet.set("data", "label_from", "folder", "a file's label is the name of its folder")
    elif pool.format == "text":
        sheet.set("data", "label", goal.column.name)
    sheet.set("data", "normal", normal, "a guess; " * guessed + "any other label marks an anomaly, which only scores")
    sheet.found["label"] = goal.column.name if goal.column else "the name of each file's folder"
    sheet.found["classes"] = f"normal: {listed(normal, 12)}" + " (a guess; --normal names others)" * guessed
    if others := [name for name in labels if fold(name) not in map(fold, normal)]:
        sheet.found["classes"] += f"; anomalous: {listed(others, 12)}"


def _commonest(pool: Pool, goal: Target) -> str:
    """On the training devices. Where most rows have no label, those are the normal ones, and the labels mark faults."""
    if goal.column and (goal.column.typical("missing") or 0) > 0.5:
        return NORMAL_NAMES[0]
    counts = merged(own for device, own in goal.counts.items() if device in pool.devices)
    return counts.most_common(1)[0][0] if counts else _labels(goal)[0]


def _labels(goal: Target) -> list[str]:
    """The commonest first."""
    return [name for name, _ in merged(goal.counts.values()).most_common()]
