"""Makes a run's variants. That takes seconds to minutes, so a real coordinator leaves it to a process of its own.

python -m fedge_coordinator.programs.workshop, which reads an `Order` and writes the new blobs, or why there are none
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from weakref import finalize

from msgspec import Struct, msgpack

from fedge_coordinator.programs.variants import Variants, Wish
from fedge_coordinator.records import RunState
from fedge_coordinator.store import IMPORT
from fedge_core.errors import FedgeError
from fedge_core.job import Job
from fedge_core.orphans import end_with_parent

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
        self._sources = {name: data for name, data in blobs.items() if name.startswith(("program", "source", IMPORT))}

    def __call__(self, stock: Mapping[str, bytes], wish: Wish) -> Future[Made]:
        order, made = Order(self._job, {**self._sources, **stock}, wish, str(self._cache)), Future[Made]()
        # Simulated devices on the torch engine may be drawing from torch's one generator meanwhile.
        if self._waits and self._job.model.engine == "onnx":
            _deliver(made, _fill(order))
            return made
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            start_new_session=True,
        )
        finalize(self, process.kill)  # when the run is dropped, or the coordinator exits
        if self._waits:
            _attend(process, order, made)
        else:
            Thread(target=_attend, args=(process, order, made), daemon=True).start()
        return made


def _attend(process: subprocess.Popen[bytes], order: Order, made: Future[Made]) -> None:
    output, _ = process.communicate(msgpack.encode(order))
    if process.returncode or not output:
        _deliver(made, f"the compiler's process ended with status {process.returncode}; see the coordinator's log")
    else:
        _deliver(made, msgpack.decode(output, type=Made | str))


def _deliver(made: Future[Made], outcome: Made | str) -> None:
    if isinstance(outcome, str):
        made.set_exception(FedgeError(outcome))
    else:
        made.set_result(outcome)


def _fill(order: Order) -> Made | str:
    from fedge_coordinator.programs.ladder import Ladder  # loads torch

    try:
        return Ladder(order.job, order.blobs, Path(order.cache)).supply(order.wish)
    except FedgeError as error:
        return str(error)


if __name__ == "__main__":
    end_with_parent(1)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # a model may print
        answer.write(msgpack.encode(_fill(msgpack.decode(sys.stdin.buffer.read(), type=Order))))
