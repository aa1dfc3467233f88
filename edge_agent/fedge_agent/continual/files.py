"""Named arrays in a file that is whole or absent, with a checksum."""

import logging
from hashlib import sha256
from pathlib import Path

from fedge_core import tensors
from fedge_core.disk import make_folder, write_atomically
from fedge_core.tensors import Tensors

log = logging.getLogger(__name__)

CHECK = 32  # bytes


def read(path: Path) -> Tensors:
    """Empty if there is none, or it is damaged."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    if sha256(record := content[:-CHECK]).digest() != content[-CHECK:]:
        log.warning("%s is damaged, so it starts afresh", path)
        return {}
    return tensors.load(record)


def write(path: Path, arrays: Tensors, *, durable: bool = True) -> None:
    make_folder(path.parent, durable=durable)
    record = tensors.dump(arrays)
    write_atomically(path, record + sha256(record).digest(), durable=durable)
