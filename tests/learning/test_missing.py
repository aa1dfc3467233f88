"""A fleet in which one device has no labels and another lacks a channel, from training to the exported file."""

import numpy as np
import pytest
import torch

import fedge
import toys
from fedge import card
from fedge_core.learner import Tally
from fedge_core.runtime import open_session
from fedge_learning import figures, scales
from fedge_learning.choice import methods_of, settled
from fedge_learning.front import front_of
from fedge_learning.methods import blackout, randomize
from fedge_learning.network import Network

AXES = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]


def drop_column(folder, at):
    rows = [line.split(",") for line in (folder / "waves.csv").read_text().splitlines()]
    (folder / "waves.csv").write_text("".join(",".join(row[:at] + row[at + 1 :]) + "\n" for row in rows))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """No device has channel c. d1 and the held-out device lack b, and d2 has no labels."""
    folder = tmp_path_factory.mktemp("missing")
    data = toys.write_fleet(folder / "data")
    for name, column in {"d1": 1, "unseen": 1, "d2": 2}.items():
        drop_column(data / name, column)
    keys = {"channels": ["a", "b", "c"], "optional": ["b", "c"], "unlabelled": True}
    job = toys.job(
        data=keys, training={"rounds": 8}, export={"calibrate": True, "tolerance": 10}, simulation={"labels": 0.3}
    )
    return folder, job, toys.run(folder / "fleet", data, job)


def test_every_device_trains_and_none_is_called_odd(run):
    folder, _, status = run
    assert (status.state, status.holdout["accuracy"] > 0.9) == ("done", True)
    history = fedge.Fleet(folder / "fleet").history()
    assert {entry.counted for entry in history if entry.kind == "train"} == {("d0", "d1", "d2")}
    assert all(note.startswith("took ") for device in status.devices for note in device.notes)
    assert toys.model(folder / "fleet")["shared/consistency/confidence"].min() > 1 / 3


def test_a_channel_is_normalized_by_the_devices_that_have_it(run):
    folder, job, _ = run
    b = np.concatenate([toys.samples(folder / "data" / name, job, "train")[0][:, 1] for name in ("d0", "d2")])
    model = toys.model(folder / "fleet")
    assert (model["input/mean"][1, 0], model["input/std"][1, 0]) == pytest.approx((b.mean(), b.std()), rel=1e-3)


@pytest.mark.parametrize("int8", [False, True])
def test_the_exported_file_takes_nan_for_an_absent_channel(run, int8):
    folder, job, _ = run
    path = fedge.Fleet(folder / "fleet").export(folder / "model.onnx", int8=int8)
    session, (x, y) = open_session(path.read_bytes()), toys.samples(folder / "data/unseen", job, "all")
    chances, novelty = session.run(None, {"x": x})
    assert (chances.argmax(1) == y).mean() > 0.9
    assert np.median(novelty) < 1
    x[:, 1, 1:], x[:, 2] = 5000, 7  # b has one NaN left, and no weight has been trained on c
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], chances)
    assert "`b` (optional)" in card.path_of(path).read_text()
    assert next(fedge.predict(path, folder / "data/unseen")).label == "slow"


def test_a_channel_that_a_run_never_had_cannot_stop_being_optional(run):
    later = toys.job(data={"channels": ["a", "b", "c"]}, model={"weights": "run:1"})
    with pytest.raises(fedge.FedgeError, match=r"no device of run 1 had c, .* keep data.optional"):
        toys.run(run[0] / "fleet", run[0] / "data", later)


def surveyed_again(job, used, **sums):
    """What a later run proposes, where each channel has 100 values of mean 5 and deviation 2."""
    model = {name: value.numpy() for name, value in front_of(job).tensors().items()} | {"input/used": np.float32(used)}
    each = np.ones(job.data.sample_shape[0])
    totals = {figures.MOMENTS: np.outer([100, 500, 2900], each), figures.PRESENT: 100 * each}
    totals |= {figures.SAMPLES: np.array([50, 50, 0])} | {getattr(figures, name): value for name, value in sums.items()}
    found = scales.server(job, Tally(totals, (), model, {}, 0), False).values
    return {name.removeprefix("input/"): value.ravel().tolist() for name, value in found.items()}


def test_a_later_run_wakes_a_tables_new_category_and_a_column_that_has_begun_to_vary():
    data = {"kind": "table", "channels": ["a", "b"], "categories": {"month": ["may", "june", "july"]}}
    job = fedge.parse_job({"name": "job", "data": data | {"classes": toys.CLASSES}, "model": {"weights": "run:1"}})
    found = surveyed_again(job, [1, 0, 0, 0, 1, 0, 0], CATEGORIES=np.array([0, 100, 0]))
    assert found == {"used": [1, 1, 0, 0, 1, 1, 0], "mean": [0, 5, 0], "std": [1, 2, 1]}


def test_a_later_run_scales_the_bands_of_a_sensor_that_has_been_added():
    model = {"mel_bands": 2, "mel_frame": 16, "weights": "run:1"}
    job = toys.job(data={"optional": ["b"], "rate": 100}, model=model)
    found = surveyed_again(job, [[1], [0]], BANDS=np.outer([100, 700, 5800], np.ones(4)))
    assert (found["used"], found["mean"], found["mel/std"]) == ([1, 1], [0, 5], [1, 1, 3, 3])
    assert found["mel/mean"] == pytest.approx([0, 0, *[7 - np.log(4)] * 2])


def hooks_of(module, **data):
    job = settled(toys.job(data={"channels": AXES} | data))
    [settings] = (settings for method, settings in methods_of(job) if method.device is module.device)
    return module.device(network := Network(job, None), job, settings), network.tensors()


def test_blackout_takes_a_sensors_axes_together_and_leaves_something():
    hooks, tensors = hooks_of(blackout, optional=AXES)
    x = torch.ones(2000, 6, 16)
    x[1000:, 3:] = torch.nan
    with torch.random.fork_rng():
        torch.manual_seed(0)
        absent = hooks.augment(tensors, x).isnan()[:, :, 0]
    assert absent.unique(dim=0).int().tolist() == [[0] * 6, [0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]]
    assert absent[:1000].float().mean().item() == pytest.approx(0.25 * 0.75, abs=0.03)


def test_turning_a_sensor_does_not_spread_an_absent_axis():
    hooks, tensors = hooks_of(randomize, optional=["acc_z"])
    x = torch.ones(20, 6, 16)
    x[:, 2] = torch.nan
    assert torch.equal(hooks.augment(tensors, x).isnan(), x.isnan())


def test_an_absent_channels_bands_are_zero():
    job = toys.job(data={"optional": ["a"], "rate": 100}, model={"mel_bands": 3, "mel_frame": 16})
    front, x = Network(job, None).front, torch.randn(1, 2, 16).repeat(2, 1, 1)
    x[1, 0, 5] = torch.nan
    whole, lacking = front(front.tensors(), x)
    assert (whole[:3].all(), lacking[:3].any()) == (True, False)
    torch.testing.assert_close(whole[3:], lacking[3:])
