"""What a device has spent in a run with sample-level privacy, and the tensors through which it adds its noise.

The device keeps the account. The coordinator keeps the latest that it was told, and hands it back with each task, so
it outlasts the loss of either's disk.
"""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.bounded import Number

CLIPPED_SUM = "local/private/sum"  # of a batch's gradients, as one vector; each has a norm of at most 1
NOISY_MEAN = "local/private/mean"  # what a step follows

COUNT_SHARE, PASS_SHARE = 0.01, 0.05  # of a device's budget: for its count, and for each pass of the survey
SPENT = "it has spent its privacy budget for this run"

Amount = Annotated[float, Meta(ge=0, le=1e12)]


class Account(Struct, frozen=True, array_like=True):
    series: Number  # of its run
    samples: Annotated[int, Meta(ge=1, le=10**9)]  # counted once, with noise; nothing uses the true number
    cost: Amount  # of that count and of the survey
    multiplier: Amount = 0.0  # of the steps' noise; set by its first training
    planned: Number = 0  # the steps that its budget buys
    steps: Number = 0
    epsilon: Amount = 0.0

    @property
    def spent(self) -> bool:
        return self.steps >= self.planned > 0


class Budget(Struct, frozen=True, array_like=True):
    turns: Annotated[int, Meta(ge=1, le=2**31)]  # rounds that the device should expect to train in, from now on
    account: Account | None = None


def later(one: Account | None, other: Account | None) -> Account | None:
    return max(one, other, key=lambda account: account.epsilon if account else -1)
