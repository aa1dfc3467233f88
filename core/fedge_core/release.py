"""A release, what a board is told to do with one, and what it finds. docs/rollout.md describes the whole.

A release is a signed manifest, and a model that travels in parts. It is known by the hash of its manifest, since a
fleet's folder that is restored from a backup gives numbers out again.
"""

from hashlib import sha256
from math import prod
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct, field
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from fedge_core.bounded import Digest, Number, Text
from fedge_core.errors import PeerError
from fedge_core.job import Data
from fedge_core.packing import decode
from fedge_core.tasks import TaskName

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PART = 1 << 17  # bytes of the model, before they are compressed: little to lose in a power cut, or to fit in a day
MAX_PARTS, MAX_MANIFEST = 8192, 4 << 20
MOST_CANARIES = 200
MOST_ANSWERS = 1024  # values for each reference input
PURPOSE = b"\0release\0"  # no device's name starts so, which keeps these signatures apart from those of messages
SIGNATURE = 64  # bytes

Amount = Annotated[float, Meta(ge=0, le=1e30)]


class Reference(Struct, frozen=True):
    """Made-up inputs, and what the model answered where it was exported. Both are float32."""

    count: Annotated[int, Meta(ge=1, le=64)]
    tiles: bytes  # [count, channels, any]: each channel's values, which repeat to fill a sample
    answers: bytes
    tolerance: Amount

    def inputs(self, shape: tuple[int, ...]) -> "NDArray[np.float32]":
        import numpy as np

        tiles = np.frombuffer(self.tiles, "<f4").reshape(self.count, shape[0], -1)
        return np.ascontiguousarray(tiles[:, :, np.arange(prod(shape[1:])) % tiles.shape[2]]).reshape(-1, *shape)

    @staticmethod
    def sampled(outputs: "NDArray[np.float32]") -> "NDArray[np.float32]":
        """What `answers` holds of a model's first output: for each input, values evenly spread over it."""
        flat = outputs.reshape(len(outputs), -1)
        return flat[:, :: -(-flat.shape[1] // MOST_ANSWERS)]


class KitLabel(Struct, frozen=True):
    """Of the kit with which boards fit a release for themselves. Its parts follow the model's."""

    digest: Digest
    size: Number
    private: bool = False  # to keep to the run's privacy, a board tells nothing of its fit


class Manifest(Struct, frozen=True, kw_only=True):
    number: Number
    run: Number
    round: Number
    precision: Text
    model: Digest
    size: Number
    parts: Annotated[tuple[Digest, ...], Meta(min_length=1, max_length=MAX_PARTS)]
    data: Data
    validation: Annotated[float, Meta(ge=0, le=1)]  # the share of a board's samples that the run did not train on
    spread: Amount  # of a regression's target
    reference: Reference
    continues: bool = False  # its run kept to the boards' lasting split, in place of `validation`
    kit: KitLabel | None = None

    @property
    def files(self) -> list[tuple[bytes, int, tuple[bytes, ...]]]:
        """The hash, the size and the parts of the model, and of any kit."""
        if not self.kit:
            return [(self.model, self.size, self.parts)]
        first = -(-self.size // PART)
        return [(self.model, self.size, self.parts[:first]), (self.kit.digest, self.kit.size, self.parts[first:])]


def signed(manifest: bytes, key: bytes) -> bytes:
    """`manifest` is in MessagePack."""
    return SigningKey(key).sign(PURPOSE + manifest).signature + manifest


def identity(release: bytes) -> bytes:
    """The same after a gateway has put its own signature on it."""
    return sha256(release[SIGNATURE:]).digest()


def manifest_of(release: bytes) -> Manifest:
    return decode(release[SIGNATURE:], Manifest)


def verified(release: bytes, coordinator: bytes) -> Manifest:
    try:
        VerifyKey(coordinator).verify(PURPOSE + release[SIGNATURE:], release[:SIGNATURE])
    except (CryptoError, ValueError):
        raise PeerError("the release does not have the coordinator's signature") from None
    return manifest_of(release)


class Bounds(Struct, frozen=True, array_like=True):
    """How much worse a release may be than the one that a board serves."""

    tolerance: Amount = 0.02  # of accuracy; or of a regression's error, in units of its targets' deviation
    disagreement: Amount = 0.1  # in shadow: the share of answers that differ; or their gap, in those units
    slowdown: Amount = 2.0  # in shadow: times the latency
    timeout: Amount = 600.0  # seconds that a canary has to report in, from the last part that it asked for


class Aim(Struct, frozen=True, array_like=True):
    """A release to serve, or to try."""

    serial: Number  # of the decision; it rises with each, rollbacks included
    number: Number  # 0, with no `release`, to serve nothing
    release: Digest | None
    bounds: Bounds | None  # None in a rollback, which is not scored
    unseen: bool = False  # none of this board's data went into the model


class Gap(Struct, frozen=True, array_like=True):
    """The mean error of a release, and of what it is held against."""

    new: Amount
    old: Amount
    noise: Amount  # the standard error of their difference


class Evidence(Struct, frozen=True, array_like=True):
    """Of ten samples or more. In shadow, the error is the disagreement with the release that is served."""

    kind: Literal["served", "chance", "shadow"]  # what the release was held against
    samples: Number
    gap: Gap
    balanced: Gap | None = None  # with each class counting the same
    task: TaskName = "classification"
    trained: bool = False  # the board had too few samples that were not trained on
    milliseconds: Amount = 0.0  # for one sample
    milliseconds_before: Amount = 0.0


class Report(Struct, frozen=True, array_like=True):
    """What came of an aim. One that is `sound` passed the checks, and was not shown to be worse."""

    serial: Number
    verdict: Literal["sound", "worse", "failed"]
    reason: Text = ""  # why it is not sound, or has no evidence
    evidence: Annotated[tuple[Evidence, ...], Meta(max_length=MOST_CANARIES)] = ()  # a gateway has its canaries'


class Fitted(Struct, frozen=True, array_like=True):
    """What a board made of a release for itself."""

    way: Text = ""  # the plan by which it fitted what it serves; empty if it serves the release as it came
    note: Text = ""  # why it does the latter
    samples: Number = 0  # that it fitted on
    evidence: Evidence | None = None  # of its own model against the release, on its validation data


class Site(Struct, frozen=True, array_like=True):
    """The boards behind a gateway."""

    serial: Number = 0  # of the aim that they have been told to serve
    serving: Annotated[dict[Number, Number], Meta(max_length=64)] = field(default_factory=dict)  # by release's number
    pending: Number = 0  # online, and yet to switch
    refused: Number = 0
    reason: Text = ""  # of the first that refused
