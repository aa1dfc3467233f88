"""Comparisons in simulation, through the Python API."""

import csv
import shutil

import numpy as np
import pytest

import toys
from fedge import FedgeError, Fleet
from fedge.standings import report
from fedge_agent.data.unlabelled import labelled
from fedge_agent.runner import Runner
from fedge_sim import trials

RATES = {"training.lr": [0.3, 0.001]}


def job(**sections):
    small = {"model": {"name": "mlp", "args": {"hidden": [16]}}, "training": {"rounds": 2, "schedule": "paced"}}
    return toys.job(**{name: small.get(name, {}) | sections.get(name, {}) for name in small | sections})


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture
def compare(tmp_path, waves, graphs):
    """Unless told otherwise, one trial of FedAvg on each fold. `compare.ran` has the rows of the trials that it ran."""

    def call(the_job=None, data=waves, methods=("fedavg",), folder="fleet", **options):
        if not (tmp_path / folder).exists():
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "graphs").symlink_to(graphs)
        call.ran = []
        usual = {
            "seeds": 1,
            "baselines": (),
            "processes": 1,
            "plots": False,
            "budget": None if "grid" in options else 1,
        }
        usual["follower"] = lambda progress: progress.row and call.ran.append(progress.row)
        return Fleet(tmp_path / folder).compare(the_job or job(), data, methods, **usual | options)

    return call


@pytest.fixture
def data(tmp_path, waves):
    return shutil.copytree(waves, tmp_path / "data")


def table(folder):
    with (folder / "compare.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_trial_is_the_run_that_simulate_makes_without_the_jobs_own_holdout(compare, data, tmp_path):
    (data / "unseen" / "waves.csv").write_text("not even read")
    found = compare(job(training={"min_devices": 3}), data)
    assert (list(found.folds), found.notes) == (["d0", "d1", "d2"], ())
    shutil.rmtree(data / "unseen")
    same = job(training={"method": "fedavg", "min_devices": 2}, evaluation={"holdout": ["d1"]})
    status, result = Fleet(tmp_path / "fleet").simulate(same, data, processes=1), found.rows[1].result
    assert (result.model_sha256, result.holdout, result.seconds) == (
        status.model_sha256,
        status.holdout,
        status.seconds,
    )

    counts, (_, labels) = np.zeros((3, 3)), toys.samples(data / "d1", same, "all")
    for true, answer, count in result.domains["d1"].confusion:
        counts[true, answer] = count
    assert (counts.sum(1).tolist(), counts.trace() / len(labels)) == (
        np.bincount(labels).tolist(),
        status.holdout["accuracy"],
    )
    assert not (tmp_path / "fleet" / "compare" / "running").exists()


def test_held_out_data_cannot_influence_a_choice(compare, data):
    """With its labels turned round, the held-out domain prefers the model that has learnt least."""
    options = {"folds": "holdout", "grid": RATES, "seeds": 2, "baselines": ["alone", "pooled"], "alone": 1}
    before = compare(data=data, **options)
    toys.write_waves(data / "unseen", 7, rows=900)
    file = data / "unseen" / "waves.csv"
    turned = dict(zip(toys.CLASSES, toys.CLASSES[1:] + toys.CLASSES[:1], strict=True))
    lines = (line.rpartition(",") for line in file.read_text().splitlines())
    file.write_text("".join(f"{values},{turned.get(label, label)}\n" for values, _, label in lines))
    after = compare(data=data, **options)

    def choices(found):
        return [
            (r.method, r.seed, r.settings, r.chosen, r.result.validation, r.result.model_sha256) for r in found.rows
        ]

    def best(found):
        return max(found.rows[:2], key=lambda row: row.result.holdout["accuracy"]).settings["training.lr"]

    assert (len(compare.ran), best(before), best(after)) == (len(after.rows), 0.3, 0.001)
    assert choices(after) == choices(before)
    assert [row.settings["training.lr"] for row in after.rows if row.chosen and row.method == "fedavg"] == [0.3, 0.3]


def test_held_out_data_that_cannot_be_scored_leaves_the_choice_alone(compare, monkeypatch):
    real = trials.result_of

    def spoilt(store, number, job, *rest):
        result = real(store, number, job, *rest)
        return (
            trials.replace(result, state="failed", reason="no score", holdout={}) if job.training.lr > 0.1 else result
        )

    monkeypatch.setattr(trials, "result_of", spoilt)
    found = compare(folds="holdout", grid=RATES)
    assert ([row.chosen for row in found.rows], found.standings["fedavg"].failed) == ([True, False], 1)


def test_more_seeds_methods_and_folds_reuse_what_is_done_and_other_data_or_jobs_do_not(compare, data, tmp_path):
    first = compare(data=data, only=["d0"])
    found = compare(data=data, methods=["fedprox", "fedavg"], only=["d0"], seeds=2)
    assert [(row.method, row.seed) for row in compare.ran] == [("fedprox", 0), ("fedprox", 1), ("fedavg", 1)]
    assert (found.rows[2], len(table(tmp_path / "fleet"))) == (first.rows[0], 4)
    compare(data=data, only=["d0", "d1"])
    assert [row.fold for row in compare.ran] == ["d1"]

    for changed in {"again": True}, {"the_job": job(training={"epochs": 2})}:
        compare(data=data, only=["d0"], **changed)
        assert len(compare.ran) == 1
    toys.write_waves(data / "d2", 9)
    assert compare(data=data, only=["d0"]).rows[0].result.model_sha256 != first.rows[0].result.model_sha256
    assert len(table(tmp_path / "fleet")) == 1


def test_an_edit_to_a_file_that_the_model_imports_is_another_job(compare, tmp_path):
    layers = "nn.Flatten(), nn.Linear(32, sizes.N), nn.Linear(sizes.N, 3)"
    (tmp_path / "net.py").write_text(f"import sizes\nfrom torch import nn\nNet = lambda: nn.Sequential({layers})")
    own, found = job(model={"name": f"{tmp_path}/net.py:Net", "args": {}}), []
    for width in 4, 4, 5:
        (tmp_path / "sizes.py").write_text(f"N = {width}")
        found.append((compare(own, folds="holdout").rows[0].result.parameters, len(compare.ran)))
    assert found == [(147, 1), (147, 0), (183, 1)]


def test_data_that_changes_meanwhile_ends_the_comparison(compare, data, tmp_path):
    with pytest.raises(FedgeError, match="has changed during the comparison"):
        compare(data=data, follower=lambda progress: progress.done and toys.write_waves(data / "d2", 9))
    assert len(table(tmp_path / "fleet")) == 1


def test_a_trial_that_diverges_is_a_row_and_counts_as_the_untrained_model(compare, tmp_path):
    wild = {"fedavg": {"training.method": "fedavg", "training.lr": 1e9}}
    found = compare(methods=wild | {"untrained": {"training.rounds": 0}}, folds="holdout")
    standing, [row, _] = found.standings["fedavg"], table(tmp_path / "fleet")
    assert (row["state"], row["accuracy"], "diverged in round 1" in row["reason"]) == ("diverged", "", True)
    assert any(line.endswith("not clear, with failed trials") for line in report(found, tmp_path))
    assert (standing.mean, standing.failed) == (found.standings["untrained"].mean, 1)
    assert [row.chosen for row in compare(grid={"training.lr": [1e9, 1e-6]}, folds="holdout").rows] == [False, True]


def test_baselines_train_on_one_device_and_on_all_training_data(compare, waves, tmp_path):
    found = compare(job(simulation={"domains": {"north": ["d0", "d1"]}}), baselines=["alone", "pooled"])
    alone = {row.device: row.result for row in found.rows if row.method == "alone"}
    assert {name: list(result.domains) for name, result in alone.items()} == {
        "d0": ["d2"],
        "d1": ["d2"],
        "d2": ["north"],
    }
    expected = np.mean([alone[name].holdout["accuracy"] for name in ("d0", "d1")])
    assert found.standings["alone"].domains["d2"] == pytest.approx(expected)

    def by_hand(name, devices, **sections):
        for device in devices:
            shutil.copytree(waves / device, tmp_path / name / device)
        plain = job(
            training={"schedule": "sync"}, wire={"compression": "none"}, evaluation={"holdout": ["d2"]}, **sections
        )
        return Fleet(tmp_path / "fleet").simulate(plain, tmp_path / name, processes=1).model_sha256

    [pooled] = (row.result for row in found.rows if (row.method, row.fold) == ("pooled", "d2"))
    assert alone["d1"].model_sha256 == by_hand("one", ["d1", "d2"])
    assert pooled.model_sha256 == by_hand("all", ["d0", "d1", "d2"], simulation={"partition": "iid", "devices": 1})


def test_dealt_devices_and_groups_that_name_absent_folders_are_compared(compare):
    simulation = {"partition": "iid", "devices": 4, "groups": [{"names": ["unseen", "device1"], "link": "lte"}]}
    found = compare(job(simulation=simulation), only=["d2"], baselines=["alone", "pooled"], alone=2)
    assert [(row.method, row.result.state, list(row.result.domains)) for row in found.rows] == [
        (name, "done", ["d2"]) for name in ("fedavg", "pooled", "alone", "alone")
    ]


def test_regression_is_chosen_and_ranked_by_the_least_error(compare, tmp_path):
    regression = {"kind": "table", "task": "regression", "channels": ["a"], "label": "b", "classes": []}
    found = compare(job(data=regression | {"window": None, "stride": None}), grid=RATES, only=["d0", "d1"], plots=True)
    standing = found.standings["fedavg"]
    assert [row.chosen for row in found.rows] == [True, False] * 2
    assert (found.metric, standing.worst) == ("mae", max(row.result.holdout["mae"] for row in found.rows[::2]))
    assert [path.name for path in (tmp_path / "fleet").glob("*.png")] == ["compare.png"]


def test_names_stay_text_and_a_folder_that_cannot_be_used_is_named(compare, data, tmp_path):
    (data / "d0").rename(data / "=1+$\\x$")
    toys.write_waves(data / "tiny", 0, rows=16)
    found = compare(data=data, only=["=1+$\\x$"], methods={"@$\\y$": {}}, plots=True)
    [row] = table(tmp_path / "fleet")
    assert (row["method"], row["fold"], row["worst_domain"]) == ("'@$\\y$", "'=1+$\\x$", "'=1+$\\x$")
    assert found.notes[0] == "tiny takes no part: it has 3 usable samples, and a device needs 10"


@pytest.fixture
def fleets(monkeypatch):
    """Of each trial: for every training device, its samples and how many of them have a label."""

    def counting(runner, work, program, *more):
        data, counts = read(runner, work, program, *more)
        if work.task.plan == "survey":
            found.setdefault(work.task.series, {})[work.device] = len(data.train), len(labelled(data.train))
        return data, counts

    found, read = {}, Runner._read
    monkeypatch.setattr(Runner, "_read", counting)
    return found.values()


def test_the_baselines_have_only_the_labels_that_the_fleet_has(compare, waves, fleets):
    compare(job(simulation={"labels": 0.3}), folds="holdout", baselines=("alone", "pooled"), alone=1)
    fleet, pooled, alone = fleets
    labels = sum(count for _, count in fleet.values())
    assert labels == pytest.approx(
        0.3 * sum(len(toys.samples(waves / name, job(), "train")[1]) for name in fleet), abs=3
    )
    assert pooled == {"device0": (labels, labels)}
    assert alone.items() < fleet.items()


def test_a_device_with_no_labels_trains_only_under_methods_that_need_none(compare, data, fleets):
    (data / "d0/waves.csv").write_text((data / "d0/waves.csv").read_text().replace("label", "remark"))
    the_job = job(training={"method": "consistency"})
    found = compare(the_job, data, ("fedavg", "consistency"), only=["d1"], baselines=("pooled",))
    plain, both, pooled = fleets
    assert (set(plain), set(both), both["d0"][1]) == ({"d2"}, {"d0", "d2"}, 0)
    assert pooled["device0"] == (both["d0"][0] + both["d2"][0], both["d2"][1])
    assert ({row.result.state for row in found.rows}, "too few labels on d0:" in found.notes[0]) == ({"done"}, True)


def test_a_model_that_cannot_be_built_is_refused_before_any_trial(compare):
    with pytest.raises(FedgeError, match="hiden"):
        compare(methods={"good": {}, "bad": {"model.args.hiden": [3]}})
    assert compare.ran == []
