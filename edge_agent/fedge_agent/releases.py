"""The releases that a board holds. One small file says which it serves, so a switch is that file's replacement."""

import logging
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import Path

from msgspec import DecodeError, Struct, field, msgpack
from msgspec.structs import replace

from fedge_agent.shelf import Shelf
from fedge_agent.state import StateFolder
from fedge_core.disk import replacing, write_atomically
from fedge_core.errors import FedgeError, PeerError
from fedge_core.packing import expand
from fedge_core.release import PART, Aim, Fitted, Manifest, Report, identity, manifest_of, verified

log = logging.getLogger(__name__)

FOLDER, RECORD, LINK = "releases", "releases.msgpack", "model.onnx"
SCRATCH = "release-cache"  # data parsed for an examination, apart from the worker's, which may be in use


class Own(Struct, frozen=True):
    """What the board has made of a release for itself. The blobs are on the releases' shelf."""

    fitted: Fitted = field(default_factory=Fitted)
    model: bytes | None = None  # which is served in place of the release's
    kept: bytes | None = None  # the tensors that the next fit starts with
    plan: str = ""  # that was last run to its end
    marks: tuple[int, ...] = ()  # of the samples that it ran on
    stamp: str = ""  # of the board's files when it last looked


class Held(Struct, frozen=True):
    release: bytes  # the signed manifest
    unseen: bool = False  # as in its `Aim`
    whole: bool = False  # its model is on the shelf, and has passed the checks
    own: Own | None = None

    @property
    def model(self) -> bytes:
        """The hash of the file that the board serves."""
        return (self.own and self.own.model) or self.manifest.model

    def blobs(self) -> list[bytes]:
        own = filter(None, (self.own.model, self.own.kept)) if self.own else ()
        return [*(file[0] for file in self.manifest.files), *own, *(() if self.whole else self.manifest.parts)]

    @property
    def digest(self) -> bytes:
        return identity(self.release)

    @property
    def manifest(self) -> Manifest:
        return manifest_of(self.release)


class Holdings(Struct, frozen=True):
    serial: int = 0  # of the latest decision seen
    aim: Aim | None = None  # what to serve
    report: Report | None = None  # what came of that, unless it is worth another try after a restart
    serving: Held | None = None
    previous: Held | None = None  # kept for a rollback
    candidate: Held | None = None

    def held(self) -> list[Held]:
        return [held for held in (self.serving, self.previous, self.candidate) if held]


class Releases:
    def __init__(self, folder: Path, coordinator: bytes) -> None:
        self._folder, self._coordinator = folder, coordinator
        self.shelf = Shelf(folder / FOLDER, durable=True)

    def holdings(self) -> Holdings:
        """Whatever is damaged is forgotten, and fetched again."""
        try:
            found = msgpack.decode((self._folder / RECORD).read_bytes(), type=Holdings)
        except FileNotFoundError:
            return Holdings()
        except (DecodeError, UnicodeDecodeError):
            log.warning("%s is damaged, so the release will be fetched again", self._folder / RECORD)
            return Holdings()
        serving, previous, candidate = map(self._intact, (found.serving, found.previous, found.candidate))
        report = found.report if serving or not found.serving else None
        return replace(found, report=report, serving=serving, previous=previous, candidate=candidate)

    def fetched(self, holdings: Holdings) -> int:
        """How many of the candidate's parts are here."""
        held = holdings.candidate
        return len([*takewhile(self.shelf.get, held.manifest.parts)]) if held and not held.whole else 0

    def path(self, held: Held) -> Path:
        return self.shelf.folder.absolute() / held.model.hex()

    def commit(self, holdings: Holdings) -> None:
        write_atomically(self._folder / RECORD, msgpack.encode(holdings))

    def tidy(self, holdings: Holdings) -> None:
        """Points the link at what is served, and deletes what is not held. No model may be on its way to the shelf."""
        link, fresh = self._folder / LINK, self.shelf.folder / "link"
        if link.is_symlink() or not link.exists():  # or else it is the owner's own file
            if holdings.serving:
                target = Path(FOLDER, holdings.serving.model.hex())
                if not link.is_symlink() or link.readlink() != target:  # so that a start needs no room on the disk
                    fresh.unlink(missing_ok=True)
                    fresh.symlink_to(target)
                    fresh.replace(link)
            elif link.is_symlink() and link.readlink().parent.name == FOLDER:
                link.unlink()
        self.shelf.keep_only([blob for held in holdings.held() for blob in held.blobs()])

    def _intact(self, held: Held | None) -> Held | None:
        try:
            if held and (manifest := verified(held.release, self._coordinator)) and held.whole:
                for digest, *_ in manifest.files:
                    _require(self.shelf.folder / digest.hex(), digest)
        except (PeerError, OSError):
            log.warning("a release in %s is damaged, and will be fetched again if it is needed", self.shelf.folder)
            return None
        try:
            if held and held.own and held.own.model:
                _require(self.path(held), held.own.model)
        except (PeerError, OSError):
            assert held and held.own
            log.warning("this board's own model of release %d is damaged, and will be fitted again", manifest.number)
            return replace(held, own=Own(Fitted(note="its own model was damaged"), kept=held.own.kept))
        return held


def _require(path: Path, digest: bytes) -> None:
    """A block at a time, since the agent itself has little memory."""
    found = sha256()
    with path.open("rb") as file:
        while block := file.read(PART):
            found.update(block)
    if found.digest() != digest:
        raise PeerError("the release's model does not match its hash")


def assemble(shelf: Shelf, manifest: Manifest) -> None:
    """Puts the model, and any kit, on the disk for good."""
    for file in manifest.files:
        _assemble(shelf, *file)


def _assemble(shelf: Shelf, whole: bytes, stated: int, parts: tuple[bytes, ...]) -> None:
    """A part at a time, since a gateway's memory has no cap."""
    path, found, size = shelf.folder / whole.hex(), sha256(), 0
    with suppress(OSError, PeerError):
        return _require(path, whole)
    with replacing(path, durable=shelf.durable) as file:
        for digest in parts:
            if (part := shelf.get(digest)) is None:
                raise FedgeError("a part of the release is missing or damaged; deploy it again")
            found.update(content := expand(part, PART))
            if (size := size + len(content)) > stated:
                raise PeerError(f"the release's model is longer than the {stated} bytes that it states")
            file.write(content)
        if found.digest() != whole:
            raise PeerError("the release's model does not match its hash")
    return None


def current(folder: Path) -> tuple[int, Path] | None:
    """The number and the file of the release that the agent in this folder serves."""
    if not (folder / RECORD).exists() or not (own := StateFolder(folder).identity()):
        return None
    releases = Releases(folder, own.token.coordinator)
    return (held.manifest.number, releases.path(held)) if (held := releases.holdings().serving) else None
