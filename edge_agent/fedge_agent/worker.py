"""The process that runs plans. The agent can kill it, and it cannot outgrow its memory limit or outlive the agent.

python -m fedge_agent.worker SETTINGS
"""

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from msgspec import json, msgpack

from fedge_agent import overtime
from fedge_agent.confinement import cap_memory, die_with_parent
from fedge_agent.continual.source import Keeper
from fedge_agent.origins import source_of
from fedge_agent.runner import Runner
from fedge_agent.shelf import Shelf
from fedge_agent.work import Work, WorkerSettings
from fedge_core.engine import Engine


def begin() -> WorkerSettings:
    """Comes before an engine is loaded, which can take long."""
    die_with_parent()
    return json.decode(sys.argv[1], type=WorkerSettings)


def give_way(nice: int) -> None:
    """To the board's own jobs: for the processor, and as the first to be killed when memory runs out."""
    nice = max(nice, os.nice(0))
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), nice)
    # Where Linux shares the processor among sessions first, only the session's own niceness counts.
    for name, value in ("autogroup", nice), ("oom_score_adj", 1000):
        with suppress(OSError):
            Path("/proc/self", name).write_text(str(value))


def serve(engine: Engine, given: WorkerSettings) -> None:
    connection, inbox = Connection(sys.stdin.fileno()), SimpleQueue[Work]()

    def listen() -> None:
        try:
            while True:
                inbox.put(msgpack.decode(connection.recv_bytes(), type=Work))
        finally:
            os._exit(0)

    Thread(target=listen, daemon=True).start()
    runner = Runner(engine, consent=given.share_samples, threads=given.threads)
    shelf = Shelf(Path(given.shelf), durable=True)
    source = Keeper(source_of(given.data, Path(given.folder)), Path(given.folder), given.remember)
    give_way(given.nice)
    connection.send_bytes(b"ready")
    cap_memory(given.memory)
    overtime.enforce(given.threads)
    while True:
        connection.send_bytes(msgpack.encode(runner.run(inbox.get(), shelf, source)))


if __name__ == "__main__":
    settings = begin()

    from fedge_agent.onnx_engine import OnnxEngine
    from fedge_core.runtime import share_arena, use_device

    share_arena()
    use_device(settings.device)
    serve(OnnxEngine(settings.threads), settings)
