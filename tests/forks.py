"""Real `fedge` processes that start at once, since they are forked from one that has already imported torch.

python forks.py, which reads a request in JSON from each line, and answers it on a line
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from importlib import import_module
from pathlib import Path

HEAVY = (
    "fedge.main",
    "fedge.progress",
    "fedge_coordinator.serve",
    "fedge_coordinator.programs.preparation",
    "fedge_coordinator.releases.exporting",
    "fedge_sim.simulation",
    "torch._dynamo",
    "torch.onnx._internal.exporter._compat",
    "onnx.reference.ops",
    "networkx",
)


class Forks:
    """The server ends when this process does, and so closes its pipe."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen([sys.executable, __file__], text=True, bufsize=1, **pipes)
        self._lock = threading.Lock()

    def start(self, arguments, folder, log, errors=None, environment=None, umask=0o022, held=False):
        """One that is `held` stops before it does anything, until it gets SIGCONT."""
        logs = log, errors or log
        for each in logs:
            each.touch()
        request = {"arguments": [*map(str, arguments)], "folder": str(folder), "logs": [*map(str, logs)]}
        request |= {"umask": umask, "environment": os.environ | (environment or {}), "held": held}
        return Forked(self, self.ask(request), log)

    def ask(self, request):
        with self._lock:
            print(json.dumps(request), file=self._server.stdin)
            return json.loads(self._server.stdout.readline())


forks = cache(Forks)


class Forked:
    """As much of `subprocess.Popen` as tests use."""

    def __init__(self, forks, pid, log):
        self.pid, self.output, self.returncode = pid, log.read_text, None
        self._forks = forks

    def poll(self):
        if self.returncode is None:
            self.returncode = self._forks.ask(self.pid)
        return self.returncode

    def wait(self, timeout=180):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"it has not ended:\n{self.output()}"
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # until it is polled, its id cannot go to another process
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _serve():
    """Returns a request in the process that was forked for it, and None in the server."""
    for line in sys.stdin:
        if isinstance(request := json.loads(line), int):
            ended, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    return None


def _become(arguments, folder, logs, umask, environment, held):
    for number, path in enumerate((os.devnull, *logs)):
        with Path(path).open("a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    if held:
        os.kill(os.getpid(), signal.SIGSTOP)
    sys.argv = ["fedge", *arguments]
    try:
        import_module("fedge.main").main()
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        # As Python would, short of taking torch apart, which is most of the time of a short command.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(1 if isinstance(end.code, str) else end.code or 0)


if __name__ == "__main__":
    import gc

    import graphs

    graphs.share()
    del sys.path[0]  # this folder
    for module in HEAVY:
        import_module(module)
    graphs.warm()
    gc.freeze()  # or each process would go through all of torch as it ends
    if wanted := _serve():
        _become(**wanted)
