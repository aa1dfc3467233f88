"""The ways in which a plan can ask for a tensor to be coded. `quantize.py` carries them out."""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.job import Job

Share = Annotated[float, Meta(gt=0, le=1)]


class Exact(Struct, frozen=True, array_like=True, tag=0):
    """Every bit, in the tensor's own type."""


class Statistic(Struct, frozen=True, array_like=True, tag=1):
    """A running mean or variance, rounded to a small share of its own channel's spread, which `variance` holds."""

    variance: str


class Adaptive(Struct, frozen=True, array_like=True, tag=2):
    """As coarse as leaves out at most `error` of the squared norm, or coarser, to spend at most `bits` an element."""

    bits: Annotated[float, Meta(gt=0)]
    error: Share


class Fixed(Struct, frozen=True, array_like=True, tag=3):
    """The largest `keep` share of each tensor's elements, rounded at random to `bits` each."""

    bits: Annotated[int, Meta(ge=1, le=8)]
    keep: Share


Coding = Exact | Statistic | Adaptive | Fixed

# Bits a weight, and the fewest bits worth a message's headers. Every device fetches each patch, and one device sends
# each update, so the downlink is the thriftier.
UP, DOWN = (0.35, 12_000), (0.16, 8_000)
# Adam moves every weight alike, and goes on at full speed while what was left out is still on its way.
ADAM = 3.0, 12_000
ERROR = 0.05
LARGE, LONG = 200_000, 30  # the weights above which, and the rounds below which, these budgets change
DENSE = Fixed(bits=4, keep=1)  # for rules that compare updates element by element
# Under device-level noise, what an update leaves out takes up room within its next bound. And a patch is mostly noise,
# which has no pattern to make it short.
NOISY = Adaptive(bits=3.0, error=0.03)
FINE = Adaptive(bits=4.0, error=0.01)


def weight_codings(job: Job, size: int) -> tuple[Coding, Coding]:
    """How the changes to `size` trained weights travel: up, and down."""
    if job.wire.compression == "none":
        return Exact(), Exact()
    if job.wire.compression != "auto":
        fixed = Fixed(int(job.wire.compression.removesuffix("bit")), job.wire.keep)
        return fixed, fixed
    if job.privacy.per_device:
        return NOISY, NOISY
    # A short run has few rounds in which to make up what was left out. A large model's changes are more redundant.
    haste = max(1.0, LONG / max(job.training.rounds, 1))
    thrift = max(1.0, size / LARGE) ** 0.25
    budgets = (ADAM, ADAM) if job.training.optimizer == "adamw" else (UP, DOWN)
    up, down = (Adaptive(haste * max(bits / thrift, least / size), ERROR / haste**2) for bits, least in budgets)
    return DENSE if job.aggregation.robust else up, down


def fine_coding(job: Job) -> Coding:
    """For tensors that cannot wait some rounds for what was left out to follow."""
    return Exact() if job.wire.compression == "none" else FINE
