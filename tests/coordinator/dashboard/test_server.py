import json
import os
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

import staged
from fedge import FedgeError, Fleet
from fedge_coordinator.dashboard.access import TOKEN_VARIABLE, is_loopback, parse_place, token_for
from processes import eventually

TOKEN = "a-token-that-is-long-enough"
PATHS = "/", "/view.json", "/metrics", "/history.csv"


def ask(url, path, body=None, method=None, **headers):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=180)) as connection:
        form = {"Content-Type": "application/x-www-form-urlencoded"} if body else {}
        connection.request(method or ("POST" if body else "GET"), path, body, headers | form)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    staged.rounds(folder := staged.fleet(tmp_path_factory.mktemp("fleet"), {"pump": staged.member()}), 2)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with Fleet(folder).dashboard(0) as dashboard:
        yield dashboard.url


def test_on_loopback_it_serves_what_the_api_gives(folder, url):
    assert url.startswith("http://127.0.0.1:")
    assert json.loads((view := ask(url, "/view.json")).text)["status"]["round"] == 2
    assert ask(url, "/view.json", **{"If-None-Match": view.headers["ETag"]}).status == 304
    assert ask(url, "/metrics").text == Fleet(folder).metrics()
    assert ask(url, "/history.csv").text == "\ufeff" + Fleet(folder).history_csv()
    assert ask(url, "/").headers["Content-Security-Policy"] == "frame-ancestors 'none'"


def test_without_a_token_it_answers_only_to_loopbacks_own_names(url):
    assert {ask(url, "/metrics", Host=host).status for host in ("localhost:9000", "[::1]:80", "127.0.0.1")} == {200}
    for host in "rebound.example", "127.0.0.1.example", "localhost.example:80":
        assert {ask(url, path, Host=host).status for path in PATHS} == {403}


def test_a_bad_request_gets_its_reason_as_plain_text(url):
    answers = [ask(url, path) for path in ("/view.json?run=9", "/view.json?run=%3Cb%3E", "/fleet.db", "/../fleet.db")]
    assert [answer.status for answer in answers] == [404, 400, 404, 404]
    assert {answer.headers.get_content_type() for answer in answers} == {"text/plain"}
    assert answers[0].text.startswith("there is no run 9")
    assert {ask(url, "/view.json", method=method).status for method in ("POST", "PUT", "DELETE")} == {405}


def test_with_a_token_nothing_is_shown_without_it_and_it_is_never_logged(folder, monkeypatch, capfd, caplog):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with caplog.at_level("INFO"), Fleet(folder).dashboard(0) as dashboard:
        url, name = dashboard.url, f"fedge-{urlsplit(dashboard.url).port}"
        for headers in {}, {"Authorization": f"Bearer {TOKEN[:-1]}é"}, {"Cookie": f"{name}={TOKEN}"}:
            answers = [ask(url, f"{path}?token={TOKEN}", **headers) for path in PATHS]
            assert [(answer.status, "pump" in answer.text) for answer in answers] == [(401, False)] * 4
        assert (wrong := ask(url, "/login", f"token={TOKEN}x")).status == 401
        assert (ask(url, "/login", f"token={TOKEN}%ff").status, wrong.headers["Set-Cookie"]) == (400, None)
        cookie = ask(url, "/login", f"token={TOKEN}").headers["Set-Cookie"]
        assert (TOKEN in cookie, "HttpOnly" in cookie) == (False, True)
        for headers in {"Authorization": f"Bearer {TOKEN}"}, {"Cookie": cookie.partition(";")[0]}:
            assert {ask(url, path, Host="fleet.example", **headers).status for path in PATHS} == {200}
    assert TOKEN_VARIABLE in caplog.text
    assert TOKEN not in caplog.text + "".join(capfd.readouterr())


def test_any_address_but_loopback_gets_a_token_that_is_private_and_lasts(tmp_path, monkeypatch):
    assert not any(map(is_loopback, ("0.0.0.0", "::", "192.0.2.1", "")))
    assert token_for(tmp_path, exposed=False) == ("", "")
    monkeypatch.setattr("fedge_coordinator.dashboard.hosting.is_loopback", lambda _: False)
    with Fleet(tmp_path).dashboard(0) as dashboard:
        token = (file := tmp_path / "dashboard.token").read_text().strip()
        assert [ask(dashboard.url, "/metrics", Authorization=f"Bearer {each}").status for each in ("", token)] == [
            401,
            200,
        ]
    assert (len(token), file.stat().st_mode & 0o777, token_for(tmp_path, exposed=True)[0]) == (43, 0o600, token)
    file.write_text("")
    with pytest.raises(FedgeError, match="20 or more"):
        token_for(tmp_path, exposed=True)


def test_a_port_alone_is_on_loopback_and_a_bad_or_taken_one_is_refused(tmp_path):
    places = [parse_place(text) for text in ("80", ":80", "[::1]:80", "localhost")]
    assert places == [("127.0.0.1", 80), ("127.0.0.1", 80), ("::1", 80), ("localhost", 8420)]
    for text in "", "70000", "http://localhost:80":
        with pytest.raises(FedgeError, match=r"\[HOST:\]PORT"):
            parse_place(text)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(FedgeError, match="already in use"):
        Fleet(tmp_path).dashboard(taken.getsockname()[1]).__enter__()


def test_its_process_gives_way_and_ends_with_a_parent_that_is_killed(fedge, folder):
    process = fedge.start("dashboard", "--dir", folder, "--listen", "0")
    eventually(lambda: "the dashboard is at" in process.output())
    assert ask(process.output().split()[-1], "/metrics").status == 200
    [server] = psutil.Process(process.pid).children()
    assert server.nice() == max(15, os.nice(0))
    process.kill()
    eventually(lambda: _is_over(server))


def _is_over(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
