"""Counts a board's new samples for a standing job. Files that have not changed since the last count are not read."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec import msgpack

from fedge_agent.continual import SIDES
from fedge_agent.continual.source import Keeper
from fedge_agent.data.files import fingerprint
from fedge_agent.data.own import Reader
from fedge_agent.origins import is_live, source_of
from fedge_core.disk import write_atomically
from fedge_core.job import Data
from fedge_core.plan import MIN_SAMPLES

FILE = "counted"


def new_samples(origin: str, folder: Path, spec: Data) -> int:
    """Rounded down, so that two counts never differ by fewer samples than may be told of."""
    return _exactly(origin, folder, spec) // MIN_SAMPLES * MIN_SAMPLES


def _exactly(origin: str, folder: Path, spec: Data) -> int:
    keeper = Keeper(source_of(origin, folder), folder)
    if is_live(origin):  # where it takes no reading of samples
        return keeper.news(spec)
    reader, records = Reader.named(origin), sorted(path.stat().st_mtime_ns for path in folder.glob(f"{SIDES}*"))
    stamp = sha256(msgpack.encode([ascii(fingerprint(Path(reader or origin), reader)), spec, records])).hexdigest()
    with suppress(OSError, ValueError):
        if (known := (folder / FILE).read_text().partition(" "))[0] == stamp:
            return int(known[2])
    count = keeper.news(spec)
    with suppress(OSError):
        write_atomically(folder / FILE, f"{stamp} {count}".encode(), durable=False)
    return count
