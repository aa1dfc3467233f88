"""All that a coordinator and a device say to each other. docs/protocol.md shows how they fit together.

Nothing is acknowledged. Instead a device says where it stands in every `Hello`, and the coordinator, which can ask
for one with a `Poll`, sends again whatever that shows to be missing.
"""

from typing import Annotated

from msgspec import Meta, Struct

from fedge_core.plan import PlanName, Split

HEARTBEAT = 30.0  # seconds between an idle device's hellos
MAX_TEXT, MAX_NOTES = 1000, 10

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Key = Digest
Number = Annotated[int, Meta(ge=0, le=2**62)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]


class Message(Struct, frozen=True, array_like=True):
    pass


class Join(Message, frozen=True, tag=0):
    """Spends a token on the device's own public key."""

    secret: Annotated[bytes, Meta(max_length=64)]
    key: Key


class Welcome(Message, frozen=True, tag=1):
    ticket: Digest  # the hash of the token's secret, so that the answer to one token cannot be replayed to another


class Refusal(Message, frozen=True, tag=2):
    ticket: Digest
    reason: Text


class Hello(Message, frozen=True, tag=3):
    boot: Number  # drawn when the agent starts
    program: Digest | None
    model: Digest | None
    serial: Number  # of its latest task
    working: bool  # whether that is still in hand


class Bye(Message, frozen=True, tag=4):
    boot: Number


class Poll(Message, frozen=True, tag=5):
    pass


class Task(Message, frozen=True, tag=6):
    """Attached: the program, or nothing if the device has it; then the patches that lead from `base` to `model`."""

    serial: Number  # rises with each phase, over all of a fleet's runs
    instead_of: Number | None  # if the device is ahead, as after a restored backup: the serial to go back from
    run: Number
    series: Number  # tells this run from any other
    round: Number
    plan: PlanName
    seed: int
    hyper: dict[str, float]
    counted: Number  # the verdict: the serial of this device's last update that counted in this run
    program: Digest
    base: Digest | None
    model: Digest


class Cancel(Message, frozen=True, tag=7):
    serial: Number


class Result(Message, frozen=True, tag=8):
    """Attached: the plan's uploads."""

    serial: Number
    samples: dict[Split, Annotated[int, Meta(ge=0, le=10**9)]]
    notes: Annotated[tuple[Text, ...], Meta(max_length=MAX_NOTES)]


class Failure(Message, frozen=True, tag=9):
    serial: Number
    reason: Text
    diverged: bool = False  # if so, another round may go better


class Offer(Message, frozen=True, tag=10):
    """Stands in for a message too long to send at once: fetch it in chunks, which `key` encrypts."""

    digest: Digest
    size: Number
    key: Key


AnyMessage = Welcome | Refusal | Hello | Bye | Poll | Task | Cancel | Result | Failure | Offer
