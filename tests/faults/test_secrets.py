"""Keys, tokens and passwords, under the loosest umask and the most verbose log."""

import re
from base64 import b64encode, urlsafe_b64encode
from itertools import count

import psutil
import pytest

from brokers import HOST, FleetBroker, free_port
from faults.harness import as_options
from faults.tracing import traced
from fedge import Fleet
from fedge.stderr import screened
from fedge_agent.state import StateFolder
from fedge_coordinator.brokers.mosquitto import Logins, configured
from fedge_coordinator.store import Store
from fedge_core.tokens import Token
from processes import eventually

LOOSE = {"umask": 0, "environment": {"FEDGE_DEBUG": "1"}}
PASSWORD = "correct-horse"


def spellings(secret):
    """The middle of each way in which it might be shown."""
    secret = secret.encode() if isinstance(secret, str) else secret
    forms = secret.hex(), repr(secret)[2:-1], b64encode(secret).decode(), urlsafe_b64encode(secret).decode()
    return [form[len(form) // 3 :][:16] for form in forms]


def test_no_secret_is_ever_in_a_log_a_command_line_or_a_file_that_others_can_read(real, mosquitto_program, tmp_path):
    for name in "fleet", "site", "d0", "restored", "out":  # as by a user's own mkdir
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    (tmp_path / "list.csv").write_text("name\nplant\n")
    outputs, created, numbers = [], {}, count()

    def run(*arguments, status=0):
        """Notes the mode with which each file is made, however briefly it lasts."""
        process = real.fork(*arguments, held=True, **LOOSE)
        with traced(process, tmp_path / f"trace{next(numbers)}", "openat,?rename,renameat,renameat2", "-z") as calls:
            assert process.wait() == status, process.output()
        for call in calls():
            if found := re.search(r"O_CREAT.*, (\d+)\) = \d+<(.*)>", call):
                created.setdefault(found[2], found[1])
        outputs.append(process.output)

    run("mosquitto", "--dir=fleet", "--host", HOST, "--bind", HOST, "--port", free_port())
    run("enroll", "--dir=fleet", "--from=list.csv", "-o", "out/tokens.csv")
    site_broker = real.broker.url.replace("//", f"//site:{PASSWORD}@")
    tokens = [(tmp_path / "out/tokens.csv").read_text().split(",")[-1].strip()]
    tokens.append(Fleet(tmp_path / "site").enroll("d0", broker=site_broker))

    def joining(token):
        return {"umask": 0, "environment": LOOSE["environment"] | {"FEDGE_TOKEN": token}}

    with FleetBroker(mosquitto_program, real.fleet):
        settings = as_options(["training.min_devices=1"])
        predictions = "--predictions", f"{site_broker}/answers"
        services = [
            real.fork("coordinator", "job.toml", "--dir=fleet", *settings, **LOOSE),
            real.fork("gateway", "--dir=site", "--broker", site_broker, **joining(tokens[0])),
            real.fork("agent", "--dir=d0", "--data", real.waves / "d0", "--nice=0", *predictions, **joining(tokens[1])),
        ]
        outputs += [service.output for service in services]
        eventually(lambda: real.fleet.status().state == "done")
        children = [child for service in services for child in psutil.Process(service.pid).children(recursive=True)]
        shown = [" ".join(child.cmdline()) for child in children]
        run("backup", "--dir=fleet", "-o", "out/backup")
        run("restore", "out/backup", "--dir=restored")
        run("status", "--dir=site", "--json")
        run("status", "--dir=fleet", "--json")
        modes = {
            str(path): f"0{path.stat().st_mode & 0o777:o}"
            for name in ("fleet", "site", "d0", "restored", "out")
            for path in (tmp_path / name).rglob("*")
            if path.is_file() and path.suffix != ".pid"
        }
    assert {str(tmp_path / name) for name in ("fleet/fleet.db-wal", "site/fleet.db-shm", "out/backup")} <= modes.keys()
    assert {path: mode for path, mode in modes.items() if mode != "0600"} == {}
    ours = {path: mode for path, mode in created.items() if path.startswith(str(tmp_path))}
    assert any(".partial-" in path for path in ours)
    for name in "fleet", "site", "restored":  # which SQLite opens after it has been made under another name
        del ours[str(tmp_path / name / "fleet.db")]
    assert {path: mode for path, mode in ours.items() if mode != "0600"} == {}

    # Tracebacks, and secrets that are given in the wrong place.
    run("gateway", "--dir=fleet", "--join", tokens[0], status=1)
    run("agent", "--dir=new", "--join", tokens[1][:-3], status=1)
    run("agent", "--dir=new", "--join", tokens[1], "--data", tokens[1], status=1)
    run("agent", "--dir=new", tokens[1], status=2)
    run("agent", "--dir=new", "--join-file", tokens[1], status=2)
    run("agent", "--dir=new", "--join", tokens[1], "--data", site_broker, status=1)
    run("coordinator", "--dir=other", site_broker, status=1)
    run("coordinator", "--dir=other", "--broker", f"{site_broker}/path", status=1)
    shown += [output() for output in outputs]
    assert sum("Traceback" in text for text in shown) >= 6

    secrets = [PASSWORD, *tokens, *(Token.parse(token).secret for token in tokens)]
    secrets += [StateFolder(tmp_path / name).identity().key for name in ("d0", "site/upstream")]
    with Store(real.fleet.dir) as store, Store(tmp_path / "site") as site:
        broker = configured(store)
        secrets += [store.get("key"), site.get("key"), broker.key, broker.authority_key]
        secrets += [Logins(store).added_to(broker.address, each).password for each in (None, *store.devices().values())]
    assert [(secret, text) for secret in secrets for text in shown if any(s in text for s in spellings(secret))] == []


def test_keys_that_were_copied_with_a_loose_mode_are_made_private_at_the_next_start(real, tmp_path):
    agent = real.fork(*real.agent_command("d0"))
    eventually(lambda: "is connected" in agent.output())
    agent.kill()
    agent.wait()
    files = tmp_path / "d0/identity.json", tmp_path / "fleet/fleet.db"
    for path in files:
        path.chmod(0o644)
    real.fork("agent", "--dir=d0")
    real.fork("coordinator", "--dir=fleet", "--broker", real.broker.url)
    eventually(lambda: real.fleet.status().devices[0].state == "online")
    assert {path.stat().st_mode & 0o777 for path in (*files, *real.fleet.dir.glob("fleet.db-*"))} == {0o600}


@pytest.mark.parametrize(
    "text", ["as in mqtt://USER:PASSWORD@HOST", 'from "fedge1-"', "mqtts://pump@hub:8883 and ann@example.org"]
)
def test_what_only_looks_like_a_secret_is_shown(text):
    assert screened(text) == text
