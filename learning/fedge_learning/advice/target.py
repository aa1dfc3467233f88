"""What is to be predicted: where the label is, whether it is a class or a number, and which classes there are."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from fedge_core.description import FEWEST, MOST_VALUES
from fedge_core.errors import DataError, listed, nearest
from fedge_core.names import fold
from fedge_learning.advice.pool import Pool, Pooled, merged
from fedge_learning.advice.sheet import Sheet

CLASS_NAMES = "label", "labels", "class", "activity", "y"
LABEL_NAMES = *CLASS_NAMES[:-1], "target", "outcome", "y"
CODE_NAMES = "class_id", "label_id", "activity_id"
MOST_CODES = 20  # a label with more whole numbers than this is a quantity, unless its name says otherwise
MOST_CLASSES = 1000
LAST = "the last column, which has few values"


class NoLabel(DataError):
    """Nothing in the data shows what is to be predicted."""


@dataclass(frozen=True)
class Target:
    column: Pooled | None  # None if the label is the folder's name
    counts: dict[str, Counter[str]]  # for each device, the rows of each class; empty for regression
    reason: str = ""  # why it is taken for the label, if that is a guess
    fewest: int = FEWEST  # rows of a class
    watched: bool = False  # for anomalies, where samples need no label, and there may be none at all

    @property
    def classes(self) -> Counter[str]:
        """Those with enough rows to learn from, in order."""
        total = merged(self.counts.values())
        return Counter({name: total[name] for name in sorted(total, key=_natural) if total[name] >= self.fewest})

    def is_on(self, device: str) -> bool:
        if self.watched:
            return True
        if self.column:
            return device in self.column.each and self.column.each[device].count >= FEWEST
        return self.counts[device].total() >= FEWEST

    def rows(self, pool: Pool) -> int:
        """That have a label, or need none."""
        if self.watched:
            return pool.rows
        return self.classes.total() or round(pool.rows * (1 - (self.column.missing if self.column else 0)))


def find(pool: Pool, label: str | None, folders: bool, task: str | None) -> Target:
    if label and pool.format != "text":
        place = "the array y" if pool.format == "arrays" else "their folder's name"
        raise DataError(f"these files have no label column, and are labelled by {place}; leave --label out")
    if label:
        column, reason = _named(pool, label), ""
    elif guess := None if folders else _guessed(pool):
        column, reason = guess
    elif len(pool.folders) > 1:
        if task == "regression":
            raise DataError("--task regression needs a label column; the folders' names are classes")
        return of_folders(pool)
    elif pool.format == "text" and not folders:
        names = [column.name for column in pool.columns.values() if column.kind in ("number", "text")]
        raise NoLabel(
            f"cannot tell what to predict; give --label with one of {listed(names, 30)}, "
            "or --folders if each file's folder is its class"
        )
    else:
        unless = "the files have no array y, so " * (pool.format == "arrays")
        raise NoLabel(f"{unless}the files' folders must name at least two classes, as in DATA/DEVICE/CLASS/FILE")
    if pool.format == "arrays" and any(own.count > pool.devices[device].rows for device, own in column.each.items()):
        raise DataError("y must hold one label for each sample; if it is one-hot, save y.argmax(1)")
    return _of_column(column, reason, task)


def among(pool: Pool, target: Target, task: str | None) -> Target:
    """The same label, as only these devices have it."""
    if target.watched:  # only held-out devices may have labels
        return replace(target, column=target.column and pool.columns.get(fold(target.column.name), target.column))
    if not target.column:
        return of_folders(pool)
    return _of_column(pool.columns[fold(target.column.name)], target.reason, task)


def of_folders(pool: Pool) -> Target:
    """A folder of text files with under a hundredth of the largest's rows holds a logger's settings, or the like."""
    fewest = max(FEWEST, max(pool.folders.values(), default=0) // 100 * (pool.format == "text"))
    return Target(None, {device: merged([found.folders]) for device, found in pool.devices.items()}, fewest=fewest)


def _of_column(column: Pooled, reason: str, task: str | None) -> Target:
    if column.kind in ("empty", "timestamp"):
        raise DataError(f'"{column.name}" cannot be the label: it is {"empty" if not column.each else "a timestamp"}')
    if task == "regression" or (not task and column.kind != "text" and not _is_code(column)):
        if column.kind == "text":
            raise DataError(f'--task regression needs numbers, and "{column.name}" holds text')
        return Target(column, {}, reason)
    if column.distinct is None:
        raise DataError(
            f'"{column.name}" has over {MOST_VALUES} different values on a device, too many to take for classes; '
            "if it should hold numbers, some cell of it holds text"
        )
    return Target(column, {device: merged([own.values]) for device, own in column.each.items()}, reason)


def write(sheet: Sheet, pool: Pool, target: Target) -> None:
    column, classes = target.column, target.classes
    if not column:
        sheet.set("data", "label_from", "folder", "a file's class is the name of its folder")
    elif pool.format == "text":
        sheet.set("data", "label", column.name, target.reason and f"a guess: {target.reason}")
    guessed = f" (a guess: {target.reason}; --label names another)" if target.reason else ""
    sheet.found["label"] = column.name + guessed if column else "the name of each file's folder"
    if column and column.missing:
        sheet.found["label"] += f"; {column.missing:.1%} of the rows have none, and are left out"
    if column and not target.counts:
        if column.distinct == 1:
            raise DataError(f'"{column.name}" has one value only, so there is nothing to predict')
        sheet.set("data", "task", "regression", "the label is a quantity")
        sheet.found["task"] = "regression"
        if (mean := column.typical("mean")) is not None:
            sheet.found["task"] += f"; a typical device's mean is {mean:.4g}, deviation {column.typical('spread'):.4g}"
        return

    if not 2 <= len(classes) <= MOST_CLASSES:
        raise DataError(
            f"a job needs 2 to {MOST_CLASSES} classes with at least {FEWEST} rows or images each, "
            f"and the training devices have {len(classes)}"
        )
    if column and 2 * classes.total() < sum(own.count for own in column.each.values()):
        raise DataError(
            f'most values of "{column.name}" are too rare to be classes; if it is a quantity, write it as bare numbers'
        )
    numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,15}", name) for name in classes)
    names = sorted(map(int, classes)) if numbered else list(classes)
    sheet.set("data", "classes", names, "In the order of the model's outputs.")
    if column and numbered and len(names) > 2:
        sheet.offer(
            "data",
            "label_values",
            {str(names[1]): names[2:]},
            f'If these numbers are amounts, put task = "regression" in place of the classes. To tell only {names[0]} '
            f"from the rest, cut the classes to {names[:2]} and add:",
        )
    shares = [f"{name} {count / classes.total():.0%}" for name, count in classes.items()]
    sheet.found["classes"] = f"{len(classes)}: {listed(shares, 12)}"
    for name in classes if column else ():
        if name == "NA" or (name == "-" and "+" not in classes):
            sheet.problems.append(f'"{name}" is taken for a class; if it means no label, delete it from data.classes')
    if rare := sorted(merged(target.counts.values()).keys() - classes.keys()):
        sheet.problems.append(f"left out labels that occur fewer than {target.fewest} times: {listed(rare)}")
    for device, own in target.counts.items():
        had = set(map(fold, own))
        if lacking := [name for name in classes if fold(name) not in had]:
            sheet.flag(device, f"no samples of {listed(lacking)}")


def _named(pool: Pool, label: str) -> Pooled:
    """By name, or else by position, counted from 1."""
    columns = list(pool.columns.values())
    if fold(label) in pool.columns:
        return pool.columns[fold(label)]
    if label in map(str, range(1, len(columns) + 1)):
        return columns[int(label) - 1]
    hint = nearest(label, (column.name for column in columns))
    if not pool.header:
        hint = f"the files have no header, so give its position, from 1 to {len(columns)}"
    raise DataError(f'--label: there is no column "{label}"; {hint}')


def _guessed(pool: Pool) -> tuple[Pooled, str] | None:
    if pool.format != "text":
        return (pool.columns["y"], "") if pool.format == "arrays" and "y" in pool.columns else None
    for name in LABEL_NAMES:
        if name in pool.columns and not (name == "y" and "x" in pool.columns):
            return pool.columns[name], "" if name == "label" else "its name suggests so"
    last = [*pool.columns.values()][-1]
    # The classes' names are better than their numbers.
    if not (last.kind == "text" and last.distinct and not last.steady):
        for name in filter(pool.columns.__contains__, CODE_NAMES):
            return pool.columns[name], "its name suggests so"
    # Numbers that look like classes may be a sensor's, so folders that could be classes come before them.
    fits = last.distinct if last.kind == "text" else _is_code(last) and len(pool.folders) < 2
    return (last, LAST) if fits and not last.steady else None


def _is_code(column: Pooled) -> bool:
    most = MOST_VALUES if fold(column.name) in CLASS_NAMES + CODE_NAMES else MOST_CODES
    return column.kind in ("number", "counter") and column.whole and 0 < (column.distinct or 0) <= most


def _natural(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]{1,18})", fold(name)))]
