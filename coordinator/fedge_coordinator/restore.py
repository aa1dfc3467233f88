"""Puts a backup in a fleet's folder. Nothing there changes until all of it is checked, and nothing is deleted."""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from msgspec.structs import replace

from fedge_coordinator.backup import DATABASES, SCRATCH, SET_ASIDE, Backup, unpack
from fedge_coordinator.brokers import mosquitto
from fedge_coordinator.brokers.mosquitto_files import write_files
from fedge_coordinator.database import FILE, FORMAT
from fedge_coordinator.privacy import budget
from fedge_coordinator.records import RunState
from fedge_coordinator.store import Store
from fedge_core.disk import make_folder, sync
from fedge_core.errors import FedgeError, NewerFormat, listed
from fedge_core.tenancy import occupying, require_vacant

log = logging.getLogger(__name__)

UNPACKING = f"{SCRATCH}restore-"
CARRIED = (mosquitto.SETTING, "broker", "site broker", "site listen")  # settings that tokens depend on


def check(source: Path) -> Backup:
    with TemporaryDirectory() as scratch:
        return _unpacked(source, Path(scratch))


def restore(source: Path, folder: Path, force: bool) -> Backup:
    require_vacant(folder, "stop it first")
    if (folder / FILE).exists() and not force:
        raise FedgeError(f"{folder} holds a fleet; give --dir a new folder, or add --force to set that fleet aside")
    new = not folder.exists()
    make_folder(folder)
    try:
        with occupying(folder, "a restore", "stop it first"):
            for unfinished in folder.glob(f"{UNPACKING}*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            with TemporaryDirectory(prefix=UNPACKING, dir=folder) as scratch:
                backup = _unpacked(source, Path(scratch))
                if not _keep_devices(folder, Path(scratch)):
                    log.warning(
                        "devices are as they were at %s: revoke again any revoked since, and give new tokens to any "
                        "enrolled or replaced since",
                        f"{backup.made:%Y-%m-%d %H:%M} UTC",
                    )
                _upset_runs(Path(scratch), _private_runs(folder))
                _move_in(Path(scratch), folder, force)
    finally:
        if new and not any(folder.iterdir()):
            folder.rmdir()
    with Store(folder) as store:
        write_files(store)
    return backup


def _unpacked(source: Path, into: Path) -> Backup:
    backup = unpack(source, into)
    with closing(sqlite3.connect(into / FILE)) as database:
        [found] = database.execute("PRAGMA user_version").fetchone()
    if not found:
        raise FedgeError(f"{source} is damaged: its {FILE} is empty; use another backup")
    if found > FORMAT:
        raise FedgeError(f"{source} holds a fleet of fedge {backup.release}, a newer release; upgrade fedge here")
    return backup


def _keep_devices(present: Path, restored: Path) -> bool:
    """Going back to an earlier state of the same fleet lets no revoked board in again, and shuts no new one out."""
    with Store(restored) as store:
        if store.get("simulated"):
            return True
        try:
            with Store(present) as other:
                key, serial, (devices, edit) = other.get("key"), other.get("serial"), other.edited_devices(0)
                settings = {name: value for name in CARRIED if (value := other.get(name)) is not None}
        except NewerFormat:
            raise
        except (FedgeError, sqlite3.DatabaseError):
            return False
        if key != store.get("key"):
            return False
        then, edit_then = store.edited_devices(0)
        if later := edit >= edit_then:
            store.copy_devices(present)
            for name, value in settings.items():
                store.set(name, value)
            log.info("devices that were enrolled, replaced or revoked since the backup stay so")
        with store.transaction():
            store.set("serial", max(serial or 0, store.get("serial") or 0))
            # The two may have gone separate ways. A token that is spent or revoked in either stays so.
            kept, dropped = (devices, then) if later else (then, devices)
            for name, device in kept.items():
                if (twin := dropped.get(name)) and twin.ticket == device.ticket:
                    if twin.revoked and not device.revoked:
                        store.put_device(replace(device, revoked=True))
                    if twin.key and not device.key:
                        store.spend_tokens([twin])
    return later


def _private_runs(present: Path) -> dict[int, RunState]:
    """By series, as far as they can be read."""
    try:
        with Store(present) as store:
            return {state.series: state for number in store.runs() if (state := store.run(number).state).budget}
    except (FedgeError, sqlite3.DatabaseError):
        return {}


def _upset_runs(restored: Path, later: dict[int, RunState]) -> None:
    """Their devices may have trained on since the backup."""
    with Store(restored) as store, store.transaction():
        for number in store.runs() + store.runs(trials=True):
            if (state := store.run(number).state).state != "done":
                state.upset |= state.started
                budget.catch_up(state, later.get(state.series))
                store.save_run(state, {}, members=None if state.budget else ())


def _move_in(scratch: Path, folder: Path, force: bool) -> None:
    """The store goes out first and comes in last, so an interruption leaves no fleet rather than a mixed one."""
    names = sorted((path.name for path in scratch.iterdir()), key=lambda name: name == FILE)
    stale = [name + ending for name in DATABASES for ending in ("", "-wal", "-shm")]
    if in_the_way := [name for name in dict.fromkeys((*stale, *names)) if os.path.lexists(folder / name)]:
        if not force:
            raise FedgeError(f"{folder} holds {listed(in_the_way)}; give --dir a new folder, or add --force")
        aside = Path(mkdtemp(prefix=f"{SET_ASIDE}{datetime.now():%Y%m%d-%H%M}-", dir=folder))
        for name in in_the_way:
            (folder / name).rename(aside / name)
        sync(aside)
        log.info("what was in the way is now in %s", aside)
    for path in scratch.rglob("*"):
        sync(path)
    for name in names:
        (scratch / name).rename(folder / name)
    sync(folder)
