"""Anomaly detection, from files with no labels to a board's own threshold."""

import json
import shutil
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec import msgpack

import fedge
import toys
from fedge import Fleet, parse_job
from fedge_agent import scoring
from fedge_agent.data.folder import Files
from fedge_agent.examination import examine
from fedge_agent.releases import Held
from fedge_agent.shelf import Shelf
from fedge_agent.tasks import answers_for
from fedge_agent.updater import Examine
from fedge_coordinator.releases import fitness
from fedge_coordinator.releases.exporting import with_kit
from fedge_coordinator.releases.releasing import packed
from fedge_coordinator.store import Store
from fedge_core import verdict
from fedge_core.errors import JobError
from fedge_core.job import Data
from fedge_core.release import Aim, Bounds, signed
from fedge_core.runtime import open_session
from fedge_learning import histograms, thresholds
from fedge_learning.choice import settled
from fedge_learning.network import Network
from fedge_learning.rounds import device, hyper
from fedge_learning.symmetric import halved, whole
from fedge_learning.tasks.anomaly import THRESHOLD
from fedge_sim.simulation import boards_in

DATA = {"kind": "table", "task": "anomaly", "channels": ["speed", "power", "error"], "normal": ["ok"]}
TABLE = {"kind": "table", "channels": ["speed"], "classes": ["ok", "worn"]}


def job(**sections):
    return parse_job({"name": "pumps", "data": DATA, "model": {"args": {"components": 3}}} | sections)


def running(random, count, noise=1.0):
    """At one of two speeds, with the power that goes with it, and never an error code."""
    speed = random.choice([20.0, 60.0], count)
    return np.c_[
        speed + random.normal(0, noise, count), 3 * speed + random.normal(0, 3 * noise, count), np.zeros(count)
    ]


def stalled(random, count):
    """Between the two speeds, which one Gaussian would take for the most normal of all."""
    return [40, 120, 0] + random.normal(0, 1, (count, 3)) * [1, 3, 0]


def write(folder, x, labels=None):
    folder.mkdir(parents=True)
    np.savez(folder / "rows.npz", x=x, **({"y": labels} if labels else {}))
    return folder


def scores(model, x):
    return open_session(model).run(["score"], {"x": np.float32(x)})[0][:, 0]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The training devices have no labels, and 2% of their rows are faults."""
    folder, random = tmp_path_factory.mktemp("anomalies"), np.random.default_rng(0)
    for name in "a", "b":
        write(folder / "data" / name, np.r_[stalled(random, 12), running(random, 588)])
    write(folder / "data/new", np.r_[running(random, 200), stalled(random, 20)], ["ok"] * 200 + ["stalled"] * 20)
    assert toys.run(folder / "fleet", folder / "data", job(evaluation={"holdout": ["new"]})).state == "done"
    fleet = Fleet(folder / "fleet")
    fleet.export(fleet.dir / "m.onnx")
    return fleet


@pytest.fixture(scope="module")
def examined(fleet):
    """Has a board with these rows examine the int8 release. Gives its findings, and the fleet's file and its own."""
    with Store(fleet.dir) as store:
        run, blobs = fitness.exportable(store, None, int8=True)
    model, kit = with_kit(run, blobs, "int8", fleet.dir / "graphs")
    manifest, parts = packed(model, "int8", run, run.job.data, toys.model(fleet.dir), kit)
    shelf, held = Shelf(fleet.dir / "shelf", False), Held(signed(msgpack.encode(manifest), bytes(32)))
    for part in parts:
        shelf.put(part)

    def examined(folder, x):
        found = examine(Examine(Aim(1, 1, bytes(32), Bounds()), held, None, True), shelf, Files(write(folder, x)))
        return found, model, found.own.model and shelf.get(found.own.model)

    return examined


def test_faults_among_the_training_data_are_not_learnt(fleet):
    status = fleet.status()
    assert status.holdout["auroc"] == status.holdout["caught"] == 1
    assert status.holdout["passed"] > 0.98
    assert status.holdout_domains["new"] == status.holdout
    assert status.validation.keys() == {"passed", "loss"}


def test_a_job_with_labels_goes_on_from_an_earlier_run(fleet, tmp_path):
    shutil.copytree(fleet.dir, tmp_path / "fleet")
    again = job(model={"args": {"components": 3}, "weights": "run:1"}, evaluation={"holdout": ["new"]})
    status = toys.run(tmp_path / "fleet", fleet.dir.parent / "data", again)
    assert (status.run, status.holdout["caught"], status.holdout["passed"]) == (2, 1, pytest.approx(1, abs=0.01))


def test_the_file_flags_a_column_that_never_varied_and_a_missing_value(fleet):
    x = np.float32([[20, 60, 0], [20, 60, 1], [20, np.nan, 0], [20, 180, 0]])
    score, anomalous = open_session((fleet.dir / "m.onnx").read_bytes()).run(None, {"x": x})
    assert anomalous[:, 0].tolist() == (score[:, 0] > 1).tolist() == [0, 1, 1, 1]
    assert "5 of the latest 8" in (fleet.dir / "m.card.md").read_text()


def test_predict_gives_one_alarm_for_a_fault_and_none_for_a_glitch(fleet, tmp_path):
    x = np.tile([20.0, 60, 0], (60, 1))
    x[5], x[20:30] = [40, 120, 0], [40, 120, 0]
    found = list(fedge.predict(fleet.dir / "m.onnx", write(tmp_path / "log", x)))
    assert [each.row for each in found if each.anomalous] == [6, *range(21, 31)]
    assert [(each.row, each.alarm) for each in found if each.alarm in ("start", "end")] == [(25, "start"), (40, "end")]


def test_int8_keeps_the_scores_of_faults_far_beyond_what_it_was_calibrated_on(fleet, examined, tmp_path):
    x = np.r_[stalled(np.random.default_rng(1), 20), [[20, 60, 9], [400, 60, 0]]]
    rounded, exact = examined(tmp_path / "board", x)[1], (fleet.dir / "m.onnx").read_bytes()
    assert scores(rounded, x) == pytest.approx(scores(exact, x), rel=0.05)


def test_a_noisier_board_with_no_labels_fits_its_own_threshold_and_is_a_canary(examined, tmp_path):
    random = np.random.default_rng(1)
    found, fleets, own = examined(tmp_path / "board", np.r_[stalled(random, 6), running(random, 394, 5)])
    later, errors = running(random, 1000, 5), running(random, 20, 5) + np.array([0, 0, 3])
    assert (scores(own, later) > 1).mean() < 0.01 < 0.1 < (scores(fleets, later) > 1).mean()
    assert (scores(own, errors) > 1).all()
    assert found.report.verdict == "sound"
    assert verdict.doubt(found.report.evidence, Bounds()) is None


def test_a_board_that_is_faulty_already_does_not_take_that_for_normal(examined, tmp_path):
    found, _, own = examined(tmp_path / "board", running(np.random.default_rng(1), 300) + np.array([0, 0, 2]))
    assert (own, found.own.fitted.note) == (None, thresholds.FAR)
    assert "not shown to be better than chance" in verdict.doubt(found.report.evidence, Bounds()).reason


@pytest.mark.parametrize("healthy", [0, 40])
def test_a_mild_fault_that_began_on_the_board_stays_an_anomaly_and_a_site_that_was_always_so_does_not(
    examined, tmp_path, healthy
):
    x = running(np.random.default_rng(1), 300)
    x[healthy:, 2] = 0.4
    found, fleets, own = examined(tmp_path / "board", x)
    assert 1 < scores(fleets, x[healthy:]).min() < scores(fleets, x[healthy:]).max() < thresholds.FARTHEST
    assert (scores(own or fleets, x[healthy:]) > 1).tolist() == [bool(healthy)] * (300 - healthy)
    assert found.own.fitted.note == thresholds.RISEN * bool(healthy)


def test_a_release_that_takes_a_boards_present_fault_for_normal_is_worse(tmp_path):
    class Release:
        """Its score is a row's error code, over a threshold."""

        spec, unseen, milliseconds = job().data, True, 0.0
        manifest, task = SimpleNamespace(validation=0.0), answers_for(spec)

        def __init__(self, threshold):
            self.threshold = threshold

        def __call__(self, x):
            return {"score": x[:, 2:] / self.threshold}

    def harm(new, old):
        return verdict.harm(scoring.evidence(Release(new), Release(old), board), Bounds(), verdict.CANARY)

    board = Files(write(tmp_path / "board", np.c_[np.zeros((200, 2)), [0.5] * 170 + [5] * 30]))
    assert "85.0% against 100.0%" in harm(10, 1)
    assert not harm(2, 1)
    assert "15.0% against 100.0%" in harm(0.1, 1)


def test_a_threshold_goes_by_the_tail_of_the_way_of_running_that_scores_highest():
    one = np.exp([NormalDist(0, 0.05).inv_cdf((at + 0.5) / 300) for at in range(300)])
    assert 3 * one.max() < threshold(np.r_[one, one, 3 * one]) < 4


def test_labelled_faults_are_still_scored_when_data_is_dealt_to_simulated_devices(tmp_path):
    write(tmp_path / "pump", np.zeros((120, 3)), ["ok"] * 100 + ["worn"] * 20)
    the_job = job(simulation={"partition": "iid", "devices": 2})
    dealt = [board.source.dataset(the_job.data, 0.15) for board in boards_in(tmp_path, the_job)[0].values()]
    assert [sum(getattr(each, split).labels[:].sum() for each in dealt) for split in ("train", "validation")] == [0, 20]


def test_auroc_from_histograms_is_that_of_the_scores_themselves():
    normal, anomalous = np.exp(np.random.default_rng(0).normal([[0], [0.3]], 0.3, (2, 2000)))
    counts = (histograms.binned(torch.tensor(each)[:, None]).sum(0).numpy() for each in (normal, anomalous))
    assert histograms.auroc(*counts) == pytest.approx((anomalous[:, None] > normal).mean(), abs=5e-4)


def threshold(distances, usual=None, fresh=()):
    counts = (histograms.binned(torch.tensor(each).reshape(-1, 1)).sum(0) for each in (distances, fresh))
    return thresholds.fitted(Data(kind="arrays", task="anomaly", shape=(1,)), *counts, usual)[THRESHOLD].item()


def test_a_threshold_lies_four_deviations_up_whatever_a_few_faults_score():
    clean = np.exp([NormalDist(0, 0.2).inv_cdf((at + 0.5) / 1000) for at in range(1000)])
    assert threshold(clean) == pytest.approx(np.exp(0.8), rel=0.01)
    assert threshold(np.r_[clean, [500] * 10]) < np.exp(0.86)
    assert threshold(clean, fresh=np.r_[1.3 * clean, [500] * 100]) == pytest.approx(1.3 * np.exp(0.8), rel=0.03)
    assert threshold(np.r_[clean, [500] * 300], usual=torch.tensor(0.2)) < 6  # on a board


def test_a_device_withholds_a_cluster_of_nine_and_never_sends_the_same_sums_twice():
    the_job = settled(job(data=DATA | {"contamination": 0}))
    routine = device(network := Network(the_job, None), the_job)
    model = network.tensors() | {f"hyper/{name}": torch.tensor(value) for name, value in hyper(the_job, 5).items()}
    model["model/centres"][1, 0] = 50
    x = torch.tensor([[1.0, 0, 0]] * 23 + [[51.0, 0, 0]] * 9)

    def sums():
        tensors = model | routine.tensors | {"batch/x": x, "batch/y": torch.zeros(32), "batch/mask": torch.ones(32)}
        for stage in routine.stages:
            tensors |= routine.functions[stage.graph](tensors)
        return tensors["local/sums"], tensors["local/products"]

    (first, products), (second, _) = sums(), sums()
    assert first[0].any()
    assert not first[1:].any()
    assert not products[1:].any()
    assert not torch.equal(first, second)


@pytest.mark.parametrize("size", [1, 2, 5, 6])
def test_half_a_symmetric_matrix_gives_the_whole(size):
    matrices = (roots := torch.randn(2, size, size)) + roots.mT
    assert np.array_equal(whole(halved(matrices).numpy()), matrices)


@pytest.mark.parametrize("model", [{}, {"mel_bands": 8, "mel_frame": 64}])
def test_a_faint_tone_stands_out_in_the_figures_of_a_signal(model):
    data = {"task": "anomaly", "channels": ["a"], "window": 2048, "rate": 1000}
    network = Network(settled(job(data=data, model=model)), None)
    noise = torch.randn(2, 1, 2048, generator=torch.Generator().manual_seed(0))
    x = torch.cat([noise, noise[:1] + 0.8 * torch.sin(torch.arange(2048) * 0.6)])
    plain, other, toned = network.module.figures(network.front(network.tensors(), x))
    assert (toned - plain).max() > 2 * (other - plain).max()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"privacy": {"epsilon": 8}}, "privacy.epsilon cannot go with"),
        ({"aggregation": {"rule": "median"}}, "aggregation.rule cannot go with"),
        ({"continual": {"new_samples": 100}}, "would learn a slow fault as normal"),
        ({"training": {"method": "fedavg"}}, 'its method is "mixture"'),
        ({"data": TABLE, "training": {"method": "default+mixture"}}, '"mixture" finds anomalies'),
        ({"model": {"name": "mlp"}}, 'its model is "mixture"'),
        ({"data": {"task": "anomaly", "kind": "images", "shape": [3, 8, 8]}}, "needs model.backbone"),
        ({"data": DATA | {"classes": ["ok", "worn"]}}, "list the normal ones in data.normal"),
        ({"data": DATA | {"task": "regression"}}, 'data.normal goes with data.task = "anomaly"'),
        ({"data": DATA | {"alarms": {"start": 5, "within": 4}}}, "cannot be less than"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(sections, message):
    with pytest.raises(JobError, match=message):
        job(**sections)


@pytest.mark.parametrize(
    ("labels", "options", "normal"),
    [
        (None, {}, ()),
        (["worn", "worn", "OK"], {"task": "anomaly"}, ("OK",)),
        (["a", "b"], {"normal": "b"}, ("b",)),
        (["a", "b", "b"], {"task": "anomaly"}, ("b",)),
        (["", "", "", "worn"], {"task": "anomaly"}, ("normal",)),  # only the faults are marked
    ],
)
def test_init_finds_anomalies_where_there_are_no_labels_or_it_is_asked_to(tmp_path, labels, options, normal):
    for name in "pump1", "pump2":
        (tmp_path / name).mkdir()
        rows = running(np.random.default_rng(0), 90)[:, :2].round(2).tolist()
        named = labels if name == "pump1" else None  # the other device has no such column
        lines = [["speed", "power", *["label"] * bool(named)]]
        lines += [[*row, *([named[at % len(named)]] if named else [])] for at, row in enumerate(rows)]
        (tmp_path / name / "log.csv").write_text("".join(json.dumps(line)[1:-1] + "\n" for line in lines))
    advice = fedge.init(tmp_path, **options)
    assert (advice.job.data.task, advice.job.data.normal) == ("anomaly", normal)
    assert advice.job.data.channels == ("speed", "power")
    assert [problem[:18] for problem in advice.problems] == ["no label was found"] * (not labels)


def test_init_guesses_what_is_normal_without_the_held_out_devices(tmp_path):
    for name, labels in ("pump1", ["idle", "idle", "rubs"] * 30), ("pump2", ["rubs"] * 200):
        (tmp_path / name).mkdir()
        rows = zip(running(np.random.default_rng(0), len(labels))[:, 0], labels, strict=True)
        (tmp_path / name / "log.csv").write_text("speed,label\n" + "".join(f"{x:.2f},{y}\n" for x, y in rows))
    advice = fedge.init(tmp_path, task="anomaly", holdout=["pump2"])
    assert advice.job.data.normal == ("idle",)
    assert "left out" not in advice.found
