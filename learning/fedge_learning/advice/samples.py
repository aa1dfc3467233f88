"""What a sample is: the rest of the job's `[data]` table, for each format of file."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from math import log2
from statistics import median, median_low

from fedge_core.errors import DataError, listed
from fedge_learning.advice import columns
from fedge_learning.advice.pool import Pool, Pooled, commonest
from fedge_learning.advice.sheet import Sheet
from fedge_learning.advice.target import Target

MOTION_SECONDS, SOUND_SECONDS = 2.5, 1.0
SOUND_RATE = 1000  # rows a second from which a signal is taken for sound or vibration
TOP_RATE = 48_000
DEFAULT_WINDOW, SHORTEST_WINDOW, LONGEST_WINDOW = 128, 8, 512
SHORTEST_SOUND = 1024  # rows
PER_CLASS, PER_DEVICE = 50, 20  # windows that there should be without overlap, in the fleet and on a typical device
WATCHED = 200  # the latter for anomalies, where each board fits a threshold
GAPPY = 0.02  # missing values in a row, with which few windows would be whole
BACKBONE_SHAPE = 3, 224, 224
SMALL_SIDE, LARGE_SIDE, MANY_IMAGES = 32, 64, 5000  # a model learns few images by heart if it sees their detail
RATE_TOLERANCE = 1.1


@dataclass(frozen=True)
class Layout:
    """What the recipe depends on."""

    kind: str
    shape: tuple[int, ...]
    samples_per_row: float = 1.0
    rate: float | None = None

    @property
    def is_sound(self) -> bool:
        return (self.rate or 0) >= SOUND_RATE and self.shape[-1] >= SHORTEST_SOUND // 2


def write(sheet: Sheet, pool: Pool, target: Target, kind: str | None) -> Layout:
    if pool.format == "text":
        return _text(sheet, pool, target, kind)
    if kind:
        raise DataError("--kind is for text files, whose rows may be a signal or a table")
    if not pool.shapes:
        raise DataError("the devices have too few samples to tell their shape")
    shape = tuple(int(size) for size in pool.shapes.most_common(1)[0][0].split("x") if size)
    return {"wav": _sound, "images": _images, "arrays": _arrays}[pool.format](sheet, pool, target, shape)


def _text(sheet: Sheet, pool: Pool, target: Target, kind: str | None) -> Layout:
    used, reasons = columns.sift(pool, target.column)
    signal = kind == "timeseries" if kind else columns.is_signal(pool, used, target.column)
    if target.watched and not kind and sum(column.missing for column in used if column.missing <= 0.05) > GAPPY:
        signal = False
    if signal:
        reasons |= {column.name: "text" for column in used if column.kind == "text"}
        reasons |= {column.name: "often missing" for column in used if columns.gaps(column) > 0.05}
        reasons |= {column.name: columns.RARE for column in used if columns.is_rare(column, pool)}
        used = [column for column in used if column.name not in reasons]
    if target.watched:  # a channel that is missing would look like a fault
        reasons |= {column.name: "not on all devices" for column in columns.optional(pool, used, signal=signal)}
        used = [column for column in used if column.name not in reasons]
    time = columns.clock(pool) if signal else None
    if time:
        del reasons[time.name]
    left_out = "; ".join(
        f"{listed([name or '(no name)' for name in reasons if reasons[name] == reason], 12)}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    )
    if not used:
        raise DataError(f"no column is left to learn from{'; ' * bool(left_out)}{left_out}")

    numbers, texts = ([column for column in used if column.kind == wanted] for wanted in ("number", "text"))
    if signal:
        sheet.set("data", "kind", "timeseries", 'rows follow each other in time; "table" if each stands alone')
    else:
        sheet.set("data", "kind", "table", "each row is a sample")
    if not pool.header:
        names = [column.name for column in pool.columns.values()]
        sheet.set("data", "columns", names, "The files have no header. Any names will do, if changed below too.")
    if numbers:
        sheet.set("data", "channels", [column.name for column in numbers])
        sheet.found["channels"] = f"{len(numbers)}: {listed([column.name for column in numbers], 16)}"
    if optional := [column.name for column in columns.optional(pool, used, signal=signal)]:
        sheet.set("data", "optional", optional, "some devices lack these")
    for column in texts:
        sheet.set("data.categories", column.name, columns.categories(column))
    if texts:
        sheet.found["text"] = listed([f"{text.name} ({len(columns.categories(text))} values)" for text in texts], 12)
    if gaps := [f"{c.name} {100 * c.missing:.2g}%" for c in sorted(used, key=lambda c: -c.missing) if c.missing]:
        sheet.found["missing"] = listed(gaps, 8)
    if left_out:
        sheet.remark("data", f"Left out are {left_out}.")
        sheet.found["left out"] = left_out
    for column in used:
        for device, own in column.each.items():
            if column.kind == "number" and own.kind == "text":
                sheet.flag(device, f"{column.name} holds text, where the other devices have numbers")

    if not signal:
        doubt = not kind and columns.run_of(pool, target.column) >= columns.SHORTEST_RUN
        sheet.found["kind"] = "a table: each row is a sample" + " (sorted by label; or try --kind timeseries)" * doubt
        return Layout("table", (len(used),))
    rate = _clocked(sheet, time) if time else _sensed(sheet, used[0])
    run = columns.run_of(pool, target.column)
    if target.column and run < columns.SHORTEST_RUN and not target.counts:
        run = median(found.file_rows for found in pool.devices.values())
    # Vibration swings within a few rows, and its spectrum shows only in a long window.
    swings = columns.smoothness(used) < 0.7
    rough = swings and run >= 8 * SHORTEST_SOUND
    if not rate:
        why = "The files do not show their rate. Give it for vibration, a serial sensor or model.mel_bands:"
        sheet.offer("data", "rate", 1000 if rough else 50, why)
        if swings and target.classes and not target.watched:
            sheet.set("methods.randomize", "kind", "vibration", "the signal swings within a few rows")
    return _windows(sheet, pool, target, len(used), rate, run, rough)


def _clocked(sheet: Sheet, time: Pooled) -> float | None:
    sheet.set("data", "time", time.name, "no window spans a gap in it")
    if unit := commonest((column.unit, 1) for column in time.each.values()):
        sheet.set("data", "units", {time.name: unit})
    return _sensed(sheet, time)


def _sensed(sheet: Sheet, column: Pooled) -> float | None:
    """The median device's rate, from timestamps or as a live sensor's was measured."""
    if not (rates := {device: own.rate for device, own in column.each.items() if own.rate}):
        return None
    rate = float(f"{median_low(rates.values()):.3g}")
    _rate(sheet, rate, rates)
    return rate


def _rate(sheet: Sheet, rate: float, each: dict[str, float]) -> None:
    sheet.set("data", "rate", int(rate) if rate == int(rate) else rate, "rows a second")
    for device, own in each.items():
        if max(own / rate, rate / own) > RATE_TOLERANCE:
            sheet.flag(device, f"has {own:.5g} rows a second, where the job has {rate:.5g}")


def _rate_at(frames: dict[int, int], share: float) -> int:
    """The lowest rate such that this share of the seconds is recorded at it or below."""
    seconds = list(accumulate(frames[rate] / rate for rate in sorted(frames)))
    return sorted(frames)[bisect_left(seconds, 0.999 * share * seconds[-1])]


def _sound(sheet: Sheet, pool: Pool, target: Target, shape: tuple[int, ...]) -> Layout:
    if not pool.rates:
        raise DataError("the devices have too few samples to tell their rate")
    recorded = _rate_at(pool.rates, 0.5)
    rate = min(recorded, TOP_RATE)
    # Every file has at least these.
    names = [column.name for column in pool.columns.values()][: min(map(int, pool.shapes))]
    sheet.set("data", "kind", "timeseries")
    sheet.set("data", "channels", names, "of the WAV files")
    sheet.found["channels"] = f"{len(names)}: {listed(names, 16)}"
    _rate(sheet, rate, {name: _rate_at(found.rates, 0.5) for name, found in pool.devices.items() if found.rates})
    # The files with the fewest frames are those at a device's lower rates.
    short = median(own.short_rows * rate / _rate_at(own.rates, 0.1) for own in pool.devices.values() if own.rates)
    layout = _windows(sheet, pool, target, len(names), rate, short)
    return Layout(layout.kind, layout.shape, layout.samples_per_row * rate / recorded, rate)


def _windows(
    sheet: Sheet, pool: Pool, target: Target, channels: int, rate: float | None, run: float, rough: bool = False
) -> Layout:
    """`run` is the consecutive rows that have one label, or that a short file has."""
    each = WATCHED if target.watched else PER_DEVICE
    scarce = target.rows(pool) / max(PER_CLASS * max(len(target.classes), 2), each * len(pool.devices))
    if rate and rate >= SOUND_RATE:
        natural = rate * SOUND_SECONDS
        longest = max(scarce, SHORTEST_SOUND)
    else:
        natural = min(rate * MOTION_SECONDS, LONGEST_WINDOW) if rate else DEFAULT_WINDOW
        natural = SHORTEST_SOUND if rough and not rate else max(natural, 4 * SHORTEST_WINDOW)
        longest = max(scarce, 4 * SHORTEST_WINDOW)
    window = min(2 ** round(log2(natural)), 2 ** int(log2(longest)))
    if not target.column and run <= 2 * natural and median(own.files for own in pool.devices.values()) >= PER_DEVICE:
        window = max(int(run), 1)  # a clip holds one event, which may be anywhere in it
    else:
        window = min(window, max(2 ** int(log2(max(run / (3 if target.column else 1), 1))), SHORTEST_WINDOW))
    stride = max(window // (2 if scarce > 8 * window else 4), 1)

    seconds = f" ({float(f'{window / rate:.3g}'):,g} s)" if rate else ""
    sheet.set("data", "window", window, f"rows in a sample{seconds}; long enough to tell the label from")
    sheet.set("data", "stride", stride, "rows from one sample to the next")
    speed = f" at {rate:.5g} rows a second" if rate else ""
    sheet.found["kind"] = f"time series{speed}, cut into windows of {window} rows{seconds}"
    return Layout("timeseries", (channels, window), (max(run - window, 0) // stride + 1) / max(run, window), rate)


def _images(sheet: Sheet, pool: Pool, target: Target, shape: tuple[int, ...]) -> Layout:
    colour = any(not size.startswith("1x") for size in pool.shapes)
    _, height, width = shape
    # Images of many shapes are cropped to a square. A camera's keep their proportions.
    if pool.shapes.most_common(1)[0][1] < pool.rows / 2:
        height = width = min(height, width)
    scale = min((SMALL_SIDE if pool.rows < MANY_IMAGES else LARGE_SIDE) / (height * width) ** 0.5, 1)
    sample = (3 if colour else 1, *(max(round(side * scale), 1) for side in (height, width)))
    sample = BACKBONE_SHAPE if target.watched else sample
    sheet.set("data", "kind", "images")
    sheet.set("data", "shape", sample, "channels, height, width; larger shows more detail, and trains more slowly")
    sheet.found["kind"] = (
        f"{'colour' if colour else 'grey'} images, most often {shape[2]} by {shape[1]}, "
        f"scaled to {sample[2]} by {sample[1]}"
    )
    return Layout("images", sample)


def _arrays(sheet: Sheet, pool: Pool, target: Target, shape: tuple[int, ...]) -> Layout:
    shape = shape or (1,)
    sheet.set("data", "kind", "arrays")
    if len(shape) == 2 and shape[0] == shape[1] >= 16:
        shape = (1, *shape)  # an image
    elif len(shape) > 1 and shape[-1] < shape[0]:
        sheet.problems.append(f"samples have shape {list(shape)}, and their first axis is taken for the channels")
    sheet.set("data", "shape", shape, "of one sample, channels first")
    sheet.found["kind"] = f"arrays, with samples of shape {list(shape)}"
    for device, found in pool.devices.items():
        if len(found.shapes.keys() | {pool.shapes.most_common(1)[0][0]}) > 1:
            sheet.flag(device, "has samples of another shape")
    return Layout("arrays", shape)
