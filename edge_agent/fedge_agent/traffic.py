"""The day's account of bytes on the wire, kept across restarts and changes of the clock.

The file is written ahead of the spending, a hundredth of the allowance at a time. So a day takes about a hundred
writes, and a power cut can only overstate what was spent.
"""

import logging
from collections.abc import Callable
from datetime import date
from pathlib import Path
from threading import RLock
from time import monotonic

from msgspec import DecodeError, Struct, json

from fedge_core.disk import write_atomically

log = logging.getLogger(__name__)

RESERVE = 20_000  # bytes kept back: for a message that is on its way, and to tell the coordinator why we leave
HOUR, DAY = 3600, 86400


class Account(Struct):
    day: date
    spent: int = 0
    age: float = 0.0  # seconds that the agent has run on this account


class Traffic:
    """The link's `Meter`."""

    def __init__(
        self, path: Path, limit: int, today: Callable[[], date] = date.today, clock: Callable[[], float] = monotonic
    ) -> None:
        self._path, self._limit, self._today, self._clock = path, limit, today, clock
        self._lock, damaged = RLock(), False
        try:
            self._account = json.decode(path.read_bytes(), type=Account)
        except FileNotFoundError:
            self._account = Account(today())
        except (DecodeError, UnicodeDecodeError):
            log.warning("%s is damaged, so today's bytes count as spent; delete it to start afresh", path)
            self._account, damaged = Account(today(), limit), True
        self._covered = self._account.spent
        self._looked = self._saved = clock()
        if damaged:
            self._save(limit)  # or every restart would find it so

    def left(self) -> int:
        with self._lock:
            self._turn_the_day()
            return max(0, self._limit - RESERVE - self._account.spent)

    def spend(self, size: int) -> bool:
        with self._lock:
            self._turn_the_day()
            self._account.spent += size
            if self._account.spent > self._covered:
                self._save(self._account.spent + self._limit // 100)
            return self._account.spent < self._limit

    def close(self) -> None:
        with self._lock:
            self._turn_the_day()
            self._save(self._account.spent)

    def _turn_the_day(self) -> None:
        """A clock that goes back refunds nothing, and one that starts in 1970 at each boot may never reach midnight.

        So a day also ends after 24 hours' running, or 25 if its date still shows, as when summer time ends.
        """
        account, today, now = self._account, self._today(), self._clock()
        account.age += now - self._looked
        self._looked = now
        if today > account.day or account.age >= DAY + HOUR * (today == account.day):
            self._account, self._covered = Account(today), 0
        elif now - self._saved >= HOUR:
            self._save(self._covered)

    def _save(self, covered: int) -> None:
        self._covered, self._saved = covered, self._clock()
        try:
            write_atomically(self._path, json.encode(Account(self._account.day, covered, self._account.age)))
        except OSError as error:
            log.warning("cannot write %s (%s), so a restart would forget today's bytes", self._path, error.strerror)
