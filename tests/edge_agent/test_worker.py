"""The real worker process, under the supervisor that an agent uses."""

from hashlib import sha256
from queue import SimpleQueue

import psutil
import pytest
from msgspec.structs import replace

import toys
from fedge import Reader
from fedge_agent.supervisor import Supervisor
from fedge_agent.work import Done, Work, WorkerSettings
from fedge_coordinator.programs.preparation import prepare
from fedge_core.messages import Task

ARRAYS = {"kind": "arrays", "shape": [1, 64], "channels": [], "window": None, "stride": None}


READER = """
import numpy as np

def read(path):
    count = int(path.read_text())
    yield np.zeros((count, 1, 64)), np.arange(count) % 3
"""


def write_samples(folder, count):
    """For a reader that holds them all at once."""
    (folder / "count.txt").write_text(str(count))


def training(folder, serial, epochs=1):
    state, blobs = prepare(toys.job(data=ARRAYS, training={"epochs": epochs}), None, folder)
    hyper, program = {"lr": 0.1, "clip": 5.0}, blobs["program"]
    task = Task(serial, None, 1, 1, 1, "train", 0, hyper, 0, sha256(program).digest(), None, state.model)
    return Work("pump", task, program, [blobs["patch/0"]], None)


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "shelf").mkdir()
    (tmp_path / "reader.py").write_text(READER)
    write_samples(tmp_path, 60)
    data = Reader(tmp_path / "count.txt", f"{tmp_path / 'reader.py'}:read")
    outcomes = SimpleQueue()
    settings = WorkerSettings("fedge_agent.worker", str(tmp_path / "shelf"), str(data), str(tmp_path), 1, 256 << 20)
    supervisor = Supervisor(settings, outcomes.put)
    yield supervisor, outcomes
    supervisor.abort()


def test_work_that_outgrows_the_memory_cap_fails_and_the_next_succeeds(worker, tmp_path):
    (supervisor, outcomes), work = worker, training(tmp_path, 1)
    write_samples(tmp_path, 600_000)  # 307 MB
    supervisor.start(work)
    assert outcomes.get(timeout=120).trouble == "memory"
    write_samples(tmp_path, 60)
    supervisor.start(replace(work, task=replace(work.task, serial=2)))
    assert isinstance(outcomes.get(timeout=120), Done)


def test_endless_work_is_killed_and_reports_nothing(worker, tmp_path):
    supervisor, outcomes = worker
    before = set(psutil.Process().children())
    supervisor.start(training(tmp_path, 1, epochs=10**9))
    [process] = set(psutil.Process().children()) - before
    supervisor.abort()
    assert not process.is_running()
    supervisor.start(training(tmp_path, 2))
    outcome = outcomes.get(timeout=120)
    assert (type(outcome), outcome.serial) == (Done, 2)
