"""The process that takes a sensor's samples into the store. It ends when its standard input closes.

    FEDGE_RECORDER_ORIGIN=URL python -m fedge_agent.sensing.recorder FOLDER

It writes its counts to its standard output, and while it is tapped its samples too; see `tap.py`. One thread reads,
another commits, since an SD card can take seconds to, and a third writes to the agent.
"""

import fcntl
import logging
import os
import signal
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event, Thread
from typing import Protocol

from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.capture import SerialSensor
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.hand import FLUSH, RECORDER, hand_label
from fedge_agent.sensing.settings import is_serial
from fedge_agent.sensing.store import Store, set_aside
from fedge_agent.sensing.tap import ON, ORIGIN_VARIABLE, Spout
from fedge_core.logs import log_as

log = logging.getLogger(__name__)

FIRST_COMMIT, COMMIT_SECONDS = 2.0, 30.0  # the wait doubles from one to the other, the most that a power cut loses
COMMIT_BYTES = 1 << 20
BACKLOG_BYTES = 8 << 20  # that may wait for a slow disk
REPORT_SECONDS = 0.5


class Sensor(Protocol):
    limit: int  # bytes of store
    counts: Counter[str]

    def blocks(self, label: Callable[[], str], tap: Callable[[Block], None]) -> Iterator[list[Block]]:
        """Endless, a few times a second: the new blocks, if any. `label` gives that of `fedge record`.

        `tap` is given all samples as they come, before they make a whole block.
        """

    def hurry(self, hurried: bool) -> None:
        """Whether to spend more processor time on handing samples over sooner."""

    def rest(self) -> list[Block]:
        """Whatever is not yet a whole block."""


class Scribe:
    """Commits blocks on a thread of its own. What cannot be stored is counted, and leaves a gap."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.counts = {"unstored": 0}
        self._folder, self._limit = folder, limit
        self._store: Store | None = None
        self._broken = False

    def commit(self, blocks: list[Block], asked: bool) -> None:
        if blocks and self._broken:
            blocks[0].follows = False
        try:
            if self._store and self._store.replaced:
                self.close()
            self._store = self._store or Store(self._folder)
            self._store.append(blocks, self._limit, clock := Clock.read())
            self.counts = self.counts | self._store.counts() | {"clock_unset": int(not clock.reliable)}
            self._broken = self._broken and not blocks
        except (sqlite3.DatabaseError, OSError) as error:
            if not self._broken:
                log.error("samples cannot be stored in %s: %s", self._folder, error)
            self.counts["unstored"] += sum(block.count for block in blocks)
            self._broken = True
            self.close()
            if type(error) is sqlite3.DatabaseError:  # no subclass stands for a damaged file
                log.error("the store is set aside as %s, and a new one begun", set_aside(self._folder))
        if asked:
            (self._folder / FLUSH).unlink(missing_ok=True)

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store = None


def record(
    sensor: Sensor,
    folder: Path,
    stop: Event,
    report: Callable[[dict[str, int]], None],
    tap: Callable[[Block], None] = lambda _: None,
) -> None:
    scribe, waiting, size, dropped, broken = Scribe(folder, sensor.limit), list[Block](), 0, 0, False
    committed = reported = time.monotonic()
    wait = FIRST_COMMIT
    with (folder / RECORDER).open("ab") as lock, ThreadPoolExecutor(1) as disk:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the last agent's recorder may still be committing
        commit: Future[None] = disk.submit(scribe.commit, [], False)
        for blocks in sensor.blocks(lambda: hand_label(folder), tap):
            now, idle = time.monotonic(), commit.done()
            asked = idle and (folder / FLUSH).exists()
            due = now - committed > wait
            for block in blocks + (sensor.rest() if asked or due or stop.is_set() else []):
                if size > BACKLOG_BYTES:
                    dropped, broken = dropped + block.count, True
                else:
                    block.follows, broken = block.follows and not broken, False
                    waiting.append(block)
                    size += len(block.data)
            if stop.is_set():
                break
            if idle and (asked or due or size > COMMIT_BYTES):
                commit.result()
                wait = min(2 * wait, COMMIT_SECONDS) if waiting else wait
                commit, waiting, size, committed = disk.submit(scribe.commit, waiting, asked), [], 0, now
            if now - reported > REPORT_SECONDS:
                report({**sensor.counts, **scribe.counts, "unstored": scribe.counts["unstored"] + dropped})
                reported = now
        disk.submit(scribe.commit, waiting, True).result()
        disk.submit(scribe.close)


def _sensor(origin: str) -> Sensor:
    if is_serial(origin):
        return SerialSensor(origin)

    from fedge_agent.camera.feed import CameraSensor

    return CameraSensor(origin)


def main(origin: str, folder: str) -> None:
    log_as("sensor")
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    sensor, spout = _sensor(origin), Spout(sys.stdout.fileno())

    def obeyed() -> bool:
        order = os.read(sys.stdin.fileno(), 1)
        spout.tapped = order == ON
        sensor.hurry(spout.tapped)
        return bool(order)

    def listen() -> None:
        while obeyed():
            pass
        stop.set()

    obeyed()  # the first order comes at once, and must hold from the first sample
    Thread(target=listen, daemon=True).start()
    record(sensor, Path(folder), stop, spout.report, spout.pour)


if __name__ == "__main__":
    main(os.environ[ORIGIN_VARIABLE], sys.argv[1])
