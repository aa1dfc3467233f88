"""New classes, and standing jobs, on the small job."""

import shutil
import time
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import sites
import toys
from fedge import Fleet, display
from fedge_agent import machine
from fedge_agent.continual.source import Keeper
from fedge_agent.data.folder import Files
from fedge_coordinator.continual import cycles, steward
from fedge_coordinator.lineage import Lineage
from fedge_coordinator.programs import new_classes
from fedge_coordinator.records import Score
from fedge_coordinator.releases import fitness
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, JobError
from fedge_core.firsts import FIRST
from fedge_core.learner import Proposal
from fedge_core.requests import Finding
from fedge_learning.choice import settled
from fedge_learning.methods import distill
from fedge_learning.network import Network
from fedge_learning.passes import forward
from sites import TOP, Sites

OLD, GROWN = ["slow", "medium"], ["fast", "medium", "slow"]
TRAINERS = "d0", "d1"


def write(folder, classes, seed=0, rows=400):
    for number, name in enumerate(TRAINERS):
        toys.write_waves(folder / name / str(seed), 10 * seed + number, rows, classes)
    toys.write_waves(folder / "unseen", 99)


def simulate(folder, job):
    return Fleet(folder / "fleet").simulate(job, folder / "data", processes=1)


def recall(fleet, number, at):
    """Of each class on the held-out device, at a run's first score or its last."""
    cells = [entry.holdout for entry in fleet.history(number) if entry.holdout][at].confusions["unseen"]
    return {
        true: sum(n for t, a, n in cells if t == a == true) / sum(n for t, _, n in cells if t == true)
        for true, *_ in cells
    }


def growing(**sections):
    return toys.job(
        **{"data": {"classes": GROWN}, "model": {"weights": "run:1"}, "training": {"rounds": 12}} | sections
    )


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """Run 1 knows two classes. Their files are deleted, and run 2 adds a third, in another order."""
    write((folder := tmp_path_factory.mktemp("grown")) / "data", OLD)
    simulate(folder, toys.job(data={"classes": OLD}, training={"rounds": 8}))
    shutil.rmtree(folder / "data")
    write(folder / "data", ["fast"], seed=1)
    simulate(folder, growing())
    return folder


def test_a_model_with_a_class_added_starts_by_answering_as_it_did(grown):
    fleet = Fleet(grown / "fleet")
    before = recall(fleet, 1, -1)
    assert recall(fleet, 2, 0) == {0: 0.0, 1: before[1], 2: before[0]}
    assert min(before.values()) > 0.9
    assert any("new: fast" in note for note in fleet.status().notes)


def test_by_default_it_learns_the_new_class_and_keeps_those_whose_files_are_gone(grown):
    assert min(recall(Fleet(grown / "fleet"), 2, -1).values()) > 0.9
    first, second = toys.model(grown / "fleet", 1), toys.model(grown / "fleet", 2)
    assert np.array_equal(second[FIRST + "model/head.weight"][[2, 1]], first["model/head.weight"])


def test_a_run_that_would_forget_a_class_fails_before_it_trains(grown, tmp_path):
    shutil.copytree(grown, tmp_path, dirs_exist_ok=True)
    status = simulate(tmp_path, growing(simulation={"remember": 0}))
    assert (status.state, status.round) == ("failed", 0)
    assert "would forget medium, slow" in status.detail
    assert not list((tmp_path / "fleet").glob("boards/*/remembered-*"))


def test_rows_follow_their_names_when_classes_are_dropped_or_renamed():
    old = toys.job().data
    new = toys.job(data={"classes": ["Quick", "other", "SLOW"], "label_values": {"Quick": ["fast"]}})
    network = Network(settled(new), None)
    weights = {"head.bias": torch.tensor([1.0, 2.0, 5.0]), "conv1.bias": torch.zeros(8)}
    assert {k: v.tolist() for k, v in new_classes.rearranged(network, weights, old, new.data).items()} == {
        "head.bias": [5, 3, 1]
    }
    assert new_classes.change_in(old, new.data) == "new: other; dropped: medium"


@pytest.mark.parametrize(
    ("sections", "methods"),
    [
        ({}, "default+replay+distill"),
        ({"data": {"classes": OLD[::-1]}}, None),
        ({"data": {"classes": ["up", "down"]}}, None),
        ({"training": {"method": "fedavg"}}, "fedavg"),
        ({"training": {"method": "default+ridge"}}, "default+ridge+replay"),
        ({"privacy": {"epsilon": 8, "unit": "sample"}}, None),
        ({"model": {"name": "net.py:Net", "task": "Own", "weights": "run:1"}}, "default+replay"),
    ],
)
def test_the_default_recipe_guards_against_forgetting_only_where_classes_are_added(sections, methods):
    job = new_classes.against_forgetting(growing(**sections), toys.job(data={"classes": OLD}))
    assert settled(job) and job.training.method == methods


def test_distillation_is_the_cross_entropy_over_the_old_classes_at_its_temperature():
    job = settled(growing(training={"method": "distill"}, methods={"distill": {"new": ["fast"]}}))
    network, x = Network(job, None), torch.randn(5, 2, 16, generator=torch.Generator().manual_seed(0))
    teacher, hooks = network.tensors(), distill.device(network, job, distill.Settings(new=("fast",)))
    pupil = teacher | {"model/head.weight": 3 * teacher["model/head.weight"].flip(0)}
    seen, taught = forward(network, pupil, x, train=True), forward(network, teacher, x, train=False).scores
    hyper = {"hyper/distill": torch.tensor(0.5), "hyper/distill_temperature": torch.tensor(2.0)}
    expected = 0.5 * 4 * torch.nn.functional.cross_entropy(seen.scores[:, 1:] / 2, (taught[:, 1:] / 2).softmax(1))
    assert hooks.penalty(pupil | hooks.before.tensors | hyper, seen).item() == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(JobError, match="needs a model to learn from"):
        settled(toys.job(training={"method": "distill"}))


def standing(**keys):
    return toys.job(training={"rounds": 6}, continual={"new_samples": 100, "every": "1s", "keep": 2} | keys)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    write((folder := tmp_path_factory.mktemp("standing")) / "data", toys.CLASSES)
    simulate(folder, standing())
    return folder


@pytest.fixture
def folder(begun, tmp_path):
    """After a standing job's first cycle."""
    return shutil.copytree(begun, tmp_path / "copy")


def test_a_cycle_waits_for_enough_new_samples_on_the_training_devices(folder):
    toys.write_waves(folder / "data/unseen/more", 7, 1000)
    toys.write_waves(folder / "data/d0/more", 8, 88)
    status = simulate(folder, standing())
    assert (status.run, status.continual.cycles, status.continual.new_samples) == (1, 1, 30)
    assert "waiting for 100 new samples: the training devices have 30" in "\n".join(display.summary(status))

    status = simulate(folder, standing(new_samples=30, tolerance=100))
    assert (status.run, status.round, status.continual.cycles, status.continual.run) == (2, 2, 2, 2)
    assert status.continual.verdict.startswith("cycle 2 is kept: validation accuracy went from")
    fleet = Fleet(folder / "fleet")
    assert fleet.history(2)[0].model == fleet.history(1)[-1].model


def test_a_worse_cycle_is_dropped_and_neither_exported_nor_built_on(folder, monkeypatch):
    def spoilt(lineage, proposal):
        return advance(lineage, Proposal({"model/head.bias": np.float32([-4, 0, 0])} if proposal.changes else {}))

    advance, fleet = Lineage.advance, Fleet(folder / "fleet")
    write(folder / "data", toys.CLASSES, seed=1)
    with monkeypatch.context() as patched:
        patched.setattr(Lineage, "advance", spoilt)
        status = simulate(folder, standing())
    assert (status.run, status.state, status.continual.run) == (2, "failed", 1)
    assert status.continual.verdict.startswith("cycle 2 is dropped: validation accuracy went from")
    with Store(fleet.dir) as store:
        assert fitness.exportable(store, None, int8=False)[0].number == 1
    assert simulate(folder, standing()).continual.cycles == 2  # it is not tried again on the same data

    write(folder / "data", toys.CLASSES, seed=2)
    good = fleet.history(1)[-1].model
    assert simulate(folder, standing()).run == 3
    assert fleet.history(3)[0].model == good


def test_cycles_are_judged_on_the_devices_that_scored_both_models():
    def score(name, **devices):
        each = {device: ({"a": 30, "b": 10}[device], {name: value}) for device, value in devices.items()}
        pooled = np.average([*devices.values()], weights=[size for size, _ in each.values()])
        return Score(0, {name: pooled}, 1, devices=each)

    assert not cycles._compared(score("accuracy", a=0.8, b=0.2), score("accuracy", a=0.7), 0)[0]
    assert cycles._compared(score("accuracy", a=0.8, b=1), score("accuracy", a=0.8), 0)[0]
    assert cycles._compared(score("accuracy", a=0.8, b=0.9), score("accuracy", a=0.8, b=0.82), 2)[0]
    assert not cycles._compared(score("accuracy", a=0.8, b=0.9), score("accuracy", a=0.8, b=0.8), 2)[0]
    assert cycles._compared(score("mae", a=50), score("mae", a=50.9), 2)[0]
    assert not cycles._compared(score("mae", a=50), score("mae", a=51.1), 2)[0]


def test_the_store_does_not_grow_with_the_cycles(folder):
    sizes = []
    with Store(folder / "fleet") as store:
        ended = store.run(1).state
        for _ in range(60):
            state = store.run(cycles.begin(store)).state
            store.save_run(
                replace(state, state="done", round=2, members=ended.members), {}, store.history(store.runs()[-2])
            )
            cycles.judge(store)
            sizes.append(store._one("PRAGMA page_count"))
        assert store.runs() == [60, 61]
        assert [stint.rounds for stint in store.run(61).state.stints] == [6 + 2 * 59, 2]
    assert sizes[-1] <= sizes[9] + 2


def test_stop_ends_a_standing_job_that_is_idle_and_the_same_job_resumes_it(folder):
    fleet = Fleet(folder / "fleet")
    assert fleet.stop() == 1
    assert (fleet.status().state, fleet.status().continual.state) == ("done", "stopped")
    with Store(fleet.dir) as store:
        assert cycles.begin(store) is None
    with pytest.raises(FedgeError, match="no run is going"):
        fleet.stop()
    assert simulate(folder, standing()).continual.state == "waiting"


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"privacy": {"epsilon": 8}}, "would spend the budget again"),
        ({"privacy": {"epsilon": 8, "unit": "sample"}}, "would spend the budget again"),
        ({"privacy": {"secure_aggregation": True}}, "cannot go with privacy.secure_aggregation"),
        ({"evaluation": {"validation": 0}}, "nothing would tell a worse cycle"),
        ({"continual": {"new_samples": 10, "every": "hourly"}}, "write a time such as"),
        ({"continual": {"deploy": True}}, "continual.new_samples is missing"),
    ],
)
def test_a_standing_job_that_cannot_keep_its_promises_is_refused(sections, reason):
    with pytest.raises(JobError, match=reason):
        toys.job(**{"continual": {"new_samples": 10}} | sections)


class CountingSites(Sites):
    def _act(self, name, effects):
        super()._act(name, effects := list(effects))
        for request in (effect.request for effect in effects if isinstance(effect, machine.Attend)):
            found = Finding(new_samples=sites._files(self.data / name).news(request.asks.data))
            self._act(name, self.nodes[name].attended(request, found, self.now))


def test_a_gateway_adds_its_devices_counts_up_and_no_cycle_comes_before_its_time(tmp_path, monkeypatch):
    write(data := tmp_path / "data", toys.CLASSES, rows=200)
    clock = SimpleNamespace(time=time.time)
    monkeypatch.setattr(steward, "time", lambda: clock.time())
    monkeypatch.setattr(sites, "_files", cache(lambda path: Keeper(Files(path), tmp_path / f"{path.name}.state")))
    job = toys.job(training={"rounds": 2}, continual={"new_samples": 100, "every": "1h"})
    with CountingSites(tmp_path, data, {"site": TRAINERS, "unseen": "unseen"}) as fleet:
        fleet.run(job)
        write(data, toys.CLASSES, seed=1, rows=200)
        fleet.start(TOP)
        later = fleet.now + 60
        found = fleet.run(until=lambda: fleet.now > later).continual
        assert (found.cycles, found.run, found.new_samples) == (1, 1, None)

        clock.time = lambda: time.time() + 3600
        fleet.run(until=lambda: 2 in fleet.nodes[TOP].queue)
        fleet.run(until=lambda: not fleet.nodes[TOP].queue)
        later = fleet.now + 60
        assert fleet.run(until=lambda: fleet.now > later).continual.cycles == 2
        assert fleet.fleet("site").status().devices[0].samples == 2 * 3 * 19
