"""Starts the worker process when it is needed, hands it work, pauses it, and kills it if it is unwanted or stuck."""

import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from msgspec import json, msgpack

from fedge_agent import overtime
from fedge_agent.spawning import spawn, worker_environment
from fedge_agent.work import Failed, Outcome, Work, WorkerSettings

# What ends a process whose allocation fails: Python or a library exits or aborts, or the kernel kills it.
_OUT_OF_MEMORY = {0, 1, 127, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGKILL}

# Seconds.
FROZEN = 60.0  # with work in hand and no use of the processor
LONGEST = 86400.0  # at work on one task, pauses aside, whatever its job's deadline
LOOK = 1.0  # between looks at that
DYING = 2.0  # to wait for a killed worker. One that hangs in a driver may never end, but runs none of our code again.


class Supervisor:
    """Each piece of work gets exactly one outcome, passed to `report` on any thread, unless it is aborted."""

    def __init__(self, settings: WorkerSettings, report: Callable[[Outcome], None]) -> None:
        self.settings = settings
        self._report = report
        self._process: subprocess.Popen[bytes] | None = None
        self._queue = SimpleQueue[Work | None]()
        self._program: bytes | None = None
        self._paused = False
        self._full = False  # it has hit its cap, and may be holding on to what it took
        self._serial = 0
        self._ticks: int | None = None  # of processor time, at the last look
        self._looked = self._still = self._spent = 0.0

    def warm_up(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.abort()
        ours, theirs = socket.socketpair()
        with theirs:
            given, environment = json.encode(self.settings).decode(), worker_environment(self.settings.threads)
            self._process = spawn(
                self.settings.module, given, cwd=self.settings.shelf, env=environment, stdin=theirs.fileno()
            )
        self._queue = SimpleQueue()
        Thread(target=self._relay, args=(self._process, Connection(ours.detach()), self._queue), daemon=True).start()

    def start(self, work: Work) -> None:
        if self._full or self._program not in (None, work.task.program):
            self.abort()  # a fresh worker for each program gives back the memory that the last one took
        self._program = work.task.program
        self.warm_up()
        self._serial, self._still, self._spent = work.task.serial, 0.0, 0.0
        self._queue.put(work)

    def watch(self, now: float) -> None:
        """Call this often while it has work in hand."""
        if not self._process or now < self._looked + LOOK:
            return
        ticks = _ticks(self._process.pid)
        # A long gap means that we were frozen too, which says nothing of the worker.
        moved = self._paused or ticks is None or ticks != self._ticks
        passed = min(now - self._looked, 2 * LOOK)
        self._still = 0.0 if moved else self._still + passed
        self._spent += 0.0 if self._paused else passed
        self._ticks, self._looked = ticks, now
        if self._still >= FROZEN:
            self.abort()
            reason = f"the worker process froze for {FROZEN:.0f} s; check the disk that holds the data, and any GPU"
            self._report(Failed(self._serial, reason, reason, died=True))
        elif self._spent >= LONGEST:
            self.abort()
            reason = f"the task was stopped after {LONGEST / 3600:.0f} hours, which is the longest that one may take"
            self._report(Failed(self._serial, reason, reason))

    def pause(self, paused: bool) -> None:
        if self._process and (paused or self._paused):  # again and again, in case someone else lets it go on
            self._paused = paused
            self._process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def abort(self) -> None:
        process, self._process = self._process, None
        self._paused = self._full = False
        if process:
            self._queue.put(None)
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(DYING)

    def _relay(self, process: subprocess.Popen[bytes], connection: Connection, queue: SimpleQueue[Work | None]) -> None:
        ready = False
        with connection:
            while work := queue.get():
                try:
                    ready = ready or bool(connection.recv_bytes())
                    connection.send_bytes(msgpack.encode(work))
                    outcome: Outcome = msgpack.decode(connection.recv_bytes(), type=Outcome)
                except (EOFError, OSError):
                    outcome = self._death(work, process.wait(), ready)
                if process is self._process:
                    self._full = isinstance(outcome, Failed) and outcome.trouble == "memory"
                    self._report(outcome)

    def _death(self, work: Work, status: int, ready: bool) -> Failed:
        if status == overtime.STATUS:
            reason = f"the task was stopped at {overtime.TIMES} times the job's deadline; raise training.deadline"
            return Failed(work.task.serial, reason, reason)
        short = status in _OUT_OF_MEMORY if ready else status == -signal.SIGKILL
        hint = f"it seems to need more than its {self.settings.memory >> 20} MiB of memory"
        reason = f"the worker process died with status {status}; " + (hint if short else "see the device's own log")
        return Failed(work.task.serial, reason, reason, "memory" if short else "error", died=True)


def _ticks(pid: int) -> int | None:
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[11:15]))  # in user and kernel mode: its own, and its children's
    return None
