"""Enrolling a list of devices."""

import csv

import pytest
from click.testing import CliRunner

from fedge import FedgeError, Fleet
from fedge.main import app
from fedge_coordinator.roster import read_roster
from fedge_coordinator.sheets import as_csv
from fedge_coordinator.store import Store
from fedge_core.envelope import ticket
from fedge_core.messages import Condition
from fedge_core.tokens import Token


def enroll(folder, text, *options):
    (folder / "list.csv").write_bytes(text.encode())
    arguments = ["enroll", "--from", folder / "list.csv", "--dir", folder / "fleet", *options]
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def devices(folder):
    with Store(folder / "fleet") as store:
        return store.devices()


@pytest.mark.parametrize(
    "text",
    [
        "name,domain\npump 1,Köln\n007,\n",
        "\ufeffDevice;Domain\r\npump 1;Köln\r\n;\r\n007;\r\n",
        'Our boards\n\n, NAME , domain,notes\n0, "pump 1", Köln ,"a, b"\n1,007',
        "domain\tname\nKöln\tpump 1\n\t007\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_list_is_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "list.csv").write_bytes((text.lstrip("\ufeff") if encoding == "utf-16" else text).encode(encoding))
    assert read_roster(tmp_path / "list.csv") == ({"pump 1": "Köln", "007": None}, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\n", 'no column "name"'),
        ("name\n", "lists no device"),
        ("name\na\nb\na\n", "line 4: a is listed twice"),
        ("name\na\nb,plant\n", "line 3: it has more cells"),
        ("name,domain\na,x\n,y\n", "line 3: '' cannot name a device"),
        ('name\na\n"b\nc\n', "unexpected end"),
        ("name,device\na,b\n", "keep one column"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause_and_enrols_nobody(tmp_path, text, message):
    with pytest.raises(FedgeError, match=message):
        enroll(tmp_path, text)
    assert not (tmp_path / "fleet").exists()


def test_each_token_is_its_devices_and_goes_to_a_new_private_file(tmp_path):
    out = tmp_path / "tokens.csv"
    enroll(tmp_path, "name,domain\na,north\nb,\n", "-o", out, "--domain", "south")
    rows = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    issued = {row["name"]: ticket(Token.parse(row["token"]).secret) for row in rows}
    assert {name: (d.domain, d.ticket) for name, d in devices(tmp_path).items()} == {
        "a": ("north", issued["a"]),
        "b": ("south", issued["b"]),
    }
    assert out.stat().st_mode & 0o077 == 0
    before = out.read_bytes()
    with pytest.raises(FileExistsError):
        enroll(tmp_path, "name\nc\n", "-o", out)
    assert (out.read_bytes(), [*devices(tmp_path)]) == (before, ["a", "b"])


def test_a_list_that_has_grown_voids_no_token_and_lets_no_revoked_device_back(tmp_path):
    fleet = Fleet(tmp_path / "fleet")
    fleet.enroll_many({"a": "north", "b": None})
    fleet.revoke("b")
    before = devices(tmp_path)
    assert [*fleet.enroll_many(dict.fromkeys("abc"))] == ["c"]
    assert devices(tmp_path).items() > before.items()
    with pytest.raises(FedgeError, match='a is enrolled in the domain "north"'):
        fleet.enroll_many({"d": None, "a": "south"})
    assert [*fleet.enroll_many(dict.fromkeys("ab"), renew=True)] == ["a", "b"]
    assert [(d.domain, d.revoked) for d in devices(tmp_path).values()] == [("north", False), ("b", False), ("c", False)]


def test_no_cell_can_start_a_formula():
    assert as_csv([["=1+1", "-2", "@x", "+x", "a;=1", "a-b"]]) == "'=1+1,'-2,'@x,'+x,a;'=1,a-b\n"


def test_a_short_status_counts_every_device_and_lists_those_that_are_not_online(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.enroll_many(dict.fromkeys("abcde"))
    fleet.revoke("e")
    with Store(tmp_path) as store, store.claim():
        store.set_presence((name, True, Condition(cores=4)) for name in "abd")
        status = fleet.status(most=3)
    assert (status.enrolled, status.trainers, status.untrained) == (5, 4, [*"abcd"])
    shown = [(device.name, device.state, device.cores) for device in status.devices]
    assert shown == [("a", "online", 4), ("c", "enrolled", None), ("e", "revoked", None)]
