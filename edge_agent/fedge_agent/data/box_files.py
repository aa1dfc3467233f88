"""One image's boxes, as its Pascal VOC or YOLO file has them."""

import re
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from fedge_agent.data.names import NUMBER
from fedge_agent.data.sources import Source
from fedge_core.encoding import encoding_of
from fedge_core.names import fold

LARGEST_FILE = 1 << 20  # bytes
CORNERS = "xmin", "ymin", "xmax", "ymax"
FURTHEST = 2.0  # of a fraction of the image; a box may jut out, but beyond this its numbers are pixels

Corners = tuple[float, float, float, float]  # left, top, right, bottom


class Faulty(Exception):
    """The reason follows "whose label file", and quotes no data."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        self.reason, self.line = reason, line


class Drawn(NamedTuple):
    label: str | int  # a name, or a place in a list of classes
    corners: Corners
    difficult: bool = False
    line: int | None = None


@dataclass(frozen=True)
class BoxFile:
    boxes: list[Drawn]
    in_pixels: bool  # or else in fractions of the upright image
    size: tuple[float, float] | None = None  # the width and height that it says its image has


def box_file(source: Source, *, poses: bool = False) -> BoxFile:
    """With `poses`, what follows a YOLO box is key points, and not more of a polygon."""
    if source.name.lower().endswith(".xml"):
        return _voc(content) if (content := bytes_of(source).lstrip()) else BoxFile([], True)
    lines = enumerate(text_of(source).splitlines(), 1)
    rows = ((number, line.partition("#")[0].split()) for number, line in lines)
    return BoxFile([_yolo(cells[:5] if poses else cells, number) for number, cells in rows if cells], False)


def bytes_of(source: Source) -> bytes:
    with source.reading(), source.path.open("rb") as file:
        if len(content := file.read(LARGEST_FILE + 1)) > LARGEST_FILE:
            raise Faulty(f"is over {LARGEST_FILE >> 20} MiB")
    return content


def text_of(source: Source) -> str:
    try:
        return (content := bytes_of(source)).decode(encoding_of(content))
    except UnicodeDecodeError:
        raise Faulty("is not UTF-8 text") from None


def _yolo(cells: list[str], line: int) -> Drawn:
    """A class, then a centre and a size and perhaps a confidence, or else the points of a polygon."""
    if len(cells) < 5 or (len(cells) > 6 and len(cells) % 2 == 0):
        raise Faulty("has a line that is not a class, x, y, width and height, between spaces", line)
    index, *values = (_number(cell, line) for cell in cells)
    if index < 0 or not index.is_integer():
        raise Faulty("has a class that is not a whole number from 0", line)
    if len(values) < 6:
        x, y, width, height = values = values[:4]
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    else:
        xs, ys = values[::2], values[1::2]
    if max(map(abs, values)) > FURTHEST:
        raise Faulty("has pixels, where YOLO's format has fractions of the image", line)
    return Drawn(int(index), (min(xs), min(ys), max(xs), max(ys)), False, line)


def _voc(content: bytes) -> BoxFile:
    root = _parsed(content)
    if root.tag != "annotation":
        raise Faulty("is not Pascal VOC's, which is one <annotation>")
    try:
        width, height = (_number(root.findtext(f"size/{side}", "")) for side in ("width", "height"))
    except Faulty:
        width = height = 0
    return BoxFile([*map(_object, root.iterfind("object"))], True, (width, height) if min(width, height) > 0 else None)


def _object(element: Element) -> Drawn:
    """Its parts, such as a person's head, are not objects. A box drawn from the right has its corners swapped."""
    texts = [element.findtext(f"bndbox/{corner}") for corner in CORNERS]
    if None in texts:
        raise Faulty("has an <object> without a whole <bndbox>")
    x1, y1, x2, y2 = (_number(text or "") for text in texts)
    difficult = fold(element.findtext("difficult", "")) in ("1", "true", "yes")
    return Drawn(element.findtext("name", ""), (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), difficult)


def _parsed(content: bytes) -> Element:
    def refuse(*_: object) -> None:
        raise Faulty("declares entities, which could fill the memory or name other files", parser.CurrentLineNumber)

    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.EntityDeclHandler, parser.CharacterDataHandler = refuse, tree.data
    parser.StartElementHandler = lambda tag, _: tree.start(_plain(tag), {})
    parser.EndElementHandler = lambda tag: tree.end(_plain(tag))
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, ValueError, LookupError):  # the last two are for encodings that it does not know
        raise Faulty("is not well-formed XML in UTF-8", parser.CurrentLineNumber) from None
    return tree.close()


def _plain(tag: str) -> str:
    return re.sub(r".*:", "", tag).lower()


def _number(text: str, line: int | None = None) -> float:
    """Some tools write the decimal mark of the computer's language."""
    if not NUMBER.fullmatch(text := fold(text)) or not isfinite(value := float(text.replace(",", "."))):
        raise Faulty("has text where a number belongs", line)
    return value
