"""Device-level differential privacy, through whole runs on the virtual clock."""

import dataclasses
import shutil
from collections import Counter
from itertools import pairwise
from math import exp, sqrt

import mpmath
import numpy as np
import pytest
from msgspec.structs import replace

import toys
from fedge import Fleet
from fedge_agent import clipping
from fedge_coordinator.comparison import running
from fedge_coordinator.comparison.records import Design
from fedge_coordinator.privacy import accountant, bounds, noising
from fedge_coordinator.store import Store
from fedge_core.errors import JobError
from fedge_core.learner import CLIPPED, VERDICT, VOTES
from sites import TOP, Sites

TRAINERS = ("d0", "d1", "d2")
DELTA = 1e-6
STILL = {"method": "fedavg", "lr": 1e-9}  # so that whatever moves the model is noise
WIDE = {"name": "mlp", "args": {"hidden": [600]}}  # 21,603 weights


def delta_of(epsilon, multipliers):
    """An independent accountant: the hockey-stick divergence of the composed privacy loss, by numerical integration."""
    variance = sum(1 / z**2 for z in multipliers)
    mean, deviation = variance / 2, sqrt(variance)
    knots = [epsilon + deviation * step for step in (0, 0.5, 1, 2, 4, 8, 16)]
    return float(mpmath.quad(lambda loss: (1 - exp(epsilon - loss)) * mpmath.npdf(loss, mean, deviation), knots))


def private(epsilon=4, training=None, **sections):
    sections["privacy"] = {"epsilon": epsilon} | sections.get("privacy", {})
    return toys.job(training=training or {}, **{"model": WIDE} | sections)


def after(fleet, round):
    return lambda: (run := fleet.nodes[TOP].machine.run) and run.state.round >= round


@pytest.fixture
def fleet(folder, waves):
    with Sites(folder.parent, waves, {name: name for name in (*TRAINERS, "unseen")}) as sites:
        yield sites


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Forty devices, on which channel b is 1000 +- 46."""
    folder = tmp_path_factory.mktemp("crowd")
    for seed, name in enumerate([*(f"d{number:02}" for number in range(40)), "unseen"]):
        toys.write_waves(folder / name, seed, 240)
    return folder


@pytest.mark.parametrize("epsilon", [0.01, 1, 4, 8, 100])
@pytest.mark.parametrize("delta", [1e-3, 1e-6, 1e-12])
def test_epsilon_agrees_with_an_independent_accountant(epsilon, delta):
    cost = accountant.affordable(epsilon, delta)
    assert 0.999 * delta < delta_of(epsilon, [sqrt(30 / cost)] * 30) <= delta
    assert 0.9999 * epsilon < accountant.epsilon_of(cost, delta) <= epsilon


def test_the_noise_drawn_comes_to_the_epsilon_reported_and_the_model_learns(folder, crowd, monkeypatch):
    draws, real = [], noising.noised
    monkeypatch.setattr(noising, "noised", lambda x, noise: draws.append((x.shape, noise)) or real(x, noise))
    with Sites(folder.parent, crowd, {path.name: path.name for path in crowd.iterdir()}) as fleet:
        job = private(1000, {"rounds": 6}, evaluation={"validation": 0.4})
        status = fleet.run(job)
        limits = {work.task.round: work.task.bound for work in fleet.works if work.task.plan == "train"}
    assert (status.state, status.round, status.notes) == ("done", 6, ())

    # Votes and verdicts have a norm of 1, and a device moves the centred count of clipped updates by a half.
    votes = [noise for shape, noise in draws if shape == (2, 80)]
    counts = [noise / 0.5 for shape, noise in draws if shape == (1,)]
    biases = [noise for shape, noise in draws if shape == (3,)]
    updates = [noise / limits[round] for round, noise in enumerate(biases, 1)]
    assert (len(votes) in (5, 7, 9), len(counts), len(updates), draws[-1][0]) == (True, 6, 6, (2,))
    multipliers = np.array([*votes, *counts, *updates, draws[-1][1]])
    assert delta_of(status.epsilon, multipliers) <= DELTA <= delta_of(status.epsilon, multipliers / 1.003)
    assert 999 < status.epsilon <= 1000

    model = toys.model(folder)
    assert model["input/mean"].ravel() == pytest.approx([0, 1000], abs=30)
    assert model["input/std"].ravel() == pytest.approx([0.77, 46], rel=0.3)
    assert status.holdout["accuracy"] > 0.7
    assert status.validation.keys() == {"accuracy"}
    assert status.validation["accuracy"] == pytest.approx(status.holdout["accuracy"], abs=0.2)


@pytest.mark.parametrize("masked", [False, True])
def test_the_noise_in_the_model_has_its_scale_though_a_device_drops_out(fleet, folder, masked):
    """The deviation of 21,603 samples errs by 0.5%, so these limits are eight times that."""
    sections = {"wire": {"compression": "none"}, "evaluation": {"holdout": []}}
    fleet.submit(private(4, STILL | {"rounds": 4}, privacy={"secure_aggregation": masked}, **sections))
    fleet.spoil = lambda work, outcome: None if (work.device, work.task.round) == ("d1", 3) else outcome
    weights = []
    for round in range(1, 5):
        fleet.run(until=after(fleet, round))
        weights.append(np.concatenate([x.ravel() for name, x in toys.model(folder).items() if "model/" in name]))
    limits = {work.task.round: work.task.bound for work in fleet.works if work.task.plan == "train"}
    assert [len(entry.counted) for entry in fleet.trained()][1:3] == [4, 3]

    # One release at epsilon 4 takes 1.1935 times its sensitivity. Four share it, less 5% for the clipped count.
    multiplier = 1.1935 * sqrt(4 / 0.95)
    assert delta_of(4, [1.1935]) == pytest.approx(DELTA, rel=0.01)
    steps = [(b - a) / (multiplier * limits[round] / 4) for round, (a, b) in enumerate(pairwise(weights), 2)]
    for step in steps:
        assert step.std() == pytest.approx(1, abs=0.04)
        assert abs(step.mean()) < 0.055
        assert np.mean(np.abs(step) > 2) == pytest.approx(0.0455, abs=0.013)
    assert abs(np.mean(steps[0] * steps[1])) < 0.055


def test_only_updates_votes_and_verdicts_leave_a_training_device(fleet):
    fleet.run(private(), until=after(fleet, 1))
    plans = fleet.nodes[TOP].machine.run._program.plans
    others = {name: {each.tensor for each in plan.uploads if each.privacy != "update"} for name, plan in plans.items()}
    assert (others["survey"], others["train"], others["validate"]) == ({VOTES}, {CLIPPED}, {VERDICT})


def test_a_small_fleet_is_told_before_it_trains_and_nothing_of_its_scale_is_used(fleet, folder):
    fleet.submit(private())
    fleet.run(until=lambda: fleet.works)
    assert "this model needs about 88 devices in each round, and has 3" in fleet.fleet().status().notes[0]
    status = fleet.run()
    assert (status.state, status.validation) == ("done", {})
    assert "the scale of a, b" in status.notes[1]
    assert toys.model(folder)["input/mean"].ravel().tolist() == [0, 0]


def test_sampling_earns_no_more_than_each_devices_own_turns_and_ignores_the_seed(folder, crowd):
    job = private(4, {"rounds": 7, "devices_per_round": 10}, simulation={"dropout": 0.2})
    status = toys.run(folder, crowd, job)
    with Store(folder) as store:
        budget = store.run(1).state.budget
    assert budget.round == pytest.approx(budget.total / 2)  # 70 places for 40 devices: two turns each, at the most
    assert 3.999 < status.epsilon <= 4

    def cohorts(run):
        return [{*entry.counted, *entry.left_out} for entry in Fleet(folder).history(run) if entry.kind == "train"]

    assert max(Counter(name for cohort in cohorts(1) for name in cohort).values()) == 2
    again = Fleet(folder).simulate(job, crowd, again=True, processes=1)
    assert cohorts(again.run)[:3] != cohorts(1)[:3]


def test_a_restart_costs_nothing_and_a_repeated_round_is_charged(fleet):
    fleet.run(private(4, {"rounds": 6}), until=after(fleet, 2))
    spent = fleet.fleet().status().epsilon
    assert spent == pytest.approx(accountant.epsilon_of(accountant.affordable(4, DELTA) * 3 / 6, DELTA))
    fleet.start(TOP)
    assert fleet.fleet().status().epsilon == spent
    fleet.run(until=after(fleet, 3))

    for name in TRAINERS:
        fleet.kill(name)
    fleet.run(until=lambda: fleet.nodes[TOP].machine.run.state.state == "waiting")
    for name in TRAINERS:
        fleet.start(name)
    status = fleet.run()
    assert (status.state, status.round, status.holdout_round) == ("done", 5, 5)
    assert "the budget is spent, so training ended after round 5 of 6" in status.notes[-1]
    assert 3.999 < status.epsilon <= 4


@pytest.mark.parametrize("lost", [False, True], ids=["over the fleet", "the folder was lost"])
def test_a_restored_backup_does_not_give_the_budget_back(fleet, folder, lost):
    fleet.run(private(4, {"rounds": 12}), until=after(fleet, 2))
    fleet.fleet().backup(folder.parent / "backup")
    released = 2
    for _ in range(2):
        fleet.run(until=after(fleet, 4))
        released, spent = released + 2, fleet.fleet().status().epsilon
        if lost:
            shutil.rmtree(folder)
        fleet.fleet().restore(folder.parent / "backup", force=True)
        assert lost or fleet.fleet().status().epsilon == spent
        fleet._stores[TOP] = fleet.enter_context(Store(folder))
        fleet.start(TOP)
    status = fleet.run()
    released += status.round - 2
    assert status.state == "done"
    assert 10 <= released <= 12  # a round that was open at a restore is charged too
    assert 3.999 < status.epsilon <= 4


def test_a_large_device_counts_as_one_and_an_update_over_the_bound_is_refused(fleet, monkeypatch):
    sums, release, clip = [], noising.released, clipping.within
    monkeypatch.setattr(noising, "released", lambda *given: sums.append(given[1].totals) or release(*given))
    monkeypatch.setattr(bounds, "FIRST", 1e-3)

    def large(work, done):
        return replace(done, result=replace(done.result, samples={"train": 10**6})) if work.device == "d2" else done

    fleet.spoil = lambda work, done: large(work, done) if work.task.plan == "train" else done
    fleet.run(private(), until=after(fleet, 1))
    assert sums[-1][CLIPPED] == [3]

    monkeypatch.setattr(clipping, "within", lambda *given: {n: doubled(p) for n, p in clip(*given).items()})
    fleet.run(until=lambda: fleet.nodes[TOP].machine.run is None)
    assert "its update was refused: it has a norm of" in fleet.fleet().status().detail


def doubled(piece):
    return dataclasses.replace(piece, step=2 * piece.step)


def test_a_device_that_claims_to_have_spent_everything_shuts_out_only_itself(fleet):
    fleet.submit(private(4, STILL))
    fleet.run(until=lambda: (task := fleet.nodes["d1"].progress.task) and task.charge)
    agent = fleet.nodes["d1"]
    lie = replace(agent.progress.task, charge=replace(agent.progress.task.charge, ticket=1, total=1e9))
    agent.progress = replace(agent.progress, task=lie)
    fleet._act("d1", agent.connected(fleet.now))
    status = fleet.run()
    assert (status.state, status.round, status.untrained) == ("done", 4, ["d1"])
    assert 3.999 < status.epsilon <= 4


def test_a_run_that_starts_from_another_counts_what_that_one_spent(folder, waves):
    def run(job):
        return toys.run(folder, waves, job)

    run(private(2))
    with pytest.raises(JobError, match=r"run 1 has spent epsilon 2, and privacy\.epsilon is for both runs"):
        run(private(2, model=WIDE | {"weights": "run:1"}))
    assert 2.999 < run(private(3, model=WIDE | {"weights": "run:1"})).epsilon <= 3
    with Store(folder) as store:
        own = store.run(2).state.budget.most
    assert own == pytest.approx(accountant.affordable(3, DELTA) - accountant.affordable(2, DELTA))

    assert run(toys.job(model=WIDE | {"weights": "run:2"})).epsilon is None
    with pytest.raises(JobError, match="run 3 had no device-level privacy"):
        run(private(8, model=WIDE | {"weights": "run:3"}))
    assert run(private(1, model=WIDE | {"weights": "run:3"}, privacy={"public_weights": True})).epsilon <= 1


@pytest.mark.parametrize(
    ("method", "why"), [("fpl", "statistics"), ("ccst", "statistics"), ("ridge", "statistics"), ("equal", "weighs")]
)
def test_a_method_that_noise_cannot_cover_is_refused(folder, method, why):
    with pytest.raises(JobError, match=f'"{method}" cannot go with privacy.epsilon: it.*{why}'):
        Fleet(folder).submit(private(4, {"method": method}, model={"name": "cnn1d"}))


def test_a_gateway_is_left_out_with_the_reason(folder, waves):
    with Sites(folder.parent, waves, {"d0": "d0", "site": ["d1", "d2"], "unseen": "unseen"}) as fleet:
        status = fleet.run(private())
    [site] = [device for device in status.devices if device.name == "site"]
    assert (site.updates, "a gateway cannot train under privacy.epsilon" in site.problem) == (0, True)


def test_a_comparison_on_a_real_fleet_is_refused(tmp_path):
    design = Design(["fedavg"], "each", (), 1, {"privacy.epsilon": [1, 4]}, None, 1, (), (), 1, "accuracy")
    with pytest.raises(JobError, match="would spend the whole budget again"):
        running.compare(tmp_path, toys.job(), design, None, False, None, live=True)


def test_a_simulated_comparison_says_what_epsilon_does_not_cover(folder, waves):
    once = {"folds": "holdout", "seeds": 1, "budget": 2, "baselines": (), "processes": 1, "plots": False}
    found = Fleet(folder).compare(private(), waves, ["fedavg"], **once)
    assert [row.result.state for row in found.rows] == ["done", "done"]
    assert any("holds for each trial alone" in note for note in found.notes)
