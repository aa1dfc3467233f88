import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageFilter

import shapes
from fedge_agent.data import files, spool
from fedge_agent.data.annotated_survey import annotations_of
from fedge_agent.serving.cutting import Frames
from fedge_core.errors import DataError, JobError
from fedge_sim.simulation import paths_in
from shapes import COLOURS, save

PIXELS, MASK = shapes.scene(0)
DISC = (MASK == 1).astype(np.uint8)
TWO = {"classes": ["ground", "disc"]}
BY_COLOUR = {"label_values": {"ground": ["#787878"], "disc": ["#DC2828"], "bar": ["#283cdc"]}}


def spec(**data):
    return shapes.job(data={"shape": [3, 36, 48]} | data).data


def loaded(folder, cache=None, **data):
    found = files.load(folder, spec(**data), 0, cache)
    return *found.all.take(np.arange(len(found.all))), found.notes


def one(folder, mask, name="masks/a.png", options=None, **data):
    save(folder / "images/a.png", PIXELS)
    save(folder / name, mask, **options or {})
    return loaded(folder, **data)[1][0]


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def cut_out(colour):
    return np.dstack([np.full((*DISC.shape, 3), colour, np.uint8), DISC * 255])


@pytest.mark.parametrize(
    ("mask", "data", "expected"),
    [
        (MASK, {}, MASK),
        (MASK.astype(np.uint16), {}, MASK),
        (np.dstack([MASK] * 3), {}, MASK),
        (with_palette(MASK, COLOURS), {}, MASK),
        (with_palette(MASK, COLOURS), BY_COLOUR, MASK),
        (with_palette(2 - MASK, [[2] * 3, [1] * 3, [0] * 3]), {}, MASK),  # as an optimizer leaves it
        (with_palette(MASK, [[0] * 3, [255] * 3, [128] * 3]), {}, MASK),
        (COLOURS[MASK].astype(np.uint8), BY_COLOUR, MASK),
        (MASK.astype(np.uint16) * 1000, {"label_values": {"ground": [0], "disc": [1000], "bar": [2000]}}, MASK),
        (MASK + 1, {"classes": [1, 2, 3]}, MASK),
        (MASK, {"label_values": {"ground": [0, 2], "disc": [1]}} | TWO, DISC),
        (MASK.repeat(3, 0).repeat(3, 1), {}, MASK),
        (DISC, TWO, DISC),
        (DISC * 255, TWO, DISC),
        (DISC.astype(bool), TWO, DISC),
        (DISC.astype(np.uint16) * 65535, TWO, DISC),
        (cut_out(0), TWO, DISC),
        (cut_out([255, 0, 0]), TWO, DISC),
        (np.where(MASK == 2, 255, MASK), {}, np.where(MASK == 2, 255, MASK)),
        (np.where(MASK == 2, 255, MASK), TWO | {"void": [255]}, np.where(MASK == 2, 255, MASK)),
        (MASK, TWO | {"void": [2]}, np.where(MASK == 2, 255, MASK)),
    ],
)
def test_a_mask_means_the_same_however_it_is_saved(tmp_path, mask, data, expected):
    np.testing.assert_array_equal(one(tmp_path, mask, **data), expected)


def test_a_black_and_white_mask_may_have_smooth_edges_or_be_a_jpeg(tmp_path):
    smooth = Image.fromarray(DISC * 255).filter(ImageFilter.GaussianBlur(0.6))
    assert np.mean(one(tmp_path / "a", smooth, **TWO) != DISC) < 0.005
    np.testing.assert_array_equal(one(tmp_path / "b", np.dstack([DISC * 255] * 3), "masks/a.jpg", **TWO), DISC)


def test_a_few_pixels_of_an_unlisted_colour_are_void_with_a_note(tmp_path):
    mask = COLOURS[MASK].astype(np.uint8)
    mask[0, :5] = 7
    assert (one(tmp_path, mask, **BY_COLOUR) == 255).sum() == 5
    assert loaded(tmp_path, **BY_COLOUR)[2][0].startswith("left out 5 pixels whose value is neither")


@pytest.mark.parametrize(
    ("mask", "name", "data", "cause"),
    [
        (MASK + 1, "a.png", {}, "has the value 3, which is not among 0 to 2"),
        (COLOURS[MASK].astype(np.uint8), "a.png", {}, "has colours such as #"),
        (COLOURS[MASK][..., ::-1].astype(np.uint8) + 1, "a.png", BY_COLOUR, "has the value #797979, which is no class"),
        (np.where(MASK == 2, 255, MASK), "a.png", TWO, r"set data.void = \[255\]"),
        (np.array([0, 128, 255], np.uint8)[MASK], "a.png", TWO, "has the value 128"),
        (DISC * 255, "a.png", {}, "is black and white, for 3 classes"),
        (MASK, "a.jpg", {}, "is a JPEG"),
    ],
)
def test_a_mask_that_could_be_misread_stops_the_device(tmp_path, mask, name, data, cause):
    with pytest.raises(DataError, match=cause) as caught:
        one(tmp_path, mask, f"masks/{name}", **data)
    assert caught.value.public.startswith(f"masks/{name}: ")
    assert "has the value" not in caught.value.public


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a.jpg", "a.png"),
        ("a.png", "a_mask.png"),
        ("a.jpg", "a.jpg_mask.tif"),
        ("img_1.png", "mask_1.png"),
        ("images/A.JPG", "Masks/a-mask.PNG"),
        ("train/a.png", "trainannot/a.png"),
        ("images/day1/a.jpg", "labels/day1/a_L.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("segmentation/images/a.jpg", "segmentation/gt/a.gif"),
        ("leftImg8bit/ulm/a_leftImg8bit.png", "gtFine/ulm/a_gtFine_labelIds.png"),
    ],
)
def test_a_mask_is_found_under_its_usual_names(tmp_path, image, mask):
    save(tmp_path / image, PIXELS)
    save(tmp_path / mask, MASK)
    _, y, notes = loaded(tmp_path)
    np.testing.assert_array_equal(y, [MASK])
    assert not notes
    assert [path for path, _ in files.unlabelled(tmp_path, spec())] == [tmp_path / image]


def test_an_image_never_takes_the_mask_of_its_namesake(tmp_path):
    for name in "may/images/1.png", "june/images/1.png", "june/images/img_1.png":
        save(tmp_path / name, PIXELS)
    save(tmp_path / "june/masks/1.png", MASK)
    _, y, notes = loaded(tmp_path)
    assert (len(y), notes) == (1, ("left out 2 images with no mask (first: june/images/img_1.png)",))


def test_what_cannot_be_used_is_left_out_with_a_note(tmp_path):
    one(tmp_path, MASK)
    for name in "bcde":
        save(tmp_path / f"images/{name}.png", PIXELS)
    (tmp_path / "masks/b.png").write_bytes((tmp_path / "masks/a.png").read_bytes()[:60])
    save(tmp_path / "masks/c.png", MASK[:, :30])
    save(tmp_path / "masks/d.png", MASK * 0 + 255)
    save(tmp_path / "masks/f.png", MASK)
    assert loaded(tmp_path)[2] == (
        "left out 1 label file that no image takes (masks/f.png)",
        "left out 1 image whose mask cannot be decoded (images/b.png)",
        "left out 1 image whose mask has other proportions (images/c.png)",
        "left out 1 image whose mask is all void (images/d.png)",
        "left out 1 image with no mask (images/e.png)",
    )


@pytest.mark.parametrize(("mask", "options"), [(MASK, {}), (np.rot90(MASK), {}), (np.rot90(MASK), turned(6))])
def test_a_mask_lies_on_a_photo_that_exif_turns(tmp_path, mask, options):
    save(tmp_path / "images/a.jpg", np.rot90(PIXELS), quality=100, subsampling=0, **turned(6))
    save(tmp_path / "masks/a.png", mask, **options)
    x, y, notes = loaded(tmp_path)
    assert np.abs(x[0].transpose(1, 2, 0) - PIXELS).max() < 5
    np.testing.assert_array_equal(y[0], MASK)
    assert not notes


def test_image_and_mask_are_stretched_alike_and_not_cropped(tmp_path):
    y = one(tmp_path, MASK, shape=[3, 36, 16])
    np.testing.assert_array_equal(y, MASK[:, 1::3])
    x = loaded(tmp_path, shape=[3, 36, 16])[0][0].transpose(1, 2, 0)
    assert np.mean(np.abs(x[:, :, None] - COLOURS).sum(3).argmin(2) == y) > 0.96


def test_palettes_in_different_orders_are_read_by_colour_or_not_at_all(tmp_path):
    for name, order in ("a", [0, 1, 2]), ("b", [0, 2, 1]):
        save(tmp_path / f"images/{name}.png", PIXELS)
        save(tmp_path / f"masks/{name}.png", with_palette(np.array(order)[MASK], COLOURS[order]))
    with pytest.raises(DataError, match="has a palette in another order"):
        loaded(tmp_path)
    np.testing.assert_array_equal(loaded(tmp_path, **BY_COLOUR)[1], [MASK, MASK])
    assert annotations_of(tmp_path).values == {"#283cdc": 2, "#787878": 2, "#dc2828": 2}


def test_masks_stay_on_disk_and_one_that_changes_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)
    folder = shapes.write_device(tmp_path / "data", 0, 20)
    data = files.load(folder, spec(), 0.5, tmp_path / "cache")
    assert isinstance(data.train.annotations[0], spool.Stored)
    np.testing.assert_array_equal(data.validation.take(np.arange(2))[1], [shapes.scene(10)[1], shapes.scene(11)[1]])
    save(folder / "masks/3.png", DISC)
    os.utime(folder / "masks/3.png", ns=(1, 1))
    np.testing.assert_array_equal(loaded(folder, tmp_path / "cache")[1][2:4], [shapes.scene(2)[1], DISC])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"label_values": {"disc": [1], "bar": [2]}}, 'none for "ground"'),
        ({"void": [1]}, 'also the value of the class "disc"'),
        ({"void": ["black"]}, "neither a whole number nor a colour"),
        (BY_COLOUR | {"void": [255]}, "as colours, or none"),
        ({"task": "classification", "void": [3]}, "data.void has no meaning"),
        ({"unlabelled": True}, "data.unlabelled cannot go with"),
    ],
)
def test_a_job_that_does_not_say_what_masks_mean_is_refused(data, cause):
    with pytest.raises(JobError, match=cause):
        spec(**data)


def test_a_cameras_frame_is_stretched_as_a_file_is(tmp_path):
    save(tmp_path / "a.jpg", PIXELS)
    save(tmp_path / "a.png", MASK)
    cutter = Frames()
    cutter.suit(spec(shape=[3, 36, 16]))
    _, x = cutter.push(1, SimpleNamespace(data=(tmp_path / "a.jpg").read_bytes()))
    np.testing.assert_array_equal(x, loaded(tmp_path, shape=[3, 36, 16])[0])


def test_a_simulation_takes_images_and_masks_for_one_devices_folders(tmp_path):
    folder, job = shapes.write_device(tmp_path / "d0", 0, 2), shapes.job(simulation={"partition": "iid", "devices": 1})
    assert paths_in(folder, job) == paths_in(tmp_path, job) == {"d0": folder}
    with pytest.raises(DataError, match="has no subfolders for devices"):
        paths_in(folder, shapes.job())
