"""A fleet's folder as one file: a tar archive under zstd, with its checksum, that starts with a manifest."""

import logging
import os
import shutil
import sqlite3
import tarfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timezone
from importlib.metadata import version
from io import BytesIO
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

from msgspec import DecodeError, Struct, json

from fedge_coordinator.brokers import mosquitto
from fedge_coordinator.database import FILE, disk_full
from fedge_coordinator.store import Store
from fedge_core.disk import PARTIAL, replacing, require_place
from fedge_core.errors import FedgeError, printable
from fedge_core.packing import zstd
from fedge_core.room import lacks_room
from fedge_core.tenancy import TENANT

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "fedge-backup.json"
DATABASES = (FILE, "devices.db")  # in this order: simulated devices may be ahead of their coordinator, but not behind
SCRATCH, SET_ASIDE = PARTIAL, "before-restore-"
REMADE = ("graphs", "uploads", "cache", "compare/running", mosquitto.FOLDER, TENANT)
TRANSIENT = (".lock", ".db-wal", ".db-shm", ".db-journal")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
CHUNK = 1 << 20


class _Versioned(Struct, frozen=True):
    format: int


class Backup(_Versioned, frozen=True):
    release: str  # of fedge
    made: datetime
    devices: int
    runs: int


def back_up(store: Store, output: Path, force: bool) -> Backup:
    folder = store.folder
    require_place(output)
    if output.parent.resolve().is_relative_to(folder.resolve()):
        raise FedgeError(f"a backup inside {folder} would be lost with it; give -o a file elsewhere")
    if output.exists() and not force:
        raise FedgeError(f"{output} exists; name another file, or add --force to overwrite it")
    with TemporaryDirectory(prefix=SCRATCH, dir=output.parent) as scratch:
        made = datetime.now(timezone.utc).replace(microsecond=0)
        files = {name: _snapshot(folder / name, Path(scratch, name)) for name in DATABASES if (folder / name).exists()}
        with Store(Path(scratch)) as copy:
            backup = Backup(FORMAT, version("fedge"), made, len(copy.roll(attended=False)), len(copy.runs()))
        files = {name: folder / name for name in _contents(folder)} | files
        options: dict[int, int] = {
            zstd.CompressionParameter.compression_level: 1,
            zstd.CompressionParameter.checksum_flag: 1,
        }
        with (
            replacing(output) as file,
            zstd.ZstdFile(file, "w", options=options) as packed,
            tarfile.TarFile(fileobj=packed, mode="w", copybufsize=CHUNK) as archive,
        ):
            _add(archive, MANIFEST, BytesIO(json.encode(backup)), made)
            for name, path in files.items():
                # What a running fleet deletes meanwhile, it no longer needs.
                with suppress(*() if name in DATABASES else (FileNotFoundError,)), path.open("rb") as content:
                    _add(archive, name, content, made)
    return backup


def unpack(source: Path, into: Path) -> Backup:
    """Check all of a backup, while writing its files to an empty folder."""
    with source.open("rb") as file, _explained(source):
        if file.peek(4)[:4] != ZSTD_MAGIC:
            raise _foreign(source)
        with zstd.ZstdFile(file) as packed:
            backup = _extract(source, packed, into)
            while packed.read(CHUNK):  # the checksum comes last
                pass
    if not (into / FILE).is_file():
        raise FedgeError(f"{source} is damaged: it holds no {FILE}; use another backup")
    for name in DATABASES:
        if (into / name).exists():
            _check(into / name, f"{name} in {source}")
    return backup


def _contents(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        inside = Path(parent).relative_to(folder)
        folders[:] = sorted(name for name in folders if _is_kept(inside / name))
        for name in (*folders, *sorted(files)):
            path = Path(parent, name)
            if path.is_file() and _is_kept(inside / name):
                yield str(inside / name)
            elif path.is_symlink() and _is_kept(inside / name):
                log.warning("%s is left out, since it is a link to something other than a file", path)


def _is_kept(path: Path) -> bool:
    passing = path.name.startswith((SCRATCH, SET_ASIDE)) or path.name.endswith(TRANSIENT)
    return not passing and str(path) not in (*REMADE, MANIFEST, "lost+found")


def _snapshot(database: Path, copy: Path) -> Path:
    """Of one moment. Writers carry on meanwhile."""
    copy.touch(0o600)
    with closing(sqlite3.connect(database, timeout=60)) as live, closing(sqlite3.connect(copy)) as target:
        target.execute("PRAGMA synchronous = OFF")
        try:
            live.backup(target)
        except sqlite3.OperationalError as error:
            if lacks_room(error, copy.parent):
                raise disk_full(copy.parents[1]) from None
            raise
    _check(copy, str(database))
    return copy


def _check(database: Path, shown: str) -> None:
    try:
        with closing(sqlite3.connect(database)) as connection:
            [finding] = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        if lacks_room(error, database.parent):
            raise disk_full(database.parents[1]) from None
        finding = str(error)
    if finding != "ok":
        raise FedgeError(f"{shown} is damaged ({printable(finding)}); restore an earlier backup")


def _add(archive: tarfile.TarFile, name: str, content: IO[bytes], made: datetime) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = content.seek(0, os.SEEK_END), 0o600, int(made.timestamp())
    content.seek(0)
    archive.addfile(member, content)


def _extract(source: Path, packed: zstd.ZstdFile, into: Path) -> Backup:
    try:
        archive = tarfile.TarFile(fileobj=packed)
        first = archive.next()
        if not (first and first.name == MANIFEST and first.isfile() and first.size < CHUNK):
            raise _foreign(source)
        manifest = _content(archive, first).read()
        if (found := json.decode(manifest, type=_Versioned).format) > FORMAT:
            raise FedgeError(f"{source} is in format {found}, from a newer release; upgrade fedge on this machine")
        backup = json.decode(manifest, type=Backup)
    except (tarfile.TarError, DecodeError, UnicodeDecodeError):
        raise _foreign(source) from None
    while member := archive.next():
        name = PurePosixPath(member.name)
        if not member.isfile() or name.is_absolute() or ".." in name.parts or not name.parts:
            raise tarfile.TarError
        for parent in reversed(name.parents):
            (into / parent).mkdir(mode=0o700, exist_ok=True)
        (into / name).touch(0o600)
        with (into / name).open("wb") as file:
            shutil.copyfileobj(_content(archive, member), file, CHUNK)
    return backup


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    content = archive.extractfile(member)
    assert content
    return content


def _foreign(source: Path) -> FedgeError:
    return FedgeError(f"{source} is not a backup of a fleet, or its start is damaged; `fedge backup` writes one")


@contextmanager
def _explained(source: Path) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise FedgeError(f"{source} is cut short; copy it again, or use another backup") from None
    except (zstd.ZstdError, tarfile.TarError):
        raise FedgeError(f"{source} is damaged; copy it again, or use another backup") from None
