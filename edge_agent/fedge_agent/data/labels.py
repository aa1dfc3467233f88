"""Labels as written in files, matched to the job's classes. A label is never guessed."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from difflib import SequenceMatcher, get_close_matches

import numpy as np

from fedge_agent.data.names import NUMBER, fold, quoted
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import UNLABELLED, Integers
from fedge_agent.data.sources import Source

# Similarity as difflib measures it: "idel" to "idle" is 0.75, "abnormal" to "normal" 0.86, "lying" to "laying" 0.91.
SIMILAR = 0.75
MISSPELT = 0.9

# A label column that holds timestamps must not cost memory, or a search for similar names, on every row.
MOST_STRANGERS = 100


class Labels:
    """Numbers the labels of one device, and keeps track of those that are not among the classes."""

    def __init__(self, classes: Sequence[str], notes: Notes, unit: str) -> None:
        self._classes = classes
        self._notes = notes
        self._unit = unit
        self._by_name = {fold(name): index for index, name in enumerate(classes)}
        self._by_value = {_value(name): index for name, index in self._by_name.items() if NUMBER.fullmatch(name)}
        self.seen: set[int] = set()
        self._strangers: dict[str, tuple[str | None, Source, int | None]] = {}

    @property
    def are_numbers(self) -> bool:
        return all(map(NUMBER.fullmatch, self._by_name))

    def find(self, label: str) -> int | None:
        """The class that a label names."""
        name = fold(label)
        if name not in self._by_name and NUMBER.fullmatch(name):
            return self._by_value.get(_value(name))
        return self._by_name.get(name)

    def begins_another(self, label: str) -> bool:
        """Whether this could be the start of some other class, or of a label met before."""
        start, own = fold(label), self.find(label)
        return any(name.startswith(start) and self.find(name) != own for name in [*self._by_name, *self._strangers])

    def number(self, labels: list[str], source: Source, lines: Sequence[int] | None = None) -> Integers:
        """The class of each label, or UNLABELLED."""
        numbers = {}
        for label, count in Counter(labels).items():
            index = self.find(label)
            numbers[label] = UNLABELLED if index is None else index
            if index is not None:
                self.seen.add(index)
            elif label.strip():
                name = fold(label)
                if name not in self._strangers and len(self._strangers) < MOST_STRANGERS:
                    self._strangers[name] = self._similar(name), source, lines[labels.index(label)] if lines else None
                self._note(name, count, source)
        return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))

    def check(self, data: Source) -> None:
        """Stops if nothing is labelled with a class, or if a misspelling costs the device a whole class."""
        if not self.seen:
            if not self._strangers:
                raise data.error(self._notes.explain(f"no {self._unit} has a label"))
            cause = f"no label is among the job's classes ({_some(self._classes)})"
            raise data.error(f"{cause}; the labels found are {_some(list(self._strangers))}", cause)
        for name, (similar, source, line) in self._strangers.items():
            if similar and self.find(similar) not in self.seen and _similarity(name, similar) >= MISSPELT:
                cause = (
                    f"looks like a misspelling of the class {quoted(similar)}, which no {self._unit} has; "
                    "correct the label or data.classes, or clear the label if it means something else"
                )
                raise source.error(f"the label {quoted(name)} {cause}", f"a label {cause}", line)

    def _similar(self, name: str) -> str | None:
        """The class that `name` may be a slip for. Names that differ in a digit, like fault1 and fault2, are not."""
        digits = re.findall(r"\d", name)
        candidates = [other for other in self._by_name if re.findall(r"\d", other) == digits]
        return next(iter(get_close_matches(name, candidates, n=1, cutoff=SIMILAR)), None)

    def _note(self, name: str, count: int, source: Source) -> None:
        similar, source, line = self._strangers.get(name, (None, source, None))
        reason = f"may be a misspelling of {quoted(similar)}" if similar else "is not among the job's classes"
        self._notes.add(count, self._unit, f"whose label {reason}", source, line)


def _value(name: str) -> Decimal:
    return Decimal(name.replace(",", "."))


def _similarity(first: str, second: str) -> float:
    """Leaves out spaces and punctuation, so that "sit down" is the same as "sit_down"."""
    return SequenceMatcher(None, re.sub(r"[\W_]", "", first), re.sub(r"[\W_]", "", second)).ratio()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:12])) + (", ..." if len(names) > 12 else "")
