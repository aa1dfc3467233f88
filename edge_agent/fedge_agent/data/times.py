"""A column of timestamps gives a recording's rate and its gaps. Only the steps from row to row matter."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import lru_cache
from itertools import chain
from math import nan

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.names import MISSING
from fedge_agent.data.rates import TOLERANCE, at_job_rate
from fedge_agent.data.reading import Reading, Rows
from fedge_core.names import fold

Seconds = NDArray[np.float64]

MEASURED = 4096  # rows
MOST_CHANGE = 1.5  # of the rate within a file
ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?")
WRITTEN = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?(?!\d))?[t, ]*"
    r"(?:(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(?:z|utc|([+-])(\d\d):?(\d\d)?)?)?"
)
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH_NAMED = re.compile(rf"^(?:(\d\d?)[ -])?({'|'.join(MONTHS)})[a-z]*[ -](?(1)|(\d\d?),? )(\d{{4}})")


class NotATime(ValueError):
    """Its argument is the row."""


def moments(cells: list[str]) -> Seconds:
    """Dates and times as [n, 2]: read day first, and month first. NaN where missing, or impossible that way round."""
    if ISO.fullmatch(cells[0]) and set(map(len, cells)) == {len(cells[0])}:
        with suppress(ValueError):
            return (np.array(cells, "datetime64[us]").astype(np.int64) / 1e6)[:, None].repeat(2, 1)
    seconds = np.full((len(cells), 2), nan)
    for row, cell in enumerate(map(fold, cells)):
        if cell in MISSING:
            continue
        match = WRITTEN.fullmatch(cell) or WRITTEN.fullmatch(MONTH_NAMED.sub(_in_numbers, cell))
        if not match or not (match[1] or match[2]) or not (days := _days(match[1])):
            raise NotATime(row)
        _, hour, minute, second, half, sign, zone_hour, zone_minute = match.groups("0")
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm")
        zone = (60 * int(zone_hour) + int(zone_minute)) * (-1 if sign == "-" else 1)
        clock = 60 * (60 * hours + int(minute) - zone) + float(second.replace(",", "."))
        seconds[row] = days[0] + clock, days[1] + clock
    return seconds


def _in_numbers(date: re.Match[str]) -> str:
    return f"{date[4]}-{MONTHS.index(date[2]) + 1}-{date[1] or date[3]}"


@lru_cache(256)
def _days(text: str | None) -> tuple[float, float] | None:
    if not text:
        return 0, 0
    a, b, c = map(int, re.split(r"\D", text))
    year = c if c > 99 else c + 2000
    found = []
    for order in [(a, b, c)] * 2 if a > 99 else [(year, b, a), (year, a, b)]:
        try:
            found.append(86400.0 * (date(*order) - date(1970, 1, 1)).days)
        except ValueError:
            found.append(nan)
    return None if np.isnan(found).all() else (found[0], found[1])


def steps_of(seconds: Seconds) -> Seconds:
    """From 01/02 to 02/02 is a day or a month, and the shorter is taken."""
    both = np.diff(seconds, axis=0)
    second = np.isnan(both[:, 0]) | (np.abs(both[:, -1]) < np.abs(both[:, 0]))
    return np.where(second, both[:, -1], both[:, 0])


def pace(steps: Seconds) -> tuple[float, float] | None:
    """The rows a second, and the longest step that is not a gap. A coarse clock gives many rows one timestamp."""
    ticks = np.flatnonzero(steps > 0)
    if len(ticks) < 2:
        return None
    # Midway between even steps and one lost row; more where the timestamps jitter.
    ordered = np.sort(steps[ticks])
    short, usual, long = (float(ordered[(len(ticks) - 1) * tenths // 10]) for tenths in (1, 5, 9))
    longest = 1.5 * usual if short > 0.99 * usual else max(1.5 * long, long + 4 * (long - short))
    between = steps[ticks[0] + 1 : ticks[-1] + 1]
    between = between[(between >= 0) & (between <= longest)]
    return (len(between) / float(between.sum()), longest) if between.any() else None


def timed(blocks: Iterable[tuple[Rows, Seconds]], reading: Reading) -> Iterator[Rows]:
    """Rows with a break at each gap in their timestamps, at the job's rate."""
    groups = _grouped(blocks)
    for first in groups:
        if not (measured := pace(np.concatenate([steps for _, steps in first]))):
            if reading.count > 3:
                raise reading.source.error(f"the times in column {reading.spec.time} do not rise; sort the rows by it")
            yield from (rows for rows, _ in first)
            return
        broken = _broken(chain([first], groups), *measured, reading)
        yield from at_job_rate(broken, float(f"{measured[0]:.4g}"), reading, TOLERANCE)


def _grouped(blocks: Iterable[tuple[Rows, Seconds]]) -> Iterator[list[tuple[Rows, Seconds]]]:
    """Enough blocks at a time to measure a rate, each with the step before each row."""
    group, size, last = [], 0, None
    for rows, seconds in blocks:
        group.append((rows, steps_of(np.concatenate([seconds[:1] if last is None else last, seconds]))))
        size, last = size + len(seconds), seconds[-1:]
        if size >= MEASURED:
            yield group
            group, size = [], 0
    if group:
        yield group


def _broken(
    groups: Iterable[list[tuple[Rows, Seconds]]], rate: float, longest: float, reading: Reading
) -> Iterator[Rows]:
    for group in groups:
        all_steps = np.concatenate([steps for _, steps in group])
        now = pace(all_steps) if len(all_steps) >= MEASURED else None
        if now and not 1 / MOST_CHANGE < now[0] / rate < MOST_CHANGE:
            where = f"near row {group[0][0].numbers[0] + 1}"
            raise reading.source.error(f"the rate goes from {rate:.3g} to {now[0]:.3g} rows a second {where}; split it")
        for rows, steps in group:
            gaps = ~((steps >= 0) & (steps <= longest))
            reading.note(gaps & rows.usable, "gap", "in the timestamps", None, verb="ended a run at")
            yield replace(rows, breaks=np.union1d(rows.breaks, np.flatnonzero(gaps)))
