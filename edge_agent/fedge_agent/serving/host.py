"""The process that holds one model, so that its crash or hang takes nothing else with it.

    python -m fedge_agent.serving.host FILE MEMORY DEVICE

Its standard input is a socket. It sends the model's description, and then the outputs for each batch that it is sent;
or else a reason, and ends. Memory is tight, so it imports as little as it can.
"""

import os
import struct
import sys
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from fedge_agent.confinement import cap_memory, die_with_parent
from fedge_core.errors import FedgeError

HEADER = struct.Struct("<BI")  # whether all is well, and the length of what follows
SHAPE = struct.Struct("<64s9I")  # an array's name, the number of its axes, and their sizes

Arrays = dict[str, "np.typing.NDArray[np.float32]"]


def packed(arrays: Arrays) -> bytes:
    return b"".join(
        SHAPE.pack(name.encode(), array.ndim, *array.shape, *[0] * (8 - array.ndim)) + array.tobytes()
        for name, array in arrays.items()
    )


def unpacked(data: bytes) -> Arrays:
    arrays, at = Arrays(), 0
    while at < len(data):
        name, axes, *sizes = SHAPE.unpack_from(data, at)
        array = np.ndarray(sizes[:axes], np.float32, data, at + SHAPE.size)
        arrays[name.rstrip(b"\0").decode(errors="replace")] = array
        at += SHAPE.size + array.nbytes
    return arrays


def _send(out: BufferedIOBase, well: bool, data: bytes) -> None:
    out.write(HEADER.pack(well, len(data)) + data)
    out.flush()


def main(path: str, memory: str, device: str) -> None:
    die_with_parent()
    with suppress(OSError):  # if memory runs out: after the worker, and before the agent and its recorder
        Path("/proc/self/oom_score_adj").write_text("500")
    from fedge_agent.serving.model import Model

    cap_memory(int(memory))
    with suppress(ConnectionError), os.fdopen(0, "wb", closefd=False) as out:
        try:
            model = Model(Path(path), "it", device)
            _send(out, True, model.description.encode())
            while header := sys.stdin.buffer.read(HEADER.size):
                x = unpacked(sys.stdin.buffer.read(HEADER.unpack(header)[1]))["x"]
                _send(out, True, packed(model.run(x)))
        except FedgeError as error:
            _send(out, False, str(error).encode())
        except MemoryError:
            _send(out, False, b"it needs more memory than --memory allows")
        except OSError as error:
            _send(out, False, f"its file cannot be read ({error.strerror})".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
