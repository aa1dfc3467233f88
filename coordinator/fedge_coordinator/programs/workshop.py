"""Makes a run's variants. That takes seconds to minutes, so a real coordinator leaves it to a process of its own.

python -m fedge_coordinator.programs.workshop, which reads an `Order` and writes the new blobs, or why there are none
"""

import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from weakref import finalize

from msgspec import Struct, msgpack

from fedge_coordinator.aside import answering, aside, child
from fedge_coordinator.programs.sources import IMPORT, SOURCE
from fedge_coordinator.programs.variants import Variants, Wish
from fedge_coordinator.records import RunState
from fedge_core.errors import FedgeError
from fedge_core.job import Job

Made = dict[str, bytes]


class Order(Struct, frozen=True):
    job: Job
    blobs: dict[str, bytes]
    wish: Wish
    cache: str


def variants_of(state: RunState, blobs: Mapping[str, bytes], cache: Path, simulated: bool) -> Variants:
    """In a simulation, compiling takes no virtual time."""
    return Variants(blobs, _Workshop(state.job, blobs, cache, simulated))


class _Workshop:
    def __init__(self, job: Job, blobs: Mapping[str, bytes], cache: Path, waits: bool) -> None:
        self._job, self._cache, self._waits = job, cache, waits
        self._sources = {name: data for name, data in blobs.items() if name.startswith(("program", SOURCE, IMPORT))}

    def __call__(self, stock: Mapping[str, bytes], wish: Wish) -> Future[Made]:
        order = Order(self._job, {**self._sources, **stock}, wish, str(self._cache))
        # Simulated devices on the torch engine may be drawing from torch's one generator meanwhile.
        if self._waits and self._job.model.engine == "onnx":
            return aside(partial(_fill, order), waits=True)
        process = child(__name__)
        finalize(self, process.kill)  # when the run is dropped, or the coordinator exits
        return aside(partial(_attend, process, order), waits=self._waits)


def _attend(process: subprocess.Popen[bytes], order: Order) -> Made:
    output, _ = process.communicate(msgpack.encode(order))
    if process.returncode or not output:
        raise FedgeError(f"the compiler's process ended with status {process.returncode}; see the coordinator's log")
    outcome: Made | str = msgpack.decode(output, type=Made | str)
    if isinstance(outcome, str):
        raise FedgeError(outcome)
    return outcome


def _fill(order: Order) -> Made:
    from fedge_coordinator.programs.ladder import Ladder  # loads torch

    return Ladder(order.job, order.blobs, Path(order.cache)).supply(order.wish)


if __name__ == "__main__":
    with answering() as answer:
        try:
            answer.write(msgpack.encode(_fill(msgpack.decode(sys.stdin.buffer.read(), type=Order))))
        except FedgeError as error:
            answer.write(msgpack.encode(str(error)))
