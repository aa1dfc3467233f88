"""From images with YOLO labels to boxes in a new image's own pixels."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fedge
from fedge_core.job_file import changed
from fedge_core.release_check import check_release
from fedge_core.runtime import open_session

COLOURS = {"red": (220, 40, 40), "blue": (40, 60, 220)}
JOB = {
    "name": "shapes",
    "data": {"kind": "images", "task": "detection", "shape": [3, 36, 48], "classes": [*COLOURS], "max_boxes": 8},
    "model": {"args": {"widths": [8, 16]}},
    "training": {"rounds": 12, "epochs": 2, "schedule": "sync"},
    "evaluation": {"holdout": ["unseen"]},
    "export": {"tolerance": 100},
}


def draw(path, size, boxes):
    """`boxes` are by class, in fractions."""
    image = Image.new("RGB", size, "grey")
    for name, box in boxes.items():
        ImageDraw.Draw(image).rectangle([*np.multiply(box, size * 2) - (0, 0, 1, 1)], COLOURS[name])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for device, number in ((device, number) for device in ("a", "b", "unseen") for number in range(40)):
        path, lines, boxes = folder / "data" / device / f"{number}.png", "", {}
        for half, index in enumerate(random.permutation(2)):
            x, y, width, height = random.uniform((0.2 + half / 2, 0.3, 0.25, 0.3), (0.3 + half / 2, 0.7, 0.4, 0.6))
            boxes[[*COLOURS][index]] = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            lines += f"{index} {x} {y} {width} {height}\n"
        draw(path, (96, 72), boxes)
        path.with_suffix(".txt").write_text(lines)
    return folder / "data"


@pytest.fixture(scope="module")
def fleet(data):
    fleet = fedge.Fleet(data.parent / "fleet")
    fleet.simulate(fedge.parse_job(JOB), data, processes=1)
    return fleet


def test_init_finds_the_task_and_the_classes_in_the_order_of_their_numbers(data):
    (data / "a/classes.txt").write_text("red\nblue\n")
    one, unlisted = fedge.init(data / "a").job.data, fedge.init(data, holdout=["a"]).job.data
    assert (one.task, one.classes, one.shape) == ("detection", ("red", "blue"), (3, 72, 96))
    assert unlisted.classes == (0, 1)
    mixed = fedge.init(data, holdout=["unseen"])
    assert mixed.job.data.classes == ("red", "blue")
    assert [problem.partition(",")[0] for problem in mixed.problems] == ["b: has no list of classes"]


def test_a_fleet_learns_to_find_objects_at_a_site_that_it_never_saw(fleet):
    scores = fleet.status().holdout
    assert scores["map50"] > 0.9
    assert scores["map50"] > scores["map"] > 0.3


def test_a_later_run_finds_the_same_objects_with_its_classes_in_another_order(fleet, data, tmp_path):
    shutil.copytree(data.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "data/unseen/classes.txt").write_text("red\nblue\n")
    changes = {"data.classes": ["blue", "red"], "model.weights": "run:1", "training.rounds": 0}
    job = changed(fedge.parse_job(JOB), changes | {"export.calibrate": False})
    later = fedge.Fleet(tmp_path / "fleet").simulate(job, tmp_path / "data", processes=1)
    assert later.holdout["map"] == pytest.approx(fleet.status().holdout["map"])


def test_a_comparison_has_no_matrix_of_confusions(fleet, data):
    job = changed(fedge.parse_job(JOB), {"training.rounds": 1})
    found = fleet.compare(job, data, ["default"], folds="holdout", seeds=1, budget=1, baselines=(), processes=1)
    assert (found.metric, found.classes) == ("map", ())
    assert [path.name for path in fleet.dir.glob("*.png")] == ["compare.png"]


@pytest.mark.parametrize("int8", [False, True])
def test_the_export_gives_boxes_in_an_images_own_pixels(fleet, tmp_path, int8):
    boxes = {"blue": (0.1, 0.1, 0.4, 0.55), "red": (0.6, 0.4, 0.9, 0.9)}
    draw(tmp_path / "new.png", (1000, 500), boxes)
    fleet.export(tmp_path / "model.onnx", int8=int8)
    [answer] = fedge.predict(tmp_path / "model.onnx", tmp_path / "new.png")
    assert (answer.width, answer.height) == (1000, 500)
    assert sorted(found.label for found in answer.boxes) == ["blue", "red"]
    for found in answer.boxes:
        assert np.divide(found.box, (1000, 500) * 2) == pytest.approx(boxes[found.label], abs=0.1)

    check_release(model := (tmp_path / "model.onnx").read_bytes())
    outputs = open_session(model).run(["scores", "boxes", "classes"], {"x": np.zeros((5, 3, 36, 48), np.float32)})
    assert [each.shape for each in outputs] == [(5, 8), (5, 8, 4), (5, 8)]
