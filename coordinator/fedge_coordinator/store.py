"""A fleet's folder: one SQLite file that holds its key, its devices and its runs. docs/formats.md describes it.

Each change is one transaction, so the file is whole whenever the power goes. Commands such as `submit` and `stop`
reach a running coordinator by writing here.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import msgpack
from msgspec.structs import astuple, replace
from nacl.signing import SigningKey

from fedge_coordinator.database import FILE, connect, disk_full, keep_private
from fedge_coordinator.records import Device, Entry, Member, Posted, RunState
from fedge_coordinator.releases.rollout import Release, RolloutState
from fedge_coordinator.several.audience import Audience
from fedge_core.disk import sweep
from fedge_core.errors import FedgeError
from fedge_core.messages import Condition, Standing
from fedge_core.plan import BACKBONE
from fedge_core.release import identity
from fedge_core.requests import Asks, Finding
from fedge_core.room import lacks_room
from fedge_core.tenancy import is_occupied, occupying

DEVICE = "name, domain, ticket, key, revoked, expires"  # the columns of a `Device`
ONE_AT_A_TIME = "a folder is for one at a time, and `fedge submit` sends a job to a coordinator"


@dataclass(frozen=True)
class StoredRun:
    state: RunState
    stopped: bool


class Store:
    def __init__(self, folder: Path, *, create: bool = False, durable: bool = True) -> None:
        """One that is not `durable` never waits for the disk, and is of no use after a power cut."""
        self.folder, self.durable = folder, durable
        self._db = connect(folder, create, durable)
        self._seen: int | None = None
        self._synced = durable

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        full = isinstance(error, sqlite3.Error) and lacks_room(error, self.folder)
        self._db.close()
        if full:
            raise disk_full(self.folder) from None

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """All or nothing, and one view of the file throughout. An inner one is part of the outer."""
        if self._db.in_transaction:
            yield
            return
        self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        with self._db:
            yield

    @contextmanager
    def _unsynced(self) -> Iterator[None]:
        """For what may be lost in a power cut, and is not worth waiting on the disk for. The file stays whole."""
        if self._db.in_transaction or not self._synced:
            yield
            return
        self._db.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._db.execute("PRAGMA synchronous = FULL")

    def _one(self, query: str, *values: object) -> Any:
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def changed(self) -> bool:
        """Whether another connection has written since this was last asked."""
        before, self._seen = self._seen, self._one("PRAGMA data_version")
        return bool(before != self._seen)

    @contextmanager
    def claim(self, role: str = "a coordinator") -> Iterator[None]:
        """Be the fleet's one coordinator, or what stands in for it."""
        with occupying(self.folder, role, ONE_AT_A_TIME):
            self.forget_presence()  # first, since from now on readers believe it
            keep_private(self.folder)
            sweep(self.folder / "graphs")
            # Nobody outside a simulation is told anything, so a power cut may take its last rounds.
            if self._synced and self.get("simulated"):
                self._db.execute("PRAGMA synchronous = NORMAL")
                self._synced = False
            yield

    def attended(self) -> bool:
        return is_occupied(self.folder)

    def forget_presence(self) -> None:
        self._db.execute("UPDATE devices SET online = 0 WHERE online")

    def get(self, name: str) -> Any:
        return self._one("SELECT value FROM settings WHERE name = ?", name)

    def set(self, name: str, value: int | str | bytes) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def public_key(self) -> bytes:
        """The fleet's, which its tokens carry and its topics are named after."""
        return bytes(SigningKey(self.get("key")).verify_key)

    def devices(self, name: str | None = None) -> dict[str, Device]:
        """All of them, or the one of that name."""
        return self._devices("1 ORDER BY name") if name is None else self._devices("name = ?", name)

    def names_around(self, name: str, count: int) -> list[str]:
        """Of so many devices before this name in the alphabet, and as many from it on."""
        before = self._db.execute("SELECT name FROM devices WHERE name < ? ORDER BY name DESC LIMIT ?", (name, count))
        after = self._db.execute("SELECT name FROM devices WHERE name >= ? ORDER BY name LIMIT ?", (name, count))
        return sorted(name for (name,) in (*before, *after))

    def edited_devices(self, since: int) -> tuple[dict[str, Device], int]:
        """Those put after the edit of that number, and the number of the latest."""
        with self.transaction(writes=False):
            return self._devices("edit > ?", since), self._one("SELECT max(edit) FROM devices") or 0

    def _devices(self, where: str, *values: object) -> dict[str, Device]:
        rows = self._db.execute(f"SELECT {DEVICE} FROM devices WHERE {where}", values)
        return {row[0]: Device(row[0], row[1], row[2], row[3], bool(row[4]), row[5]) for row in rows}

    def expiring(self, least: int, most: int) -> dict[str, Device]:
        """Those with unspent tokens whose `expires` is between these."""
        return self._devices("key IS NULL AND NOT revoked AND expires BETWEEN ? AND ?", least, most)

    def put_device(self, device: Device) -> None:
        self._db.execute(f"REPLACE INTO devices ({DEVICE}) VALUES (?, ?, ?, ?, ?, ?)", astuple(device))

    def flag(self, device: Device, what: Literal["twinned", "version"], value: int) -> None:
        """It stays until the device is put again. A version also goes when the device is online."""
        query = f"UPDATE devices SET {what} = ? WHERE name = ? AND ticket = ?"
        self._db.execute(query, (value, device.name, device.ticket))

    def flags(self) -> list[tuple[str, bool, int | None]]:
        """Each device that has had a twin, or speaks that other protocol version."""
        return self._db.execute("SELECT name, twinned, version FROM devices WHERE twinned OR version").fetchall()

    def copy_devices(self, folder: Path) -> None:
        """Those of the store in another folder, with their edits' numbers."""
        self._db.execute("ATTACH ? AS other", (str(folder / FILE),))
        self._db.execute("REPLACE INTO main.devices SELECT * FROM other.devices")
        self._db.execute("DETACH other")

    def spend_tokens(self, devices: Iterable[Device]) -> None:
        """Unless they have been replaced in the meantime."""
        with self.transaction():
            rows = ((device.key, device.name, device.ticket) for device in devices)
            self._db.executemany("UPDATE devices SET key = ? WHERE name = ? AND ticket = ?", rows)

    def roll(self, attended: bool) -> list[tuple[str, str, str]]:
        """Each device's name, domain and state, by name. None is online unless the fleet is `attended`."""
        state = """CASE WHEN revoked THEN 'revoked' WHEN online AND ? THEN 'online'
                   WHEN key IS NULL THEN 'enrolled' ELSE 'offline' END"""
        return self._db.execute(f"SELECT name, domain, {state} FROM devices ORDER BY name", (attended,)).fetchall()

    def conditions(self, names: Iterable[str] | None = None) -> dict[str, Condition]:
        """As these devices, or all, last reported."""
        query, decoder = "SELECT name, condition FROM devices WHERE condition IS NOT NULL", msgpack.Decoder(Condition)
        rows: Iterable[tuple[str, bytes]] = (
            self._db.execute(query)
            if names is None
            else (row for name in names for row in self._db.execute(query + " AND name = ?", (name,)))
        )
        return {name: decoder.decode(record) for name, record in rows}

    def online(self) -> frozenset[str]:
        return frozenset(name for (name,) in self._db.execute("SELECT name FROM devices WHERE online"))

    def set_presence(self, changes: Iterable[tuple[str, bool, Condition | None]]) -> None:
        """Whether each device is online, and its condition if that is new."""
        rows = ((name, online, condition and msgpack.encode(condition)) for name, online, condition in changes)
        with self._unsynced(), self.transaction():
            query = """UPDATE devices SET online = ?2, condition = coalesce(?3, condition),
                       version = CASE WHEN ?2 THEN NULL ELSE version END WHERE name = ?1"""
            self._db.executemany(query, rows)

    def standings(self) -> dict[str, Standing]:
        """What each device last said of its releases."""
        rows = self._db.execute("SELECT name, standing FROM devices WHERE standing IS NOT NULL")
        return {name: msgpack.decode(record, type=Standing) for name, record in rows}

    def set_standings(self, standings: Mapping[str, Standing]) -> None:
        rows = ((msgpack.encode(standing), name) for name, standing in standings.items())
        with self._unsynced(), self.transaction():
            self._db.executemany("UPDATE devices SET standing = ? WHERE name = ?", rows)

    def rollout(self) -> RolloutState | None:
        return msgpack.decode(record, type=RolloutState) if (record := self.get("rollout")) else None

    def set_rollout(self, state: RolloutState) -> None:
        """Releases that it has no more use for are deleted, but for the newest."""
        numbers = [state.number, *state.earlier, *(aim.number for aim in (state.serve, state.trial) if aim)]
        newest, marks = "(SELECT number FROM releases ORDER BY rowid DESC LIMIT 1)", ", ".join("?" * len(numbers))
        with self.transaction():
            self.set("rollout", msgpack.encode(state))
            self._db.execute(f"DELETE FROM releases WHERE number NOT IN ({newest}, {marks})", numbers)
            self._db.execute("DELETE FROM parcels WHERE digest NOT IN (SELECT digest FROM releases)")

    def add_release(self, number: int, parcels: Sequence[bytes], taught: Collection[str] | None) -> None:
        """`parcels` are its signed manifest, then its parts."""
        digest, names = identity(parcels[0]), None if taught is None else sorted(taught)
        with self.transaction():
            self._db.execute("REPLACE INTO releases VALUES (?, ?, ?, NULL)", (digest, number, msgpack.encode(names)))
            self._db.executemany(
                "REPLACE INTO parcels VALUES (?, ?, ?)", [(digest, *row) for row in enumerate(parcels)]
            )

    def releases(self) -> dict[int, bytes]:
        """Their signed manifests. Of several with one number, this gives the newest, by which all are known."""
        query = (
            "SELECT number, data FROM releases JOIN parcels USING (digest) WHERE position = 0 ORDER BY releases.rowid"
        )
        return dict(self._db.execute(query))

    def manifests(self, number: int) -> list[bytes]:
        """Signed, of each model of a release."""
        query = "SELECT data FROM releases JOIN parcels USING (digest) WHERE position = 0 AND number = ?"
        return [signed for (signed,) in self._db.execute(query, (number,))]

    def audience(self, number: int) -> Audience | None:
        """None unless the release has several models."""
        record = self._one("SELECT audience FROM releases WHERE number = ? AND audience IS NOT NULL", number)
        return msgpack.decode(record, type=Audience) if record else None

    def set_audience(self, number: int, audience: Audience) -> None:
        query = "UPDATE releases SET audience = ? WHERE rowid = (SELECT max(rowid) FROM releases WHERE number = ?)"
        self._db.execute(query, (msgpack.encode(audience), number))

    def release(self, digest: bytes) -> Release | None:
        if (taught := self._one("SELECT taught FROM releases WHERE digest = ?", digest)) is None:
            return None
        rows = self._db.execute("SELECT data FROM parcels WHERE digest = ? ORDER BY position", (digest,))
        record = self._one("SELECT audience FROM releases WHERE digest = ?", digest)
        audience = msgpack.decode(record, type=Audience) if record else None
        return Release([data for (data,) in rows], msgpack.decode(taught, type=frozenset[str] | None), audience)

    def add_request(self, device: str, asks: Asks) -> int:
        query = "INSERT INTO requests (device, asks) VALUES (?, ?)"
        return self._db.execute(query, (device, msgpack.encode(asks))).lastrowid or 0

    def settle_request(self, number: int, finding: Finding) -> None:
        self._db.execute("UPDATE requests SET finding = ? WHERE number = ?", (msgpack.encode(finding), number))

    def drop_requests(self, numbers: range) -> None:
        self._db.execute("DELETE FROM requests WHERE number >= ? AND number < ?", (numbers.start, numbers.stop))

    def requests(self, numbers: range = range(2**62), *, waiting: bool = False) -> list[Posted]:
        query = f"SELECT * FROM requests WHERE number >= ? AND number < ? {'AND finding IS NULL' * waiting} ORDER BY 1"
        asking, found = msgpack.Decoder(Asks), msgpack.Decoder(Finding)
        return [
            Posted(number, device, asking.decode(asks), found.decode(finding) if finding else None)
            for number, device, asks, finding in self._db.execute(query, (numbers.start, numbers.stop))
        ]

    def runs(self, *, trials: bool = False) -> list[int]:
        """The user's own, or else the trials of comparisons, in the order in which they were last submitted."""
        rows = self._db.execute("SELECT number FROM runs WHERE trial = ? ORDER BY submitted", (trials,))
        return [number for (number,) in rows]

    def queue(self) -> list[int]:
        """The runs still to do, first to last."""
        rows = self._db.execute("SELECT number FROM runs WHERE NOT finished AND NOT stopped ORDER BY submitted")
        return [number for (number,) in rows]

    def find_run(self, digest: bytes) -> int | None:
        number: int | None = self._one("SELECT max(number) FROM runs WHERE digest = ?", digest)
        return number

    def run(self, number: int | None = None) -> StoredRun:
        """By default the latest that is not a trial."""
        if number is None and (number := next(reversed(self.runs()), None)) is None:
            raise FedgeError(f"there is no run in {self.folder} yet; start one with `fedge submit`")
        row = self._db.execute("SELECT record, stopped FROM runs WHERE number = ?", (number,)).fetchone()
        if not row:
            raise FedgeError(f"there is no run {number} in {self.folder}; `fedge runs` lists them")
        state, decoder = msgpack.decode(row[0], type=RunState), msgpack.Decoder(Member)
        rows = self._db.execute("SELECT name, record FROM members WHERE run = ?", (number,))
        state.members = {name: decoder.decode(record) for name, record in rows}
        return StoredRun(state, bool(row[1]))

    def add_run(self, digest: bytes, state: RunState, blobs: Mapping[str, bytes], *, trial: bool = False) -> int:
        with self.transaction():
            state.number = (self._one("SELECT max(number) FROM runs") or 0) + 1
            self._db.execute("INSERT INTO runs VALUES (?, ?, 0, 0, 0, '', ?)", (state.number, digest, trial))
            self.save_run(state, blobs)
            self.make_latest(state.number)
        return state.number

    def drop_run(self, number: int) -> None:
        """One that the coordinator is not at work on."""
        with self.transaction():
            self._db.execute("DELETE FROM runs WHERE number = ?", (number,))
            for table in "members", "blobs", "history":
                self._db.execute(f"DELETE FROM {table} WHERE run = ?", (number,))

    def make_latest(self, number: int) -> None:
        self._db.execute(
            "UPDATE runs SET submitted = (SELECT max(submitted) + 1 FROM runs) WHERE number = ?", (number,)
        )

    def set_stopped(self, number: int, stopped: bool) -> None:
        self._db.execute("UPDATE runs SET stopped = ? WHERE number = ?", (stopped, number))

    def save_run(
        self,
        state: RunState,
        blobs: Mapping[str, bytes | None],
        entries: Iterable[Entry] = (),
        members: Iterable[str] | None = None,
    ) -> None:
        """The checkpoint, with these members or all. A blob given as None is deleted."""
        number = state.number
        with self.transaction():
            changed = state.members if members is None else members
            rows = ((number, name, msgpack.encode(state.members[name])) for name in changed)
            self._db.executemany("REPLACE INTO members VALUES (?, ?, ?)", rows)
            record = msgpack.encode(replace(state, members={})), state.finished, number
            self._db.execute("UPDATE runs SET record = ?, finished = ? WHERE number = ?", record)
            for name, data in blobs.items():
                if data is None:
                    self._db.execute("DELETE FROM blobs WHERE run = ? AND name = ?", (number, name))
                elif name.startswith(BACKBONE):  # named by its hash, and stored once for all runs
                    self._db.execute("INSERT OR IGNORE INTO blobs VALUES (0, ?, ?)", (name, data))
                    self._db.execute("REPLACE INTO blobs VALUES (?, ?, x'')", (number, name))
                else:
                    self._db.execute("REPLACE INTO blobs VALUES (?, ?, ?)", (number, name, data))
            self._db.executemany("INSERT INTO history VALUES (?, ?)", [(number, msgpack.encode(e)) for e in entries])
            self.set("serial", max(self.get("serial") or 0, state.phase.serial))

    def blobs(self, number: int) -> dict[str, bytes]:
        query = """SELECT own.name, coalesce(common.data, own.data) FROM blobs AS own
                   LEFT JOIN blobs AS common ON common.run = 0 AND common.name = own.name WHERE own.run = ?"""
        return dict(self._db.execute(query, (number,)))

    def history(self, number: int) -> list[Entry]:
        return list(self.entries(number))

    def entries(self, number: int, start: int = 0) -> Iterator[Entry]:
        """A run's history from this place on, one at a time: a large fleet's is too long to hold."""
        query = "SELECT record FROM history WHERE run = ? ORDER BY rowid LIMIT -1 OFFSET ?"
        return (msgpack.decode(record, type=Entry) for (record,) in self._db.execute(query, (number, start)))
