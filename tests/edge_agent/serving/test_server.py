"""A server with real model processes. The test stands in for the recorder, and reads standard output."""

import json
import signal
from queue import SimpleQueue
from time import sleep
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from fedge_agent.prediction import Prediction
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.store import Store
from fedge_agent.serving import drift, hosted
from fedge_agent.serving.server import Served, Server
from fedge_agent.settings import Settings
from fedge_core.serving import Drift
from handmade import RAMP, ramp, write_model
from processes import eventually

CLASSES = replace(RAMP, task="classification", classes=("first", "second"))


class Board:
    def __init__(self, folder, written, **settings):
        self.server = Server("pump", "serial://port", folder, Settings(**settings), 1 << 30)
        self.sent, self._folder, self._written = 0, folder, written

    def release(self, number, spec=RAMP, **options):
        return Served(number, str(write_model(self._folder / f"{number}.onnx", spec, **options)))

    def send(self, count=4, **options):
        self.server.tap.take(ramp(self.sent + 1, count, **options))
        self.sent += count

    def answers(self):
        return list(map(json.loads, self._written))

    def send_until(self, condition):
        return eventually(lambda: self.send() or condition(), 60)

    def is_answered_by(self, release):
        return any(answer["release"] == release for answer in self.answers())

    def assert_each_window_is_answered_once(self):
        expected = list(range(1, self.sent - 6, 4))
        eventually(lambda: self.answers()[-1]["row"] == expected[-1], 60)
        assert [answer["row"] for answer in self.answers()] == expected
        assert self.server.standing().missed == 0


def hosts():
    return [child for child in psutil.Process().children() if "fedge_agent.serving.host" in child.cmdline()]


@pytest.fixture
def board(tmp_path, request, monkeypatch):
    written = []
    output = SimpleNamespace(write=lambda _, data: written.append(data) or len(data))
    monkeypatch.setattr("fedge_agent.serving.outlets.os", output)
    monkeypatch.setattr("fedge_agent.serving.lane.LATE_WINDOW", 1000)
    made = Board(tmp_path, written, **getattr(request, "param", {}))
    yield made
    made.server.close()
    eventually(lambda: not hosts(), 30)


def test_a_switch_loses_and_doubles_no_window(board):
    board.server.switch(board.release(1))
    board.send_until(lambda: board.is_answered_by(1))
    board.server.switch(board.release(2, add=0.5))
    board.send_until(lambda: board.is_answered_by(2))
    board.assert_each_window_is_answered_once()
    answers = board.answers()
    assert [answer["release"] for answer in answers] == sorted(answer["release"] for answer in answers)
    assert all(answer["value"] == answer["row"] + (answer["release"] - 1) / 2 for answer in answers)
    assert (answers[0]["device"], board.server.standing().release, len(hosts())) == ("pump", 2, 1)


@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_model_that_fails_is_started_again_and_asked_again(board, fault, monkeypatch, caplog):
    board.server.switch(board.release(1))
    board.send_until(board.answers)
    board.assert_each_window_is_answered_once()
    [first] = hosts()
    monkeypatch.setattr(hosted, "PATIENCE", 1.0)
    monkeypatch.setattr(hosted, "SLOWER", 0)
    first.send_signal(fault)
    board.send_until(lambda: not first.is_running())
    monkeypatch.setattr(hosted, "PATIENCE", 60.0)
    board.assert_each_window_is_answered_once()
    assert ("hung" if fault == signal.SIGSTOP else "died with status -11") in caplog.text
    assert board.server.standing().trouble == ""


def test_a_release_that_cannot_be_loaded_leaves_the_last_one_answering(board, tmp_path):
    board.server.switch(board.release(1))
    board.send_until(board.answers)
    (tmp_path / "damaged").write_bytes((tmp_path / "1.onnx").read_bytes()[:100])
    board.server.switch(Served(2, str(tmp_path / "damaged")))
    trouble = board.send_until(lambda: board.server.standing().trouble)
    assert trouble.startswith("release 2 fails: it is not an ONNX model")
    board.assert_each_window_is_answered_once()
    assert board.server.standing().release == 1


def test_a_sensor_that_does_not_suit_is_reported_without_its_names_until_it_does(board):
    board.server.switch(board.release(1))
    board.send(8, channels=("x", "secret"))
    trouble = eventually(lambda: board.server.standing().trouble)
    assert ('no channel "y"' in trouble, "secret" in trouble, board.server.standing().release) == (True, False, None)
    board.send_until(board.answers)
    assert (board.server.standing().trouble, board.server.standing().release) == ("", 1)


def test_channels_whose_header_was_missed_take_the_names_in_the_store(board, tmp_path):
    with Store(tmp_path) as store:
        store.append([ramp(1, 8, channels=("y", "x"))], 10**8, Clock.read())
    board.server.switch(board.release(1))
    board.send(8, channels=())
    assert eventually(board.answers)[0]["value"] == -1


@pytest.mark.parametrize("board", [{}, {"predictions": None}], indirect=True, ids=["serving", "off"])
def test_a_shadow_is_compared_window_by_window_and_gives_no_predictions(board, request):
    reports = SimpleQueue()
    board.server.switch(board.release(1))
    board.send(6)
    board.server.shadow(board.release(2, add=0.25, known=0.5), 10, 100, reports.put)
    board.send_until(lambda: not reports.empty())
    shadow = reports.get()
    assert (shadow.compared >= 10, shadow.gap, shadow.failure) == (True, 0.25, "")
    assert shadow.latency_ms > 0
    assert {answer["release"] for answer in board.answers()} <= (set() if "off" in request.node.name else {1})


@pytest.mark.parametrize("board", [{"unknown": "answer"}], indirect=True)
def test_a_shadow_compares_the_values_that_are_withheld_as_unknown(board):
    reports = SimpleQueue()
    board.server.switch(board.release(1, known=0.5))
    board.server.shadow(board.release(2, add=500, known=0.5), 10, 100, reports.put)
    board.send_until(lambda: not reports.empty() and board.answers())
    assert reports.get().gap == 500
    assert not any("value" in answer for answer in board.answers())


def test_a_shadow_has_no_evidence_where_the_served_release_gives_no_numbers(board):
    reports = SimpleQueue()
    board.server.switch(board.release(1, add=float("nan")))
    board.send_until(board.answers)
    board.server.shadow(board.release(2, add=500), 10, 100, reports.put)
    board.send_until(lambda: not reports.empty())
    assert reports.get().compared == 0


def test_a_shadow_waits_for_a_served_release_that_is_behind(board, monkeypatch):
    reports, ready = SimpleQueue(), hosted.Hosted.ready
    with monkeypatch.context() as patch:
        patch.setattr(
            hosted.Hosted, "ready", lambda self, wait=0: sleep(wait) or (self.served.release == 2 and ready(self))
        )
        board.server.switch(board.release(1))
        board.server.shadow(board.release(2), 10, 100, reports.put)
        board.send_until(lambda: not reports.empty() or len(board.server._shadowing._after.rows) > 12)
    board.send_until(lambda: not reports.empty())
    assert reports.get().compared >= 10


def test_a_shadow_counts_other_labels_and_reports_answers_that_are_not_numbers(board):
    reports = SimpleQueue()
    board.server.switch(board.release(1, CLASSES))
    board.send_until(board.answers)
    board.server.shadow(board.release(2, replace(CLASSES, classes=("second", "first"))), 10, 100, reports.put)
    board.send_until(lambda: not reports.empty())
    assert (shadow := reports.get()).gap == 1 and shadow.compared >= 10
    board.server.shadow(board.release(3, CLASSES, add=float("nan"), known=0.5), 10, 100, reports.put)
    board.send_until(lambda: not reports.empty())
    assert reports.get().failure == "its answers are not numbers"
    board.assert_each_window_is_answered_once()


def test_a_shadow_on_a_silent_sensor_ends_with_no_evidence(board):
    reports = SimpleQueue()
    board.server.shadow(board.release(1), 10, 0.05, reports.put)
    assert reports.get(timeout=30).compared == 0


def test_drift_changes_only_with_each_whole_spell_and_starts_again_with_a_release():
    def inputs(count, novelty, release=1):
        return [Prediction("", 1, unknown=novelty > 1, novelty=novelty, release=release)] * count

    spells = drift.Spells()
    spells.add(inputs(99, 0.25), 0)
    spells.add([], 1000)
    assert spells.of(1) is None
    spells.add(inputs(99, 4), 1000)
    assert spells.of(1) == Drift(198, 50, 1.0)
    spells.add(inputs(500, 1e9), 1029)
    assert spells.of(1) == Drift(198, 50, 1.0)
    spells.add([], 1030)
    assert (spells.of(1), spells.of(2)) == (Drift(500, 100, 100.0), None)
