"""The dashboard's web server.

python -m fedge_coordinator.dashboard.server FOLDER SOCKET, with a line on standard input that holds its token, if any
"""

import asyncio
import gzip
import logging
import signal
import socket
import sqlite3
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from math import inf
from pathlib import Path
from time import monotonic, process_time
from typing import Any, NamedTuple

from msgspec import json
from tornado.httpserver import HTTPServer
from tornado.web import Application, HTTPError, RequestHandler

from fedge_coordinator.dashboard import access, prometheus
from fedge_coordinator.dashboard.history import history_csv
from fedge_coordinator.dashboard.page import filled, page
from fedge_coordinator.dashboard.view import Viewer
from fedge_core.errors import FedgeError
from fedge_core.logs import log_as
from fedge_core.orphans import end_with_parent

FRESH = 0.5  # seconds for which an answer is given again, at least
THRIFT = 20  # and so many times the processor time that it took, however many ask
KEPT = 8  # answers
WATCHED = 3.0  # seconds since a page last asked, within which it is taken to be open
LOGIN_DAYS = 30
HTML = "text/html; charset=utf-8"
HEADERS = {
    "Cache-Control": "private, no-cache",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the rest is in each page, so that a report has it too
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Vary": "Accept-Encoding",
    "X-Content-Type-Options": "nosniff",
}


class Answer(NamedTuple):
    gzipped: bytes
    tag: str
    until: float


class Answers:
    def __init__(self, folder: Path) -> None:
        self.viewer = Viewer(folder)
        self.watched = -inf
        self.seen = asyncio.Event()  # a page has had a view
        self._kept: dict[Hashable, Answer] = {}

    def get(self, key: Hashable, make: Callable[[], bytes], life: float = FRESH) -> Answer:
        if not (answer := self._kept.pop(key, None)) or monotonic() > answer.until:
            began = process_time()
            tag, gzipped = sha256(body := make()).hexdigest()[:32], gzip.compress(body, 1)
            answer = Answer(gzipped, f'W/"{tag}"', monotonic() + max(life, THRIFT * (process_time() - began)))
        self._kept = dict([*self._kept.items(), (key, answer)][-KEPT:])
        return answer

    async def farewell(self) -> None:
        if monotonic() < self.watched + WATCHED:
            self._kept.clear()
            self.seen.clear()
            await self.seen.wait()


class Open(RequestHandler):
    """What needs no login."""

    def initialize(self, answers: Answers, token: str, cookie: str) -> None:
        self.answers, self.token, self.cookie = answers, token, cookie

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        # A site can point its own name at this machine. Where there is a token, that site lacks the cookie.
        if not self.token and not access.is_loopback(self.request.host_name):
            raise HTTPError(
                403, reason=f"ask for localhost, or set {access.TOKEN_VARIABLE} to serve under another name"
            )

    def log_exception(self, *failure: Any) -> None:
        """Without the request, whose address or headers may hold the token."""
        if not isinstance(failure[1], HTTPError | FedgeError | sqlite3.Error | OSError):
            logging.error("a request failed", exc_info=failure)

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        if known := isinstance(error, FedgeError | sqlite3.Error | OSError):
            self.set_status(404 if isinstance(error, FedgeError) else 503)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(f"{error if known else self._reason}\n".encode(errors="replace"))

    def ask_for_token(self, complaint: str) -> None:
        self.set_status(401)
        self.set_header("WWW-Authenticate", "Bearer")
        self.set_header("Content-Type", HTML)
        self.finish(_login_page(complaint))


class Guarded(Open):
    def prepare(self) -> None:
        super().prepare()
        scheme, _, given = self.request.headers.get("Authorization", "").partition(" ")
        bearer = scheme.lower() == "bearer" and access.is_token(given, self.token)
        if self.token and not (bearer or self.get_signed_cookie(self.cookie, None, LOGIN_DAYS, min_version=2)):
            self.ask_for_token("")

    @property
    def run(self) -> int | None:
        if not (number := self.get_query_argument("run", "")):
            return None
        if not (number.isascii() and number.isdigit() and len(number) < 10):
            raise HTTPError(400, reason="run takes a run's number")
        return int(number)

    def send(self, kind: str, answer: Answer) -> "asyncio.Future[None]":
        self.set_header("Content-Type", kind)
        self.set_header("Etag", answer.tag)
        if self.check_etag_header():
            self.set_status(304)
            return self.finish()
        if "gzip" not in self.request.headers.get("Accept-Encoding", ""):
            return self.finish(gzip.decompress(answer.gzipped))
        self.set_header("Content-Encoding", "gzip")
        return self.finish(answer.gzipped)


class Page(Guarded):
    def get(self) -> None:
        self.send(HTML, self.answers.get("page", page, life=inf))


class View(Guarded):
    async def get(self) -> None:
        viewer, compares = self.answers.viewer, bool(self.get_query_arguments("comparison"))
        run = None if compares else self.run

        def make() -> bytes:
            return json.encode(
                viewer.comparison() if compares else viewer.default() if run is None else viewer.fleet(run)
            )

        answer = self.answers.get(("view", compares, run), make)
        with suppress(OSError):  # the page has gone
            await self.send("application/json", answer)
        self.answers.watched = monotonic()
        self.answers.seen.set()


class Metrics(Guarded):
    def get(self) -> None:
        answer = self.answers.get("metrics", lambda: prometheus.exposition(self.answers.viewer.fleet(None)))
        self.send(prometheus.CONTENT_TYPE, answer)


class History(Guarded):
    def get(self) -> None:
        folder, run = self.answers.viewer.folder, self.run
        answer = self.answers.get(("history", run), lambda: history_csv(folder, run).encode("utf-8-sig"))
        self.set_header("Content-Disposition", 'attachment; filename="history.csv"')
        self.send("text/csv; charset=utf-8", answer)


class Login(Open):
    def get(self) -> None:
        self.redirect("./")

    def post(self) -> None:
        if self.token:
            if not access.is_token(self.get_body_argument("token", ""), self.token):
                self.ask_for_token("That is not the token.")
                return
            secure = self.request.headers.get("X-Forwarded-Proto") == "https"
            self.set_signed_cookie(self.cookie, "in", LOGIN_DAYS, httponly=True, samesite="Lax", secure=secure)
        self.redirect("./", status=303)


class Missing(Guarded):
    def get(self) -> None:
        raise HTTPError(404)


@cache
def _login_page(complaint: str) -> bytes:
    return filled("login.html", complaint=complaint)


async def serve(folder: Path, listener: socket.socket, token: str) -> None:
    """Until SIGTERM."""
    answers, ending = Answers(folder), asyncio.Event()
    # Browsers do not keep cookies apart by port.
    shared = {"answers": answers, "token": token, "cookie": f"fedge-{listener.getsockname()[1]}"}
    routes = {"/": Page, r"/view\.json": View, "/metrics": Metrics, r"/history\.csv": History, "/login": Login}
    application = Application(
        [(path, handler, shared) for path, handler in (routes | {".*": Missing}).items()],
        cookie_secret=token,
        log_function=lambda _: None,
    )
    listener.setblocking(False)
    server = HTTPServer(application, max_body_size=4096, idle_connection_timeout=60, body_timeout=10)
    server.add_socket(listener)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ending.set)
    await ending.wait()
    await answers.farewell()


def main(folder: str, descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent(0)
    log_as("dashboard")
    logging.getLogger("tornado").setLevel(logging.ERROR)  # or it would quote malformed requests
    asyncio.run(serve(Path(folder), socket.socket(fileno=int(descriptor)), sys.stdin.readline().strip()))


if __name__ == "__main__":
    main(*sys.argv[1:])
