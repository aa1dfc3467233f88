"""Whole runs on a frozen backbone: what is sent, what is trained, and what is exported."""

import shutil

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file
from threadpoolctl import threadpool_limits

import pretrained
import toys
from fedge_agent.data.files import load
from fedge_coordinator.programs import freezing
from fedge_coordinator.store import Store
from fedge_core.errors import JobError
from fedge_core.messages import Condition
from fedge_core.release_check import check_release
from fedge_learning.backbones.files import Files
from sites import TOP, Sites


@pytest.fixture
def fleet(tmp_path, tiny):
    with threadpool_limits(1):
        yield pretrained.fleet(tmp_path / "fleet", tiny)


@pytest.fixture(scope="module")
def size(tiny):
    """Of the tiny backbone, on the wire."""
    _, parts = pretrained.frozen(pretrained.job(tiny / "dino"), tiny / "graphs")
    assert len(parts) == 2
    return sum(map(len, parts.values()))


@pytest.fixture
def sites(tmp_path, tiny):
    with Sites(tmp_path / "sites", tiny / "data", {"site": ["d0", "d1"], "unseen": "unseen"}) as sites:
        (sites.folder / TOP / "graphs").symlink_to(tiny / "graphs")
        yield sites


def assert_export_is_what_was_scored(fleet, job, data, path):
    held = load(data / "unseen", job.data, 0).all
    x, y = held.take(np.arange(len(held)))
    session = onnxruntime.InferenceSession(fleet.export(path))
    check_release(path.read_bytes())
    [probabilities], [single] = session.run(None, {"x": x}), session.run(None, {"x": x[:1]})
    assert -np.log(probabilities[np.arange(len(y)), y]).mean() == pytest.approx(
        fleet.status().holdout["loss"], 2e-3, 1e-6
    )
    np.testing.assert_allclose(single, probabilities[:1], atol=1e-5)


def test_by_default_it_takes_one_round_and_resumes_and_exports_without_the_hub(
    fleet, tiny, tmp_path, size, monkeypatch
):
    job = pretrained.job("someone/dino")
    monkeypatch.setattr(freezing, "backbone_files", lambda model: Files(model.backbone, tiny / "dino"))
    status = fleet.simulate(job, tiny / "data", processes=1)
    assert (status.state, status.round) == ("done", 1)
    assert status.holdout["accuracy"] > 0.9
    assert 3 * size < status.bytes_down < 3 * size + 100_000

    monkeypatch.setattr(freezing, "backbone_files", None)
    assert fleet.simulate(job, tiny / "data", processes=1).run == status.run
    assert_export_is_what_was_scored(fleet, job, tiny / "data", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size < (tiny / "dino/model.safetensors").stat().st_size / 3


def test_a_later_run_neither_sends_nor_stores_the_weights_again_and_takes_steps_on_features(fleet, tiny, size):
    fleet.simulate(pretrained.job(tiny / "dino"), tiny / "data", processes=1)
    job = pretrained.job(tiny / "dino", training={"method": "fedavg", "rounds": 5})
    status = fleet.simulate(job, tiny / "data", processes=1)
    assert (status.run, status.round) == (2, 5)
    assert status.holdout["accuracy"] > 0.9
    assert status.bytes_down < 100_000 < size
    with Store(fleet.dir) as store:
        assert size < store._one("SELECT sum(length(data)) FROM blobs") < size + 100_000


def test_a_folder_counts_by_its_content_and_the_models_hash_covers_it(fleet, tiny, tmp_path):
    def run(folder, **model):
        job = pretrained.job(folder, model=model, training={"method": "fedavg", "rounds": 0}, data={"normalize": False})
        return fleet.simulate(job, tiny / "data", processes=1)

    first, moved = run(tiny / "dino"), shutil.copytree(tiny / "dino", tmp_path / "moved")
    assert run(moved).run == first.run
    other = run(pretrained.write_backbone(moved, seed=1))
    assert (other.run, other.model_sha256 == first.model_sha256) == (2, False)
    with pytest.raises(JobError, match="run 1 had another backbone"):
        run(moved, weights="run:1")


def test_the_torch_engine_trains_the_same_head(fleet, tiny):
    for engine in "onnx", "torch":
        fleet.simulate(pretrained.job(tiny / "dino", model={"engine": engine}), tiny / "data", processes=1)
    for name, value in toys.model(fleet.dir, 1).items():
        np.testing.assert_allclose(toys.model(fleet.dir, 2)[name], value, atol=1e-3)


def test_the_last_block_starts_from_its_pretrained_weights_and_learns(fleet, tiny, tmp_path):
    folder = pretrained.write_backbone(tmp_path / "resnet", pretrained.RESNET)
    job = pretrained.job(folder, model={"unfreeze": 1}, training={"rounds": 8, "lr": 0.1})
    assert fleet.simulate(job, tiny / "data", processes=1).holdout["accuracy"] > 0.9

    before, after = load_file(folder / "model.safetensors"), toys.model(fleet.dir)
    old, new = "encoder.stages.1.layers.0.layer.0.", "model/blocks.0.layer.0."
    kernel = before[old + "convolution.weight"]
    assert 0.005 < np.linalg.norm(after[new + "convolution.weight"] - kernel) / np.linalg.norm(kernel) < 0.5
    assert np.array_equal(after[new + "normalization.running_var"], before[old + "normalization.running_var"])
    assert_export_is_what_was_scored(fleet, job, tiny / "data", tmp_path / "model.onnx")


def test_a_transformers_last_block_trains_by_default(fleet, tiny):
    job = pretrained.job(tiny / "dino", model={"unfreeze": 1}, training={"rounds": 4})
    assert fleet.simulate(job, tiny / "data", processes=1).holdout["loss"] < 0.9 * np.log(3)


def test_a_gateway_fetches_the_weights_once_and_a_restart_loses_no_part(sites, fleet, tiny, size):
    job, sent = pretrained.job(tiny / "dino", training={"min_devices": 1}), dict.fromkeys(("site", "d0", "d1"), 0)

    def link(sender, receiver, frame):
        if receiver in sent and sender in (TOP, "site"):
            sent[receiver] += len(frame)
        return [0.01]

    sites.link = link
    sites.run(job, until=lambda: sites.nodes["d0"].progress.weights)
    assert len(sites.nodes["d0"].progress.weights.parts) == 1
    sites.start("d0")
    status, flat = sites.run(), fleet.simulate(job, tiny / "data", processes=1)
    assert status.holdout == pytest.approx(flat.holdout, abs=1e-3)
    assert all(size < each < 1.25 * size for each in sent.values())


def test_a_damaged_part_is_fetched_again(sites, tiny):
    sites.run(pretrained.job(tiny / "dino"))
    last = sites.nodes["unseen"].progress.weights.parts[-1]
    (sites.shelf("unseen").folder / last.hex()).write_bytes(b"worn out")
    sites.start("unseen")
    assert sites.run(pretrained.job(tiny / "dino", methods={"ridge": {"penalty": 1}})).state == "done"
    assert sites.shelf("unseen").get(last)


def test_a_board_that_is_too_small_is_told_so_and_sent_no_weights(sites, tiny):
    with Store(sites.folder / TOP) as store:
        store.set("simulated", 1)  # so that the virtual clock does not race a compiler's process
    sites.start("unseen", Condition(memory=92 << 20))
    status = sites.run(pretrained.job(tiny / "dino"))
    assert "may take 92 MiB, and needs at least" in status.detail
    assert not sites.nodes["unseen"].progress.weights


def test_a_slow_boards_first_task_is_waited_for_beyond_the_deadline_and_no_later_one(sites, tiny):
    sites.graph_seconds["d1"] = 100
    sites.run(pretrained.job(tiny / "dino"))
    answered = {entry.kind: sorted(entry.counted) for entry in sites.fleet("site").history()}
    assert (answered["survey"], answered["train"]) == (["d0", "d1"], ["d0"])
