"""What a power cut would take, worked out from real processes' system calls: all that has not been synced."""

import re
from pathlib import Path

from faults.harness import as_options
from faults.tracing import RENAME, SYNC, traced
from fedge_agent.state import StateFolder

CALLS = f"write,pwrite64,?mkdir,mkdirat,sendto,{RENAME},{SYNC}"
CALL = re.compile(r"(?:\d+ +)?(\w+)\((?:\d+<(.*?)>)?")


def replayed(lines, folder):
    """Each call, with the paths whose content or name would be lost just then."""
    contents, names = set(), set()
    for line in lines:
        if not (found := CALL.match(line)):
            continue
        call, file = found[1], Path(found[2] or "")
        paths = [folder / name for name in re.findall(r'"(.*?)"', line)]
        if "write" in call:
            contents.add(file)
        elif "sync" in call:
            contents.discard(file)
            names = {name for name in names if name.parent != file}
        elif call.startswith(("mkdir", "rename")):
            names.add(paths[-1])
            contents = (contents - set(paths)) | {paths[-1] for _ in contents & {paths[0]}}
        yield line, contents | names


def test_an_update_is_sent_and_a_round_is_called_done_only_once_it_is_on_the_disk(real, tmp_path):
    fleet, board, follow = tmp_path / "new/fleet", tmp_path / "d0", ("-f", "--successful-only")
    enrol = real.fork("enroll", "d0", "--dir", fleet, "--broker", real.broker.url, held=True)
    with traced(enrol, tmp_path / "enrol", CALLS, *follow) as enrolling:
        assert enrol.wait() == 0
    [at_risk] = [at_risk for line, at_risk in replayed(enrolling(), tmp_path) if '"fedge1-' in line]
    assert not at_risk & {fleet.parent, fleet, fleet / "fleet.db", fleet / "fleet.db-wal"}

    joining = "--join", enrol.output().strip(), "--data", real.waves / "d0", "--nice=0"
    agent = real.fork("agent", "--dir=d0", *joining, held=True)
    options = "--dir", fleet, "--broker", real.broker.url, "--once", *as_options(["training.min_devices=1"])
    coordinator = real.fork("coordinator", "job.toml", *options, held=True)
    with (
        traced(agent, tmp_path / "agent", CALLS, *follow) as working,
        traced(coordinator, tmp_path / "coordinator", CALLS) as coordinating,
    ):
        assert coordinator.wait() == 0

    rounds = [at_risk for line, at_risk in replayed(coordinating(), tmp_path) if re.search(r'"round \d/4: 1 up', line)]
    assert [fleet / "fleet.db-wal" in at_risk for at_risk in rounds] == [False] * 4

    [memory] = StateFolder(board).progress().memories.values()  # which cannot be fetched again, as a model can
    kept = board, *(board / name for name in ("identity.json", "progress.msgpack", "fedge-blobs"))
    kept += (board / "fedge-blobs" / memory.settled.hex(),)
    sent = [
        at_risk for line, at_risk in replayed(working(), tmp_path) if re.search(r"sendto.* = (\d{4}|[4-9]\d\d)$", line)
    ]
    assert len(sent) >= 4
    assert not set().union(*sent) & set(kept)
