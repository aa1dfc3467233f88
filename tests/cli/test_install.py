"""`fedge install`, always under a root of the test's own."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import trustme

from brokers import Mosquitto, free_port
from fedge import Fleet
from fedge_agent.settings import remembered
from fedge_agent.state import StateFolder
from fedge_core.address import Address
from processes import eventually


@pytest.fixture
def tmp_path():
    """In /tmp, where a service is given mounts, and so need not enter the private folders above its data."""
    with TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def root(tmp_path):
    if os.geteuid() or not shutil.which("systemd-analyze"):
        pytest.skip("needs root, and systemd's programs")
    (tmp_path / "root").mkdir()
    (tmp_path / "my 100% data").mkdir()
    (tmp_path / "my 100% data/a.csv").touch()
    return tmp_path / "root"


def examined(root, role):
    """The exposure that systemd gives the installed unit, from 0 to 10. It must have nothing else to say of it."""
    unit = root / f"etc/systemd/system/fedge-{role}.service"
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, "fedge" in verified.stderr) == (0, False), verified.stderr
    assert (root / "etc/systemd/system/multi-user.target.wants" / unit.name).is_symlink()
    report = subprocess.check_output(["systemd-analyze", "security", "--offline=true", unit], text=True)
    return float(report.rpartition(f"{unit.name}: ")[2].split()[0])


def public_text(root):
    return "".join(path.read_text() for path in (root / "etc/systemd").rglob("*") if path.is_file())


def test_one_command_joins_and_installs_a_board_and_a_gateway(fedge, root, tmp_path, mosquitto_program, monkeypatch):
    fleet, state = Fleet(tmp_path / "fleet"), root / "var/lib/fedge-agent"
    with Mosquitto(mosquitto_program) as broker:
        token, site, void = (fleet.enroll(name, broker=broker.url) for name in ("pump", "site", "void"))
        fleet.enroll("void")
        fedge.start("coordinator", "--dir=fleet", "--broker", broker.url)
        eventually(lambda: not fedge.run("health", "--dir=fleet").returncode)

        refused = fedge.run("install", "agent", "--root", root, "--join", void, "--data=my 100% data", "--wait=60")
        assert (refused.returncode, "refused void" in refused.stderr) == (1, True), refused.stderr
        assert not (root / "etc/systemd").exists()

        said = fedge.ok("install", "gateway", "--root", root, "--join", site, "--listen=127.0.0.1:1884", "--wait=60")
        assert "site has joined" in said
        monkeypatch.setenv("FEDGE_TOKEN", token)
        monkeypatch.setenv("FEDGE_CAMERA_PASSWORD", 'a"b$c')
        said = fedge.ok("install", "agent", "--root", root, "--data=my 100% data", "--hours=22-6", "--wait=60")
        assert "pump has joined" in said
        monkeypatch.undo()
        fedge.ok("install", "agent", "--root", root, "--threads=2")

        assert (remembered(state).hours, remembered(state).threads) == ("22-6", 2)
        assert {path.stat().st_uid for path in state.rglob("*")} == {state.stat().st_uid} != {0}
        assert (root / "etc/fedge/agent.env").read_text() == 'FEDGE_CAMERA_PASSWORD="a\\"b\\$c"\n'
        assert (root / "etc/fedge/agent.env").stat().st_mode & 0o777 == 0o600
        assert "fedge1-" not in public_text(root)
        assert f'{tmp_path}/my 100%% data"' in public_text(root)
        assert (examined(root, "agent") < 2.5, examined(root, "gateway") < 2) == (True, True)

        fedge.start("agent", "--dir", state)
        eventually(lambda: {each.name: each.state for each in fleet.status().devices}["pump"] == "online")

    fedge.ok("uninstall", "agent", "--root", root)
    assert not [path for path in (root / "etc").rglob("*agent*") if not path.is_dir()]
    assert StateFolder(state).identity().joined


def test_a_coordinators_password_and_key_stay_out_of_its_unit(fedge, root, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    fedge.ok("install", "coordinator", "--root", root, "--broker=mqtts://hub:sesame@127.0.0.1?ca=ca.pem")
    fedge.ok("install", "coordinator", "--root", root)
    secret, options = (root / "etc/fedge/coordinator.env").read_text().splitlines()
    address = Address.parse(options.strip('"').partition("--broker=")[2])
    assert (secret, address.password, "sesame" in public_text(root)) == ('FEDGE_BROKER_PASSWORD="sesame"', None, False)
    assert (root / Path(address.ca).relative_to("/")).read_bytes() == (tmp_path / "ca.pem").read_bytes()
    assert examined(root, "coordinator") < 2


def test_nothing_is_installed_that_could_not_work(fedge, root, tmp_path):
    token = Fleet(tmp_path / "fleet").enroll("pump", broker=f"127.0.0.1:{free_port()}")
    (tmp_path / "private").mkdir()
    (tmp_path / "private/a.csv").touch(0o600)
    (tmp_path / 'odd"name').mkdir()
    for options, words in (
        (["--data=private"], f"could not read {tmp_path}/private/a.csv"),
        (['--data=odd"name'], "a unit cannot name"),
        (["--data=job.toml", "--user=absent"], 'no user "absent"'),
        (["--data=job.toml", "--wait=0.1"], "add --wait 0"),
    ):
        done = fedge.run("install", "agent", "--root", root, "--join", token, *options)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
    assert not (root / "etc/systemd").exists()
    assert "will join once" in fedge.ok("install", "agent", "--root", root, "--wait=0")


def test_a_coordinator_keeps_its_dashboard_and_its_logs_format(fedge, root):
    fedge.ok("install", "coordinator", "--root", root, "--dashboard=8420", "--log-format=json")
    variables = (root / "etc/fedge/coordinator.env").read_text().replace('"', "").splitlines()
    assert sorted(variables) == ["FEDGE_DASHBOARD=8420", "FEDGE_LOG_FORMAT=json"]
