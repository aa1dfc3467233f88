"""Which of a folder's files are its data, and which reader takes them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedge_agent.data import archives, images, sound, table, videos
from fedge_agent.data.notes import Notes
from fedge_agent.data.reading import Reading, Rows
from fedge_agent.data.sources import Source, find, whole
from fedge_core.job import Data

PROSE = ("readme", "license", "licence", "notes", "changelog")


@dataclass(frozen=True)
class Format:
    name: Literal["text", "wav", "images", "arrays"]
    suffixes: tuple[str, ...]
    read: Callable[[Reading], Iterator[Rows]]

    def takes(self, name: str) -> bool:
        name = name.rpartition("/")[2].lower()
        if self is PLAIN and name.startswith(PROSE):
            return False
        return (name.removesuffix(".gz") if self.name == "text" else name).endswith(self.suffixes)


CSV = Format("text", (".csv", ".tsv"), table.read)
PLAIN = Format("text", (".txt", ".data", ".dat"), table.read)
SOUND = Format("wav", (".wav", ".flac"), sound.read)
IMAGES = Format("images", images.SUFFIXES, images.read)
VIDEOS = Format("images", videos.SUFFIXES, videos.read)
ARRAYS = Format("arrays", (".npz",), archives.read)
ALL = (CSV, SOUND, ARRAYS, IMAGES, VIDEOS, PLAIN)
KINDS = {
    "timeseries": (CSV, SOUND, ARRAYS, PLAIN),
    "table": (CSV, ARRAYS, PLAIN),
    "images": (IMAGES, VIDEOS),
    "arrays": (ARRAYS,),
}


def format_of(path: Path, spec: Data | None) -> Format:
    """That of most of the files, among those that suit the job. A file that the owner named may have any suffix."""
    formats: Sequence[Format] = KINDS[spec.kind] if spec else ALL
    counts, strays = Counter[Format](), Notes()
    for source in find(path):
        if format := next((format for format in formats if format.takes(source.name)), None):
            counts[format] += 1
        elif source.path == path and not any(format.takes(source.name) for format in ALL):
            counts[formats[0]] += 1
        else:
            strays.add(1, "file", "of another type", source)
    if not counts:
        *most, last = (suffix for format in formats for suffix in format.suffixes)
        raise whole(path).error(strays.explain(f"has no {', '.join(most)}{' or ' * bool(most)}{last} files"))
    # Beside other data, a .txt file is seldom data. Sound has no column of labels.
    ranks = {PLAIN: -1, SOUND: -2 if spec and spec.label_from == "column" else 0}
    return max(counts, key=lambda format: (ranks.get(format, 0), counts[format], -formats.index(format)))


def sources_of(path: Path, takes: Callable[[str], bool], notes: Notes) -> Iterator[Source]:
    for source in find(path):
        if source.path == path or takes(source.name):
            yield source
        else:
            notes.add(1, "file", "of another type", source)
