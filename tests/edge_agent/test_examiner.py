"""An examination in its real process."""

import errno
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from msgspec import msgpack
from onnx import TensorProto, helper

from fedge_agent.examiner import Examiner
from fedge_agent.releases import SCRATCH, Held
from fedge_agent.updater import Examine, Keep
from fedge_agent.work import WorkerSettings
from fedge_core.release import Aim, Bounds, signed
from rollouts import release_of, threshold, write_table

KEY = bytes(32)


@pytest.fixture
def examined(tmp_path):
    data, reports = write_table(tmp_path / "data"), SimpleQueue()
    settings = WorkerSettings("fedge_agent.worker", "", str(data), str(tmp_path), 1, 400 << 20)
    examiner = Examiner(KEY, settings, SimpleNamespace(live=False), reports.put)

    def report(model):
        manifest, parts = release_of(model)
        held = Held(signed(msgpack.encode(manifest), KEY))
        for step in *map(Keep, parts), Examine(Aim(1, 1, KEY, Bounds()), held, None, True):
            examiner.take(step)
        return reports.get(timeout=120).report

    return report


def test_a_release_is_scored_and_leaves_no_parsed_data_behind(examined, tmp_path):
    report = examined(threshold(0))
    assert (report.verdict, report.evidence[0].samples, report.evidence[0].gap.new) == ("sound", 80, 0)
    assert not (tmp_path / SCRATCH).exists()


def test_a_release_that_outgrows_the_memory_cap_fails(examined, monkeypatch):
    nodes = [
        helper.make_node("Constant", [], ["size"], value_ints=[1, 1 << 28]),
        helper.make_node("Expand", ["x", "size"], ["wide"]),
        helper.make_node("ReduceSum", ["wide"], ["answer"]),
    ]
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1])] for name in ("x", "answer"))
    graph = helper.make_graph(nodes, "greedy", *ends)
    reference = release_of(threshold(0))[0].reference
    monkeypatch.setattr("fedge_coordinator.releases.releasing.reference_of", lambda *_: reference)
    report = examined(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()
    )
    assert (report.verdict, report.reason) == ("failed", "it ran out of memory")


def test_a_full_disk_fails_the_release_and_not_the_agent(examined, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("fedge_agent.shelf.write_atomically", full)
    assert examined(threshold(0)).reason == "it cannot be written to the board's disk: No space left on device"
