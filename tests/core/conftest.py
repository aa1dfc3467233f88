"""Brokers and certificates for the tests of the link."""

import subprocess
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest
import trustme

from brokers import HOST, Mosquitto


@pytest.fixture
def start(mosquitto_program):
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Mosquitto(mosquitto_program, *args, **options))


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder of certificates, each with its key."""
    folder = tmp_path_factory.mktemp("pem")
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca")
    for name, leaf in {
        "server": ca.issue_cert(HOST),
        "misnamed": ca.issue_cert("other.example"),
        "early": ca.issue_cert(HOST, not_before=datetime(2900, 1, 1), not_after=datetime(2901, 1, 1)),
        "early-misnamed": ca.issue_cert("a.example", not_before=datetime(2900, 1, 1), not_after=datetime(2901, 1, 1)),
        "expired": ca.issue_cert(HOST, not_before=datetime(2001, 1, 1), not_after=datetime(2002, 1, 1)),
        "client": ca.issue_cert("client"),
        "stranger": trustme.CA().issue_cert("client"),
    }.items():
        leaf.cert_chain_pems[0].write_to_path(folder / name)
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


@pytest.fixture
def guarded(start, mosquitto_program, tmp_path):
    """A broker whose one user may only use the topics under site/."""
    program = Path(mosquitto_program).parents[1] / "bin" / "mosquitto_passwd"
    subprocess.run([program, "-c", "-b", tmp_path / "users", "ann", "s3cr/t"], check=True)
    (tmp_path / "rules").write_text("user ann\ntopic readwrite site/#\n")
    return start(f"password_file {tmp_path}/users\nacl_file {tmp_path}/rules", anonymous=False)
