"""What a board tells its coordinator of the release that it serves. No prediction is in it."""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.bounded import MAX_NUMBER, Number, Text

NOVELTY = "novelty"  # an exported model's second output; above 1, the input is unlike the training data


class Drift(Struct, frozen=True, array_like=True):
    """Of one spell of inputs. Spells never overlap, so the difference of two reports singles out no input."""

    inputs: Annotated[int, Meta(ge=10, le=MAX_NUMBER)]
    unknown: Annotated[int, Meta(ge=0, le=100)]  # percent
    novelty: Annotated[float, Meta(ge=0, le=100)]  # the geometric mean
    alarms: Number | None = None  # boards in alarm. None unless the release finds anomalies: then those are of scores


class Serving(Struct, frozen=True, array_like=True):
    release: Number | None  # that is answering; None while none can
    trouble: Text = ""  # quotes no data
    missed: Number = 0  # inputs that got no answer, since the agent started
    drift: Drift | None = None  # in the last whole spell
