"""Where a device keeps its program, model and method state. As in `fedge_core.disk`, blobs' names avoid pathlib."""

# ruff: noqa: PTH108, PTH110, PTH123, PTH208
import os
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from fedge_core.disk import make_folder, write_atomically
from fedge_core.errors import FedgeError


class Shelf:
    """A folder of blobs, each named by its SHA-256. Put blobs first, then the record that refers to them."""

    def __init__(self, folder: Path, durable: bool) -> None:
        self.folder = folder
        self.durable = durable
        make_folder(folder, durable=durable)

    def put(self, data: bytes, *, replaceable: bool = False) -> bytes:
        """What can be fetched again is not worth waiting on the disk for."""
        digest = sha256(data).digest()
        write_atomically(f"{self.folder}/{digest.hex()}", data, durable=self.durable and not replaceable)
        return digest

    def get(self, digest: bytes) -> bytes | None:
        """None if the blob is missing or damaged."""
        if not os.path.exists(path := f"{self.folder}/{digest.hex()}"):
            return None
        with open(path, "rb") as file:
            return data if sha256(data := file.read()).digest() == digest else None

    def keep_only(self, digests: Collection[bytes]) -> None:
        kept = {digest.hex() for digest in digests}
        for name in set(os.listdir(self.folder)) - kept:
            os.unlink(f"{self.folder}/{name}")


def shelved(shelf: Shelf, digest: bytes) -> bytes:
    if (data := shelf.get(digest)) is None:
        raise FedgeError("a file in the agent's folder is missing or damaged; restart the agent to have it made again")
    return data
