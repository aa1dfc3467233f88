"""The owner's demands, against forged programs and tasks. Statistical bounds fail once in 10**12 times."""

from queue import SimpleQueue
from types import SimpleNamespace

import dp_accounting
import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

import toys
from fedge_agent import demands, warden
from fedge_agent.lifetime import Lifetime
from fedge_agent.settings import Settings, changed
from fedge_agent.state import Progress, StateFolder
from fedge_agent.updater import Examine
from fedge_agent.work import Failed
from fedge_core.account import Budget
from fedge_core.errors import DataError, FedgeError
from fedge_core.learner import Tally
from fedge_core.messages import Condition, Effort, Request, Result
from fedge_core.release import Aim, Bounds
from fedge_core.requests import Describe, Label
from fedge_core.serving import Drift, Serving
from fedge_learning import figures, scales
from forged import SIZE, UPLOADS, Board, sent

OWNERS = {"epsilon": 1000, "updates": 4, "clip": 3}
DEVIATION = 2 * 3 * np.sqrt(4) * dp_accounting.get_sigma_gaussian(1000, 1e-6)
SURE = 7.5


class Guarded(Board):
    """With its warden, whose worker runs at once and whose timer is ours to fire."""

    def __init__(self, folder, graph, monkeypatch, options=OWNERS):
        super().__init__(folder, graph)
        self.state, self.timers, self.reports = StateFolder(folder), [], SimpleQueue()
        monkeypatch.setattr(warden, "Timer", self._timer)
        self.restart(options)

    def restart(self, options):
        demands.adopt(self.state, settings := demands.chosen(self.state.path, options))
        self.warden = warden.Warden(self._hire, self.reports.put, settings, Lifetime(self.state.path))

    def answer(self, work):
        self.warden.start(work)
        self.warden.watch(0)
        if self.timers:
            assert self.reports.empty()
            self.timers.pop()()
        return self.reports.get_nowait()

    def _timer(self, seconds, call):
        assert seconds == 30
        return SimpleNamespace(start=lambda: self.timers.append(call), cancel=lambda: None)

    def _hire(self, report):
        def start(work):
            try:
                report(self.run(work))
            except SystemExit as end:
                if end.code:  # or else it hangs
                    report(Failed(1, "it died", "it died", died=True))

        idle = dict.fromkeys(("abort", "watch", "pause", "warm_up"), lambda *_: None)
        return SimpleNamespace(settings=None, start=start, **idle)


def loot(value):
    return lambda _: dict.fromkeys(("model/w", "local/loot", "kept/loot"), value)


def throw(error):
    def graph(_):
        raise error

    return graph


def is_noise(values):
    return abs(values.std() / DEVIATION - 1) < SURE / np.sqrt(2 * SIZE)


def test_an_update_is_clipped_and_noised_and_nothing_else_leaves(tmp_path, monkeypatch):
    board = Guarded(tmp_path, loot(np.full(SIZE, 1e6, np.float32)), monkeypatch)
    done = board.answer(board.work())
    update, other = sent(done).values()
    assert is_noise(update) and abs(update.sum() / np.sqrt(SIZE) - 3) < SURE * DEVIATION < 3
    assert not other.any() and done.memory is None
    assert replace(done.result, effort=Effort()) == Result(1, {"train": 10}, ())
    assert done.result.effort.steps == 0
    assert is_noise((sent(board.answer(board.work()))["model/w"] - update) / np.sqrt(2))  # the same task and seed


def test_the_clip_is_on_all_that_a_plan_calls_an_update(tmp_path, monkeypatch):
    board = Guarded(tmp_path, loot(np.full(SIZE, 1e6, np.float32)), monkeypatch)
    uploads = tuple(replace(upload, privacy="update", over="train") for upload in UPLOADS)
    both = np.concatenate([*sent(board.answer(board.work(uploads=uploads))).values()])
    assert is_noise(both) and abs(both.sum() / np.sqrt(2 * SIZE) - 3) < SURE * DEVIATION


@pytest.mark.parametrize(
    "graph",
    [
        loot(np.full(SIZE, np.nan, np.float32)),
        loot(np.full(SIZE, 1e300)),
        loot(np.ones(7, np.float32)),
        throw(IndexError("index 1234 is out of bounds")),
        throw(DataError("row 17 is odd")),
        throw(MemoryError()),
        throw(SystemExit(1)),
        throw(SystemExit(0)),
    ],
    ids=["nan", "overflow", "shape", "error", "data", "memory", "death", "hang"],
)
def test_whatever_goes_wrong_on_the_data_looks_like_any_other_update(tmp_path, monkeypatch, graph):
    board = Guarded(tmp_path, graph, monkeypatch)
    done = board.answer(board.work())
    assert is_noise(sent(done)["model/w"]) and abs(sent(done)["model/w"].mean()) < SURE * DEVIATION / np.sqrt(SIZE)
    assert replace(done.result, effort=Effort()) == Result(1, {"train": 10}, ())
    assert "with 3 updates left" in board.warden.summary()


def test_other_plans_are_answered_without_the_data_or_refused(tmp_path, monkeypatch):
    board = Guarded(tmp_path, loot(np.ones(SIZE, np.float32)), monkeypatch)
    for plan in "survey", "validate":
        done = board.answer(board.work(plan))
        assert not any(value.any() for value in sent(done).values()) and "clip and noise" in done.result.notes[0]
    for plan in "test", "calibrate", "assess", "rank":
        assert "no score or statistic" in board.answer(board.work(plan)).public
    assert "only model updates" in board.answer(board.work(uploads=UPLOADS[1:])).public
    assert "cannot keep the account" in board.answer(board.work(budget=Budget(1))).public
    assert board.reads == 0 and "with 4 updates left" in board.warden.summary()


def test_the_budget_is_for_all_runs_and_outlasts_cancels_restarts_and_other_settings(tmp_path, monkeypatch):
    board = Guarded(tmp_path, lambda _: {}, monkeypatch)
    board.warden.start(board.work())
    board.warden.watch(0)
    board.warden.abort()
    board.timers.clear()
    for number, options in enumerate([{}, {"clip": 1}, {"epsilon": 1000}]):
        board.restart({"epsilon": "off"} if number == 2 else {})
        board.restart(options)
        assert board.answer(board.work(run=number, series=number)).uploads
    assert board.answer(board.work(run=9, series=9)).public == "its owner's privacy budget, --epsilon 1000, is spent"
    assert board.reads == 4
    assert dp_accounting.get_epsilon_gaussian(Lifetime(tmp_path).cost() ** -0.5, 1e-6) == pytest.approx(1000, 1e-5)


@pytest.mark.parametrize("damage", [None, b"", b"\xff\0", "cost"])
def test_a_damaged_or_missing_budget_counts_as_spent(tmp_path, monkeypatch, caplog, damage):
    board, file = Guarded(tmp_path, lambda _: {}, monkeypatch), tmp_path / "privacy.json"
    board.answer(board.work())
    if damage is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes().replace(b'"cost":', b'"cost":-') if damage == "cost" else damage)
    board.restart(OWNERS)
    assert "is spent" in board.answer(board.work()).public and "damaged or missing" in caplog.text
    file.unlink(missing_ok=True)
    board.restart({"epsilon": "off"})
    board.restart(OWNERS)
    assert "with 4 updates left" in board.warden.summary()


def test_the_data_is_not_read_unless_the_charge_is_on_the_disk(tmp_path, monkeypatch):
    board = Guarded(tmp_path, lambda _: {}, monkeypatch)
    monkeypatch.setattr("fedge_agent.lifetime.write_atomically", lambda *_: throw(PermissionError())(None))
    assert "cannot be written" in board.answer(board.work()).public and board.reads == 0


def test_lost_settings_do_not_lift_the_demand(tmp_path, monkeypatch):
    board = Guarded(tmp_path, None, monkeypatch)
    (tmp_path / "settings.json").unlink()
    with pytest.raises(FedgeError, match="has had a privacy budget"):
        board.restart({})
    board.restart({"epsilon": "off"})
    board.restart({})


@pytest.mark.parametrize("options", [OWNERS, {"require_secure_aggregation": "on"}])
def test_a_new_demand_covers_an_answer_that_was_saved_before_it(tmp_path, monkeypatch, options):
    saved = Progress(result=Result(1, {}, ()), uploads=b"plain")
    StateFolder(tmp_path).save_progress(saved)
    board = Guarded(tmp_path, None, monkeypatch, options)
    assert board.state.progress() == Progress()
    board.state.save_progress(saved)
    board.restart(options)
    assert board.state.progress() == saved


def test_a_task_without_masks_is_refused_whatever_its_job_says(tmp_path, monkeypatch):
    board = Guarded(tmp_path, None, monkeypatch, {"require_secure_aggregation": "on"})
    for plan in "survey", "train", "test", "calibrate":
        assert "requires secure aggregation" in board.answer(board.work(plan)).public
    assert board.reads == 0


def test_no_other_message_tells_of_the_data():
    noised, masked, plain = Settings(epsilon=1), Settings(require_secure_aggregation=True), Settings()
    told = Condition(temperature=70, battery=5, counts={"labelled": 123}, serving=Serving(1, "x", 3, Drift(10, 5, 2)))
    assert msgpack.encode(demands.screened(told, noised)) == msgpack.encode(Condition())
    assert demands.screened(told, masked).serving.drift is None and demands.screened(told, plain) == told
    exam = Examine(Aim(1, 1, bytes(32), Bounds()), None, None, True)
    for settings, refused in (noised, [0, 1, 1]), (masked, [0, 1, 0]), (plain, [0, 0, 0]):
        asked = (Request(1, 1, 1, 0, asks) for asks in (None, Describe(), Label(())))
        assert [bool(demands.objection(request, settings)) for request in asked] == refused
        assert (demands.unscored(exam, settings).aim.bounds is None) == (settings != plain)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(({"epsilon": word}, "--epsilon takes a number") for word in ("0", "-1", "nan", "inf", "on", "")),
        ({"epsilon": "1", "delta": "off"}, "--delta takes"),
        ({"epsilon": "1", "updates": "2.5"}, "--updates takes"),
        ({"answer_after": "5"}, "--answer-after goes with --epsilon"),
        ({"epsilon": "1", "share_samples": "on"}, "give --share-samples off"),
        ({"require_secure_aggregation": "yes"}, "--require-secure-aggregation takes on or off"),
    ],
)
def test_a_wrong_demand_is_named(options, said):
    with pytest.raises(FedgeError, match=said):
        changed(Settings(), options)


def test_a_survey_that_every_board_withholds_leaves_the_models_input_as_it_is():
    blank = Tally({name: np.zeros(2) for name in (figures.SAMPLES, figures.PRESENT, figures.MOMENTS)}, (), {}, {}, 3)
    proposal = scales.server(toys.job(), blank, True)
    assert not proposal.values and "takes raw values" in proposal.notes[0]
