"""SIGKILL, at system calls that are chosen to fall within each kind of write."""

import re
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import psutil

from faults.harness import TRAINERS, as_options
from faults.tracing import RENAME, SYNC, UNLINK, are_gone, killed_at, traced
from fedge_coordinator.store import Store
from processes import eventually

# The start of a frame's header in SQLite's log: a page's number, and then zero unless it ends a transaction.
FRAME = re.compile(r'"(?:\\x..){4}((?:\\x..){4})"\.\.\., 24, ')


def uncommitted_pages(calls):
    marks = [found[1] for call in calls if (found := FRAME.search(call))]
    return len([*takewhile((r"\x00" * 4).__eq__, reversed(marks))])


def place(fleet):
    with Store(fleet.dir) as store:
        state = store.run().state
    return "done" if state.finished else state.phase.kind, state.round


def joined(real):
    """An agent that has yet to join asks ever more rarely, which would make for a slow test."""
    coordinator = real.fork("coordinator", "--dir=fleet", "--broker", real.broker.url)
    agents = [real.fork(*real.agent_command(name)) for name in TRAINERS]
    eventually(lambda: all("has joined" in agent.output() for agent in agents))
    coordinator.terminate()
    assert coordinator.wait() == 0
    return agents


def test_a_coordinator_killed_in_every_phase_and_checkpoint_ends_with_the_undisturbed_model(real, tmp_path):
    settings, trace = ("training.rounds=3", "export.calibrate=true"), tmp_path / "trace"
    wanted, log = real.undisturbed(*settings), real.fleet.dir / "fleet.db-wal"
    joined(real)

    # Its first rename is of the file that holds its name.
    (real.fleet.dir / "graphs").mkdir()
    assert "graphs/.partial-" in killed_at(real.coordinator(*settings, held=True), trace, RENAME, 2)[-1]
    assert real.fleet.status().run is None
    for graph in (tmp_path / "simulated/graphs").glob("*.onnx"):
        shutil.copy(graph, real.fleet.dir / "graphs")
    real.finish("submit", "job.toml", "--dir=fleet", *as_options(settings))

    # Each gets a little further into the store's log than the last, until one has finished a phase.
    places, torn, writes = [place(real.fleet)], set(), 15
    while places[-1][0] != "done":
        calls = killed_at(real.coordinator(*settings, held=True), trace, "pwrite64", writes, "-P", log, "-xx", "-s8")
        places.append(place(real.fleet))
        if calls and uncommitted_pages(calls) > 1:  # who is online takes only one page
            torn.add(places[-1][0])
        writes += 9 if places[-1] == places[-2] else 0
    assert {"train", "calibrate"} <= torn, places

    assert real.coordinator(*settings).wait() == 0
    assert real.fleet.status().model_sha256 == wanted
    assert [entry.counted for entry in real.fleet.history() if entry.kind == "train"] == [TRAINERS] * 3
    assert not [*real.fleet.dir.rglob(".partial-*")]
    with Store(real.fleet.dir) as ours, Store(tmp_path / "simulated") as theirs:
        assert ours.blobs(1)["calibration/given"] == theirs.blobs(1)["calibration/given"]


def test_a_kill_after_a_write_or_while_exporting_or_deploying_loses_nothing(real, tmp_path):
    settings, trace, database = ["training.rounds=8"], tmp_path / "trace", real.fleet.dir / "fleet.db"
    canary, _ = joined(real)
    # When the log is written and has yet to be synced; and when it is half copied into the database.
    for syncs in 5, 6:
        assert killed_at(real.coordinator(*settings, held=True), trace, SYNC, syncs, "-P", f"{database}-wal")
    assert killed_at(real.coordinator(*settings, held=True), trace, "pwrite64", 3, "-P", database)
    assert real.coordinator(*settings).wait() == 0
    assert real.fleet.status().model_sha256 == real.undisturbed(*settings)

    (model := tmp_path / "model.onnx").write_bytes(b"the model before")
    assert killed_at(real.fork("export", "--dir=fleet", "-o", model, held=True), trace, SYNC, 1)
    assert model.read_bytes() == b"the model before"
    [exported] = tmp_path.glob(".partial-*")

    deploy = "deploy", "--dir=fleet", "--detach", "--canary=d0", "--canary=d1"
    calls = killed_at(real.fork(*deploy, held=True), trace, "pwrite64", 7, "-P", f"{database}-wal", "-xx", "-s8")
    assert uncommitted_pages(calls) > 1
    assert real.fleet.status().rollout is None
    real.finish(*deploy)
    serve = "coordinator", "--dir=fleet", "--broker", real.broker.url
    coordinator = real.fork(*serve)
    eventually(lambda: "examining release 1" in canary.output())
    coordinator.kill()
    coordinator.wait()
    real.fork(*serve)
    eventually(lambda: real.fleet.status().rollout.switched == len(TRAINERS))
    assert all((tmp_path / name / "model.onnx").read_bytes() == exported.read_bytes() for name in TRAINERS)


def test_an_agent_and_its_worker_killed_within_each_step_of_a_commit_lose_nothing(real, tmp_path):
    settings, trace = ["training.rounds=20"], tmp_path / "trace"
    other = real.agent("d1")
    [worker] = eventually(psutil.Process(other.pid).children)
    with traced(worker, tmp_path / "worker", RENAME, "-e", f"inject={RENAME}:signal=KILL:when=6", held=False):
        coordinator = real.coordinator(*settings)
        # As it joins; as its progress is written, named and synced; as it tidies its shelf; and as it sends.
        for calls, number in (RENAME, 3), (SYNC, 7), (RENAME, 3), (SYNC, 4), (UNLINK, 4), ("sendto", 9):
            agent = real.fork(*real.agent_command("d0"), held=True)
            assert killed_at(agent, trace, calls, number, *["-f"] * (calls == "sendto"))
            assert real.fleet.status().state != "done"
        real.agent("d0")
        assert coordinator.wait() == 0, coordinator.output()
    assert are_gone([worker])
    assert real.fleet.status().model_sha256 == real.undisturbed(*settings)
    assert not [*(tmp_path / "d0").rglob(".partial-*")]


def test_no_process_outlives_a_killed_agent_or_coordinator(real):
    agent = real.fork(*real.agent_command("d0"))
    coordinator = real.fork("coordinator", "--dir=other", "--listen=127.0.0.1:0")
    [worker], [broker] = (eventually(psutil.Process(each.pid).children) for each in (agent, coordinator))
    eventually(lambda: Path(f"/proc/{worker.pid}/oom_score_adj").read_text() == "1000\n")
    worker.suspend()  # as when the board is hot
    agent.kill()
    coordinator.kill()
    eventually(lambda: are_gone([worker, broker]))


def test_a_compiler_ends_when_nobody_is_left_to_read_its_answer():
    command = [sys.executable, "-m", "fedge_coordinator.programs.workshop"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as compiler:
        compiler.stdout.close()
        assert compiler.wait(60) == 0
