"""Labels as written in files, matched to the job's classes. A label is never guessed."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

import numpy as np
from msgspec import Struct, field

from fedge_agent.data.names import MISSING, NUMBER, Names, quoted
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import Integers
from fedge_agent.data.sources import Source
from fedge_core.job import Data
from fedge_core.job.data import ANOMALOUS, NORMAL
from fedge_core.names import fold

# Similarity as difflib measures it: "idel" to "idle" is 0.75, "abnormal" to "normal" 0.86, "lying" to "laying" 0.91.
SIMILAR = 0.75
MISSPELT = 0.9

# A label column that holds timestamps must not cost memory, or a search for similar names, on every row.
MOST_STRANGERS = 100
LARGEST = float(np.finfo(np.float32).max)
LEFT_OUT = -2  # in place of a class
UNSORTED = "unlabelled", "unlabeled"  # folders


class Met(Struct, array_like=True):
    """The labels that were read."""

    classes: set[int] = field(default_factory=set)
    # By label that is no class: the class that it resembles, and its first file and line.
    strangers: dict[str, tuple[str | None, str, int | None]] = field(default_factory=dict)
    by_position: set[bool] = field(default_factory=set)  # how integers in arrays were understood

    def merge(self, other: "Met") -> None:
        self.classes |= other.classes
        self.by_position |= other.by_position
        for name, where in other.strangers.items():
            if len(self.strangers) < MOST_STRANGERS:
                self.strangers.setdefault(name, where)


class Labels:
    """Numbers the labels of one device or file, and keeps track of those that are not among the classes."""

    def __init__(self, spec: Data, notes: Notes, unit: str) -> None:
        self._classes, self._watches = spec.class_names or tuple(map(str, spec.normal)), spec.watches
        self._notes, self._blank = notes, spec.blank
        self.unit = unit
        self.names = Names(spec.labels)
        self.type = np.int64 if spec.named else np.float32
        self.met = Met()

    def fresh(self, notes: Notes) -> "Labels":
        other = copy(self)
        other._notes, other.met = notes, Met()
        return other

    def begins_another(self, label: str) -> bool:
        """Whether this could be the start of some other class, or of a label met before."""
        start, own, known = fold(label), self.names.find(label), [*self.names.by_name, *self.met.strangers]
        return any(name.startswith(start) and self.names.find(name) != own for name in known)

    def one(self, label: str, count: int, source: Source, line: int | None = None) -> int | float | None:
        """The class, or the target, that a label gives to `count` rows."""
        name = fold(label)
        if self._watches:
            return self._normal_or_not(label, count, source, line)
        if self._classes and (index := self.names.find(label)) is not None:
            self.met.classes.add(index)
            return index
        if name in MISSING and self._blank is not None:
            return self._blank
        if name in MISSING:
            if self.unit != "row":  # a recording is seldom labelled from end to end
                self._notes.add(count, self.unit, "with no label", source, line)
        elif self._classes:
            self._stranger(name, count, source, line)
        elif NUMBER.fullmatch(name) and abs(target := float(name.replace(",", "."))) <= LARGEST:
            return target
        elif self._blank is not None:
            return self._blank
        else:
            self._notes.add(count, self.unit, "whose label is not a number", source, line)
        return None

    def number(self, names: list[str], codes: Integers, source: Source, lines: Sequence[int] | None = None) -> Integers:
        """The class of each row, or LEFT_OUT, from the distinct labels and each row's position among them."""
        numbers = np.empty(len(names), np.int64)
        # Labels are in the order in which they are met.
        firsts = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(names))).tolist()
        for code, (name, count, row) in enumerate(zip(names, np.bincount(codes).tolist(), firsts, strict=True)):
            index = self.one(name, count, source, lines[row] if lines else None)
            numbers[code] = LEFT_OUT if index is None else index
        return numbers.take(codes)

    def folder_of(self, source: Source, data: Path) -> str:
        """The name of the folder that labels a file: of those from `data` down, the one that names a class."""
        path, top = source.path.absolute(), data.absolute()
        above = path.parts[min(len(top.parts), len(path.parts) - 1) - 1 : -1]
        # The device's own folder may be called "1" by chance.
        inner = above[1:] or above
        named = {index: name for name in inner if (index := self.names.find(name)) is not None}
        if len(named) > 1:
            raise source.error("is inside the folders of two classes; rename the one that is not its class")
        unsorted = (len(above) == 1 and self._classes) or any(fold(name) in UNSORTED for name in above)
        return next(iter(named.values()), "" if unsorted and self._blank is not None else above[-1])

    def check(self, data: Source) -> None:
        """Stops if nothing is labelled with a class, or if a misspelling costs the device a whole class."""
        met = self.met
        if self._classes and not met.classes and (met.strangers or self._blank is None):
            if not met.strangers:
                raise data.error(self._notes.explain(f"no {self.unit} has a label"))
            known = "data.normal" if self._watches else "the job's classes"
            cause = f"no label is among {known} ({_some(self._classes)})"
            if self._blank is not None:
                cause += f', and files with no label belong at the top or in a folder "{UNSORTED[0]}"'
            raise data.error(f"{cause}; the labels found are {_some(list(met.strangers))}", cause)
        for name, (similar, file, line) in met.strangers.items():
            if similar and self.names.find(similar) not in met.classes and _similarity(name, similar) >= MISSPELT:
                cause = (
                    f"looks like a misspelling of the class {quoted(similar)}, which no {self.unit} has; "
                    "correct the label or data.classes, or clear the label if it means something else"
                )
                source = Source(data.path if data.path.is_file() else data.path / file, file)
                raise source.error(f"the label {quoted(name)} {cause}", f"a label {cause}", line)

    def _normal_or_not(self, label: str, count: int, source: Source, line: int | None) -> int | None:
        """Where the job names no normal labels, all is taken for normal."""
        name, strangers = fold(label), self.met.strangers
        if not self._classes or name in MISSING or self.names.find(label) is not None:
            self.met.classes.add(NORMAL)
            return NORMAL
        if name not in strangers and len(strangers) < MOST_STRANGERS:
            # A longer word, such as "unhealthy", is no slip.
            others = [other for other in self.names.by_name if not name.endswith(other)]
            strangers[name] = _resembled(name, others, MISSPELT), source.name, line
        if name in strangers and strangers[name][0]:
            self._stranger(name, count, source, line)
            return None
        return ANOMALOUS

    def _stranger(self, name: str, count: int, source: Source, line: int | None) -> None:
        strangers = self.met.strangers
        if name not in strangers and len(strangers) < MOST_STRANGERS:
            strangers[name] = _resembled(name, self.names.by_name, SIMILAR), source.name, line
        similar = strangers[name][0] if name in strangers else None
        reason = f"may be a misspelling of {quoted(similar)}" if similar else "is not among the job's classes"
        self._notes.add(count, self.unit, f"whose label {reason}", source, line)


def _resembled(name: str, others: Iterable[str], least: float) -> str | None:
    """Names that differ in a digit, like fault1 and fault2, are no slips."""
    digits = re.findall(r"\d", name)
    candidates = [other for other in others if re.findall(r"\d", other) == digits]
    return next(iter(get_close_matches(name, candidates, 1, least)), None)


def _similarity(first: str, second: str) -> float:
    """Leaves out spaces and punctuation, so that "sit down" is the same as "sit_down"."""
    return SequenceMatcher(None, re.sub(r"[\W_]", "", first), re.sub(r"[\W_]", "", second)).ratio()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:12])) + (", ..." if len(names) > 12 else "")
