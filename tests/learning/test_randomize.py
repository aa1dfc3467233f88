"""Domain randomization, label smoothing, and the default recipe that is made of them."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import toys
from fedge_core.errors import JobError
from fedge_export.compiler import compile_function
from fedge_learning import distortions
from fedge_learning.choice import methods_of, settled
from fedge_learning.front import MEAN, STD
from fedge_learning.learner import example_batch
from fedge_learning.network import Network
from fedge_learning.step import backward

MOTION = {"channels": ["acc_x", "acc_y", "acc_z", "heat", "gx", "gy", "gz"], "window": 32}
NO_SERIES = {"channels": [], "window": None, "stride": None}
KINDS = {
    "motion": {"data": MOTION},
    "vibration": {"data": MOTION | {"rate": 1000}},
    "sound": {"data": {"window": 256, "rate": 8000}, "model": {"mel_bands": 8, "mel_frame": 64}},
    "images": {"data": NO_SERIES | {"kind": "images", "shape": [3, 10, 12]}, "model": {"name": "cnn2d"}},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def hooks_of(job):
    network = Network(job := settled(job), None)
    return network, [method.device(network, job, settings) for method, settings in methods_of(job) if method.device]


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        (["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"], [(0, 1, 2), (3, 4, 5)]),
        (["z", "heat", "X", "y"], [(2, 3, 0)]),
        (["Axis X (g)", "Axis Y (g)", "Axis Z (g)"], [(0, 1, 2)]),
        (["x_max", "y_max", "z_max", "x", "y"], [(0, 1, 2)]),
        (["max", "may", "lux"], []),
    ],
)
def test_a_sensors_axes_are_found_by_their_names(channels, expected):
    assert distortions.triples(channels) == expected


def test_all_of_a_windows_sensors_make_one_proper_turn_of_the_size_asked_for():
    x = torch.zeros(4000, 7, 3)
    x[:, [0, 1, 2]], x[:, [6, 4, 5]], x[:, 3] = torch.eye(3), 2 * torch.eye(3), 7
    found = distortions.turned(x, [(0, 1, 2), (6, 4, 5)], 10, torch.zeros(7, 1), torch.ones(7, 1))
    turn = found[:, :3]
    torch.testing.assert_close(turn @ turn.mT, torch.eye(3).expand_as(turn), atol=1e-5, rtol=0)
    assert (turn.det() > 0).all()
    torch.testing.assert_close(found[:, [6, 4, 5]], 2 * turn)
    assert (found[:, 3] == 7).all()
    angle = ((turn.diagonal(dim1=1, dim2=2).sum(1) - 1) / 2).clamp(max=1).acos().rad2deg()
    assert angle.square().mean().sqrt() == pytest.approx(10 * 3**0.5, rel=0.04)


def test_gravity_turns_but_a_converters_zero_does_not():
    def stray(mean, std):
        mean, std = torch.tensor(mean)[:, None], torch.full((3, 1), std)
        found = distortions.turned(mean.expand(2000, 3, 1), [(0, 1, 2)], 10, mean, std)
        return (found - mean).square().sum(1).mean().sqrt().item()

    arc = np.radians(10) * 2**0.5  # two of the three axes move a vector
    assert stray([1.0, 0, 0], 0.4) == pytest.approx(arc, rel=0.06)
    assert stray([2048.0] * 3, 50.0) == pytest.approx(arc * 2 * 50 * 3**0.5, rel=0.06)


def test_a_triple_with_a_dead_axis_is_not_turned():
    std = torch.tensor([500.0, 500, 1, 2, 3, 1])[:, None]
    x = torch.randn(50, 6, 8) * std * (torch.arange(6) != 2)[:, None]
    found = distortions.turned(x, [(0, 1, 2), (3, 4, 5)], 14, torch.zeros(6, 1), std)
    assert torch.equal(found[:, :3], x[:, :3])
    assert (found[:, 3:] != x[:, 3:]).all()


def test_a_hastened_window_is_the_same_signal_at_another_speed():
    time = np.arange(101.0)
    x = torch.tensor(np.stack([time, np.sin(time / 3)])).float().expand(500, 2, 101)
    found = distortions.hastened(x, 0.2).numpy()
    speeds = found[:, 0, 51] - found[:, 0, 50]
    assert (np.log(speeds.min()), np.log(speeds.max())) == pytest.approx((-0.2, 0.2), abs=0.01)
    for window, speed in zip(found[:20], speeds, strict=False):
        places = 100 - np.abs(100 - np.abs(50 + speed * (time - 50)))
        np.testing.assert_allclose(window[1], np.interp(places, time, np.sin(time / 3)), atol=1e-3)


def test_gain_changes_the_swing_and_leaves_the_mean():
    x = (torch.randn(1, 2, 64) + 100).expand(2000, 2, 64)
    found = distortions.amplified(x, 0.3, 0, 0, 0)
    torch.testing.assert_close(found.mean(2), x.mean(2))
    gains = (found.std(2) / x.std(2)).log()
    torch.testing.assert_close(gains[:, 0], gains[:, 1], atol=1e-4, rtol=0)
    assert (gains.min(), gains.max()) == pytest.approx((-0.3, 0.3), abs=0.01)


def test_noise_is_in_proportion_to_the_swing_and_tilt_favours_one_end_of_the_spectrum():
    x = 5 * torch.tensor([1.0, -1.0]).repeat(500, 1, 200)
    added = (distortions.amplified(x, 0, 0, 0, 0.3) - x).std(2) / 5
    assert added.max() == pytest.approx(0.3, rel=0.1)
    highest = distortions.amplified(x, 0, 0, 0.5, 0)[:, 0, 2] / 5
    assert (highest.min(), highest.max()) == pytest.approx((0.5 / 1.25**0.5, 1.5 / 1.25**0.5), abs=0.02)


def test_images_are_never_turned_and_flipped_only_if_asked():
    across = torch.arange(20.0).expand(200, 1, 16, 20)
    found = distortions.reframed(across, distortions.view_of(across, 0.15, 0.07, False))
    torch.testing.assert_close(found, found[:, :, :1].expand_as(found))
    assert (found.diff(dim=3) > -1e-4).all()
    assert found[:, 0, 0, 10].std() > 0.5
    flipped = distortions.reframed(across, distortions.view_of(across, 0, 0, True))[:, 0, 0, 0] == 19
    assert flipped.float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_told_from_the_job_compiles_and_leaves_a_quarter_untouched(kind):
    job = toys.job(**KINDS[kind], training={"batch_size": 400})
    assert settled(job).methods["randomize"]["kind"] == kind
    network, [randomize, _] = hooks_of(job)
    tensors = network.tensors() | example_batch(job, network.tensors())
    same = (randomize.augment(tensors, tensors["batch/x"]) == tensors["batch/x"]).flatten(1).all(1)
    assert same.float().mean() == pytest.approx(0.25, abs=0.07)
    assert compile_function(lambda given: {"batch/x": randomize.augment(given, given["batch/x"])}, tensors)


def randomized(job, samples, given=()):
    """As the model sees them, with the same draws each time."""
    network, [randomize, _] = hooks_of(job)
    tensors = network.tensors() | dict(given) | {"batch/x": samples}
    torch.manual_seed(0)
    return network.front(tensors, randomize.augment(tensors, samples))


@pytest.mark.parametrize("glitch", [65535, 3.4e38])
def test_a_glitch_is_randomized_as_the_model_sees_it_and_swamps_nothing(glitch):
    job, x = toys.job(**KINDS["vibration"]), torch.randn(64, 7, 32)
    found, clipped = (
        randomized(job, x.index_fill(2, torch.tensor(5), value), {"input/limit": torch.tensor(30.0)})
        for value in (glitch, 30)
    )
    torch.testing.assert_close(found, clipped)
    assert found[:, :, 8:].std() < 2


@pytest.mark.parametrize(("kind", "unit", "zero"), [("motion", 50, 2048), ("images", 1e-3, 0)])
def test_samples_that_are_not_normalized_change_by_as_much_as_if_they_were(kind, unit, zero):
    usual, raw = (toys.job(**KINDS[kind] | {"data": KINDS[kind]["data"] | {"normalize": n}}) for n in (True, False))
    x = torch.randn(256, *usual.data.sample_shape) * unit + zero
    scales = {name: torch.full_like(x[0, :, :1].amax(-1, True), v) for name, v in [(MEAN, zero), (STD, unit)]}
    found = (randomized(raw, x) - zero) / unit
    torch.testing.assert_close(found, randomized(usual, x, scales), atol=0.06, rtol=0)
    network, [randomize, _] = hooks_of(raw)
    tensors = network.tensors() | {"batch/x": x[:1]}
    assert compile_function(lambda given: {"batch/x": randomize.augment(given, given["batch/x"])}, tensors)


def test_the_recipe_randomizes_arrays_whose_kind_is_given():
    arrays = NO_SERIES | {"kind": "arrays", "shape": [5, 20]}
    job = settled(toys.job(data=arrays, methods={"randomize": {"kind": "sound"}}))
    assert (job.training.method, job.methods["randomize"]["gain"]) == ("fedavgm+randomize+smoothing", 0.7)
    with pytest.raises(JobError, match=r"methods\.randomize\.kind"):
        settled(toys.job(data=arrays, methods={"randomize": {"kind": "noise"}}))


@pytest.mark.parametrize(
    "sections",
    [
        {"data": {"task": "regression", "classes": []}},
        {"data": NO_SERIES | {"kind": "table", "channels": ["x", "y", "z"]}, "model": {"name": "auto", "args": {}}},
        {"data": NO_SERIES | {"kind": "arrays", "shape": [5, 20]}},
    ],
)
def test_the_recipe_leaves_samples_alone_where_it_cannot_know_what_they_mean(sections):
    assert settled(toys.job(**sections)).training.method == "fedavgm"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"zoom": 0.1}, "no use for methods.randomize.zoom"),
        ({"kind": "images"}, "cannot take"),
        ({"rotation": 30}, "nothing for methods.randomize.rotation to turn"),
    ],
)
def test_settings_that_do_not_suit_the_samples_are_refused(settings, words):
    with pytest.raises(JobError, match=words):
        settled(toys.job(methods={"randomize": settings}))


def test_smoothing_is_torchs_label_smoothing_over_one_minus_the_share_on_a_device_with_all_classes():
    job = toys.job(training={"method": "smoothing"}, methods={"smoothing": {"share": 0.2}})
    network, hooks = hooks_of(job)
    tensors = network.tensors() | example_batch(job, network.tensors())
    tensors |= hooks[0].before.tensors
    lacking = tensors | {"batch/y": tensors["batch/y"].clamp(max=1)}
    torch.testing.assert_close(backward(network, lacking, hooks)[0], backward(network, lacking)[0])
    loss = cross_entropy(network.module(tensors["batch/x"]), tensors["batch/y"], label_smoothing=0.2) / 0.8
    expected = torch.autograd.grad(loss, list(network.module.parameters()))
    torch.testing.assert_close(tuple(backward(network, tensors, hooks)[0].values()), expected)


def test_the_recipe_still_tells_apart_classes_that_differ_in_what_it_randomizes(tmp_path):
    """Speeds 8% apart, and sizes 20% apart, where it varies speed by 20% and size by 30% or more."""
    random, time = np.random.default_rng(0), np.arange(1500)
    for name in "d0", "d1", "unseen":
        (tmp_path / "data" / name).mkdir(parents=True)
        with (tmp_path / "data" / name / "fan.csv").open("w") as file:
            print("x,y,z,label", file=file)
            for label, (speed, size) in zip(toys.CLASSES, [(1, 1), (1.08, 1), (1, 1.2)], strict=True):
                wave = size * np.sin(speed * time + random.uniform(0, 6))[:, None] * [0.5, 1, 0.7]
                np.savetxt(file, wave + random.normal(0, 0.05, wave.shape), f"%.3f,%.3f,%.3f,{label}")
    job = toys.job(data={"channels": list("xyz"), "window": 32, "stride": 5}, training={"rounds": 30})
    assert settled(job).methods["randomize"]["kind"] == "motion"
    assert toys.run(tmp_path / "fleet", tmp_path / "data", job).holdout["accuracy"] > 0.95
