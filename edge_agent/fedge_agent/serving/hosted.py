"""The agent's side of a model's process. Whatever goes wrong there becomes a `FedgeError` that quotes no data."""

import select
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from time import monotonic

import numpy as np
from msgspec import Struct

from fedge_agent.data.samples import Floats
from fedge_agent.serving.answers import spec_of
from fedge_agent.serving.host import HEADER, packed, unpacked
from fedge_agent.spawning import spawn, worker_environment
from fedge_agent.supervisor import DYING
from fedge_core.errors import FedgeError
from fedge_core.job import Data

LOADING = 300.0  # seconds to load a model and answer once; TensorRT builds an engine first
PATIENCE, SLOWER = 5.0, 20  # a batch may take these seconds, and so many times what that first answer took for each
LONGEST = 64 << 20  # bytes in an answer


class Served(Struct, frozen=True):
    release: int
    path: str  # of the exported file, which is read again after a crash


class Hosted:
    """The process ends with the thread that made this."""

    spec: Data  # once it is ready

    def __init__(self, served: Served, memory: int, device: str) -> None:
        self.served, self._began = served, monotonic()
        self._tried: float | None = None  # when it was sent its trial
        self._trial: float | None = None  # the seconds that this took
        self._socket, theirs = socket.socketpair()
        path = str(Path(served.path).absolute())
        with theirs:
            command = "fedge_agent.serving.host", path, str(memory), device
            self._process = spawn(*command, cwd="/", env=worker_environment(1), stdin=theirs.fileno(), stdout=DEVNULL)

    def ready(self, wait: float = 0.0) -> bool:
        """Whether it has loaded the model, and answered a made-up input."""
        if self._trial is None and select.select([self._socket], [], [], wait)[0]:
            answer = self._exchange(b"", PATIENCE)
            if self._tried is None:
                self.spec, self._tried = spec_of(answer.decode(), "it"), monotonic()
                trial = np.zeros((1, *self.spec.sample_shape), np.float32)
                self._exchange(packed({"x": trial}), PATIENCE, answered=False)
                return self.ready(0.005)
            self._trial = monotonic() - self._tried
        if self._trial is None and monotonic() - self._began > LOADING:
            raise FedgeError(f"it gave no answer in {LOADING:.0f} s from its start")
        return self._trial is not None

    def run(self, x: Floats) -> dict[str, Floats]:
        return unpacked(self._exchange(packed({"x": x}), PATIENCE + SLOWER * (self._trial or 0) * len(x)))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(DYING)

    def _exchange(self, data: bytes, patience: float, answered: bool = True) -> bytes:
        self._socket.settimeout(patience)
        try:
            if data:
                self._socket.sendall(HEADER.pack(True, len(data)) + data)
            if not answered:
                return b""
            well, size = HEADER.unpack(self._received(HEADER.size))
            if size > LONGEST:
                raise FedgeError(f"its answer takes {size >> 20} MiB")
            answer = self._received(size)
        except TimeoutError:
            raise FedgeError(f"it hung for {patience:.0f} s") from None
        except OSError:
            self.close()
            raise FedgeError(f"its process died with status {self._process.returncode}") from None
        if not well:
            raise FedgeError(answer.decode())
        return answer

    def _received(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionError
            data += more
        return bytes(data)
