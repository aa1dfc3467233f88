"""Runs the dashboard in a process of its own, so that it takes nothing from the rounds but idle time."""

import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fedge_coordinator.dashboard.access import is_loopback, parse_place, token_for
from fedge_core.errors import FedgeError

log = logging.getLogger(__name__)

NICE = 15
NEEDS = "bokeh", "tornado", "prometheus_client"
FAREWELL = 4.0  # seconds, at most, for an open page to fetch how things ended


@dataclass(frozen=True)
class Dashboard:
    url: str
    _process: "subprocess.Popen[bytes]"

    def wait(self) -> None:
        """Until Ctrl-C."""
        raise FedgeError(f"the dashboard has ended with status {self._process.wait()}")


@contextmanager
def hosted(folder: Path, place: str) -> Iterator[Dashboard]:
    host, port = parse_place(place)
    if missing := next((name for name in NEEDS if not find_spec(name)), None):
        raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)
    with _listening(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        token, kept = token_for(folder, exposed=not is_loopback(bound))
        command = [sys.executable, "-m", f"{__package__}.server", str(folder.absolute()), str(listener.fileno())]
        # It ends when its standard input does.
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], cwd="/")
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, max(NICE, os.nice(0)))
        assert process.stdin
        process.stdin.write(token.encode() + b"\n")
        host = socket.gethostname() if bound in ("0.0.0.0", "::") else bound if is_loopback(bound) else host
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        log.info("the dashboard is at %s%s", url, kept and f" (its token is in {kept})")
        yield Dashboard(url, process)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(FAREWELL)
    finally:
        process.kill()
        process.communicate()


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise FedgeError(f"the dashboard cannot listen on {host}, port {port}: {reason}") from None
