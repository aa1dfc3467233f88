"""How a link gets in to its broker, and what it says when it cannot."""

import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from brokers import HOST, WAIT, Client, Proxy, free_port, tcp_server, wait_until
from fedge_core import link
from fedge_core.address import Address
from fedge_core.errors import BrokerError
from fedge_core.link import Link
from linking import assert_echoes, tls

CONNACK = b"\x20\x02\x00\x00"


def failure(url, patience=None):
    """Why opening fails. With no patience given, only a failure that is not retried can return."""
    with pytest.raises(BrokerError) as caught:
        Link(Address.parse(url), "test", "f/+", print).open(patience)
    return str(caught.value)


@contextmanager
def scripted(*replies):
    """A server that answers each packet with the next reply, and then says nothing."""

    def handle(connection):
        for reply in replies:
            connection.recv(1024)
            connection.sendall(reply)
        while connection.recv(1024):
            pass

    with tcp_server(handle) as port:
        yield f"{HOST}:{port}"


# Getting in


def test_a_password_comes_from_the_url_or_the_environment(guarded, monkeypatch):
    with Client(f"ann:s3cr%2Ft@{HOST}:{guarded.port}?prefix=site") as client:
        assert_echoes(client)
    monkeypatch.setenv("FEDGE_BROKER_PASSWORD", "s3cr/t")
    with Client(f"ann@{HOST}:{guarded.port}?prefix=site") as client:
        assert_echoes(client)


def test_a_wrong_or_missing_login_fails_at_once(guarded):
    message = failure(f"ann:hunter2@{HOST}:{guarded.port}")
    assert "rejects the user name or password" in message
    assert "hunter2" not in message
    assert "needs a login" in failure(guarded.url)


def test_a_round_trip_finds_silent_denial_and_is_not_an_event(guarded, monkeypatch):
    url = f"ann:s3cr%2Ft@{HOST}:{guarded.port}"
    with Client(f"{url}?prefix=site") as allowed:
        allowed.check_round_trip("f/%")
        assert_echoes(allowed)
    monkeypatch.setattr(link, "ROUND_TRIP", 0.2)
    with Client(url) as denied, pytest.raises(BrokerError, match="did not deliver a test message to fedge/f/%"):
        denied.check_round_trip("f/%")


def test_a_denied_subscription_fails_at_once():
    with scripted(CONNACK, b"\x90\x03\x00\x01\x80") as url:
        assert "denies the subscription to fedge/f/+" in failure(url)


def test_an_untrusted_server_fails_at_once(start, pem):
    assert "certificate is not trusted" in failure(f"mqtts://{HOST}:{start(tls(pem)).port}")
    assert "mismatch" in failure(f"mqtts://{HOST}:{start(tls(pem, 'misnamed')).port}?ca={pem}/ca")


def test_a_clock_that_is_behind_excuses_a_certificates_dates_and_nothing_else(start, pem):
    port = start(tls(pem, "early")).port
    with Client(f"mqtts://{HOST}:{port}?ca={pem}/ca") as client:
        assert_echoes(client)
    assert "not trusted" in failure(f"mqtts://{HOST}:{port}")
    assert "not trusted" in failure(f"mqtts://{HOST}:{start(tls(pem, 'early-misnamed')).port}?ca={pem}/ca")


def test_an_expired_certificate_is_refused_and_retried_as_the_clock_may_be_ahead(start, pem):
    with Proxy(start(tls(pem, "expired")).port) as proxy:
        client = Link(Address.parse(f"mqtts://{HOST}:{proxy.port}?ca={pem}/ca"), "test", "f/+", print)
        threading.Thread(target=lambda: (wait_until(lambda: proxy.connections > 1), client.close())).start()
        with pytest.raises(BrokerError, match="stopped before"):
            client.open(None)
        assert "clock" in failure(client.address.url(), patience=0)


def test_a_client_certificate_is_presented_and_its_absence_explained(start, pem):
    url = f"mqtts://{HOST}:{start(tls(pem) + 'require_certificate true').port}?ca={pem}/ca"
    with Client(f"{url}&cert={pem}/client&key={pem}/client.key") as client:
        assert_echoes(client)
    assert "needs a client certificate" in failure(url)
    assert "rejects the client certificate" in failure(f"{url}&cert={pem}/stranger&key={pem}/stranger.key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ca={0}/absent", "cannot read ca={0}/absent: No such file"),
        ("ca={0}/client.key", "holds no certificate"),
        ("cert={0}/client&key={0}/stranger.key", "a certificate and its own key"),
        ("cert={0}/client", "a certificate and its own key"),
    ],
)
def test_a_bad_tls_file_fails_at_once(pem, options, message):
    assert message.format(pem) in failure(f"mqtts://{HOST}:{free_port()}?{options.format(pem)}")


# Brokers that are not there


def test_a_closed_port_is_named_once_patience_runs_out(caplog):
    url = f"mqtt://{HOST}:{free_port()}"
    assert failure(url, patience=0.2).startswith(f"cannot reach the broker at {url}: the connection was refused")
    assert not caplog.records


def test_an_unknown_name_is_explained(monkeypatch):
    def unresolved(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unresolved)
    assert "broker.invalid cannot be resolved" in failure("broker.invalid", patience=0)


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "ws"])
def test_a_silent_port_times_out(scheme, monkeypatch):
    monkeypatch.setattr(link, "HANDSHAKE", 0.1)
    with scripted() as place:
        assert "does not answer" in failure(f"{scheme}://{place}", patience=0)


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "ws"])
def test_a_web_server_is_not_taken_for_a_broker(scheme):
    with scripted(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n" + bytes(200)) as place:
        assert f"does not speak {scheme}://" in failure(f"{scheme}://{place}", patience=0)


def test_an_unavailable_broker_counts_as_unreachable():
    with scripted(b"\x20\x02\x00\x03") as url:
        assert failure(url, patience=0).startswith(f"cannot reach the broker at mqtt://{url}: it says that it is unav")


def test_a_board_waits_for_its_broker_with_one_warning(broker, caplog):
    broker.kill()
    with Proxy(broker.port) as proxy, Link(proxy.address, "test", "f/+", print) as client:
        threading.Thread(target=lambda: (wait_until(lambda: proxy.connections > 2), broker.start())).start()
        client.open(None)
    assert [message.split(" the broker")[0] for message in caplog.messages] == ["cannot reach", "connected to"]


def test_ctrl_c_ends_the_wait():
    code = (
        "import signal; from fedge_core.link import *; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"Link(Address('{HOST}', {free_port()}), 'test', 'f/+', print).open(None)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as process:
        assert "trying again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT) == -signal.SIGINT
