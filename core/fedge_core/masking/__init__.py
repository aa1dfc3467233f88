"""Secure aggregation (Bonawitz et al., 2017; Bell et al., 2020). docs/secure-aggregation.md says what it promises.

A *circle* is the devices whose uploads go into one sum, each at a *place*. A masked phase has three steps, and each
is a task and its result:

    keys     a device runs the plan, and keeps its input. It draws two secrets, and deals shares to its neighbours
    input    it is given the shares that were dealt to it. It sends its input, under a mask of its own and one for each
             neighbour that dealt. Neighbours' masks cancel in the sum
    shares   it is told whose inputs came. For those it gives up its share of their own masks' secrets, and for the
             others its share of the secrets behind their masks with neighbours
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fedge_core.bounded import Key

FEWEST, MOST = 3, 1 << 15  # devices in a circle
MAX_DEGREE = 400

Step = Literal["keys", "input", "shares"]
Size = Annotated[int, Meta(ge=FEWEST, le=MOST)]
Short = Annotated[bytes, Meta(min_length=16, max_length=16)]


class Masking(Struct, frozen=True, array_like=True):
    """What a task says of its step. Attached to `input` are `Gift`s, and to `shares` a bit for each place."""

    step: Step
    circle: Short  # random
    size: Size
    crowd: Size  # the fewest inputs that any sum of this run may have
    place: Annotated[int, Meta(ge=0)]
    neighbours: Annotated[tuple[Key, ...], Meta(max_length=MAX_DEGREE)] = ()  # under `keys`: their device keys
    company: Short | None = None  # under `shares`: a hash of the names of those whose inputs came

    @property
    def needed(self) -> int:
        return needed(self.size, self.crowd)


class Deal(Struct, frozen=True, array_like=True):
    """A device's answer to `keys`."""

    key: Key  # for its masks with neighbours, in this circle alone
    seal: Short  # a hash of its own mask's secret
    boxes: dict[int, bytes]  # by place: that neighbour's two shares


class Gift(Struct, frozen=True, array_like=True):
    """What a neighbour has dealt to one device."""

    place: int
    key: Key
    box: bytes


def needed(size: int, crowd: int) -> int:
    """The inputs without which a circle's sum is not opened."""
    return max(crowd, size - size // 3)
