"""Running figures for one column, in constant memory, from which its kind is judged."""

import re
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.decimals import floats, is_number
from fedge_agent.data.names import MISSING
from fedge_agent.data.times import NotATime, moments, pace, steps_of
from fedge_core.description import MOST_VALUES, Column
from fedge_core.job.data import SECONDS
from fedge_core.names import fold

Doubles = NDArray[np.float64]

NEARLY_ALL = 0.95
FREQUENT = 0.05  # share of the rows
LARGEST = 1e39  # just beyond float32
MOST_PACES = 20
TIME_WORDS = re.compile(r"t|ts|epoch|elapsed|uptime|clock|date|ticks?|(date|unix)?time(stamp)?s?|zeit")
UNIT_WORDS = {"s": r"s|secs?|seconds?", "ms": r"ms|msecs?|millis(econds?)?", "us": r"[uμ]s|usecs?|micros(econds?)?"}
UNIT_WORDS["ns"] = r"ns|nanos(econds?)?"
COUNTER_NAMES = re.compile(r"|#|unnamed: \d+|(.*[ _])?(id|index|idx|no\.?|nr\.?|row|seq|counter)")
SPREADSHEET_DAYS = 36526, 55153  # from 2000 to 2050
UNIX_TIMES = 1e9, 4e9  # seconds, from 2001 to 2096


class _Correlation:
    """Of each value with the next."""

    def __init__(self) -> None:
        self._sums = np.zeros(6)

    def add(self, values: Doubles) -> None:
        a, b = values[:-1], values[1:]
        if np.isnan(values.sum()):
            known = ~np.isnan(a + b)
            a, b = a[known], b[known]
        self._sums += len(a), a.sum(), b.sum(), (a * a).sum(), (b * b).sum(), (a * b).sum()

    def value(self) -> float | None:
        n, a, b, aa, bb, ab = self._sums.tolist()
        spreads = (n * aa - a * a) * (n * bb - b * b)
        return min(1.0, max(-1.0, (n * ab - a * b) / spreads**0.5)) if n > 2 and spreads > 0 else None


class Tally:
    """Takes a column a block at a time. Neighbouring rows are compared only within a block."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = self.numbers = self.texts = 0
        self.stated_unit = ""  # in a row under the header
        self._marks = Counter[str]()
        self._times = 0
        self._origin: float | None = None  # the first number, which is taken off the others to keep sums exact
        self._sum = self._squares = 0.0
        self._whole = True
        self._values: Counter[float | str] | None = Counter()
        self._spellings: dict[str, str] = {}
        self._runs = self._steps = self._rises = self._falls = self._ones = 0
        self._paces: list[float] = []
        self._level, self._change = _Correlation(), _Correlation()

    def add_numbers(self, values: NDArray[Any]) -> None:
        """NaN is a missing value. Others are kept to a size whose powers can be summed."""
        values = values.astype(np.float64).clip(-LARGEST, LARGEST)
        self.rows += len(values)
        if not len(known := values[np.isfinite(values)]):
            return
        self.numbers += len(known)
        self._origin = float(known[0]) if self._origin is None else self._origin
        shifted = np.where(np.isfinite(values), values - self._origin, np.nan)
        self._sum += float(np.nansum(shifted))
        self._squares += float(np.nansum(shifted * shifted))
        self._whole = self._whole and bool((known == known.round()).all())
        if self._values is not None:
            found, counts = (array[: MOST_VALUES + 1].tolist() for array in np.unique(known, return_counts=True))
            self._count(dict(zip(found, counts, strict=True)))
        steps = np.diff(known)
        self._level.add(shifted)
        self._change.add(np.diff(shifted))
        self._ones += int(np.count_nonzero(steps == 1))
        self._add_steps(steps)

    def add_texts(self, cells: list[str]) -> None:
        self.rows += len(cells)
        self.add_marks(cells)
        counts = Counter[float | str]()
        for cell, count in Counter(cells).items():
            # "None" is a category as often as it is a missing value.
            if (name := fold(cell)) not in MISSING or name == "none":
                counts[name] += count
                if self._values is not None and len(self._spellings) <= MOST_VALUES:
                    self._spellings.setdefault(name, " ".join(cell.split()))
        self.texts += counts.total()
        self._count(counts)
        if counts and self._times == self.texts - counts.total():
            with suppress(NotATime):
                steps = steps_of(moments(cells))
                self._times = self.texts
                self._add_steps(steps[~np.isnan(steps)])
                return
        self._runs += bool(counts) + sum(map(str.__ne__, cells, cells[1:]))

    def add_marks(self, cells: list[str]) -> None:
        for cell in set(cells):
            if cell.strip() in ("-", "NA"):
                self._marks[cell.strip()] += cells.count(cell)

    def _marks_as_words(self) -> Counter[str]:
        """Among few words, a "-" beside "+" is one of them, and so is a frequent "-" or "NA". Rare ones are gaps."""
        if self._values is None:
            return Counter()
        fewest = {"-": 0 if "+" in self._values else FREQUENT * self.rows, "NA": FREQUENT * self.rows}
        return Counter({mark: count for mark, count in self._marks.items() if count >= fewest[mark]})

    def _count(self, counts: dict[Any, int]) -> None:
        if self._values is not None:
            self._values.update(counts)
            self._values = self._values if len(self._values) <= MOST_VALUES else None

    def _add_steps(self, steps: Doubles) -> None:
        rises, falls = int(np.count_nonzero(steps > 0)), int(np.count_nonzero(steps < 0))
        self._steps, self._rises, self._falls = self._steps + len(steps), self._rises + rises, self._falls + falls
        self._runs += 1 + rises + falls
        if falls <= (1 - NEARLY_ALL) * rises and len(self._paces) < MOST_PACES and (measured := pace(steps)):
            self._paces.append(measured[0])

    def knows(self, cell: str) -> bool:
        """Whether the cell adds no new value to a column of few."""
        if self._values is None or fold(cell) in self._values or (self.is_numeric and not self._whole):
            return True
        if cell.strip() in self._marks:
            return True
        return is_number(cell) and float(floats([cell], cell)[0]) in self._values

    @property
    def is_numeric(self) -> bool:
        return self.numbers > self.texts

    def column(self) -> Column:
        count, kind = self.numbers + self.texts, self._kind()
        named = self._marks_as_words() if kind == "text" else Counter[str]()
        count += named.total()
        for value, times in (self._values or {}).items():
            named[self._spellings.get(value, value) if isinstance(value, str) else f"{value:.15g}"] += times
        unit = self._unit() if kind == "timestamp" and self.is_numeric else None
        seconds = SECONDS[unit] if unit else None if self.is_numeric else 1.0
        shift = self._sum / max(1, self.numbers)
        is_number = kind == "number" and self._origin is not None
        return Column(
            name=self.name,
            kind=kind,
            count=count,
            missing=1 - count / self.rows if self.rows else 0.0,
            mean=(self._origin or 0) + shift if is_number else None,
            spread=max(0.0, self._squares / self.numbers - shift * shift) ** 0.5 if is_number else None,
            whole=self.is_numeric and self._whole,
            distinct=None if self._values is None else len(named),
            values=dict(named.most_common()) if kind != "timestamp" else {},
            smoothness=self._level.value() if is_number else None,
            step_correlation=self._change.value() if is_number else None,
            run=count / self._runs if self._runs else None,
            rate=median(self._paces) / seconds if kind == "timestamp" and self._paces and seconds else None,
            unit=unit,
        )

    def _kind(self) -> Literal["number", "text", "timestamp", "counter", "empty"]:
        if not self.numbers + self.texts:
            return "empty"
        if not self.is_numeric:
            return "timestamp" if self._times == self.texts else "text"
        # Sorted labels rise too, but seldom; a sensor that drifts upward falls now and then.
        rising = self._rises > 2 and self._falls <= (1 - NEARLY_ALL) * self._rises
        words = self._words()
        is_clock = any(map(TIME_WORDS.fullmatch, words)) or self._unix_unit() or (len(words) == 1 and self._unit())
        if rising and is_clock:
            return "timestamp"
        if self._whole and self._steps > 2 and self._ones >= NEARLY_ALL * self._steps and self.numbers / self._runs < 2:
            # The hour of the day counts up as well.
            return "counter" if self._values is None or not self._falls or self.name == "" else "number"
        if self._steps > 20 and self._rises == self._steps:
            return "counter"
        is_name = self._whole and self._rises + self._falls >= NEARLY_ALL * self._steps > 2
        return "counter" if is_name and COUNTER_NAMES.fullmatch(fold(self.name)) else "number"

    def _words(self) -> list[str]:
        return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)))

    def _unit(self) -> str | None:
        written = [*self._words(), fold(self.stated_unit).strip("[]()")]
        named = (unit for unit, words in UNIT_WORDS.items() if any(re.fullmatch(words, w) for w in written))
        return next(named, None) or self._unix_unit() or (None if self._whole else self._plain_seconds())

    def _plain_seconds(self) -> str | None:
        """A column called "time" that rises by less than one a row."""
        is_time = any(map(TIME_WORDS.fullmatch, self._words()))
        is_day = SPREADSHEET_DAYS[0] < (self._origin or 0) < SPREADSHEET_DAYS[1]
        return "s" if is_time and not is_day and self._paces and median(self._paces) > 1.5 else None

    def _unix_unit(self) -> str | None:
        first = self._origin or 0
        return next((unit for unit, size in SECONDS.items() if UNIX_TIMES[0] < first * size < UNIX_TIMES[1]), None)
