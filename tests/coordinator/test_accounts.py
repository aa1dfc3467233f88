"""Sample-level privacy, through whole runs on the virtual clock."""

import dp_accounting
import numpy as np
import pytest

import toys
from fedge_agent.runner import Runner
from fedge_agent.work import Done, Failed
from fedge_coordinator.releases.deploying import deploy_run
from fedge_coordinator.store import Store
from fedge_core.errors import JobError
from fedge_core.release import Bounds
from fedge_learning.torch_engine import TorchEngine
from sites import TOP, Sites

TRAINERS = ("d0", "d1", "d2")


def private(epsilon=4, privacy=(), **sections):
    privacy = {"epsilon": epsilon, "unit": "sample"} | dict(privacy)
    return toys.job(privacy=privacy, **{"model": {"name": "auto", "args": {}}} | sections)


@pytest.fixture
def fleet(folder, waves):
    with Sites(folder.parent, waves, {name: name for name in (*TRAINERS, "unseen")}) as sites:
        sites.outcomes = {name: [] for name in (*TRAINERS, "unseen")}
        sites.spoil = lambda work, outcome: sites.outcomes[work.device].append((work.task.plan, outcome)) or outcome
        yield sites


def accounts(fleet):
    with Store(fleet.folder / TOP) as store:
        members = store.run().state.members
    return {name: members[name].account for name in TRAINERS}


def trained(fleet, name):
    """The steps that really were taken."""
    return sum(outcome.result.effort.steps for _, outcome in fleet.outcomes[name] if isinstance(outcome, Done))


def reaches(fleet, round):
    return lambda: (run := fleet.nodes[TOP].machine.run) and run.state.round >= round


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_a_run_learns_and_each_device_spends_its_budget_at_its_own_rate(fleet, engine):
    if engine == "torch":
        fleet._runners[False] = Runner(TorchEngine(None))
    status = fleet.run(private(1000, {"lot": 36}, training={"rounds": 8}))
    assert status.state == "done" and status.holdout["accuracy"] > 0.8 and not status.validation
    found = accounts(fleet)
    assert [account.steps for account in found.values()] == [trained(fleet, name) for name in TRAINERS]
    assert found["d2"].steps == 24 > found["d0"].steps and all(account.spent for account in found.values())
    assert 999 < status.epsilon == max(account.epsilon for account in found.values()) <= 1000
    assert abs(found["d2"].samples - 111) < 5  # of 222 windows that overlap
    model = toys.model(fleet.folder / TOP)
    assert abs(model["input/mean"][1, 0] - 1000) < 20 < model["input/std"][1, 0] < 100


def test_the_model_moves_by_the_noise_that_the_epsilon_reported_needs(fleet):
    training = {"method": "fedavg", "lr": 1, "rounds": 1, "only": ["d2"]}
    wide = {"name": "mlp", "args": {"hidden": [600]}}
    job = private(
        0.5, {"lot": 10**6}, model=wide, training=training, wire={"compression": "none"}, data={"normalize": False}
    )
    fleet.run(job, until=lambda: fleet.works)
    before = toys.model(fleet.folder / TOP)
    status, account, after = fleet.run(), accounts(fleet)["d2"], toys.model(fleet.folder / TOP)
    moved = np.concatenate([(after[name] - before[name]).ravel() for name in after if name.startswith("model/")])
    cost = (account.samples * moved.std()) ** -2 + account.cost
    assert dp_accounting.get_epsilon_gaussian(cost**-0.5, 1e-6) == pytest.approx(status.epsilon, rel=0.06)
    assert status.epsilon <= 0.5


def test_nothing_exact_leaves_a_training_device(fleet):
    fleet.run(private(1))
    for name in TRAINERS:
        results = [outcome.result for _, outcome in fleet.outcomes[name]]
        claimed = {count for result in results for count in result.samples.values()}
        assert claimed == {accounts(fleet)[name].samples} and not any(result.notes for result in results)
    assert len({fleet.outcomes[name][-1][1].uploads for name in TRAINERS}) == 1  # their answers to the last score


@pytest.mark.parametrize("schedule", ["sync", "paced", "async"])
def test_turns_are_planned_for_cohorts(fleet, schedule):
    status = fleet.run(private(training={"rounds": 9, "devices_per_round": 2, "schedule": schedule}))
    assert status.state == "done" and status.round >= 7 and 3.5 < status.epsilon <= 4


def test_a_resend_is_free_and_restarts_refund_nothing(fleet):
    lost = set()

    def link(sender, receiver, frame):  # each device's result, once
        if receiver == TOP and len(frame) > 150 and (key := (sender, len(fleet.outcomes[sender]))) not in lost:
            lost.add(key)
            return []
        return [0.01]

    fleet.run(private(training={"rounds": 6}), until=reaches(fleet, 1))
    fleet.link = link
    for round, name in (2, TOP), (3, "d0"):
        fleet.run(until=reaches(fleet, round))
        fleet.start(name)
    fleet.run(until=reaches(fleet, 4))
    (fleet.folder / "d1.state" / "progress.msgpack").unlink()
    fleet.start("d1")
    status = fleet.run()
    assert len(lost) >= 9 and status.round == 6 and status.epsilon <= 4
    assert [account.steps for account in accounts(fleet).values()] == [6, 6, 6]


def test_rounds_that_a_restored_coordinator_repeats_are_charged_and_the_run_stops_when_all_is_spent(fleet):
    fleet.run(private(training={"rounds": 6}), until=reaches(fleet, 1))
    fleet.fleet().backup(fleet.folder / "backup")
    fleet.run(until=reaches(fleet, 4))
    fleet.fleet().restore(fleet.folder / "backup", force=True)
    fleet._stores[TOP] = fleet.enter_context(Store(fleet.folder / TOP))
    fleet.start(TOP)
    status = fleet.run()
    assert (status.state, status.round) == ("done", 3) and "the budget is spent" in "".join(status.notes)
    assert 3.99 < status.epsilon <= 4 and status.holdout
    assert [account.steps for account in accounts(fleet).values()] == [6, 6, 6]


def test_a_round_that_fails_after_its_steps_is_charged(fleet):
    def spoil(work, outcome):
        if work.device != "d0" or work.task.round != 2:
            return outcome
        return Failed(outcome.serial, "", "it blew up", "diverged", account=outcome.result.account)

    fleet.spoil = spoil
    fleet.run(private(training={"rounds": 4}), until=reaches(fleet, 2))
    assert fleet._folders["d0"].progress().accounts == {(told := accounts(fleet)["d0"]).series: told}
    assert told.steps == 2


def test_a_model_from_another_run_must_be_declared_public(folder, waves):
    toys.run(folder, waves, private(training={"rounds": 1}))
    model = {"name": "summary", "args": {}, "weights": "run:1"}
    with pytest.raises(JobError, match="cannot cover what run 1 put into its model"):
        toys.run(folder, waves, private(model=model))
    assert toys.run(folder, waves, private(2, {"public_weights": True}, model=model)).epsilon <= 2


def test_canaries_are_not_asked_to_score_the_model_on_their_samples(fleet):
    fleet.run(private(training={"rounds": 1}))
    with Store(fleet.folder / TOP) as store:
        assert deploy_run(store, None, "float32", Bounds(), ()).trial.bounds is None


def test_a_gateway_refuses_the_job_and_says_why(folder, waves):
    with Sites(folder.parent, waves, {"site": ["d0", "d1"]}) as sites:
        status = sites.run(private(evaluation={"holdout": []}))
    assert status.state == "failed" and "a gateway cannot train under privacy.epsilon" in status.detail
