"""How a job writes the values of a mask's pixels: as whole numbers, or as colours."""

import re
from itertools import chain
from typing import TYPE_CHECKING

from fedge_core.errors import BadSetting

if TYPE_CHECKING:
    from fedge_core.job.data import Data

VOID = 255  # among a mask's classes: a pixel that has none
COLOURED = 1 << 32  # a colour is this plus 0xRRGGBB, so that it is never taken for a number


def pixel_value(written: object) -> int | None:
    text = str(written).strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return COLOURED + int(text[1:], 16)
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else None


def as_written(value: int) -> int | str:
    return f"#{value - COLOURED:06x}" if value >= COLOURED else value


def check(data: "Data") -> None:
    if data.task != "segmentation":
        if data.void:
            raise BadSetting(f'data.void has no meaning when data.task is "{data.task}"')
        return
    if len(data.classes) > VOID:
        raise BadSetting(f"segmentation takes at most {VOID} classes")
    for key, written in ("void", data.void), ("label_values", chain(*data.label_values.values())):
        for each in written:
            if pixel_value(each) is None:
                raise BadSetting(f'"{each}" in data.{key} is neither a whole number nor a colour such as "#804080"')
    meanings = values_of(data)
    if lacking := [name for index, name in enumerate(data.class_names) if index not in meanings.values()]:
        raise BadSetting(f'data.label_values gives the masks\' values for some classes, but none for "{lacking[0]}"')
    for each in data.void:
        if (index := meanings.get(pixel_value(each) or 0)) is not None:
            raise BadSetting(f'{each} is in data.void, and is also the value of the class "{data.class_names[index]}"')
    given = {value >= COLOURED for value in (*meanings, *(pixel_value(each) or 0 for each in data.void))}
    if len(given) > 1:
        raise BadSetting("data.label_values and data.void must give all of the masks' values as colours, or none")


def values_of(data: "Data") -> dict[int, int]:
    """The class of each value: as `label_values` says, or by name if all names are values, or else by position."""
    names = [pixel_value(name) for name in data.class_names]
    if not data.label_values and None in names:
        return {index: index for index in range(len(names))}
    given = (data.label_values.get(name, [name]) for name in data.class_names)
    return {value: at for at, each in enumerate(given) for value in map(pixel_value, each) if value is not None}
