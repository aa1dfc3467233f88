"""The bounded store of what a sensor sent: one SQLite file, which a power cut leaves as it was at the last commit.

Every sample has a position. Positions rise by one, and skip one at each gap and each change of stream, so neighbours
in position are neighbours in time. `spans` holds each longest run of positions with one label.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil, inf
from pathlib import Path
from typing import Any

from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.clock import Clock
from fedge_core.errors import DataError
from fedge_core.requests import Coverage

FILE = "samples.db"
FORMAT = 1
CLOCK_STEP = 1.0  # seconds; a reliable clock that moves by more starts a new era
SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS totals (next, stored, labelled, evicted_labelled);
CREATE TABLE IF NOT EXISTS streams (id INTEGER PRIMARY KEY, about UNIQUE, samples DEFAULT 0, seconds DEFAULT 0);
CREATE TABLE IF NOT EXISTS eras (id INTEGER PRIMARY KEY, boot, offset, reliable);
CREATE TABLE IF NOT EXISTS blocks (first INTEGER PRIMARY KEY, count, stream, era, began, ended, kept);
CREATE TABLE IF NOT EXISTS contents (first INTEGER PRIMARY KEY, count, crc, data);
CREATE TABLE IF NOT EXISTS spans (first INTEGER PRIMARY KEY, stop, stream, label);
CREATE INDEX IF NOT EXISTS by_time ON blocks (era, ended);
CREATE INDEX IF NOT EXISTS by_worth ON blocks (kept, first);
CREATE TABLE IF NOT EXISTS birth AS SELECT random() & 65535 AS mark;
INSERT INTO totals SELECT 0, 0, 0, 0 WHERE NOT EXISTS (SELECT * FROM totals);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# The rows of a table that may overlap positions :first to :stop, found by its key alone.
NEAR = "first >= coalesce((SELECT max(first) FROM {0} WHERE first <= :first), 0) AND first < :stop"


class Missing(Exception):
    """Some of the samples have been evicted, or were damaged on the disk."""


def set_aside(folder: Path) -> Path:
    """Keeps a damaged store for `sqlite3 .recover`, in place of any that was kept before."""
    for suffix in "-wal", "-shm", "":
        with suppress(FileNotFoundError):
            (folder / f"{FILE}{suffix}").replace(folder / f"damaged-{FILE}{suffix}")
    return folder / f"damaged-{FILE}"


class Store:
    """Several processes may have it open. `folder` is the agent's.

    A reader holds no snapshot, since the log would grow for as long as it did.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        if not self.path.exists():
            self.path.touch(0o600)
        self._inode = self.path.stat().st_ino
        self._db = sqlite3.connect(self.path, timeout=60, isolation_level=None)
        try:
            if (found := self._one("PRAGMA user_version")) > FORMAT:
                raise DataError(f"{FILE} is in format {found}, from a newer release; upgrade fedge on this board")
            if not found:
                self._db.executescript(SCHEMA)
            for pragma in "synchronous = FULL", "secure_delete = OFF", "cache_size = -512", "journal_size_limit = 0":
                self._db.execute(f"PRAGMA {pragma}")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    @property
    def replaced(self) -> bool:
        """Whether the file has been deleted or set aside since it was opened."""
        return not self.path.exists() or self.path.stat().st_ino != self._inode

    @property
    def end(self) -> int:
        """The position after the newest sample."""
        return int(self._one("SELECT next FROM totals"))

    @property
    def origin(self) -> int:
        """Added to its positions, it tells them from those of a store that it has replaced."""
        return int(self._one("SELECT mark FROM birth")) << 44

    def append(self, blocks: Sequence[Block], limit: int, clock: Clock) -> None:
        """One commit. Beyond `limit` bytes the oldest blocks go, those with no labelled sample first."""
        with self._writing():
            era, position = self._era(clock), self.end
            newest = "SELECT stream FROM (SELECT * FROM blocks ORDER BY first DESC LIMIT 1) WHERE first + count = ?"
            last = self._one(newest, position)
            for block in blocks:
                self._db.execute("INSERT OR IGNORE INTO streams (about) VALUES (?)", [block.stream])
                stream = self._one("SELECT id FROM streams WHERE about = ?", block.stream)
                if block.follows and stream == last:
                    timing = "UPDATE streams SET samples = samples + ?, seconds = seconds + ? WHERE id = ?"
                    self._db.execute(timing, [block.count, block.ended - block.began, stream])
                else:
                    position += 1
                row = position, block.count, stream, era, block.began, block.ended, bool(block.label)
                self._db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                content = position, block.count, zlib.crc32(block.data), block.data
                self._db.execute("INSERT INTO contents VALUES (?, ?, ?, ?)", content)
                if block.label:
                    self._mark(position, position + block.count, stream, block.label)
                position, last = position + block.count, stream
            added = sum(block.count for block in blocks)
            if blocks:
                self._db.execute("UPDATE totals SET next = ?, stored = stored + ?", [position, added])
            page = self._one("PRAGMA page_size")
            while (self._one("PRAGMA page_count") - self._one("PRAGMA freelist_count")) * page > limit:
                if (first := self._one("SELECT first FROM blocks ORDER BY kept, first LIMIT 1")) is None:
                    break
                self._remove(first)
            for _ in range(self._one("PRAGMA page_count") - limit // page):
                self._db.execute("PRAGMA incremental_vacuum(1)").fetchall()

    def set_clock(self, clock: Clock) -> None:
        """A reliable clock also dates whatever this boot has recorded without one."""
        with self._writing():
            self._era(clock)

    def label(self, start: float, stop: float, name: str, *, unreliable_too: bool = False) -> Coverage:
        """Gives what was recorded from Unix time `start` to `stop` this label in place of any other; "" for none."""
        samples, unreliable = 0, False
        with self._writing():
            for era, offset, reliable in self._db.execute("SELECT id, offset, reliable FROM eras").fetchall():
                covered = self._between(era, start - offset, stop - offset)
                if not reliable:
                    unreliable = unreliable or bool(covered) or self._may_lie_within(era, start, stop)
                if reliable or unreliable_too:
                    for first, end, stream in covered:
                        self._mark(first, end, stream, name)
                        self._appraise(first, end)
                        samples += end - first
        return Coverage(samples, unreliable)

    def counts(self) -> dict[str, int]:
        [row] = self._db.execute("SELECT stored, labelled, evicted_labelled FROM totals")
        return dict(zip(("stored", "labelled", "evicted_labelled"), row, strict=True))

    def streams(self) -> dict[int, tuple[bytes, int, float]]:
        """Each stream's description, and how many of its samples were timed over how many seconds. Oldest first."""
        return {row[0]: row[1:] for row in self._db.execute("SELECT * FROM streams ORDER BY id")}

    def timing(self, first: int, stop: int) -> tuple[int, float]:
        """The samples of the blocks at these positions, and the seconds over which they arrived."""
        query = f"SELECT total(count), total(ended - began) FROM blocks WHERE {NEAR.format('blocks')}"
        [(samples, seconds)] = self._db.execute(query, {"first": first, "stop": stop})
        return int(samples), seconds

    def spans(self) -> Iterator[tuple[int, int, int, str]]:
        """The first position, the one after the last, the stream and the label of each labelled run, oldest first."""
        return self._db.execute("SELECT * FROM spans ORDER BY first")

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """The first position, the one after the last and the stream of each unbroken run, oldest first."""
        # Within a run, the positions that no block has are as many before one block as before another.
        skipped = "first + count - sum(count) OVER (ORDER BY first) AS skipped"
        blocks = f"SELECT first, count, stream, {skipped} FROM blocks"
        return self._db.execute(f"SELECT min(first), max(first + count), stream FROM ({blocks}) GROUP BY skipped")

    def read(self, first: int, stop: int) -> bytes:
        """The samples at these positions, which must lie in one run. A damaged block is removed."""
        pieces, found = [], 0
        query = f"SELECT * FROM contents WHERE {NEAR.format('contents')} ORDER BY first"
        for at, count, crc, data in self._db.execute(query, {"first": first, "stop": stop}).fetchall():
            if zlib.crc32(data) != crc:
                with self._writing():
                    self._remove(at)
                raise Missing
            size, found = len(data) // count, found + max(0, min(stop, at + count) - max(first, at))
            pieces.append(data[max(0, first - at) * size : (stop - at) * size])
        if found < stop - first:
            raise Missing
        return b"".join(pieces)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _one(self, query: str, *values: object) -> Any:
        rows = self._db.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def _era(self, clock: Clock) -> int:
        """An era is a stretch of one boot in which one offset turns uptime into Unix time."""
        latest = self._db.execute("SELECT * FROM eras ORDER BY id DESC LIMIT 1").fetchone()
        era, boot, offset, reliable = latest or (0, None, 0.0, False)
        moved = abs(clock.offset - offset) > CLOCK_STEP
        if boot != clock.boot or (reliable and clock.reliable and moved):
            era += 1
        elif reliable or not (moved or clock.reliable):
            return int(era)
        self._db.execute("REPLACE INTO eras VALUES (?, ?, ?, ?)", [era, clock.boot, clock.offset, clock.reliable])
        return int(era)

    def _between(self, era: int, start: float, stop: float) -> list[tuple[int, int, int]]:
        """The runs of positions recorded between two uptimes, with their streams."""
        runs: list[tuple[int, int, int]] = []
        query = (
            "SELECT first, count, stream, began, ended FROM blocks WHERE era = ? AND ended >= ? ORDER BY ended, first"
        )
        for at, count, stream, began, ended in self._db.execute(query, [era, start]):
            if began >= stop:
                break
            period = max(ended - began, 1e-9) / count  # sample i is dated began + (i + 0.5) * period
            first, end = (at + ceil(min(max((time - began) / period - 0.5, 0), count)) for time in (start, stop))
            if first < end:
                runs.append((runs.pop()[0] if runs and runs[-1][1] == first else first, end, stream))
        return runs

    def _may_lie_within(self, era: int, start: float, stop: float) -> bool:
        """All that is known of an unreliable era is that it came between its reliable neighbours."""
        edge = (
            "SELECT {0}(offset + (SELECT {0}(ended) FROM blocks WHERE era = id)) FROM eras WHERE reliable AND id {1} ?"
        )
        after, before = self._one(edge.format("max", "<"), era), self._one(edge.format("min", ">"), era)
        has_samples = self._one("SELECT 1 FROM blocks WHERE era = ? LIMIT 1", era)
        return bool(has_samples and start < (before or inf) and stop > (after or -inf))

    def _mark(self, first: int, stop: int, stream: int, label: str) -> int:
        """Relabels a run of positions. Returns how many of them had a label."""
        wanted, had = [first, stop], 0
        query = f"SELECT * FROM spans WHERE {NEAR.format('spans')} AND stop > :first"
        for span in self._db.execute(query, {"first": first - 1, "stop": stop + 1}).fetchall():
            low, high, _, name = span
            had += max(0, min(high, stop) - max(low, first))
            self._db.execute("DELETE FROM spans WHERE first = ?", [low])
            if name == label:
                wanted = [min(low, wanted[0]), max(high, wanted[1])]
                continue
            for left in (low, min(high, first)), (max(low, stop), high):
                if left[0] < left[1]:
                    self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", [*left, *span[2:]])
        if label:
            self._db.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", [*wanted, stream, label])
        self._db.execute("UPDATE totals SET labelled = labelled + ?", [(stop - first if label else 0) - had])
        return had

    def _appraise(self, first: int, stop: int) -> None:
        """Notes which of the blocks here have a labelled sample."""
        reach = "SELECT stop FROM spans WHERE spans.first < blocks.first + count ORDER BY spans.first DESC LIMIT 1"
        query = f"UPDATE blocks SET kept = coalesce(({reach}), 0) > first WHERE {NEAR.format('blocks')}"
        self._db.execute(query, {"first": first, "stop": stop})

    def _remove(self, first: int) -> None:
        if count := self._one("SELECT count FROM blocks WHERE first = ?", first):
            labelled = self._mark(first, first + count, 0, "")
            self._db.execute("DELETE FROM blocks WHERE first = ?", [first])
            self._db.execute("DELETE FROM contents WHERE first = ?", [first])
            totals = "UPDATE totals SET stored = stored - ?, evicted_labelled = evicted_labelled + ?"
            self._db.execute(totals, [count, labelled])
