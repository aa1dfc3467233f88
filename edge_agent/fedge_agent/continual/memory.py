"""The samples that a board remembers: as many of each class as of any other, within its owner's limit.

Of each class it keeps those whose keys draw the lowest lots. That is a uniform sample of all that the board has had,
and it needs no count of what has gone before.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedge_agent.continual import files
from fedge_agent.continual.marks import Marks, located, name_mark, portions
from fedge_agent.continual.sides import TRAIN, VALIDATION, Sides
from fedge_agent.data.samples import Flags, Floats, Integers, Samples, Targets, in_bytes
from fedge_agent.data.unlabelled import has_label
from fedge_core.job import Data
from fedge_core.tensors import Tensors

MOST, MOST_UNGROUPED = 200, 1000  # samples: of each class, and in all where there are no classes
HEADER = 400  # bytes of a file that are not its samples', at most
MOST_REPEATS = 20  # of a sample in an epoch
FIELDS = "keys", "groups", "sides", "labels", "x", "y"  # `groups` holds each one's class, by name, or 0


def renewed(held: Tensors, samples: Samples, marks: Marks, sides: Sides, spec: Data, room: int) -> Tensors:
    """The choice from what is held and what the board has now, which replaces any copy of itself."""
    live = np.flatnonzero(np.isin(sides, (TRAIN, VALIDATION)) & has_label(samples.labels[:]))
    live = live[np.unique(marks.keys[live], return_index=True)[1]]
    groups = marks.labels * (bool(spec.classes) and not samples.annotations)

    def rows(indices: Integers) -> Tensors:
        x, y = samples.take(indices)
        values = marks.keys[indices], groups[indices], sides[indices], samples.labels[:][indices]
        return dict(zip(FIELDS, (*values, in_bytes(x) if spec.kind == "images" else x, y), strict=True))

    one = rows(np.arange(1))
    gone = _chosen(held, _gone(held, marks)) if held else _chosen(one, np.arange(0))
    keys, before = np.concatenate([gone["keys"], marks.keys[live]]), len(gone["keys"])
    kept = _balanced(keys, np.concatenate([gone["groups"], groups[live]]), _capacity(one, room))
    fresh = np.sort(live[kept[before:]])
    return _joined([_chosen(gone, kept[:before]), *(rows(fresh[some]) for some in portions(len(fresh), spec))])


def cut_down(path: Path, room: int) -> None:
    if held := files.read(path):
        kept = _balanced(held["keys"], held["groups"], _capacity(held, room))
        files.write(path, held | _chosen(held, kept))


def recalled(held: Tensors, marks: Marks, side: int, spec: Data) -> Samples:
    """Those of one side that the board no longer has, unless the job lacks their class or they lack a channel."""
    gone = _chosen(held, _gone(held, marks) & (held["sides"] == side))
    if spec.window:
        gone = _chosen(gone, np.delete(np.isnan(gone["x"]).any(2), spec.optional_places, 1).sum(1) == 0)
    if gone["groups"].any():
        names, classes = zip(*((name_mark(label), number) for label, number in spec.labels), strict=True)
        found = located(gone["groups"], np.array(names), 0)
        gone = _chosen(gone | {"labels": np.array(classes)[found]}, found >= 0)
    return Samples([gone["x"]], np.arange(len(gone["x"])), gone["labels"], [gone["y"]] * (gone["y"].ndim > 1))


def practice(live: Targets, remembered: Targets) -> Integers:
    """An epoch, as indices into the two end to end. Remembered samples are repeated, until their class is as large as
    the mean of those that the board has.
    """
    epoch = [np.arange(len(live) + len(remembered))]
    if live.dtype.kind == "i" and len(live := live[has_label(live)]):
        sizes = np.bincount(live, minlength=remembered.max() + 1)
        for label in np.unique(remembered):
            own = len(epoch[0]) - len(remembered) + np.flatnonzero(remembered == label)
            wanted = min(round(sizes[sizes > 0].mean()) - sizes[label], MOST_REPEATS * len(own))
            epoch.append(np.resize(own, max(0, wanted - len(own))))
    return np.concatenate(epoch)


class Together(Samples):
    """The board's samples and then the remembered ones. Each kind is read in its own way."""

    def __init__(self, live: Samples, remembered: Samples, positions: Integers | None = None) -> None:
        labels = np.concatenate([live.labels[:], remembered.labels[:]])
        positions = np.arange(len(labels)) if positions is None else positions
        super().__init__([], positions, labels[positions], live.annotations)
        self._live, self._remembered = live, remembered

    def take(self, indices: Integers) -> tuple[Floats, Targets]:  # type: ignore[override]
        positions = self.positions[indices]
        first = positions < len(self._live)
        asked = (self._live, positions[first]), (self._remembered, positions[~first] - len(self._live))
        x, y = zip(*(samples.take(some) for samples, some in asked if len(some)), strict=True)
        order = np.argsort(np.argsort(~first, kind="stable"))
        return np.concatenate(x)[order], np.concatenate(y)[order]

    def where(self, chosen: Flags | Integers) -> "Together":
        return Together(self._live, self._remembered, self.positions[chosen])


def _gone(held: Tensors, marks: Marks) -> Flags:
    return located(held["keys"], marks.keys, marks.reach) < 0


def _capacity(some: Tensors, room: int) -> int:
    return max(0, room - HEADER) // max(1, sum(some[name][:1].nbytes for name in FIELDS))


def _balanced(keys: Integers, groups: Integers, capacity: int) -> Flags:
    """Every class's first, then every class's second, and so on."""
    lots = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # a store's keys are in sequence
    order, ranks = np.lexsort((lots, groups)), np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(groups[order], groups[order])
    kept = np.zeros(len(keys), bool)
    kept[np.lexsort((lots, ranks))[:capacity]] = True
    return kept & (ranks < (MOST if groups.any() else MOST_UNGROUPED))


def _chosen(arrays: Tensors, which: Flags | Integers) -> Tensors:
    return {name: arrays[name][which] for name in FIELDS}


def _joined(each: Iterable[Tensors]) -> Tensors:
    listed = list(each)
    return {name: np.concatenate([arrays[name] for arrays in listed]) for name in FIELDS}
