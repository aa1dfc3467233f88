import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import spoiling
import toys
from fedge import Fleet
from fedge_coordinator import divergence
from fedge_coordinator.lineage import Diverged
from fedge_coordinator.records import Device, Member, Norms, Phase, RunState, Score
from fedge_coordinator.scheduling import schedule


def model_of(folder, round):
    return next(entry.model.hex() for entry in Fleet(folder).history() if (entry.kind, entry.round) == ("train", round))


@pytest.mark.parametrize(
    ("factor", "settings", "how"),
    [
        ("1e38", {}, "finite"),
        ("1e4", {}, "blew up|loss rose"),
        ("1e4", {"wire": {"compression": "none"}}, "blew up|loss rose"),  # patches are dropped in every round
        ("1e4", {"wire": {"compression": "8bit"}}, "blew up|loss rose"),  # and here after a few
        ("1e4", {"training": {"rounds": 9}}, "blew up|loss rose"),
        ("1e4", {"training": {"schedule": "paced", "devices_per_round": 1}}, "blew up|loss rose"),
        ("1e4", {"evaluation": {"validation": 0}}, "blew up|weights grew"),
    ],
)
def test_a_run_stops_at_its_last_good_model(tmp_path, waves, factor, settings, how):
    (tmp_path / "cliff.py").write_text(toys.CLIFF.replace("1e4", factor))
    training = {"rounds": 30, "method": f"default+{tmp_path}/cliff.py:METHOD"} | settings.get("training", {})
    status = toys.run(tmp_path / "fleet", waves, toys.job(**settings | {"training": training}))
    assert (status.state, status.round, status.model_sha256) == ("failed", 8, model_of(tmp_path / "fleet", 8))
    assert re.search(f"diverged in round .*({how}).*the model of round 8", status.detail)
    assert toys.model(tmp_path / "fleet")  # which checks its hash


def test_a_model_that_dies_without_blowing_up_is_not_the_result(tmp_path, waves):
    dead = "{name: -tally.model[name] if tally.round >= 9 else change for name, change in"
    (tmp_path / "cliff.py").write_text(toys.CLIFF.replace("{name: factor * change for name, change in", dead))
    training = {"rounds": 12, "method": f"default+{tmp_path}/cliff.py:METHOD"}
    status = toys.run(tmp_path / "fleet", waves, toys.job(training=training, wire={"compression": "none"}))
    assert (status.state, status.round, status.validation["accuracy"] > 0.9) == ("failed", 8, True)
    assert "validation score fell from" in status.detail


@pytest.mark.parametrize("selection", ["turns", "uniform"])
@pytest.mark.parametrize("way", ["model/*nan", "loss*1e9"])
def test_a_bad_device_cannot_stop_a_run_even_when_it_is_alone_in_its_round(tmp_path, waves, selection, way):
    job = toys.job(training={"rounds": 12, "devices_per_round": 1, "selection": selection})
    with spoiling.patched(lambda name, task: way if name == "d1" and task.plan != "survey" else "none"):
        assert toys.run(tmp_path, waves, job).state == "done"


def test_a_held_out_domain_has_no_say(tmp_path, waves):
    job = toys.job(evaluation={"holdout": ["d0", "d1", "unseen"]})
    with spoiling.patched(lambda _, task: "loss*1e9" if task.plan == "test" else "none"):
        status = toys.run(tmp_path, waves, job)
    assert (status.state, status.holdout["loss"] > 1e6) == ("done", True)


def test_a_run_that_bad_devices_stopped_resumes_from_its_last_good_model(tmp_path, waves):
    job = toys.job(training={"rounds": 12})
    with spoiling.patched(lambda _, task: "model/*nan" if task.round == 7 else "none"):
        stopped = toys.run(tmp_path, waves, job)
    resumed = toys.run(tmp_path, waves, job)
    assert (stopped.state, stopped.round) == ("failed", 5)  # the model of round 6 was never scored
    assert (resumed.state, resumed.run, resumed.round, resumed.holdout["accuracy"] > 0.9) == ("done", 1, 12, True)


class Readings:
    """A run of 100 rounds on 20 devices, whose phases close with the given accuracies and norm of the weights."""

    def __init__(self):
        members, job = {f"d{number}": Member("") for number in range(20)}, toys.job(training={"rounds": 100})
        self.state = RunState(job=job, parameters=1, normalizes=False, series=0, model=b"", chain=[], members=members)

    def close(self, kind, round, accuracies, norm=1.0, loss=1):
        state, upload = self.state, SimpleNamespace(tensor="model/w", privacy="update")
        state.phase, state.round = Phase(kind, round), round - (kind == "train")
        metrics = {name: {} if each is None else {"accuracy": each, "loss": loss} for name, each in accuracies.items()}
        answers = {name: SimpleNamespace(metrics=each) for name, each in metrics.items()}
        sums = SimpleNamespace(plan=SimpleNamespace(uploads=[upload]), model={"model/w": np.array([norm])})
        score = Score(round, {"accuracy": np.mean([each or 0 for each in accuracies.values()]), "majority": 0.3}, 1)
        ledger = SimpleNamespace(diverged={}, answers=answers, aggregate=lambda _: sums, score=lambda *_: score)
        divergence.review(state, ledger, {})

    def all(self, accuracy):
        return dict.fromkeys(self.state.members, accuracy)


def test_easy_devices_in_two_small_rounds_do_not_make_a_modest_end_a_collapse():
    run = Readings()
    run.close("score", 0, run.all(0.3))
    run.close("train", 1, {"d0": 1.0})
    run.close("train", 2, {"d1": 1.0})
    run.close("score", 100, run.all(0.5) | {"d0": 1.0, "d1": 1.0})
    assert run.state.vigil.good.round == 100


def test_one_hard_device_that_is_alone_at_the_end_is_no_collapse_and_all_of_them_are():
    run = Readings()
    for round in 1, 2:
        run.close("train", round, run.all(0.9))
    run.close("score", 100, {"d0": 0.2})
    with pytest.raises(Diverged, match=r"fell from 0\.90 to 0\.20"):
        run.close("score", 100, run.all(0.2))


def test_devices_of_one_class_each_that_tip_the_median_are_no_collapse():
    run = Readings()
    for round in 1, 2:
        run.close("train", round, run.all(0.0) | {f"d{number}": 1.0 for number in range(11)})
    run.close("score", 100, run.all(0.0) | {f"d{number}": 1.0 for number in range(9)})
    assert run.state.vigil.best == pytest.approx(0.55)


def test_a_model_that_nobody_scored_is_not_the_last_good_one():
    run = Readings()
    run.close("train", 5, run.all(0.9))
    run.close("train", 6, run.all(None))
    assert run.state.vigil.good.round == 4


def test_weights_that_grow_steadily_from_zero_have_not_diverged():
    run = Readings()
    for round in range(1, 101):
        run.close("train", round, run.all(None), norm=0.001 * round**1.5)
    run.close("score", 100, run.all(None), norm=1)
    assert run.state.vigil.good.round == 100


def test_a_run_forgets_the_norms_that_it_diverged_with_and_says_why_it_waits():
    state = Readings().state
    state.norms, state.vigil.blown = Norms(peaks={"weights": 1e9}), {"d3"}
    assert schedule.why_nobody(state).endswith("whether training has diverged; the numbers blew up on d3")
    divergence.go_back(state, Diverged())
    assert state.norms == Norms()


def test_a_run_whose_only_device_blows_up_waits_once_for_one_that_has_yet_to_show_up():
    state, devices = Readings().state, {name: Device(name, name, b"", b"key") for name in ("d0", "d1")}
    state.members, state.phase = {"d0": Member("d0")}, Phase("train", 1)
    ledger = SimpleNamespace(diverged={"d0": "it blew up"}, answers={})
    divergence.review(state, ledger, devices)
    said, patience = schedule.obstacle(state, devices, ["d0"], [])
    assert (said.endswith("waiting until the deadline for d1"), patience) == (True, 600)
    with pytest.raises(Diverged):
        divergence.review(state, ledger, devices)


@pytest.mark.parametrize(("accuracy", "dead"), [(0.3, True), (0.9, False)])
def test_a_loss_that_leaps_and_comes_down_again_is_divergence_if_the_model_has_died(accuracy, dead):
    run = Readings()
    run.close("score", 0, run.all(0.3))
    run.close("train", 2, run.all(0.3), loss=5000)
    run.close("train", 3, run.all(accuracy))
    assert run.state.vigil.good.round == (0 if dead else 2)
    with pytest.raises(Diverged, match=r"rose to 5e\+03, and the model is now no better") if dead else nullcontext():
        run.close("score", 100, run.all(accuracy))
