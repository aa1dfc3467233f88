"""Named arrays in a file that is whole or absent, with a checksum."""

import logging
from pathlib import Path

from fedge_core import tensors
from fedge_core.disk import make_folder, read_checked, write_checked
from fedge_core.tensors import Tensors

log = logging.getLogger(__name__)


def read(path: Path) -> Tensors:
    """Empty if there is none, or it is damaged."""
    try:
        record = read_checked(path)
    except FileNotFoundError:
        return {}
    if record is None:
        log.warning("%s is damaged, so it starts afresh", path)
        return {}
    return tensors.load(record)


def write(path: Path, arrays: Tensors, *, durable: bool = True) -> None:
    make_folder(path.parent, durable=durable)
    write_checked(path, tensors.dump(arrays), durable=durable)
