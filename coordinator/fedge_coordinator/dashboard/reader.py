"""The store, as the dashboard reads it."""

from pathlib import Path

from msgspec import Struct, msgpack

from fedge_coordinator.store import Store


class _Named(Struct):
    name: str


class _Heading(Struct):
    job: _Named


class Reader(Store):
    """It cannot write, and so never holds the lock that a coordinator needs."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._db.execute("PRAGMA query_only = ON")

    def __enter__(self) -> "Reader":
        return self

    def titles(self, most: int) -> list[tuple[int, str]]:
        """The number and job of each of the user's latest runs, the latest first."""
        rows = self._db.execute("SELECT number, record FROM runs WHERE NOT trial ORDER BY number DESC LIMIT ?", (most,))
        return [(number, msgpack.decode(record, type=_Heading).job.name) for number, record in rows]
