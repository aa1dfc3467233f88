"""What one device's files hold, found without a job. `fedge init` writes a job from these."""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from fedge_core.names import fold
from fedge_core.plan import MIN_SAMPLES

FEWEST = MIN_SAMPLES  # samples behind any figure that leaves a board
MOST_VALUES = 100

Key = TypeVar("Key")


class Column(Struct, frozen=True, kw_only=True):
    """Figures are over the rows that were looked at. Those that do not apply, or are withheld, are None."""

    name: str  # as the header spells it; with no header, "column1" and so on
    kind: Literal["number", "text", "timestamp", "counter", "empty"]
    count: int = 0  # values that are not missing
    missing: float = 0.0  # share of the rows
    mean: float | None = None
    spread: float | None = None  # standard deviation
    whole: bool = False  # every number is an integer
    distinct: int | None = None  # None above MOST_VALUES
    values: dict[str, int] = field(default_factory=dict)  # rows of each, most first; empty above MOST_VALUES
    withheld: tuple[int, ...] = ()  # in place of `values`: the rows of each, without saying what it is
    smoothness: float | None = None  # correlation of a number with the one in the next row
    step_correlation: float | None = None  # the same of the steps between rows: -0.5 if the rows are independent
    run: float | None = None  # mean number of consecutive rows with one value
    rate: float | None = None  # of a timestamp: rows a second
    unit: str | None = None  # of a timestamp that is a number, where its name or size shows it: s, ms, us or ns

    @property
    def repeats(self) -> list[int]:
        return sorted(self.withheld or self.values.values())

    def public(self, shown: bool) -> "Column":
        if self.count < FEWEST:
            return Column(name=self.name, kind=self.kind, count=self.count, missing=self.missing)
        common = replace(self, values=_common(self.values))
        # The mean of a column that never changes, such as a patient's number, is its value.
        return common if shown else replace(self, mean=None, spread=None, values={}, withheld=tuple(common.repeats))


class Annotations(Struct, frozen=True, kw_only=True):
    """Of the images that have a label file, such as a mask."""

    task: str
    images: int
    shapes: dict[str, int] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)  # the images that hold each class, or each value of a mask
    most: int = 0  # values in one file, rounded up to a power of two
    problems: tuple[str, ...] = ()

    def public(self) -> "Annotations":
        most = self.most * (self.images >= FEWEST)
        return replace(self, shapes=_common(self.shapes), values=_common(self.values), most=most)


class Description(Struct, frozen=True, kw_only=True):
    format: Literal["text", "wav", "images", "arrays"]  # of most of the files; the others are among `problems`
    files: int
    rows: int  # rows of text, frames of sound, images, or samples in arrays
    estimated: bool = False  # only part was looked at, and counts of rows are scaled up from it
    header: bool = True
    columns: tuple[Column, ...] = ()  # of text; a column for each channel of sound; for arrays, "x" and "y"
    folders: dict[str, int] = field(default_factory=dict)  # rows by the folder that their file is in; "" for the top
    file_rows: int = 0  # in the median file
    short_rows: int = 0  # nine files in ten have at least this many
    rates: dict[int, int] = field(default_factory=dict)  # of sound: rows at each rate
    shapes: dict[str, int] = field(default_factory=dict)  # rows of each, most first: "3x480x640"; of sound, "2"
    problems: tuple[str, ...] = ()  # these quote no data
    annotations: Annotations | None = None

    def public(self, shown: Iterable[str] = ()) -> "Description":
        """What may leave the board: aggregates over ten samples or more, with values only of the columns `shown`."""
        names = {fold(name) for name in shown}
        return replace(
            self,
            columns=tuple(column.public(fold(column.name) in names) for column in self.columns),
            folders=_common(self.folders),
            rates=_common(self.rates),
            shapes=_common(self.shapes),
            annotations=self.annotations and self.annotations.public(),
        )


def _common(counts: dict[Key, int]) -> dict[Key, int]:
    return {key: count for key, count in counts.items() if count >= FEWEST}
