import numpy as np
import pytest
from PIL import Image

from fedge_agent.data.files import load
from fedge_core.job import Data

CAT, DOG = [0.1, 0.2, 0.5, 0.6, 0, 0], [0.5, 0.0, 1.0, 0.5, 1, 0]  # in an image of 200 by 100
YOLO = "0 0.3 0.4 0.4 0.4\n1 0.75 0.25 0.5 0.5\n"


def spec(**changes):
    return Data(**{"kind": "images", "task": "detection", "shape": (3, 16, 16), "classes": ("cat", "dog"), **changes})


def thing(name, *corners, more=""):
    box = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def voc(*things, size=(200, 100)):
    return "<annotation><size><width>{}</width><height>{}</height></size>{}</annotation>".format(*size, "".join(things))


BOTH = thing("cat", 20, 20, 100, 60), thing("dog", 100, 0, 200, 50)


@pytest.fixture
def read(tmp_path, write):
    """Writes files, of which those given as None are images. Gives each image's boxes, and the notes."""

    def read(files, cache=None, **changes):
        for name, text in files.items():
            path = write(text or "", f"data/{name}")
            if text is None:
                Image.new("RGB", (200, 100)).save(path)
        found = load(tmp_path / "data", spec(**changes), 0, cache)
        labels = found.all.take(np.arange(len(found.all)))[1].astype(float).round(4)
        return [label[label[:, 4] >= 0].tolist() for label in labels], "; ".join(found.notes)

    return read


LAYOUTS = {
    "voc": {"JPEGImages/a.jpg": None, "Annotations/a.xml": voc(*BOTH), "ImageSets/Main/cat_train.txt": "a 1"},
    "labelimg": {"a.JPG": None, "a.txt": "1 0.3 0.4 0.4 0.4\n0 0.75 0.25 0.5 0.5", "classes.txt": "Dog\r\nCat\r\n"},
    "ultralytics": {
        "images/val/a.png": None,
        "labels/val/a.txt": "5 0.3 0.4 0.4 0.4\n1 0.75 0.25 0.5 0.5",
        "pets.yaml": "path: .\nnames:\n  1: dog\n  5: cat  # a comment\n",
    },
    "roboflow": {
        "train/images/a_jpg.rf.1f.jpg": None,
        "train/labels/a_jpg.rf.1f.txt": "1 0.1 0.2 0.5 0.3 0.2 0.6\n0 0.75 0.25 0.5 0.5",
        "data.yaml": "nc: 2\nnames: ['dog', 'cat']",
        "README.roboflow.txt": "Exported",
    },
    "cvat": {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": YOLO, "obj.names": "cat\ndog", "train.txt": "a.jpg"},
    "no list": {"a.jpg": None, "a.txt": YOLO},
    "poses": {
        "a.jpg": None,
        "a.txt": YOLO.replace("\n", " 0.9 0.9\n"),
        "d.yml": "kpt_shape: [1, 2]\nnames: [cat, dog]",
    },
    "windows": {
        "a.jpg": None,
        "a.txt": "\ufeff" + YOLO.replace(".", ",").replace(" ", "\t").replace("\n", " \r\n\r\n"),
    },
    "confidences": {"a.jpg": None, "a.txt": "0.0 3e-1 .4 .4 .4 0.93\n1 0.75 0.25 0.5 0.5 0.5"},
    "twice": {"a.jpg": None, "a.txt": YOLO + YOLO},
    "no size": {"a.jpg": None, "a.xml": "\n<?xml version='1.0'?>" + voc(*BOTH, size=(0, 0))},
    "out of frame": {"a.jpg": None, "a.xml": voc(thing(" CAT ", "100.0", 60, 20, 20), thing("dog", 100, -9, 230, 50))},
    "parts": {
        "a.jpg": None,
        "a.xml": voc(thing("cat", 20, 20, 100, 60, more=thing("dog", 1, 1, 9, 9).replace("object", "part")), BOTH[1]),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_files_give_the_same_boxes(read, layout):
    assert read(LAYOUTS[layout]) == ([[CAT, DOG]], "")


def test_files_that_powershell_wrote_give_the_same_boxes(read, tmp_path):
    read(LAYOUTS["labelimg"])
    for path in tmp_path.glob("data/*.txt"):
        path.write_text(path.read_text(), "utf-16")
    assert read({}) == ([[CAT, DOG]], "")


def test_an_empty_file_is_background_and_a_missing_one_is_not(read):
    files = {"a.txt": YOLO, "b.txt": "", "c.xml": voc(), "d.xml": ""} | {f"{name}.jpg": None for name in "abcde"}
    assert read(files) == (
        [[CAT, DOG], [], [], []],
        "left out 1 image with no label file, not even an empty one (e.jpg)",
    )


def test_boxes_with_no_area_or_class_go_and_difficult_ones_are_marked(read):
    hard = thing("cat", 20, 20, 100, 60, more="<difficult>1</difficult>")
    odd = thing("dog", 50, 50, 50, 50), thing("dog", 210, 0, 260, 50), thing("bird", 1, 1, 50, 50)
    boxes, notes = read({"a.jpg": None, "a.xml": voc(hard, *odd), "a.txt": YOLO})
    assert boxes == [[[*CAT[:5], 1]]]
    assert "left out 2 objects whose box has no area inside its image" in notes
    assert "left out 1 object whose label is not among the job's classes" in notes


def test_masks_beside_a_voc_data_set_are_no_samples(read):
    assert read(LAYOUTS["voc"] | {"SegmentationClass/a.png": None})[0] == [[CAT, DOG]]


@pytest.mark.parametrize(
    ("label", "note"),
    [
        (voc(thing("cat", 40, 40, 200, 120), thing("dog", 200, 0, 400, 100), size=(400, 200)), "scaled the boxes of"),
        (voc(thing("cat", 40, 80, 200, 240), thing("dog", 200, 0, 400, 200), size=(400, 400)), "scaled the boxes of"),
        (voc(*BOTH, size=(100, 200)), "used the image's size for"),
    ],
)
def test_a_wrong_size_is_told_from_an_image_that_was_resized(read, label, note):
    boxes, notes = read({"a.jpg": None, "a.xml": label})
    assert boxes == [[CAT, DOG]]
    assert notes.startswith(note)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("heeded", [True, False])
def test_a_box_is_on_its_object_whether_or_not_the_tool_heeded_exif(tmp_path, write, orientation, heeded):
    from PIL import ImageOps

    image, exif = Image.new("L", (64, 32)), Image.Exif()
    image.paste(255, (8, 0, 24, 8))
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    seen = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")) if heeded else image
    write(voc(thing("cat", *seen.getbbox()), size=seen.size), "a.xml")
    x, y = load(tmp_path, spec(shape=(1, 64, 32)), 0).all.take(np.arange(1))
    assert tuple(y[0, 0, :4] * (32, 64, 32, 64)) == Image.fromarray(x[0, 0]).getbbox()


BOMB = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("b.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{BOMB}]>' + voc(thing("&e12;", 1, 1, 9, 9)), "declares entities"),
        ("b.xml", voc(*BOTH)[:-30], "is not well-formed XML in UTF-8 (b.xml, line 1)"),
        ("b.xml", "<annotations><image/></annotations>", "is not Pascal VOC's"),
        ("b.xml", voc(thing("cat", 1, 1, "nan", 9)), "has text where a number belongs"),
        ("b.xml", voc("<object><name>cat</name></object>"), "without a whole <bndbox>"),
        ("b.xml", voc(*BOTH, size=(640, 480)), "does not show whether its boxes go by that"),
        ("b.txt", " " * 2**20 + "\n", "is over 1 MiB"),
        ("b.txt", YOLO + "0 60 40 80 40", "has pixels, where YOLO's format has fractions of the image (b.txt, line 3)"),
        ("b.txt", "0,0.5,0.5,0.1,0.1", "is not a class, x, y, width and height"),
        ("b.txt", "-1 0.5 0.5 0.1 0.1", "not a whole number from 0"),
        ("b.txt", "2 0.5 0.5 0.1 0.1", "has a class number beyond data.classes"),
        ("b.txt", YOLO + "0 0.5 0.5 0.1 0.1", "with more boxes than data.max_boxes, which is 2"),
    ],
    ids=lambda value: value[:30],
)
def test_an_image_with_a_faulty_label_is_left_out_and_named(read, name, text, reason):
    boxes, notes = read({"a.jpg": None, "a.txt": YOLO, "b.jpg": None, name: text}, max_boxes=2)
    assert boxes == [[CAT, DOG]]
    assert reason in notes


def test_numbered_classes_are_matched_by_number_and_not_by_place(read):
    assert read(LAYOUTS["no list"], classes=(1, 0))[0] == [[[*CAT[:4], 1, 0], [*DOG[:4], 0, 0]]]


def test_each_folder_goes_by_its_own_list_and_a_changed_list_is_read_again(read, tmp_path):
    files = {f"{folder}/{name}": text for folder in "xy" for name, text in LAYOUTS["labelimg"].items()}
    swapped = [[*CAT[:4], 1, 0], [*DOG[:4], 0, 0]]
    assert read(files, tmp_path / "cache")[0] == [[CAT, DOG]] * 2
    assert read({"y/classes.txt": "cat\ndog"}, tmp_path / "cache")[0] == [[CAT, DOG], swapped]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names: [cat, dog]", "numbers the classes otherwise than"),
        ("names: [cat", "data.yaml, line 1: is not valid YAML"),
        ("names: cat", "must be a list of the classes"),
    ],
)
def test_a_list_of_classes_in_doubt_stops_the_device(read, tmp_path, write, refusal, text, cause):
    read(LAYOUTS["labelimg"])
    write(text, "data/data.yaml")
    assert cause in str(refusal(tmp_path / "data", spec()))


@pytest.mark.parametrize("name", ["classes.txt", "data.yaml"])
def test_a_list_that_was_left_empty_is_not_taken_for_none(read, tmp_path, write, refusal, name):
    read(LAYOUTS["no list"])
    write("\r\n", f"data/{name}")
    assert f"{name}: is empty" in str(refusal(tmp_path / "data", spec()))


@pytest.mark.parametrize(
    ("images", "share", "kept"), [(39, 0.15, 0), (40, 0.15, 10), (80, 0.15, 12), (33, 0.3, 10), (40, 0, 0)]
)
def test_a_device_keeps_back_enough_images_to_be_scored_or_none(read, tmp_path, images, share, kept):
    read({f"{number}.{suffix}": text for number in range(images) for suffix, text in (("jpg", None), ("txt", YOLO))})
    found = load(tmp_path / "data", spec(), share)
    assert (len(found.train), len(found.validation)) == (images - kept, kept)
