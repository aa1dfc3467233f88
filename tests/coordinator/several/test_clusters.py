"""Clustered runs, on two kinds of device whose labels contradict each other."""

import numpy as np
import pytest

from fedge import FedgeError, parse_job
from fedge_core.job_file import changed
from fedge_core.runtime import open_session
from rollouts import Boards
from sites import TOP

UP, DOWN = ["up0", "up1", "up2"], ["down0", "down1", "down2"]
TREE = {name: name for name in (*UP, *DOWN)} | {"up-unseen": "unseen", "down-unseen": "unseen"}
JOB = parse_job(
    {
        "name": "kinds",
        "data": {"kind": "table", "channels": ["x", "noise"], "classes": ["low", "high"]},
        "model": {"name": "mlp", "args": {"hidden": [8]}},
        "clusters": {"count": 2},
        "training": {"rounds": 6, "batch_size": 16, "schedule": "sync", "lr": 0.5, "deadline": 100},
        "evaluation": {"holdout": ["unseen"], "validation": 0.3},
        "export": {"calibrate": False},
    }
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A sample is "high" if x is positive, or on a "down" device if it is negative."""
    folder = tmp_path_factory.mktemp("kinds")
    for seed, name in enumerate([*TREE, "up-late", "down-late", "up-new", "down-new"]):
        rows = np.random.default_rng(seed).uniform(-1, 1, (150, 2))
        lines = (f"{x},{noise},{'high' if (x > 0) == name.startswith('up') else 'low'}" for x, noise in rows)
        (folder / name).mkdir()
        (folder / name / "table.csv").write_text("x,noise,label\n" + "\n".join(lines) + "\n")
    return folder


@pytest.fixture(scope="module")
def trained(fleet_of, data):
    (sites := fleet_of(data, TREE, Boards)).run(JOB)
    return sites


def clusters(status):
    names = {model.name: {one.name for one in status.devices if one.model == model.name} for model in status.models}
    return sorted(map(sorted, names.values()))


def by_kind(names):
    return [sorted(name for name in names if name.startswith(kind)) for kind in ("down", "up")]


def test_each_kind_gets_a_model_and_the_scores_are_pooled(trained):
    status = trained.fleet().status(1)
    assert (status.state, clusters(status)) == ("done", by_kind(TREE))
    assert [(model.devices, model.held_out) for model in status.models] == [(3, 1), (3, 1)]
    each = [model.holdout["accuracy"] for model in status.models]
    assert min(each) > 0.9
    assert status.holdout["accuracy"] == status.holdout_domains["unseen"]["accuracy"] == pytest.approx(np.mean(each))
    history = trained.fleet().history(1)
    assert [(entry.round, len(entry.counted)) for entry in history if entry.kind == "train"] == [
        (r + 1, 6) for r in range(6)
    ]
    assert sum(count for *_, count in history[-1].holdout.confusions["unseen"]) == status.holdout_samples == 300
    # Nobody moved in the first choice, so it was the last.
    assert [work.task.round for work in trained.works if (work.device, work.task.plan) == ("up0", "probe")][:3] == [
        3,
        3,
    ]


def test_held_out_devices_change_nothing(fleet_of, data, trained):
    status = fleet_of(data, {name: name for name in (*UP, *DOWN)}).run(changed(JOB, {"evaluation.holdout": []}))
    assert status.model_sha256 == trained.fleet().status(1).model_sha256


def test_a_coordinator_that_restarts_again_and_again_ends_with_the_same_models(fleet_of, data, trained):
    (sites := fleet_of(data, TREE)).submit(JOB)
    for seen in 3, 16, 23, 28, 34, 41, 66:  # in the survey, the first round, a choice, and the held-out devices' choice
        sites.run(until=lambda seen=seen: len(sites.works) >= seen)
        sites.start(TOP)
    sites.run()
    assert sites.fleet().status().model_sha256 == trained.fleet().status(1).model_sha256
    assert [entry.round for entry in sites.trained()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("start", [[[*UP, *DOWN]], [["up0", "up1", "down0"], ["up2", "down1", "down2"]]])
def test_a_bad_start_is_put_right(fleet_of, data, monkeypatch, start):
    monkeypatch.setattr("fedge_coordinator.several.clusters.grouped", lambda *_: start)
    status = fleet_of(data, TREE).run(changed(JOB, {"training.rounds": 10}))
    assert clusters(status) == by_kind(TREE)


def test_a_newcomer_chooses_before_it_trains(fleet_of, data):
    sites = fleet_of(data, TREE)
    sites.run(changed(JOB, {"training.schedule": "paced", "training.rounds": 9}), lambda: len(sites.trained()) > 3)
    for name in "up-late", "down-late":
        sites.enrol(name, TOP)
    status = sites.run()
    assert clusters(status) == by_kind([*TREE, "up-late", "down-late"])
    assert [work.task.plan for work in sites.works if work.device == "up-late"][:3] == ["probe", "probe", "train"]


def test_a_cluster_that_is_cut_off_holds_the_others_up_once(fleet_of, data):
    sites = fleet_of(data, TREE)
    sites.run(changed(JOB, {"training.schedule": "async", "training.rounds": 9}), lambda: len(sites.trained()) > 3)
    for name in *DOWN, "down-unseen":
        sites.kill(name)
    status = sites.run()
    assert (status.state, status.round, status.holdout_missing) == ("done", 9, ("down-unseen",))
    assert status.seconds < 4 * JOB.training.deadline
    assert [note[:30] for note in status.notes] == ["none of its devices was there "]


def test_a_site_behind_a_gateway_chooses_as_one(fleet_of, data):
    status = fleet_of(data, {"up-site": UP[:2], "up2": "up2"} | {name: name for name in DOWN}).run(
        changed(JOB, {"evaluation.holdout": []})
    )
    assert (clusters(status), status.validation["accuracy"] > 0.9) == ([DOWN, ["up-site", "up2"]], True)


def test_models_are_exported_and_deployed_to_their_own_boards_and_new_boards_find_theirs(trained, tmp_path):
    fleet = trained.fleet()
    owners = {one.name: one.model for one in fleet.status(1).devices}
    paths = fleet.export_all(tmp_path / "kinds.onnx", 1)
    assert sorted(path.name for path in paths.values()) == ["kinds-1.onnx", "kinds-2.onnx"]
    for device, answer in ("up0", 1), ("down0", 0):
        assert (
            open_session(paths[owners[device]].read_bytes()).run(None, {"x": np.float32([[0.7, 0]])})[0].argmax()
            == answer
        )
    with pytest.raises(FedgeError, match="has the models 1, 2; name one"):
        fleet.export(tmp_path / "one.onnx", 1)
    with pytest.raises(FedgeError, match='has no model "3"'):
        fleet.export(tmp_path / "one.onnx", 1, model="3")
    with pytest.raises(FedgeError, match="name a canary for each model"):
        fleet.deploy(1, canaries=UP, wait=False)

    fleet.deploy(1, wait=False)
    for name in "up-new", "down-new":
        trained.enrol(name, TOP)
    found = trained.settle()
    assert (found.state, [model.boards for model in found.models]) == ("done", [5, 5])
    for name in *TREE, "up-new", "down-new":
        own = paths[owners["up0" if name.startswith("up") else "down0"]]
        assert (trained.folder / f"{name}.state/model.onnx").read_bytes() == own.read_bytes()


def test_a_later_run_goes_on_from_each_model_or_from_one(fleet_of, data, trained):
    sites, before = fleet_of(data, TREE), trained.fleet().status(1)
    start = {"model.weights": str(trained.folder / TOP), "training.rounds": 0}
    status = sites.run(changed(JOB, start))
    assert (status.model_sha256, status.holdout) == (before.model_sha256, before.holdout)
    one = start | {"clusters.count": 1}
    with pytest.raises(FedgeError, match='has the models 1, 2; name one, as in "run:1/1"'):
        sites.submit(changed(JOB, one))
    assert sites.run(changed(JOB, one | {"model.weights": "run:1/2"})).model_sha256 == before.models[1].model_sha256
