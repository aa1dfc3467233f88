"""Which columns of text files the model should see, and whether their rows are a signal or stand alone."""

import re
from statistics import median

from fedge_core.description import FEWEST, MOST_VALUES
from fedge_core.names import fold
from fedge_learning.advice.pool import Pool, Pooled

CALENDAR = {"year", "month", "day", "hour", "minute", "second"}
IDENTIFIER = re.compile(r"(?i:(^|[\W_])id|^(index|idx|subject|user|patient|session|trial|recording))$|[a-z]I[dD]$")

FEW_DEVICES = 0.25  # a column that a smaller share has is left out
SHORTEST_RUN = 32  # rows with one label; shorter runs leave no room for a window
INDEPENDENT = -0.5  # the correlation of consecutive steps between rows that have nothing to do with each other
MOST_SENSORS = 12
SIGNAL_RATE = 5  # rows a second
RARE = "on few devices"
SELDOM = "its values seldom repeat"


def sift(pool: Pool, label: Pooled | None) -> tuple[list[Pooled], dict[str, str]]:
    """The columns to use, and for each of the others why not."""
    others = [column for column in pool.columns.values() if column is not label]
    reasons = {column.name: reason for column in others if (reason := _objection(column, pool, label))}
    return [column for column in others if column.name not in reasons], reasons


def _objection(column: Pooled, pool: Pool, label: Pooled | None) -> str | None:
    if reason := {"empty": "empty", "counter": "a row counter", "timestamp": "a timestamp"}.get(column.kind):
        return reason
    if not column.name:
        return "it has no name"
    if fold(column.name) in CALENDAR and len(CALENDAR & pool.columns.keys()) >= 3:
        return "part of a timestamp"
    if column.steady:
        return "constant" if len(column.each) < 2 or len(column.values) == 1 else "constant on each device"
    if IDENTIFIER.search(column.name) and (column.whole or column.kind == "text"):
        return "an identifier"
    if label and _mirrors(column, label):
        return "the label in another form"
    if column.absent and is_rare(column, pool):
        return RARE
    if column.kind == "text" and not categories(column):
        return "free text" if column.distinct is None else SELDOM
    return None


def is_rare(column: Pooled, pool: Pool) -> bool:
    return len(column.each) < min(max(2, FEW_DEVICES * len(pool.devices)), len(pool.devices))


def gaps(column: Pooled) -> float:
    """The share of its rows that are missing, on the devices that have any."""
    return sum(own.missing for own in column.each.values()) / len(column.each)


def optional(pool: Pool, used: list[Pooled], *, signal: bool) -> list[Pooled]:
    """Those that some device lacks. In a table, a column may be empty anyway."""
    some = {device for column in used for device in column.each}
    names = {device: {fold(column.name) for column in pool.devices[device].columns} for device in some}
    return [
        column
        for column in used
        if any(device not in column.each if signal else fold(column.name) not in names[device] for device in some)
    ]


def categorical(pool: Pool, label: Pooled | None) -> list[Pooled]:
    """The text columns that will be used, from descriptions that withhold their values."""
    texts = (column for column in pool.columns.values() if column.kind == "text" and column is not label)
    repeating = (column for column in texts if any(own.repeats for own in column.each.values()))
    return [column for column in repeating if _objection(column, pool, label) in (None, SELDOM)]


def categories(column: Pooled) -> list[str]:
    """A rarer value has too few rows to learn from."""
    if column.distinct is None:
        return []
    return sorted((value for value, count in column.values.most_common(MOST_VALUES) if count >= FEWEST), key=fold)


def _mirrors(column: Pooled, label: Pooled) -> bool:
    """On each device, its values occur as often as the label's and change as often."""
    return column.each.keys() <= label.each.keys() and all(
        max(own.repeats, default=0) >= FEWEST and (own.repeats, own.run) == (other.repeats, other.run)
        for own, other in ((column.each[device], label.each[device]) for device in column.each)
    )


def clock(pool: Pool) -> Pooled | None:
    """The first column of timestamps that all devices have, and that gives a rate."""
    timestamps = (column for column in pool.columns.values() if column.kind == "timestamp" and not column.absent)
    return next((column for column in timestamps if column.typical("rate")), None)


def run_of(pool: Pool, label: Pooled | None) -> float:
    """Consecutive rows with one label."""
    if not label:
        # Loggers leave files of a few lines beside their recordings.
        short = median(found.short_rows for found in pool.devices.values())
        return short if short >= SHORTEST_RUN else median(found.rows / found.files for found in pool.devices.values())
    return min(label.typical("run") or 1, median(found.file_rows for found in pool.devices.values()))


def smoothness(numbers: list[Pooled]) -> float:
    return median(column.typical("smoothness") or 0 for column in numbers)


def is_signal(pool: Pool, used: list[Pooled], label: Pooled | None) -> bool:
    """Whether the label describes a stretch of rows, which follow each other in time."""
    numbers = [column for column in used if column.kind == "number"]
    if not numbers:
        return False
    # As a machine's wear is beside its vibration.
    slow = label and ((label.kind == "counter" and not label.distinct) or smoothness([label]) > 0.99)
    if run_of(pool, label) < SHORTEST_RUN and not (slow and smoothness(numbers) < 0.9):
        return False
    if ((clock(pool) or numbers[0]).typical("rate") or 0) >= SIGNAL_RATE:
        return True
    steps = [abs(step - INDEPENDENT) for column in numbers if (step := column.typical("step_correlation")) is not None]
    # Chance moves the figure by about 0.7 / sqrt(rows).
    chance = 2 / median(found.rows for found in pool.devices.values()) ** 0.5
    if steps and median(steps) > 0.03 + chance:
        return True
    # Vibration can pass for independent rows. But in a table sorted by class, some column's level follows the class.
    sensors = all(column.kind == "number" and not (column.missing or column.distinct) for column in used)
    return sensors and len(used) <= MOST_SENSORS and max(smoothness([column]) for column in used) < 0.1 + chance
