"""The ways in which a plan can ask for a tensor to be coded. `quantize.py` carries them out."""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.job import Job


class Exact(Struct, frozen=True, array_like=True, tag=0):
    """Every bit, in the tensor's own type."""


class Statistic(Struct, frozen=True, array_like=True, tag=1):
    """A running mean or variance, rounded to a small share of its own channel's spread, which `variance` holds."""

    variance: str


class Rounded(Struct, frozen=True, array_like=True, tag=2):
    """Rounded to the nearest multiple of `step` times the root mean square."""

    step: Annotated[float, Meta(gt=0)]


Coding = Exact | Statistic | Rounded


def weight_codings(job: Job) -> tuple[Coding, Coding]:
    """How changes to trained weights travel: up, and down."""
    if job.wire.compression == "none":
        return Exact(), Exact()
    return Rounded(3.0), Rounded(3.0)


def fine_coding(job: Job) -> Coding:
    """For tensors that cannot wait some rounds for their rounding error to follow."""
    return Exact() if job.wire.compression == "none" else Rounded(0.5)
