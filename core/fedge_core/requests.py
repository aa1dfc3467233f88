"""What an operator can ask of a device outside any run, and what it answers. docs/protocol.md has the exchange."""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.bounded import Text
from fedge_core.job import Data

MAX_SPANS, MAX_LABEL = 100, 100  # in one request; characters
MAX_DESCRIPTION, MAX_EXPANDED = 60_000, 4 << 20  # bytes: it goes in one frame
CLOCK_SET = 1_735_689_600  # the start of 2025: a clock that shows an earlier time has not been set

Time = Annotated[float, Meta(ge=0, le=1e11)]  # Unix seconds


class Span(Struct, frozen=True, array_like=True):
    start: Time
    stop: Time
    label: Annotated[str, Meta(max_length=MAX_LABEL)]  # empty to take labels off


class Label(Struct, frozen=True, array_like=True, tag=0):
    spans: Annotated[tuple[Span, ...], Meta(max_length=MAX_SPANS)]
    trust_clock: bool = False  # also label samples that were dated by a clock that nothing kept right


class Describe(Struct, frozen=True, array_like=True, tag=1):
    shown: tuple[str, ...] = ()  # the columns whose common values are wanted: the label, and categories


class CountNew(Struct, frozen=True, array_like=True, tag=2):
    """The samples that no cycle of a standing job has met."""

    data: Data


Asks = Label | Describe | CountNew


class Coverage(Struct, frozen=True, array_like=True):
    samples: Annotated[int, Meta(ge=0)]  # that the span covers
    unreliable: bool  # the span covers, or may have missed, samples that were dated by a clock that nothing kept right


class Finding(Struct, frozen=True, array_like=True):
    problem: Text = ""  # why nothing could be done
    coverage: Annotated[tuple[Coverage, ...], Meta(max_length=MAX_SPANS)] = ()  # of each span
    skew: Annotated[float, Meta(ge=-1e11, le=1e11)] = 0.0  # seconds that a clock which claims to be right is ahead
    description: Annotated[bytes, Meta(max_length=MAX_DESCRIPTION)] = b""  # its public form, compressed
    new_samples: Annotated[int, Meta(ge=0, le=10**9)] = 0  # rounded down to tens
