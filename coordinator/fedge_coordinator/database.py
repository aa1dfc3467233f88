"""Makes and opens the SQLite file that is a fleet's store."""

import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from time import sleep

from fedge_core.disk import PARTIAL, make_folder, sync, try_lock
from fedge_core.errors import FedgeError, NewerFormat
from fedge_core.room import lacks_room

FORMAT = 1
FILE = "fleet.db"
SIDES = (f"{FILE}-wal", f"{FILE}-shm")
LOG_BYTES = 64 << 20  # to which the write-ahead log is cut back, after a large write or a slow reader
RESTORE = "put a backup in its place with `fedge restore --force`"
SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value)",
    """CREATE TABLE devices (edit INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, domain TEXT NOT NULL,
       ticket BLOB NOT NULL, key BLOB, revoked INTEGER NOT NULL DEFAULT 0, online INTEGER NOT NULL DEFAULT 0,
       condition BLOB, standing BLOB, expires INTEGER, twinned INTEGER NOT NULL DEFAULT 0, version INTEGER)""",
    """CREATE TABLE runs (number INTEGER PRIMARY KEY, digest BLOB NOT NULL, submitted INTEGER NOT NULL,
       finished INTEGER NOT NULL DEFAULT 0, stopped INTEGER NOT NULL DEFAULT 0, record BLOB NOT NULL,
       trial INTEGER NOT NULL)""",
    """CREATE TABLE members (run INTEGER NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL,
       PRIMARY KEY (run, name)) WITHOUT ROWID""",
    "CREATE TABLE blobs (run INTEGER NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (run, name))",
    "CREATE TABLE history (run INTEGER NOT NULL, record BLOB NOT NULL)",
    "CREATE INDEX unspent ON devices (expires) WHERE key IS NULL AND expires IS NOT NULL",
    "CREATE INDEX history_by_run ON history (run)",
    "CREATE TABLE requests (number INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT NOT NULL, asks BLOB, finding BLOB)",
    "CREATE INDEX waiting ON requests (number) WHERE finding IS NULL",
    "CREATE TABLE releases (digest BLOB NOT NULL UNIQUE, number INTEGER NOT NULL, taught BLOB NOT NULL, audience BLOB)",
    """CREATE TABLE parcels (digest BLOB NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
       PRIMARY KEY (digest, position))""",
)


def connect(folder: Path, create: bool, durable: bool) -> sqlite3.Connection:
    path = folder / FILE
    if not (create or path.exists()):
        raise FedgeError(f"there is no fleet in {folder}; give --dir the folder that the coordinator uses")
    try:
        if not path.exists():
            _create(folder, durable)
        return _checked(path, durable)
    except sqlite3.DatabaseError as error:
        if lacks_room(error, folder):
            raise disk_full(folder) from None
        advice = f"; {RESTORE}" if type(error) is sqlite3.DatabaseError else ""  # no subclass stands for damage
        raise FedgeError(f"cannot open {path}: {error}{advice}") from None


def disk_full(folder: Path) -> FedgeError:
    return FedgeError(f"the disk that holds {folder} is full; nothing is lost, so make room and run this again")


def keep_private(folder: Path) -> None:
    """A copy, as from an archive or a memory stick, may have come with any mode."""
    for name in FILE, *SIDES:
        with suppress(OSError):
            (folder / name).chmod(0o600)


def _checked(path: Path, durable: bool) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60, isolation_level=None)
    try:
        [found] = database.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise NewerFormat(f"{path} is in format {found}, from a newer release; upgrade fedge on this machine")
        if not found:
            raise FedgeError(f"{path} has been emptied, and the fleet's key with it; {RESTORE}")
        database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        database.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
    except BaseException:
        database.close()
        raise
    return database


def _create(folder: Path, durable: bool) -> None:
    """It gets its name only when it is whole. So an empty one is damaged, and is never given a new key."""
    make_folder(folder, durable=durable)
    while not (lock := try_lock(folder / "create.lock")):
        sleep(0.01)
    with lock:
        if (folder / FILE).exists():
            return
        for path in (*folder.glob(f"{PARTIAL}{FILE}*"), *(folder / name for name in SIDES)):
            path.unlink(missing_ok=True)
        (partial := folder / f"{PARTIAL}{FILE}").touch(0o600)
        with closing(sqlite3.connect(partial, isolation_level=None)) as database:
            for statement in ("PRAGMA synchronous = OFF", "BEGIN", *SCHEMA, f"PRAGMA user_version = {FORMAT}"):
                database.execute(statement)
            database.execute("INSERT INTO settings VALUES ('key', ?)", (secrets.token_bytes(32),))
            database.execute("COMMIT")
            database.execute("PRAGMA journal_mode = WAL")
        if durable:
            sync(partial)
        partial.rename(folder / FILE)
        if durable:
            sync(folder)
