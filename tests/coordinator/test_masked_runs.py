"""Whole runs under secure aggregation, on the virtual clock."""

from collections import defaultdict

import numpy as np
import pytest
from msgspec import msgpack

import pretrained
import toys
from fedge import Fleet
from fedge_agent import clipping, masking
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.masking.circle import Circle
from fedge_coordinator.programs.preparation import prepare
from fedge_coordinator.programs.variants import LADDER, Lacking, Rung, Stock, Wish
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit
from fedge_core.channel import Channel
from fedge_core.errors import FedgeError, JobError
from fedge_core.masking.ring import Vector
from fedge_core.messages import Effort, Result
from fedge_core.plan import Form, Need
from fedge_sim.fleet import VirtualFleet
from fedge_sim.simulation import boards_in
from sites import Sites

TRAINERS, UNSEEN = [f"d{number}" for number in range(6)], ["u0", "u1", "u2"]
STEPS = "keys", "input", "shares"
SMALL = {"name": "mlp", "args": {"hidden": [8]}}


def job(**sections):
    training = {"rounds": 3, "deadline": 20} | sections.pop("training", {})
    privacy = {"secure_aggregation": True} | sections.pop("privacy", {})
    return toys.job(
        **{"evaluation": {"holdout": UNSEEN}, "model": SMALL, **sections}, training=training, privacy=privacy
    )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    (folder / "graphs").mkdir()
    for seed, name in enumerate(TRAINERS + UNSEEN):
        toys.write_waves(folder / "data" / name, seed, 300 + 40 * seed)
    return folder


class Killed(Exception):
    pass


class Trial:
    """Checks each sum that is opened against the plain inputs, and each result for what it should not hold."""

    def __init__(self, folder, shared, patch):
        self.fleet, self.data, self.opened = Fleet(folder), shared / "data", []
        (folder / "graphs").symlink_to(shared / "graphs")
        inputs, deal, open_, frame = defaultdict(dict), masking.deal, Circle.open, Channel.frame

        def dealing(masks, task, plain, key):
            inputs[task.masking.circle][task.masking.place] = Vector.load(plain).numbers()
            return deal(masks, task, plain, key)

        def opening(circle):
            total, plain = open_(circle), [inputs[circle.record.id][place] for place in circle.record.inputs]
            for found, section in zip(total.numbers(), zip(*plain, strict=True), strict=True):
                assert (found == sum(section)).all()
            self.opened.append(circle.members)
            return total

        def framing(channel, message, attached=()):
            if isinstance(message, Result):
                assert message == Result(message.serial, {}, (), Effort(total=message.effort.total))
            return frame(channel, message, attached)

        patch.setattr(masking, "deal", dealing)
        patch.setattr(Circle, "open", opening)
        patch.setattr(Channel, "frame", framing)

    def run(self, the_job, cut=lambda *_: False):
        """`cut` is given a device, the phase, its step and the time, and says whether the device's frames are lost."""

        def link(name, _):
            run = self.virtual._service.machine.run
            step = run and run._session and run._session.step
            return [] if step and cut(name, run.state.phase, step, self.virtual.now) else [0.01]

        boards, digest = boards_in(self.data, the_job)
        with Store(self.fleet.dir, create=True) as store:
            self.virtual = VirtualFleet(store, boards, OnnxEngine, link=link)
            self.virtual.run(submit(store, the_job, context=digest))
        return self.fleet.status()

    def rounds(self):
        return [entry for entry in self.fleet.history() if entry.kind == "train"]


@pytest.fixture
def trial(tmp_path, shared, monkeypatch):
    return Trial(tmp_path, shared, monkeypatch)


def test_a_masked_run_normalizes_learns_scores_and_calibrates_from_sums_alone(trial, tmp_path):
    the_job = job(model={}, training={"rounds": 8}, export={"calibrate": True})
    status = trial.run(the_job)
    assert (status.state, status.holdout_domains) == ("done", {})
    assert status.holdout["accuracy"] > 0.95
    assert status.holdout_samples == sum(len(toys.samples(trial.data / name, the_job, "all")[1]) for name in UNSEEN)
    assert [entry.kind for entry in trial.fleet.history()] == ["survey", *["train"] * 8, "score"]
    assert trial.rounds()[-1].validation.metrics.keys() == {"accuracy", "loss"}
    assert not any(device.samples or device.notes for device in status.devices)

    values = np.concatenate([toys.samples(trial.data / name, the_job, "train")[0] for name in TRAINERS]).astype(float)
    model = toys.model(tmp_path)
    assert model["input/mean"].ravel() == pytest.approx(values.mean((0, 2)), rel=1e-6)
    assert model["input/std"].ravel() == pytest.approx(values.std((0, 2)), rel=1e-6)
    trial.fleet.export(tmp_path / "int8.onnx", int8=True)


@pytest.mark.parametrize(("method", "when"), [("fedavg", "calibrate"), ("fedavg", "assess"), ("ridge", "train")])
def test_samples_are_not_counted_again_over_one_device_fewer(trial, method, when):
    the_job = job(model={}, training={"rounds": 1, "method": method}, export={"calibrate": method == "fedavg"})
    status = trial.run(the_job, lambda name, phase, step, _: (name, phase.kind, step) == ("d0", when, "input"))
    assert status.state == "done"
    later = trial.opened[{"train": 1, "calibrate": 4, "assess": 5}[when]]
    assert (trial.opened[0], len(later), "d0" in later) == (TRAINERS, 3, False)


@pytest.mark.parametrize("when", STEPS)
def test_a_third_may_drop_out_at_any_step(trial, when):
    status = trial.run(job(), lambda name, phase, step, _: name < "d2" and (phase.round, step) == (2, when))
    gone, second = TRAINERS[:2] * (when != "shares"), trial.rounds()[1]
    assert (status.state, sorted(second.left_out), list(second.counted)) == ("done", gone, TRAINERS[len(gone) :])
    assert trial.opened[2] == list(second.counted)


@pytest.mark.parametrize("when", STEPS[:2])
def test_a_round_with_too_few_is_abandoned_unopened_and_tried_again(trial, when, caplog):
    status = trial.run(
        job(), lambda name, phase, step, now: name < "d3" and (phase.round, step) == (2, when) and now < 25
    )
    assert (status.state, [entry.round for entry in trial.rounds()]) == ("done", [1, 2, 3])
    assert "round 2 is abandoned, with nothing revealed: only 3 of 6 devices stayed" in caplog.text
    assert len(trial.opened) == 1 + 3 + 2


def test_a_round_whose_shares_do_not_come_is_not_asked_for_again(trial):
    assert (
        trial.run(job(), lambda name, phase, step, _: name < "d3" and (phase.round, step) == (2, "shares")).round == 3
    )
    first, second, third = trial.rounds()
    assert (second.counted, second.model) == ((), first.model)
    assert third.model != second.model


def test_a_survey_whose_shares_are_late_waits_for_them(trial):
    details = set()

    def cut(name, phase, step, now):
        details.add(trial.virtual._service.machine.run.state.detail)
        return name < "d3" and step == "shares" and now < 200

    assert trial.run(job(), cut).state == "done"
    assert trial.opened[0] == TRAINERS
    assert any("the shares of d0, d1" in detail for detail in details)


def test_a_coordinator_killed_in_any_step_ends_with_the_same_model(trial, tmp_path_factory, shared):
    struck = set()

    def kill(name, phase, step, _):
        if name == "d3" and (moment := (phase.kind, phase.round, step)) not in struck:
            struck.add(moment)
            raise Killed

    while True:
        try:
            status = trial.run(job(training={"rounds": 2}), kill)
            break
        except Killed:
            pass
    assert (len(struck), len(trial.opened)) == (4 * 3, 1 + 2 + 2)
    trial.fleet = Fleet(tmp_path_factory.mktemp("calm"))
    (trial.fleet.dir / "graphs").symlink_to(shared / "graphs")
    assert status.model_sha256 == trial.run(job(training={"rounds": 2})).model_sha256


@pytest.mark.parametrize(
    ("sections", "why"),
    [
        ({"evaluation": {"holdout": ["u0", "u1"]}}, "held-out devices: 2 have joined, and secure aggregation needs 3"),
        ({"evaluation": {"holdout": []}, "privacy": {"min_crowd": 10}}, "9 are here, and secure aggregation needs 10"),
    ],
)
def test_a_run_without_a_crowd_says_what_it_waits_for(trial, sections, why):
    with pytest.raises(FedgeError, match=why):
        trial.run(job(**sections))
    assert not trial.opened


@pytest.mark.parametrize("method", ["fpl", "scaffold", "ridge", "fedfa"])
def test_methods_whose_uploads_are_sums_work(trial, method):
    status = trial.run(job(model={}, training={"method": method, "rounds": 6}))
    assert status.state == "done"
    assert status.holdout["accuracy"] > 0.6


def test_masks_go_with_differential_privacy(trial):
    status = trial.run(job(privacy={"epsilon": 500}))
    assert (status.state, status.round) == ("done", 3)
    assert 0 < status.epsilon <= 500


@pytest.mark.parametrize(
    ("sections", "why"),
    [
        ({"training": {"method": "ccst"}, "model": {}}, "publishes entries of single devices"),
        ({"training": {"method": "ga"}}, "each domain's own statistics"),
        ({"training": {"method": "equal"}}, "every device counts the same"),
        ({"training": {"devices_per_round": 2}}, "among at least 3"),
        ({"evaluation": {"every": 2}}, "differ by a device"),
        ({"wire": {"update_bytes": 1000}}, "fixed size"),
    ],
)
def test_what_masks_cannot_hide_is_refused_before_anyone_is_asked(trial, sections, why):
    with pytest.raises(JobError, match=why):
        trial.run(job(**sections))


@pytest.mark.parametrize("guess", [0.002, 50.0])
def test_the_bound_finds_updates_of_any_size_within_two_rounds(trial, guess, monkeypatch):
    ratios, clip = [], clipping.clip

    def clipped(changes, names, bound):
        ratios.append(clipping.norm(changes[name] for name in names) / bound)
        return clip(changes, names, bound)

    monkeypatch.setattr(clipping, "clip", clipped)
    monkeypatch.setattr("fedge_coordinator.privacy.bounds.FIRST", guess)
    trial.run(job(training={"method": "fedavg"}))
    first, _, third = np.median(np.reshape(ratios, (3, 6)), 1)
    assert abs(np.log(third)) < np.log(4) < np.log(30) < abs(np.log(first))


def test_a_regression_is_scored_by_its_mean_error(trial):
    data = {"task": "regression", "channels": ["a"], "label": "b", "classes": []}
    status = trial.run(job(data=data, training={"rounds": 6}))
    assert trial.rounds()[-1].validation.metrics["mae"] == pytest.approx(status.validation["mae"], rel=0.3)
    assert status.holdout["mae"] < status.holdout["baseline_mae"]


def test_ridge_on_a_backbone_fits_the_same_head_as_without_masks(tmp_path, tiny):
    for seed, name in enumerate(TRAINERS[:3]):
        pretrained.write_pictures(tmp_path / "data" / name, seed)
    heads = []
    for masks in False, True:
        fleet = pretrained.fleet(tmp_path / str(masks), tiny)
        sections = {"evaluation": {"holdout": []}, "privacy": {"secure_aggregation": masks}}
        fleet.simulate(pretrained.job(tiny / "dino", **sections), tmp_path / "data", processes=1)
        heads += [value for name, value in toys.model(fleet.dir).items() if name.endswith("weight")]
    assert heads[0].any()
    assert heads[1] == pytest.approx(heads[0], rel=1e-4, abs=1e-5)


def test_a_small_board_may_split_its_batches_but_freeze_nothing(shared):
    _, blobs = prepare(job(), None, shared / "graphs")
    rungs = [Rung(form, "", {"onnx": Need(1, 1, 1, 0)}) for form in (Form(frozen=("model/w",)), Form(parts=2))]
    with pytest.raises(Lacking) as wanted:
        Stock(blobs | {LADDER: msgpack.encode(rungs)}).choice(Wish(1 << 20, 0, True, "onnx", 1))
    assert wanted.value.form == Form(parts=2)


def test_a_gateway_is_left_out_with_the_reason(tmp_path, shared):
    tree = {name: name for name in TRAINERS[:4]} | {"site": TRAINERS[4:]}
    with Sites(tmp_path, shared / "data", tree) as fleet:
        (fleet.fleet().dir / "graphs").symlink_to(shared / "graphs")
        status = fleet.run(job(evaluation={"holdout": []}))
    [site] = [device for device in status.devices if device.name == "site"]
    assert (status.state, site.updates) == ("done", 0)
    assert "a gateway would see its devices' updates" in site.problem


def test_a_comparison_is_refused(tmp_path, shared):
    with pytest.raises(JobError, match="cannot go with a comparison"):
        Fleet(tmp_path).compare(job(), shared / "data", ["fedavg"], seeds=1)
