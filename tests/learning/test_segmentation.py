import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fedge
import shapes
import toys
from fedge_agent import scoring
from fedge_agent.data.folder import Files
from fedge_agent.prediction import Prediction
from fedge_agent.tasks import answers_for
from fedge_core import verdict
from fedge_core.errors import FedgeError, JobError
from fedge_core.release import Bounds
from fedge_learning.choice import methods_of, settled
from fedge_learning.network import Network
from fedge_learning.tasks import task_of

TINY = shapes.job(data={"shape": [1, 2, 3]}).data
TRUTH = np.array([[[0, 0, 0], [1, 1, 255]]], np.uint8)
ANSWER = np.array([[[0, 0, 1], [1, 1, 2]]])


def scores_of(classes):
    return 9 * np.eye(3, dtype=np.float32)[classes].transpose(0, 3, 1, 2)


def test_metrics_come_from_pixels_that_are_neither_void_nor_padding():
    task, batch = task_of(TINY), {"batch/y": torch.tensor(TRUTH.repeat(2, 0)), "batch/mask": torch.tensor([1.0, 0])}
    outputs = torch.tensor(scores_of(np.concatenate([ANSWER, 0 * ANSWER])))
    sums = task.score(batch, outputs)
    found = task.metrics({name: value.numpy() for name, value in sums.items()})
    # Each of two classes has 2 pixels right, of 3 in the union and 5 in the sum. The third is only at the void pixel.
    expected = {"miou": 2 / 3, "dice": 4 / 5, "pixel_accuracy": 4 / 5, "baseline_miou": 3 / 5 / 2}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert task.brief(sums)["miou"] == pytest.approx(2 / 3)
    assert task.error(task.marks(batch, [outputs]).numpy(), 1) == pytest.approx(1 / 3)


def test_a_void_pixel_teaches_nothing_and_a_smaller_class_counts_more():
    outputs = torch.zeros(2, 3, 2, 3, requires_grad=True)
    batch = {"batch/y": torch.tensor(np.concatenate([TRUTH, TRUTH * 0 + 255]))}
    task_of(TINY).losses(batch, outputs).sum().backward()
    pull = outputs.grad.abs().sum(1)
    assert pull[0, 1, 0] > pull[0, 0, 0] > pull[0, 1, 2] == pull[1].max() == 0
    torch.testing.assert_close(task_of(TINY).slopes(batch, outputs), outputs.grad)


def test_augmentation_moves_a_mask_with_its_image():
    wide = {"flip": True, "zoom": 0.3, "shift": 0.2, "light": 0, "colour": 0}
    job = settled(shapes.job(data={"shape": [3, 36, 48]}, methods={"randomize": wide}))
    network, [(method, settings)] = Network(job, None), methods_of(job)[1:]
    y = torch.tensor(np.stack([shapes.scene(seed)[1] for seed in range(32)]))
    state = network.tensors() | {"batch/y": y}
    torch.manual_seed(0)
    x = method.device(network, job, settings).augment(state, torch.tensor(scores_of(y.numpy())))
    moved = state["batch/y"]
    assert 0.02 < (moved == 255).float().mean() < 0.4
    assert (x.argmax(1) == moved)[moved != 255].float().mean() > 0.995
    assert (x.argmax(1) == y).float().mean() < 0.8


def test_a_canary_matches_classes_by_name_and_minds_a_small_one():
    task = answers_for(TINY)
    other = answers_for(shapes.job(data={"shape": [1, 2, 3], "classes": ["Bar", "disc", "ground"]}).data)
    ours, theirs = (
        task.decided({"probabilities": scores_of(ANSWER)}),
        other.decided({"probabilities": scores_of(2 - ANSWER)}),
    )
    np.testing.assert_array_equal(ours, theirs)
    assert task.errors(ours, task.truths(TRUTH)) == pytest.approx([1 / 3], abs=0.02)
    speck = np.pad(np.ones((1, 2, 2), np.uint8), ((0, 0), (15, 15), (15, 15)))
    assert task.errors(task.truths(0 * speck), task.truths(speck)) == pytest.approx([0.5], abs=0.01)


def test_three_canaries_with_ten_images_each_can_tell_releases_apart(tmp_path):
    class Release:
        """It goes by colour, and takes the top of each image for the ground."""

        spec, unseen, milliseconds = shapes.job().data, True, 0.0
        manifest, task = SimpleNamespace(validation=0.0), answers_for(spec)

        def __init__(self, rows):
            self.rows = rows

        def __call__(self, x):
            closeness = -np.abs(x[:, None] - shapes.COLOURS[:, :, None, None]).sum(2)
            closeness[:, 0, : self.rows] = 1
            return {"probabilities": closeness}

    def doubt(new, old):
        found = [scoring.evidence(Release(new), old and Release(old), board) for board in boards]
        return verdict.doubt(found, Bounds())

    boards = [Files(shapes.write_device(tmp_path / str(seed), seed, 10)) for seed in range(3)]
    assert [doubt(1, None), doubt(1, 1)] == [None, None]
    assert "not shown to be better than chance" in doubt(18, None).reason
    assert "it is worse" in doubt(4, 1).reason


def test_a_shadow_measures_the_share_of_pixels_that_differ():
    task, found = answers_for(TINY), [Prediction("camera", row) for row in (1, 2)]
    task.fill(found, {"probabilities": scores_of(np.array([[[0] * 3, [1] * 3], [[0] * 3, [2] * 3]]))})
    assert found[0].shares == {"ground": 0.5, "disc": 0.5, "bar": 0}
    assert task.apart(*map(task.guess, found)) == 0.5


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"model": {"backbone": "facebook/dinov2-small"}}, "model.backbone cannot go with"),
        ({"training": {"method": "smoothing"}}, "needs classes"),
        ({"model": {"name": "cnn2d", "args": {}}}, r"at each pixel, shape \[batch, 3, 18, 24\]"),
    ],
)
def test_what_cannot_segment_is_refused(sections, cause):
    with pytest.raises(JobError, match=cause):
        Network(settled(shapes.job(**sections)), None)


@pytest.mark.parametrize(
    ("paint", "classes"),
    [
        (lambda mask: mask, 3),
        (lambda mask: mask == 1, 2),
        (lambda mask: mask * 100, 3),
        (lambda mask: np.uint8(shapes.COLOURS[mask]), 3),
        (lambda mask: np.uint8([0, 128, 255])[mask], 3),
    ],
)
def test_init_writes_a_job_that_reads_the_masks(tmp_path, paint, classes):
    for seed in range(2):
        shapes.write_device(tmp_path / f"d{seed}", seed, 10, paint)
    for folder in tmp_path, tmp_path / "d0":
        data = fedge.init(folder).job.data
        assert (data.task, len(data.classes), data.shape) == ("segmentation", classes, (3, 32, 48))
    found = Files(tmp_path / "d1").dataset(data, 0)
    assert (len(found.all), found.notes) == (10, ())
    assert set(found.all.take(np.arange(10))[1].ravel()) == set(range(classes))


def test_init_takes_no_photos_for_masks(tmp_path):
    for number in range(20):
        shapes.save(tmp_path / ("mask", "plain")[number % 2] / f"{number // 2}.png", shapes.scene(number)[0])
    assert fedge.init(tmp_path).job.data.classes == ("mask", "plain")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for seed, name in enumerate(("d0", "d1", "unseen")):
        shapes.write_device(folder / "data" / name, seed, 24)
    job = shapes.job(evaluation={"holdout": ["unseen"], "validation": 0.45}, export={"tolerance": 5})
    status = toys.run(folder / "fleet", folder / "data", job)
    fedge.Fleet(folder / "fleet").export(folder / "model.onnx", int8=True)
    return folder, status


def test_a_fleet_learns_to_segment(trained):
    assert trained[1].holdout["miou"] > 0.7 > 2 * trained[1].holdout["baseline_miou"]


def test_predict_writes_each_mask_at_its_images_size(trained, tmp_path):
    pixels, truth = shapes.scene(99, 90, 70)
    exif = Image.Exif()
    exif[0x0112] = 6
    shapes.save(tmp_path / "in/day/a.jpg", np.rot90(pixels), exif=exif)
    [found] = fedge.predict(trained[0] / "model.onnx", tmp_path / "in", masks=tmp_path / "out")
    assert (found.mask_file, found.width, found.height) == (tmp_path / "out/day/a.png", 70, 90)
    assert np.mean(np.asarray(Image.open(found.mask_file)) == truth) > 0.85
    assert list(found.shares.values()) == pytest.approx(np.bincount(truth.ravel()) / truth.size, abs=0.08)
    with pytest.raises(FedgeError, match="not an empty folder"):
        next(fedge.predict(trained[0] / "model.onnx", tmp_path / "in", masks=tmp_path / "out"))


def test_the_cards_code_runs(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained[0])
    [card] = (path.read_text() for path in trained[0].glob("*.md"))
    assert "stretched to that size" in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert list(json.loads(capsys.readouterr().out.replace("'", '"'))) == shapes.CLASSES
