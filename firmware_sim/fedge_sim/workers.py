"""Where simulated devices' tasks run: in this process, on this machine's cores, or on a Dask cluster.

Each is a `concurrent.futures.Executor`. Run as a program, this file is a worker process.
"""

import logging
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import Any

from fedge_core.errors import FedgeError
from fedge_core.orphans import end_with_parent

log = logging.getLogger(__name__)

WARM_UP = 2.0  # seconds of tasks after which a run is worth starting processes for
CONNECTING = 10  # seconds
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Workers(Executor):
    """By itself, runs each call at once in the caller's thread."""

    count = 0  # calls that can run while the caller does something else

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_result(function(*args, **kwargs))
        return future


class Processes(Workers):
    """Unlike `ProcessPoolExecutor`'s, these do not import the user's script again, and end when their parent does."""

    def __init__(self, count: int, warm_up: float = 0.0) -> None:
        """Calls run in this process until they have taken `warm_up` seconds."""
        self._wanted, self._warm_up = count, warm_up
        self.count = 0 if warm_up else count
        self._threads = ThreadPoolExecutor(count)  # each waits on a process of its own
        self._own = threading.local()
        self._started: list[subprocess.Popen[bytes]] = []

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self.count:
            return self._threads.submit(self._call, function, args, kwargs)
        began, future = monotonic(), super().submit(function, *args, **kwargs)
        self._warm_up -= monotonic() - began
        self.count = self._wanted if self._warm_up <= 0 else 0
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Whatever is running is abandoned."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._started:
            process.kill()
        self._threads.shutdown()
        for process in self._started:
            process.kill()
            process.wait()

    def _call(self, *call: object) -> Any:
        if not hasattr(self._own, "process"):
            ours, theirs = socket.socketpair()
            path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
            with theirs:
                self._own.process = subprocess.Popen(
                    [sys.executable, "-m", __name__],
                    stdin=theirs.fileno(),
                    env=os.environ | ONE_THREAD | path,
                    start_new_session=True,  # which keeps Ctrl-C away from it
                )
            self._own.connection = Connection(ours.detach())
            self._started.append(self._own.process)
        try:
            self._own.connection.send(call)
            answer, error = self._own.connection.recv()
        except (EOFError, OSError):
            raise FedgeError(
                f"a worker process died with status {self._own.process.wait()}; "
                "if memory ran out, run the same command with fewer --processes to resume"
            ) from None
        if error:
            raise error
        return answer


class Cluster(Workers):
    def __init__(self, client: Any) -> None:
        self._executor = client.get_executor(pure=False)
        self.count = sum(client.nthreads().values())

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a device's state, which is used once
            future: Future[Any] = self._executor.submit(function, *args, **kwargs)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._executor.shutdown(wait=False)


def on_this_machine(processes: int | None) -> Workers:
    """By default one for each core, if the run turns out long enough."""
    if processes is not None and processes < 1:
        raise FedgeError(f"processes must be 1 or more, not {processes}")
    count = processes or cores()
    return Workers() if count == 1 else Processes(count, 0 if processes else WARM_UP)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def on_dask(address: str, data: Path) -> Iterator[Workers]:
    """The cluster's workers need this release of fedge, and must see `data` at the same path."""
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
    except ModuleNotFoundError:
        raise FedgeError('--dask needs Dask; in fedge\'s source folder, run: pip install ".[dask]"') from None
    try:
        client = Client(address, timeout=CONNECTING, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise FedgeError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            log.info("waiting for the Dask cluster at %s to get a worker", address)
            client.wait_for_workers(1)
        # Both functions are the standard library's, so a worker without fedge can still answer.
        for worker, found in client.run(version, "fedge", on_error="return").items():
            if found != version("fedge"):
                raise FedgeError(f"the Dask worker {worker} needs fedge {version('fedge')}, with [coordinator]")
        for worker, found in client.run(os.path.exists, str(data.absolute())).items():
            if not found:
                raise FedgeError(f"the Dask worker {worker} cannot see {data}; put the data on a shared file system")
        try:
            with Cluster(client) as cluster:
                yield cluster
        except (CancelledError, ClosedClientError, KilledWorker) as error:
            cause = "a task keeps killing its workers" if isinstance(error, KilledWorker) else "its scheduler is gone"
            raise FedgeError(f"the Dask cluster at {address} failed: {cause}; run this again to resume") from None


if __name__ == "__main__":
    end_with_parent(0)
    with Connection(0) as parent, suppress(EOFError, ConnectionError):
        while True:
            function, args, kwargs = parent.recv()
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*args, **kwargs), None
            except (FedgeError, OSError, sqlite3.Error) as error:
                reply = None, error
            parent.send(reply)
