"""The generated configuration, in a real Mosquitto on loopback."""

import csv
import os
import ssl
import subprocess
from dataclasses import replace

import pytest
import trustme
from click.testing import CliRunner

from brokers import HOST, Client, FleetBroker, Mosquitto, free_port, wait_until
from fedge import FedgeError, Fleet
from fedge.main import app
from fedge_coordinator.brokers import certificates
from fedge_coordinator.brokers.mosquitto import Logins
from fedge_coordinator.store import Store
from fedge_core.address import Address
from fedge_core.connection import MAX_PAYLOAD
from fedge_core.errors import BrokerError
from fedge_core.link import Link, Received
from fedge_core.tokens import Token, topic


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path / "our fleet")
    fleet.configure_mosquitto(HOST, port=free_port(), bind=HOST)
    return fleet


@pytest.fixture
def broker(fleet, mosquitto_program):
    with FleetBroker(mosquitto_program, fleet) as broker:
        yield broker


def address(token):
    return Address.parse(Token.parse(token).broker)


def coordinator(fleet):
    with Store(fleet.dir) as store:
        return Logins(store).added_to(Address.parse(store.get("broker")), None)


def fedge(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize("name", ["pump", "coordinator", "@coordinator", "#", "a/+:%u Köln", "😀" * 64])
def test_a_device_can_use_its_own_topics_and_no_others(fleet, broker, name):
    with broker.reloading():
        tokens = fleet.enroll_many(dict.fromkeys((name, "other")))
    key = Token.parse(tokens[name]).coordinator
    up, down, others_up, others_down = (topic(key, way, who) for who in (name, "other") for way in ("up", "down"))
    with (
        Client(coordinator(fleet), topic(key, "up", None)) as hub,
        Client(address(tokens[name]), "#") as device,
        Client(address(tokens["other"]), "#") as other,
    ):
        # Each connection's messages stay in order, so one that got through would come before the next that may.
        for forbidden in others_up, others_down, down, "elsewhere":
            device.publish(forbidden, b"forbidden")
        device.publish(up, bytes(MAX_PAYLOAD))
        assert hub.next() == device.next() == Received(up, bytes(MAX_PAYLOAD))
        other.publish(others_up, b"private")
        assert hub.next() == other.next() == Received(others_up, b"private")
        hub.publish(others_down, b"private")
        hub.publish(down, b"own")
        assert (device.next(), other.next()) == (Received(down, b"own"), Received(others_down, b"private"))


def test_nobody_gets_in_without_tls_and_their_own_password(fleet, broker):
    with broker.reloading():
        own, other = map(address, fleet.enroll_many(dict.fromkeys("ab")).values())
    for wrong in {"user": None}, {"password": None}, {"password": other.password}, {"user": "@coordinator"}:
        with pytest.raises(BrokerError, match=r"needs a login|rejects the") as error:
            Client(replace(own, **wrong))
        assert own.password not in str(error.value)
    with pytest.raises(BrokerError, match="does not speak mqtt://"):
        Link(replace(own, scheme="mqtt"), "test", "#", print).open(0)
    assert own.password not in broker.log()


def test_a_board_refuses_another_fleets_broker_before_it_gives_its_password(broker, fleet, tmp_path):
    stranger = Fleet(tmp_path / "stranger")
    stranger.configure_mosquitto(HOST, port=coordinator(fleet).port, bind=HOST)
    with pytest.raises(BrokerError, match=r"not trusted.*this fleet's broker"):
        Client(address(stranger.enroll("pump")))
    assert "not authorised" not in broker.log()


@pytest.mark.parametrize("command", ["revoke", "replace"])
def test_a_board_that_is_shut_out_loses_its_connection_and_the_others_keep_theirs(fleet, broker, command):
    with broker.reloading():
        old, other = map(address, fleet.enroll_many(dict.fromkeys("ab")).values())
    with Client(old) as shut_out, Client(other) as bystander:
        with broker.reloading():
            printed = fedge(command, "a", "--dir", fleet.dir)
        wait_until(lambda: shut_out._outbox is None)
        with pytest.raises(BrokerError, match="revoked or replaced"):
            Client(old)
        assert bystander._outbox
        assert bystander.events.empty()
    with broker.reloading():
        token = fleet.enroll("a" if command == "revoke" else "c")
    Client(address(token if command == "revoke" else printed)).close()


def test_secrets_are_private_and_repeating_the_command_changes_nothing(fleet):
    password, folder = address(fleet.enroll("pump")).password, fleet.dir / "mosquitto"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert password not in fedge("mosquitto", "--dir", fleet.dir)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert {path.stat().st_mode & 0o777 for path in before} == {0o600}
    assert not any(password.encode() in path.read_bytes() for path in fleet.dir.rglob("*") if path.is_file())


def test_the_certificates_pass_strict_checks_at_any_date(fleet):
    """Python 3.13 is strict by default."""
    files = "-CAfile", fleet.dir / "mosquitto/ca.pem", fleet.dir / "mosquitto/server.pem"
    for seconds in "1", str(2**33):
        checks = "-x509_strict", "-purpose", "sslserver", "-verify_ip", HOST, "-attime", seconds
        subprocess.run(["openssl", "verify", *checks, *files], check=True)


def test_a_board_keeps_its_login_when_the_broker_gets_another_name(fleet, broker):
    with broker.reloading():
        old = address(fleet.enroll("pump"))
    with broker.reloading():
        fleet.configure_mosquitto("localhost")
    Client(old.moved_to(f"mqtts://localhost:{old.port}")).close()
    assert old.moved_to("mqtt://localhost").password is None


def test_a_users_own_certificate_is_checked_used_and_renewed(fleet, broker, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    for wrong, message in (
        ({}, "would not trust"),
        ({"hosts": "localhost", "ca": tmp_path / "ca.pem"}, "as localhost .Hostname mismatch"),
        ({"key": fleet.dir / "mosquitto/server.key"}, "its own key"),
        ({"ca": fleet.dir / "mosquitto/acl"}, "no certificate"),
    ):
        with pytest.raises(FedgeError, match=message):
            fleet.configure_mosquitto(cert=pem, **wrong)
    with broker.reloading():
        fleet.configure_mosquitto(cert=pem, ca=tmp_path / "ca.pem")
    with broker.reloading():
        board = address(fleet.enroll("pump"))
    Client(board).close()
    (renewed := authority.issue_cert(HOST)).private_key_and_cert_chain_pem.write_to_path(pem)
    with broker.reloading():
        fleet.configure_mosquitto(cert=pem)
    Client(board).close()
    assert ssl.get_server_certificate((HOST, board.port)).encode() == renewed.cert_chain_pems[0].bytes()


def test_a_certificate_for_another_host_is_refused(fleet, broker):
    with Store(fleet.dir) as store:
        cert, key = certificates.issue(Logins(store).broker.authority_key, ["other.example"])
    (fleet.dir / "mosquitto/server.pem").write_bytes(cert)
    (fleet.dir / "mosquitto/server.key").write_bytes(key)
    with broker.reloading():
        board = address(fleet.enroll("pump"))
    with pytest.raises(BrokerError, match="mismatch"):
        Client(board)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --host"),
        *(({"hosts": host}, "--host takes") for host in ("mqtts://hub", "hub:8883", "0.0.0.0", "hub\nuser root", "")),
        ({"hosts": "hub", "port": 0}, "--port takes"),
        ({"hosts": "hub", "bind": "::1\nallow_anonymous true"}, "--bind takes"),
        ({"hosts": "hub", "bind": "fe80::1%a\nallow_anonymous true"}, "--bind takes"),
        ({"hosts": "hub", "at": "/etc\nallow_anonymous true"}, "absolute path"),
        ({"hosts": "hub", "key": "key.pem"}, "go with --cert"),
    ],
)
def test_bad_options_change_nothing(tmp_path, options, message):
    with pytest.raises(FedgeError, match=message):
        Fleet(tmp_path).configure_mosquitto(**options)
    assert not (tmp_path / "mosquitto").exists()
    assert address(Fleet(tmp_path).enroll("pump")).scheme == "mqtt"


def test_the_files_stay_their_owners_after_a_command_under_sudo(fleet):
    owner = os.getuid() or 12345
    os.chown(fleet.dir / "mosquitto", owner, -1)
    fleet.enroll("pump")
    assert (fleet.dir / "mosquitto/passwords").stat().st_uid == owner


def test_a_stale_pid_file_ends_no_other_program(fleet, caplog):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (fleet.dir / "mosquitto/mosquitto.pid").write_text(str(other.pid))
        fleet.enroll("pump")
    assert other.returncode == 0
    assert "no running Mosquitto" in caplog.text


def test_a_companys_broker_needs_only_the_rights_that_are_printed(tmp_path, mosquitto_program):
    """With its own CA, prefix and passwords, which reach the boards in their tokens."""
    fleet, authority, passwords = Fleet(tmp_path / "fleet"), trustme.CA(), {"hub": "x", "pump%201": "p@ss/ö", "b": "y"}
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    (tmp_path / "passwords").write_text("".join(f"{user}:{word}\n" for user, word in passwords.items()))
    subprocess.run(["mosquitto_passwd", "-U", tmp_path / "passwords"], check=True)
    acl = "user hub\n"
    for line in fedge("topics", "--dir", fleet.dir, "--broker", "host?prefix=plant7/ml").splitlines():
        if (words := line.split())[0] in ("coordinator", "device"):
            kind, access = "pattern" if words[0] == "device" else "topic", "write" if words[1] == "publish" else "read"
            acl += f"{kind} {access} {words[2].replace('DEVICE', '%u')}\n"
    (tmp_path / "acl").write_text(acl)
    config = f"certfile {pem}\nkeyfile {pem}\npassword_file {tmp_path}/passwords\nacl_file {tmp_path}/acl"
    with Mosquitto(mosquitto_program, config, anonymous=False) as company:
        url = f"mqtts://{HOST}:{company.port}?prefix=plant7/ml&ca={tmp_path}/ca.pem"
        (tmp_path / "list.csv").write_text("Name,Broker Password\npump 1,p@ss/ö\nb,y\n")
        rows = fedge("enroll", "--from", tmp_path / "list.csv", "--dir", fleet.dir, "--broker", url).splitlines()
        token = Token.parse(dict(csv.reader(rows))["pump 1"])
        up, down = (topic(token.coordinator, way, "pump 1") for way in ("up", "down"))
        with Client(url.replace("//", "//hub:x@"), topic(token.coordinator, "up", None)) as hub:
            hub.check_round_trip(topic(token.coordinator, "up", "") + "%")
            (tmp_path / "ca.pem").unlink()
            with Client(token.broker, down) as board:
                board.publish(up, b"up")
                hub.publish(down, b"down")
                assert (hub.next().payload, board.next().payload) == (b"up", b"down")


def test_the_rates_follow_the_fleets_size(tmp_path):
    small, large = (Fleet(tmp_path).broker_needs(devices=count) for count in (30, 100_000))
    assert (small.connections, small.idle_messages_per_second, small.chunks_to_coordinator) == (31, 1, 240)
    assert (large.heartbeat_seconds, large.tasks_per_second) == (16 * 60, 4000)
