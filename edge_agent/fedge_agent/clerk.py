"""Attends to the coordinator's requests, each in a process of its own, so that neither training nor the agent waits.

python -m fedge_agent.clerk SETTINGS
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from threading import Thread

from msgspec import DecodeError, Struct, json, msgpack

from fedge_agent.confinement import cap_memory, private_output
from fedge_agent.origins import is_live, source_of
from fedge_agent.sensing.clock import Clock
from fedge_agent.spawning import spawn
from fedge_agent.work import WorkerSettings
from fedge_core.errors import DataError
from fedge_core.messages import MAX_TEXT, Request
from fedge_core.packing import compress
from fedge_core.requests import CLOCK_SET, MAX_DESCRIPTION, Asks, CountNew, Describe, Finding


class Order(Struct, frozen=True):
    asks: Asks | None
    clock: Clock | None  # by the coordinator's time


@dataclass(frozen=True)
class Attended:
    request: Request
    finding: Finding


def attend(request: Request, time: float | None, settings: WorkerSettings, report: Callable[[Attended], None]) -> None:
    """Returns at once, and calls `report` on another thread."""
    order = msgpack.encode(Order(request.asks, Clock.read(time) if time and time >= CLOCK_SET else None))
    given = json.encode(settings).decode()

    def wait() -> None:
        try:
            found, _ = spawn(__name__, given, cwd=settings.shelf, env=None, stdin=PIPE, stdout=PIPE).communicate(order)
            report(Attended(request, msgpack.decode(found, type=Finding)))
        except (OSError, DecodeError):  # the latter if it ended with no answer
            report(Attended(request, Finding("it failed to get at its data; see the device's own log")))

    Thread(target=wait, daemon=True).start()


def find(order: Order, origin: str, folder: Path) -> Finding:
    from fedge_agent.sensing.hand import flush  # SQLite, which the agent itself can do without
    from fedge_agent.sensing.store import Store

    flush(folder)
    if isinstance(order.asks, Describe):
        packed = compress(msgpack.encode(source_of(origin, folder).describe().public(order.asks.shown)), level=9)
        if len(packed) > MAX_DESCRIPTION:
            raise DataError("its data has too many columns to describe; run `fedge init` on a sample of it")
        return Finding(description=packed)
    if isinstance(order.asks, CountNew):
        from fedge_agent.continual.counting import new_samples

        return Finding(new_samples=new_samples(origin, folder, order.asks.data))
    if not is_live(origin):
        raise DataError("it reads files, which hold their own labels; only a sensor's or a camera's can be set")
    own, given = Clock.read(), order.clock
    with Store(folder) as store:
        if given and not own.reliable:
            store.set_clock(given)
        spans, trust = (order.asks.spans, order.asks.trust_clock) if order.asks else ((), False)
        coverage = tuple(store.label(span.start, span.stop, span.label, unreliable_too=trust) for span in spans)
    flush(folder)  # so that the recorder counts them at once
    return Finding(coverage=coverage, skew=own.offset - given.offset if given and own.reliable else 0.0)


def main() -> None:
    settings = json.decode(sys.argv[1], type=WorkerSettings)
    order = msgpack.decode(sys.stdin.buffer.read(), type=Order)
    os.nice(settings.nice)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    cap_memory(settings.memory)
    with private_output() as output:
        try:
            finding = find(order, settings.data, Path(settings.folder))
        except DataError as error:
            print(error, file=sys.stderr)
            finding = Finding(error.public[:MAX_TEXT])
        output.write(msgpack.encode(finding))


if __name__ == "__main__":
    main()
