"""NumPy arrays, from an NPZ file or a user's own reader, as rows of any kind of job."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from fedge_agent.data.blocks import coded
from fedge_agent.data.header import require_spelling
from fedge_agent.data.labels import MOST_STRANGERS
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.samples import Floats, Targets
from fedge_agent.data.table import categories
from fedge_core.names import fold
from fedge_core.tensors import Array

TWO_WAYS = (
    "y could hold the job's classes or their positions, counted from 0, and the two disagree; "
    "save y as strings, which are matched by name"
)


def present(given: Collection[str], reading: Reading) -> list[str]:
    """Those of the job's columns that are among these folded names."""
    spec = reading.spec
    require_spelling(spec.optional, list(given), set(map(fold, spec.used_columns)), reading.source)
    return [name for name in spec.features if fold(name) in given]


def count_of(shapes: Mapping[str, tuple[int, ...]], by_name: bool, reading: Reading) -> int:
    """How many rows or samples there are in `x`, or in an array for each column, if they fit the job."""
    spec, [(name, shape), *_] = reading.spec, shapes.items()
    if by_name:
        for other, its in shapes.items():
            if not its or its[0] != shape[0] or prod(its[1:]) != 1:
                raise reading.source.error(f"{other} has shape {list(its)}, but must be one column, as long as {name}")
        return shape[0]
    allowed = [spec.sample_shape, spec.sample_shape[:1]] if spec.window else [spec.sample_shape]
    found = _squeezed(shape[1:])
    if not shape or not any(_squeezed(sizes) in (found, [prod(found)]) for sizes in allowed):
        needed = " or ".join(f"[n, {', '.join(map(str, sizes))}]" for sizes in allowed)
        raise reading.source.error(f"x has shape {list(shape)}, but the job needs {needed}")
    return shape[0]


def check_labels(shape: tuple[int, ...], count: int, reading: Reading) -> None:
    if shape and (shape[0] != count or prod(shape) != count):
        raise reading.source.error(f"y has shape {list(shape)}, but must hold one label for each of {count} samples")


def are_positions(pieces: Iterable[Array], reading: Reading) -> bool:
    """Whether integer labels are positions in the job's classes, rather than their names."""
    labels, classes = reading.labels, len(reading.spec.classes)
    if not labels or not classes:
        return False
    if not labels.names.by_value and not {"true", "false"} & labels.names.by_name.keys():
        return True
    integers: set[float] = set()
    for y in pieces:
        if y.dtype.kind in "iuf" and len(integers) <= classes + MOST_STRANGERS:
            integers.update(np.unique(y).tolist())
    named = [labels.names.find(str(value)) is not None for value in integers]
    by_position = not all(named) and integers.issubset(range(classes))
    if by_position and any(named):
        raise reading.source.error(TWO_WAYS)
    labels.met.by_position |= {by_position} if integers else set()
    return by_position


def rows(x: Array | Mapping[str, Array], y: Array | None, by_position: bool, reading: Reading) -> Rows:
    """Takes what `count_of` and `check_labels` have passed. Without `y` the label is the folder's name."""
    spec = reading.spec
    if isinstance(x, Mapping):
        columns = {name: _column(column.reshape(-1), name, reading) for name, column in x.items()}
        absent = np.full_like(next(iter(columns.values())), np.nan)
        values = np.stack([columns.get(name, absent) for name in spec.features], axis=1)
    else:
        values = _floats(x, "x", reading)
    count = len(values)
    labels = reading.folder_labels(count) if y is None else _labels(y, count, by_position, reading)
    if not spec.window:
        return reading.rows(values.reshape(count, *spec.sample_shape), labels)
    if values.size == count * len(spec.channels):
        return reading.rows(values.reshape(count, -1), labels)
    # Windows that are already cut: each is a run of its own, and is numbered as one row.
    first, instants = (
        reading.count,
        values.reshape(count, -1, spec.window).swapaxes(1, 2).reshape(count * spec.window, -1),
    )
    made = reading.rows(instants, labels.repeat(spec.window))
    reading.count = first + count
    numbers = np.arange(first, first + count).repeat(spec.window)
    return replace(made, numbers=numbers, breaks=np.arange(count) * spec.window)


def _column(x: Array, name: str, reading: Reading) -> Floats:
    if name in reading.spec.categories:
        return categories(*coded(texts_of(x)), name, reading, None)
    return _floats(x, name, reading)


def _squeezed(sizes: tuple[int, ...]) -> list[int]:
    return [size for size in sizes if size != 1] or [1]


def _floats(x: Array, name: str, reading: Reading, *, may_lack: bool = False) -> Floats:
    if x.dtype.kind not in "biuf":
        raise reading.source.error(f"{name} must hold real numbers, not {x.dtype.name}")
    with np.errstate(over="ignore"):
        values = x.astype(np.float32, copy=False)
    may_lack = may_lack or bool(reading.spec.features)
    if x.dtype.kind == "f" and (wrong := np.isinf(values) if may_lack else ~np.isfinite(values)).any():
        at = reading.count + int(wrong.reshape(len(x), -1).any(axis=1).argmax())
        kinds = "infinite" if may_lack else "NaN, infinite"
        raise reading.source.error(f"{name}[{at}] has a value that is {kinds} or too large for float32")
    return values


def texts_of(values: Array) -> list[str]:
    return list(map(str, (np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values).tolist()))


def _labels(y: Array, count: int, by_position: bool, reading: Reading) -> Targets:
    source, names = reading.source, reading.spec.class_names
    y = y.reshape(count) if y.ndim else np.broadcast_to(y, count)
    if not reading.spec.named:
        return _floats(y, "y", reading, may_lack=True)
    assert reading.labels
    if y.dtype.kind not in "biufUSO":
        raise source.error(f"y must hold integers or strings, not {y.dtype.name}")
    if y.dtype.kind in "USO" or (y.dtype.kind == "b" and not by_position and not reading.labels.names.by_value):
        return reading.labels.number(*coded(texts_of(y)), source)
    with np.errstate(invalid="ignore"):
        integers = y.astype(np.int64)
    if (wrong := integers != y).any():
        raise source.error(f"y[{reading.count + wrong.argmax()}] is not a whole number")
    if not by_position:
        return reading.labels.number(*coded(texts_of(integers)), source)
    # Leaving these out would hide labels counted from 1, which puts every sample in the wrong class.
    if (outside := (integers < 0) | (integers >= len(names))).any():
        at = f"y[{reading.count + outside.argmax()}]"
        cause = f"is not a position in the job's classes, which go from 0 to {len(names) - 1}"
        raise source.error(f"{at} = {integers[outside.argmax()]} {cause}", f"{at} {cause}")
    reading.labels.met.classes.update(np.unique(integers).tolist())
    return integers
