"""Watches a process's system calls with strace, which can also kill it at an exact one, or make that call fail."""

import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from processes import eventually

RENAME, SYNC, UNLINK = "?rename,renameat,renameat2", "fsync,fdatasync", "?unlink,unlinkat"


@contextmanager
def traced(process, log, calls, *options, held=True):
    """Lets a process that was forked `held` go on. Yields the call that reads the lines so far."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    if held:
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    command = ["strace", "-p", str(process.pid), "-o", log, "-y", "-e", f"trace={calls}", "-e", "signal=none", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            while "attached" not in (line := strace.stderr.readline()):
                if "not permitted" in line:
                    pytest.skip("needs the right to trace a process")
                assert line, "strace has ended"
            process.send_signal(signal.SIGCONT)
            yield lambda: log.read_text().splitlines()
        finally:
            strace.terminate()
            with suppress(subprocess.TimeoutExpired):  # it can wait for ever on a thread that died as it detached
                strace.communicate(timeout=5)
            strace.kill()


def killed_at(process, log, calls, number, *options):
    """Kills a held process just before its call of that number. Returns the calls, or None if it ended first."""
    with traced(process, log, calls, "-e", f"inject={calls}:signal=KILL:when={number}", *options) as lines:
        status = process.wait(500)  # tracing is slow on a loaded machine
    assert status in (0, -signal.SIGKILL), process.output()
    return lines() if status else None


def are_gone(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(lives, processes))
