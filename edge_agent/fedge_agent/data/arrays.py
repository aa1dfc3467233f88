"""The "arrays" kind: .npz files that hold samples as `x` and their labels as `y`."""

import zlib
from collections.abc import Iterator, Sequence
from math import prod
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from fedge_agent.data.labels import Labels
from fedge_agent.data.names import fold
from fedge_agent.data.notes import Notes
from fedge_agent.data.samples import UNLABELLED, Integers, Samples
from fedge_agent.data.sources import Source
from fedge_core.errors import nearest
from fedge_core.job import Data


def labelled(data: Source, sources: Sequence[Source], spec: Data, notes: Notes) -> Samples:
    labels = Labels(spec.class_names, notes, "sample")
    xs = [_read_x(source, spec.shape) for source in sources]
    ys = [_read_y(source, len(x)) for source, x in zip(sources, xs, strict=True)]
    integers = {value for y in ys if y.dtype.kind == "i" for value in y.tolist()}
    by_index = _are_indices(integers, labels, len(spec.classes), data)
    numbered = []
    for source, y in zip(sources, ys, strict=True):
        names = _indexed(y, spec.class_names, source) if by_index and y.dtype.kind == "i" else map(str, y.tolist())
        numbered.append(labels.number(list(names), source))
    labels.check(data)
    classes = np.concatenate(numbered)
    return Samples(xs, np.arange(len(classes)), classes).where(classes != UNLABELLED)


def unlabelled(source: Source, spec: Data, notes: Notes) -> Iterator[tuple[Integers, Samples]]:
    x = _read_x(source, spec.shape)
    if len(x):
        yield np.arange(len(x)), Samples([x], np.arange(len(x)), np.full(len(x), UNLABELLED))
    else:
        notes.add(1, "file", "with no samples", source)


def _read(source: Source, name: str) -> NDArray[Any]:
    with source.reading(), source.path.open("rb") as file:
        try:
            archive = NpzFile(file, allow_pickle=False)
            keys = [key for key in archive.files if fold(key) == name]
            if len(keys) != 1:
                cause = f'needs one array named "{name}", and has {len(keys)}'
                raise source.error(f"{cause}; {nearest(name, archive.files)}" if archive.files else cause, cause)
            return np.asarray(archive[keys[0]])
        except (BadZipFile, EOFError, RuntimeError, zlib.error):  # RuntimeError: zip flags that make no sense
            raise source.error("is not a whole .npz file; save it with numpy.savez(file, x=x, y=y)") from None
        except (ValueError, TokenError):
            raise source.error(f"{name} is damaged or holds Python objects; save it as numbers or as str") from None
        except MemoryError:
            raise source.error(f"{name} does not fit in memory") from None


def _read_x(source: Source, shape: tuple[int, ...]) -> NDArray[Any]:
    x = _read(source, "x")
    if x.dtype.kind not in "biuf":
        raise source.error(f"x must hold real numbers, not {x.dtype.name}")
    found, wanted = ([size for size in sizes if size != 1] for sizes in (x.shape[1:], shape))
    if x.ndim == 0 or wanted not in (found, [prod(found)]):
        raise source.error(f"x has shape {list(x.shape)}, but the job needs [n, {', '.join(map(str, shape))}]")
    x = x.reshape(len(x), *shape)
    if x.dtype.kind == "f":
        # NaN passes through min and max, which need no copy of x.
        axes, limit = tuple(range(1, x.ndim)), np.finfo(np.float32).max
        sound = (x.min(axes).astype(np.float64) >= -limit) & (x.max(axes).astype(np.float64) <= limit)
        if not sound.all():
            raise source.error(f"x[{sound.argmin()}] has a value that is NaN, infinite or too large for float32")
    return x


def _read_y(source: Source, count: int) -> NDArray[Any]:
    """One label a sample, as int64 or as text."""
    y = _read(source, "y")
    if y.shape[:1] != (count,) or y.size != count:
        raise source.error(f"y has shape {list(y.shape)}, but must hold one label for each of {count} samples")
    y = y.reshape(count)
    if y.dtype.kind == "U":
        return y
    if y.dtype.kind == "S":
        return np.char.decode(y, "utf-8", "replace")
    if y.dtype.kind not in "biuf":
        raise source.error(f"y must hold integers or strings, not {y.dtype.name}")
    with np.errstate(invalid="ignore"):
        integers = y.astype(np.int64)
    if (wrong := integers != y).any():
        raise source.error(f"y[{wrong.argmax()}] is not a whole number")
    return integers


def _are_indices(integers: set[int], labels: Labels, classes: int, data: Source) -> bool:
    """Whether integer labels are positions in the job's classes, rather than their names."""
    named = [labels.find(str(value)) is not None for value in integers]
    if all(named):
        return False
    if not labels.are_numbers:
        return True
    if not integers.issubset(range(classes)):
        return False
    if any(named):
        raise data.error(
            "y could hold the job's classes or their positions, counted from 0, and the two disagree; "
            "save y as strings, which are matched by name"
        )
    return True


def _indexed(y: Integers, classes: Sequence[str], source: Source) -> Iterator[str]:
    # Leaving these out would hide labels counted from 1, which puts every sample in the wrong class.
    if (outside := (y < 0) | (y >= len(classes))).any():
        index = outside.argmax()
        cause = f"is not a position in the job's classes, which go from 0 to {len(classes) - 1}"
        raise source.error(f"y[{index}] = {y[index]} {cause}", f"y[{index}] {cause}")
    return map(classes.__getitem__, y.tolist())
