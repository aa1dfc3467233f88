"""All that a coordinator and a device say to each other. docs/protocol.md shows how they fit together.

Nothing is acknowledged. Instead a device says where it stands in every `Hello`, and the coordinator, which can ask
for one with a `Poll`, sends again whatever that shows to be missing.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from fedge_core.account import Account, Budget
from fedge_core.bounded import MAX_TEXT as MAX_TEXT
from fedge_core.bounded import Digest, Key, Number, Text
from fedge_core.masking import Masking
from fedge_core.plan import EngineName, PlanName, Split
from fedge_core.release import Aim, Fitted, Report, Site
from fedge_core.requests import Asks, Finding, Time
from fedge_core.serving import Serving

HEARTBEAT = 30  # seconds between an idle device's hellos, unless the fleet is large
MAX_NOTES, MAX_COUNTS = 10, 20
MAX_SAMPLES = 10**9  # that a result can state
MAX_PARTS = 900  # of a backbone, each of a MiB


Word = Annotated[str, Meta(max_length=64)]
Heartbeat = Annotated[int, Meta(ge=1, le=86400)]
Milliseconds = Annotated[int, Meta(ge=0, le=10**12)]
Share = Annotated[float, Meta(gt=0, le=100)]
Trouble = Literal["error", "diverged", "memory", "resting"]


class Condition(Struct, frozen=True, array_like=True):
    """What a board has, and how it is. None stands for unknown, or unlimited."""

    memory: Number | None = None  # bytes that its worker may take
    cores: Number = 1  # that it trains on
    accelerator: Word = ""  # in use, if any
    temperature: Annotated[int, Meta(ge=-273, le=1000)] | None = None  # degrees Celsius
    battery: Annotated[int, Meta(ge=0, le=100)] | None = None  # percent
    resting: Text = ""  # which of its owner's limits keeps it from work just now
    bytes_left: Number | None = None  # of what its owner allows today
    counts: Annotated[dict[Word, Number], Meta(max_length=MAX_COUNTS)] = field(default_factory=dict)  # of its sensor
    engine: EngineName = "onnx"
    serving: Serving | None = None


class Allowance(Struct, frozen=True, array_like=True):
    """How much a device should put into a task."""

    work: Share = 1.0  # the share of the job's training steps
    milliseconds: Milliseconds | None = None  # after which it stops training, and sends what it has
    size: Number | None = None  # bytes that its update should keep to, as far as its coding can


class Effort(Struct, frozen=True, array_like=True):
    """What a device put into a task."""

    work: Share = 1.0
    steps: Number = 0
    training: Milliseconds = 0  # in those steps
    total: Milliseconds = 0  # from the start of the task to its result


class Charge(Struct, frozen=True, array_like=True):
    """What a device's part in a run has cost in privacy. It quotes its latest, so that no restore can undo one."""

    series: Number
    ticket: Number  # drawn for each phase that is charged
    total: Annotated[float, Meta(ge=0, le=1e9)]


class Message(Struct, frozen=True, array_like=True):
    pass


class Join(Message, frozen=True, tag=0):
    """Spends a token on the device's own public key."""

    secret: Annotated[bytes, Meta(max_length=64)]
    key: Key
    boot: Annotated[int, Meta(ge=1, lt=2**32)]  # for which the answer is stamped


class Welcome(Message, frozen=True, tag=1):
    ticket: Digest  # the hash of the token's secret, so that the answer to one token cannot be replayed to another
    heartbeat: Heartbeat = HEARTBEAT


class Refusal(Message, frozen=True, tag=2):
    ticket: Digest
    reason: Text
    twin: bool = False  # it is meant for this boot alone, as another has the same key


class Hello(Message, frozen=True, tag=3):
    boot: Number  # drawn when the agent starts
    program: Digest | None
    model: Digest | None
    serial: Number  # of its latest task
    working: bool  # whether that is still in hand
    heartbeat: Heartbeat = HEARTBEAT  # that it keeps to
    condition: Condition = field(default_factory=Condition)
    stamp: Number = 0  # its own milliseconds, for a `Request` to quote
    backbone: tuple[Digest, Number] | None = None  # whose weights it holds, and how many parts of them
    charge: Charge | None = None


class Bye(Message, frozen=True, tag=4):
    boot: Number


class Poll(Message, frozen=True, tag=5):
    heartbeat: Heartbeat = HEARTBEAT  # to keep to from now on


class Task(Message, frozen=True, tag=6):
    """Attached: the program, or nothing if the device has it; then the patches that lead from `base` to `model`."""

    serial: Number  # rises with each of a device's tasks, over all of a fleet's runs
    instead_of: Number | None  # if the device is ahead, as after a restored backup: the serial to go back from
    run: Number
    series: Number  # tells this run from any other
    round: Number
    plan: PlanName
    seed: int
    hyper: dict[str, float]
    counted: Number  # the verdict: the serial of this device's last update that counted; at 0 it starts afresh
    program: Digest
    base: Digest | None
    model: Digest
    allowance: Allowance = Allowance()
    given: bytes = b""  # small tensors for the plan, compressed
    bound: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None  # on the norm of the update, which the device clips
    masking: Masking | None = None  # under secure aggregation: which step of a sum this is
    budget: Budget | None = None  # under sample-level privacy
    charge: Charge | None = None


class Cancel(Message, frozen=True, tag=7):
    serial: Number


class Result(Message, frozen=True, tag=8):
    """Attached: the plan's uploads."""

    serial: Number
    samples: dict[Split, int]  # checked where they are used, so that a device with absurd ones is named
    notes: Annotated[tuple[Text, ...], Meta(max_length=MAX_NOTES)]
    effort: Effort = Effort()
    devices: Annotated[int, Meta(ge=1, le=10**6)] = 1  # that a gateway has to train on, asked this time or not
    shares_samples: bool = False  # whether the uploads include those that belong to single samples
    withheld: Text = ""  # who lacks the consent that the run's training needs: the device, or those behind a gateway
    forgot: bool = False  # the device has lost the state that its last counted update left, and began from zero
    account: Account | None = None  # under sample-level privacy


class Failure(Message, frozen=True, tag=9):
    serial: Number
    reason: Text
    trouble: Trouble = "error"  # after any but an error, another round may go better
    account: Account | None = None


class Patches(Message, frozen=True, tag=11):
    """Attached: the patches that lead from `base` to `model`, sent ahead of a task while the link is idle."""

    base: Digest
    model: Digest


class Part(Message, frozen=True, tag=14):
    """Attached: the next part of a backbone's weights. It comes in place of a task, and is answered with a Hello."""

    backbone: Digest
    number: Annotated[int, Meta(ge=0, lt=MAX_PARTS)]


class Request(Message, frozen=True, tag=12):
    """Sent the moment that a Hello or a Reply comes, and quoting it: so the device can tell how fresh `time` is."""

    number: Number
    boot: Number
    stamp: Number
    time: Time
    asks: Asks | None  # or only that it date its samples by `time`


class Reply(Message, frozen=True, tag=13):
    number: Number
    stamp: Number
    finding: Finding


class Order(Message, frozen=True, tag=20):
    """Which release to serve, and which to try as a canary. It is sent until a `Standing` shows it to be done."""

    serial: Number  # of the fleet's latest decision: a device ignores an order from before the last that it saw
    serve: Aim | None
    trial: Aim | None


class Standing(Message, frozen=True, tag=21):
    """A device's answer to each `Order` and `Parcel`, and its word when it has finished with a release."""

    boot: Number
    count: Number  # rises with each, within a boot
    serial: Number  # of the latest decision that it has seen
    number: Number  # of the release that it serves; 0 for none
    serving: Digest | None
    served: Report | None = None  # what came of the release to serve
    tried: Report | None = None  # and of the one to try
    wants: tuple[Digest, Number] | None = None  # a release's manifest, 0, or its part of that number
    waits: Text = ""  # why it cannot go on just now
    site: Site | None = None
    fitted: Fitted | None = None  # of the release that it serves


class Parcel(Message, frozen=True, tag=22):
    """Attached: what a `Standing` wants."""

    release: Digest
    number: Number


class Offer(Message, frozen=True, tag=10, omit_defaults=True):
    """Stands in for a message too long to send at once: fetch it in chunks, which `key` encrypts."""

    digest: Digest
    size: Number
    key: Key
    aside: bool = False  # it is a `Parcel`, and travels beside any task
    serial: Number = 0  # of the `Task` or `Result` that it is, so that one which is too long can be refused by name


OfRuns = Task | Cancel | Result | Failure | Patches | Part
AnyMessage = Welcome | Refusal | Hello | Bye | Poll | Request | Reply | Order | Standing | Parcel | Offer | OfRuns
