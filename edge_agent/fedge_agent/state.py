"""What an agent keeps in its folder: who it is, how far it has got, and the blobs that the latter refers to."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from msgspec import DecodeError, Struct, field, json, msgpack
from msgspec.structs import replace

from fedge_agent import settings
from fedge_agent.pledges import Masks
from fedge_agent.shelf import Shelf
from fedge_core.account import Account
from fedge_core.disk import make_folder, read_checked, sweep, write_atomically, write_checked
from fedge_core.errors import FedgeError, NewerFormat
from fedge_core.journal import Journals
from fedge_core.messages import Result, Task
from fedge_core.tenancy import occupying
from fedge_core.tokens import Token
from fedge_core.transfer import Intake

log = logging.getLogger(__name__)

FORMAT = 1
ACCOUNTS = 20  # runs whose accounts are kept; the coordinator has the others
IDENTITY = "identity.json"
TRAFFIC = "traffic.json"  # the day's account of bytes


class Versioned(Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class Identity(Versioned, frozen=True, kw_only=True):
    token: Token
    key: bytes  # the device's secret key, stored before it is first used so that a join can be repeated
    joined: bool = False
    broker: str
    data: str
    upcoming: tuple[Token, bytes] | None = None  # a newer token that has yet to be accepted, and its key


class Memory(Struct, frozen=True):
    """A run's kept tensors and residuals: as of the last update that counted, and of one that awaits its verdict."""

    settled: bytes | None = None
    pending: bytes | None = None
    serial: int = 0  # of the pending update


class Weights(Struct, frozen=True):
    """As much of a backbone's as has come. They stay until another's come."""

    backbone: bytes
    parts: tuple[bytes, ...] = ()


class Progress(Struct, frozen=True):
    task: Task | None = None  # the last one done
    program: bytes | None = None
    model: bytes | None = None
    memories: dict[int, Memory] = field(default_factory=dict)  # by series, the most recently used last
    result: Result | None = None
    uploads: bytes = b""  # kept so that a retry sends the same bytes
    weights: Weights | None = None
    masks: Masks = field(default_factory=Masks)
    accounts: dict[int, Account] = field(default_factory=dict)  # under sample-level privacy, by series

    def charged(self, account: Account) -> "Progress":
        others = [(series, each) for series, each in self.accounts.items() if series != account.series]
        return replace(self, accounts=dict([*others, (account.series, account)][-ACCOUNTS:]))

    def blobs(self) -> set[bytes]:
        remembered = (blob for memory in self.memories.values() for blob in (memory.settled, memory.pending))
        parts = self.weights.parts if self.weights else ()
        return {blob for blob in (self.program, self.model, *remembered, *parts) if blob}


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity, self._progress = path / IDENTITY, path / "progress.msgpack"
        with suppress(FileNotFoundError, DecodeError, UnicodeDecodeError):
            if (found := json.decode(self._identity.read_bytes(), type=Versioned).format) > FORMAT:
                raise NewerFormat(f"{path} is in format {found}, from a newer release; upgrade fedge on this board")
        make_folder(path)
        self.shelf = Shelf(path / "fedge-blobs", durable=True)
        self.intake = Intake(Journals(path / "fedge-download"))

    @contextmanager
    def occupied(self, role: str) -> Iterator[None]:
        with occupying(self.path, role, "each needs a folder of its own"):
            sweep(self.path)
            for path in self._identity, self.path / settings.FILE:  # a copy may have come with any mode
                with suppress(OSError):
                    path.chmod(0o600)
            yield

    def identity(self) -> Identity | None:
        if not self._identity.exists():
            return None
        try:
            return json.decode(self._identity.read_bytes(), type=Identity)
        except (DecodeError, UnicodeDecodeError) as error:
            raise FedgeError(
                f"{self._identity} is damaged ({error}); delete it, and --join with a token from `fedge replace`"
            ) from None

    def save_identity(self, identity: Identity) -> None:
        write_atomically(self._identity, json.encode(identity))

    def key_for(self, token: Token) -> bytes:
        """A new token brings a new key, so that a copy of this folder is left behind."""
        stored, key = self.identity(), secrets.token_bytes(32)
        if stored and stored.upcoming and stored.upcoming[0] == token:
            return stored.upcoming[1]
        if stored and stored.joined:
            self.save_identity(replace(stored, upcoming=(token, key)))
        return key

    def progress(self) -> Progress:
        """Whatever is damaged is forgotten: the coordinator sends it again, or the device starts it from zero."""
        if not self._progress.exists():
            return Progress()
        if (record := read_checked(self._progress)) is None:
            log.warning("%s is damaged, so the model will be fetched again", self._progress)
            return Progress()
        progress = msgpack.decode(record, type=Progress)
        lost = {blob for blob in progress.blobs() if self.shelf.get(blob) is None}
        if lost:
            log.warning("%d files in %s are missing or damaged, and will be made again", len(lost), self.shelf.folder)
        if weights := progress.weights:
            weights = replace(weights, parts=tuple(takewhile(lambda part: part not in lost, weights.parts)))
        return replace(
            progress,
            weights=weights,
            program=None if progress.program in lost else progress.program,
            model=None if progress.model in lost else progress.model,
            memories={run: kept for run, kept in progress.memories.items() if not lost & {kept.settled, kept.pending}},
        )

    def forget_shared_samples(self) -> None:
        """Consent that is withdrawn also covers an answer that was saved, and may not have been sent yet."""
        if (progress := self.progress()).result and progress.result.shares_samples:
            self.save_progress(replace(progress, result=None, uploads=b""))

    def forget_answer(self) -> None:
        """And whatever was kept to be masked later."""
        if (progress := self.progress()).result:
            self.save_progress(replace(progress, result=None, uploads=b"", masks=replace(progress.masks, pledge=None)))

    def save_progress(self, progress: Progress, part: bytes = b"") -> None:
        """The commit point. Only call it while no work is running, since it also clears the shelf of the rest."""
        if part:
            self.shelf.put(part, replaceable=True)
        write_checked(self._progress, msgpack.encode(progress))
        self.shelf.keep_only(progress.blobs())
        self.intake.tidy()
