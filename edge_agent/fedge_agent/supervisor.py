"""Starts the worker process when it is needed, hands it work, and kills it when that work is no longer wanted."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread

from msgspec import json, msgpack

from fedge_agent.work import Failed, Outcome, Work, WorkerSettings


class Supervisor:
    """Each piece of work gets exactly one outcome, passed to `report` on another thread, unless it is aborted."""

    def __init__(self, settings: WorkerSettings, report: Callable[[Outcome], None]) -> None:
        self._settings = settings
        self._report = report
        self._process: subprocess.Popen[bytes] | None = None
        self._queue = SimpleQueue[Work | None]()
        self._program: bytes | None = None

    def warm_up(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.abort()
        ours, theirs = socket.socketpair()
        with theirs:
            # Its own session keeps Ctrl-C away from it; its own folder keeps stray Python files from being imported.
            self._process = subprocess.Popen(
                [sys.executable, "-m", self._settings.module, json.encode(self._settings).decode()],
                stdin=theirs.fileno(),
                cwd=self._settings.shelf,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
                start_new_session=True,
            )
        self._queue = SimpleQueue()
        Thread(target=self._relay, args=(self._process, Connection(ours.detach()), self._queue), daemon=True).start()

    def start(self, work: Work) -> None:
        if self._program not in (None, work.task.program):
            self.abort()  # a fresh worker for each program gives back the memory that the last one took
        self._program = work.task.program
        self.warm_up()
        self._queue.put(work)

    def abort(self) -> None:
        process, self._process = self._process, None
        if process:
            self._queue.put(None)
            process.kill()
            process.wait()

    def _relay(self, process: subprocess.Popen[bytes], connection: Connection, queue: SimpleQueue[Work | None]) -> None:
        with connection:
            while work := queue.get():
                try:
                    connection.send_bytes(msgpack.encode(work))
                    outcome: Outcome = msgpack.decode(connection.recv_bytes(), type=Outcome)
                except (EOFError, OSError):
                    reason = f"the worker process died with status {process.wait()}; the board may be short of memory"
                    outcome = Failed(work.task.serial, reason, reason, died=True)
                if process is self._process:
                    self._report(outcome)
