"""Keeps a recorder process running for as long as the agent does."""

import logging
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from threading import Event, Lock, Thread

from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.tap import ORIGIN_VARIABLE, Tap, messages
from fedge_agent.spawning import spawn

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # seconds before a restart
PATIENCE = 15.0  # seconds for its last commit


@contextmanager
def kept_recording(origin: str, folder: Path, tap: Tap) -> Iterator[Callable[[], dict[str, int]]]:
    """Gives the call that reads the recorder's latest counts."""
    folder, stop, turn = folder.absolute(), Event(), Lock()
    counts: dict[str, int] = {}

    def started() -> subprocess.Popen[bytes]:
        environment = os.environ | {ORIGIN_VARIABLE: origin}
        return spawn("fedge_agent.sensing.recorder", str(folder), cwd=folder, env=environment, stdin=PIPE, stdout=PIPE)

    process = started()

    def keep() -> None:
        nonlocal process, counts
        wait, restarts = FIRST_WAIT, 0
        while True:
            with process:
                assert process.stdin and process.stdout
                with tap.fitted(process.stdin.fileno()):
                    for message in messages(process.stdout):
                        if isinstance(message, Block):
                            tap.take(message)
                        else:
                            counts, wait = message | {"restarts": restarts}, FIRST_WAIT
            if stop.is_set():
                return
            log.warning("the sensor's recorder ended with status %d, and will be started again", process.returncode)
            counts, restarts = counts | {"connected": 0}, restarts + 1
            stop.wait(wait)
            with turn:
                if stop.is_set():
                    return
                process, wait = started(), min(2 * wait, LONGEST_WAIT)

    keeper = Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield lambda: counts
    finally:
        with turn:
            stop.set()
            process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE)
        process.kill()
        keeper.join()
