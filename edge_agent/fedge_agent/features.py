"""Stands a backbone's features in for a device's images, and keeps them on disk so that each is worked out once.

A feature is filed under a hash of the backbone and of the very pixels that gave it. So nothing can be stale, whichever
file or frame an image came from, and a cache can be shared by any number of devices, runs and processes.
"""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Callable, Collection
from hashlib import sha256
from math import prod
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from weakref import WeakKeyDictionary, finalize

import numpy as np

from fedge_agent import overtime
from fedge_agent.data.samples import Dataset, Floats, Integers, Samples, in_bytes
from fedge_core.backbone import FEATURES, PIXELS, function_digest, weights_of
from fedge_core.graph_check import check_graph
from fedge_core.plan import Backbone, Split
from fedge_core.runtime import Session, open_session
from fedge_core.tensors import Array, Tensors

FILE, LOCK = "features.db", "features.lock"
MOST_BYTES, DISK_SHARE = 4 << 30, 0.25  # of a cache: in all, and of the space that would be free without it
KEY = np.dtype("V16")
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -512;
CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB NOT NULL);
CREATE TEMP TABLE needed (key BLOB PRIMARY KEY) WITHOUT ROWID;
"""


class Cache:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, it is a temporary file."""
        self.folder = folder
        if folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        path = folder / FILE if folder else ""
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        finalize(self, self._db.close)
        # SQLite does not wait for its turn to change the journal mode, so processes that start together queue here.
        with (folder / LOCK).open("ab") if folder else TemporaryFile() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._db.executescript(SCHEMA)

    def get(self, key: bytes) -> bytes | None:
        row = self._db.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def has(self, key: bytes) -> bool:
        return bool(self._db.execute("SELECT 1 FROM features WHERE key = ?", (key,)).fetchone())

    def put(self, key: bytes, value: bytes) -> None:
        self._db.execute("INSERT OR IGNORE INTO features VALUES (?, ?)", (key, value))

    def fits(self, size: int) -> bool:
        query = "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        pages, spare, page = self._db.execute(query).fetchone()
        free = shutil.disk_usage(self.folder or gettempdir()).free + pages * page
        return bool((pages - spare) * page + size <= min(MOST_BYTES, DISK_SHARE * free))

    def keep_only(self, needed: Collection[Array]) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            keys = ((key.tobytes(),) for some in needed for key in some)
            self._db.executemany("INSERT OR IGNORE INTO needed VALUES (?)", keys)
            self._db.execute("DELETE FROM features WHERE key NOT IN needed")
            self._db.execute("DELETE FROM needed")


class Extractor:
    """One backbone's features of any data. It holds the weights only during a task that meets a new image."""

    def __init__(self, backbone: Backbone, shape: tuple[int, ...], threads: int) -> None:
        """`shape` is that of an image's features."""
        self.shape, self._backbone, self._threads = shape, backbone, threads
        self._salt = function_digest(backbone)
        self._keys = WeakKeyDictionary[Samples, Array]()
        self._loaded: tuple[Session, Tensors] | None = None
        self._cache: Cache | None = None

    def features(self, data: Dataset, splits: Collection[Split], fetch: Callable[[bytes], bytes]) -> Dataset:
        """These splits as features, and the others empty. `fetch` gives a part of the weights by its SHA-256."""
        self._fetch, self._loaded = fetch, None
        wanted: dict[Split, Samples] = {split: getattr(data, split) for split in sorted(splits)}
        for samples in wanted.values():
            if samples not in self._keys:
                self._keys[samples] = np.fromiter((self._key(_image(samples, at)) for at in range(len(samples))), KEY)
        try:
            cache = self._filled(data.cache, wanted.values())
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError) or not data.cache:
                raise
            for path in data.cache.glob(FILE + "*"):  # damaged
                path.unlink(missing_ok=True)
            self._cache = None
            cache = self._filled(data.cache, wanted.values())
        self._loaded = None
        found = dict.fromkeys(("train", "validation", "all"), Samples([], np.arange(0), np.arange(0)))
        for split, samples in wanted.items():
            found[split] = Samples([_Features(self, cache, samples)], np.arange(len(samples)), samples.labels)
        return Dataset(found["train"], found["validation"], found["all"], data.notes)

    def of(self, samples: Samples, at: int, cache: Cache) -> Floats:
        if value := cache.get(self._keys[samples][at].tobytes()):
            return np.frombuffer(value, np.float32).reshape(self.shape)
        return self._computed(_image(samples, at))

    def _filled(self, folder: Path | None, wanted: Collection[Samples]) -> Cache:
        """If it is full of what this task needs, the other features are worked out each time that they are read."""
        if not self._cache or self._cache.folder != folder:
            self._cache = Cache(folder)
        cache, size, cleared = self._cache, 4 * prod(self.shape), False
        for samples in wanted:
            # Processes that share a cache start at different images, and so share the work.
            for at in np.roll(np.arange(len(samples)), os.getpid() * 7919).tolist():
                if cache.has(self._keys[samples][at].tobytes()):
                    continue
                if not cleared and (cleared := not cache.fits(size)):
                    cache.keep_only([self._keys[each] for each in wanted])
                if not cache.fits(size):
                    return cache
                # A live store may have put another frame in the place of one that it has lost.
                self._keys[samples][at] = key = self._key(image := _image(samples, at))
                cache.put(key, self._computed(image).tobytes())
        return cache

    def _key(self, image: Floats) -> bytes:
        return sha256(self._salt + in_bytes(image).tobytes()).digest()[: KEY.itemsize]

    def _computed(self, image: Floats) -> Floats:
        """One image at a time, which takes the least memory, and gives the same bits whatever its neighbours."""
        if not self._loaded:
            weights = weights_of(self._backbone, self._fetch)
            check_graph(self._backbone.graph)
            self._loaded = open_session(self._backbone.graph, self._threads, own_arena=True), weights
        session, weights = self._loaded
        found: Floats = session.run([FEATURES], {PIXELS: image} | weights)[0].reshape(self.shape)
        return found


class _Features:
    """A `Part`."""

    def __init__(self, extractor: Extractor, cache: Cache, images: Samples) -> None:
        self.shape = (len(images), *extractor.shape)
        self._extractor, self._cache, self._images = extractor, cache, images

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, places: Integers) -> Floats:
        return np.stack([self._extractor.of(self._images, at, self._cache) for at in places.tolist()])


def _image(samples: Samples, at: int) -> Floats:
    overtime.renew()
    return samples.take(np.array([at]))[0]
