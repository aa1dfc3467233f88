from itertools import islice

import numpy as np
import pytest
from PIL import Image

from fedge_agent import batches
from fedge_agent.data.describe import describe
from fedge_agent.data.files import load
from fedge_agent.data.samples import Samples
from fedge_core.job import Data


def csv(labels, header="a,b,label"):
    return header + "\n" + "".join(f"{row},0,{label}\n" for row, label in enumerate(labels))


def firsts(samples):
    x, y = samples.take(np.arange(len(samples)))
    return list(zip(x[:, 0, 0].tolist(), y.tolist(), strict=True))


def test_unlabelled_windows_train_and_are_never_scored(write, series):
    path = write(csv(["idle"] * 10 + [""] * 5 + ["other"] * 4 + ["NA"] * 2))
    data = load(path, series(stride=2, unlabelled=True), 0.2)
    assert firsts(data.train) == [(0, 0), (2, 0), (4, 0), (6, 0), (10, -1), (12, -1), (19, -1)]
    assert firsts(data.validation) == [(8, 0)]
    assert firsts(data.all) == firsts(load(path, series(stride=2), 0.2).all)


def test_in_a_regression_no_unlabelled_window_shares_a_row_with_validation(write, series):
    path = write(csv([row if row % 10 == 3 else "" for row in range(50)]))
    data = load(path, series(task="regression", classes=(), window=4, stride=1, unlabelled=True), 0.2)
    assert firsts(data.validation) == [(40, 43)]
    assert sorted(first for first, _ in firsts(data.train)) == [*range(37), 44, 45, 46]


@pytest.mark.parametrize(("header", "keys"), [("a,b\n", {}), ("", {"columns": ("a", "b", "label")})])
def test_a_device_needs_no_label_column(write, series, refusal, header, keys):
    path = write(header + "1,0\n2,0\n3,0\n")
    data = load(path, series(unlabelled=True, **keys), 0.2)
    assert (firsts(data.train), len(data.validation), len(data.all)) == ([(1, -1), (2, -1)], 0, 0)
    assert data.notes == ('took 1 file with no column "label" as unlabelled (pump.csv)',)
    assert refusal(path, series(**keys))


def test_an_archive_needs_no_labels(tmp_path, series):
    np.savez(tmp_path / "a.npz", x=np.ones((3, 2)))
    assert firsts(load(tmp_path, series(unlabelled=True), 0).train) == [(1, -1), (1, -1)]


@pytest.mark.parametrize("name", ["labels", "label (text)"])
def test_a_misspelt_label_column_does_not_pass_for_none(write, series, refusal, name):
    error = refusal(write(csv(["idle"] * 3, f"a,b,{name}")), series(unlabelled=True))
    assert f'one is named much like it, "{name}"' in str(error)


def test_images_outside_the_folders_of_classes_are_unlabelled(tmp_path, listed):
    for grey, folder in enumerate([".", "cat", "fox", "Unlabeled/may"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), grey).save(tmp_path / folder / "a.png")
    spec = Data(kind="images", shape=(1, 1, 1), classes=("dog", "cat"), unlabelled=True)
    assert listed(load(tmp_path, spec, 0).train) == ([[[[1]]], [[[0]]], [[[3]]]], [1, -1, -1])


@pytest.mark.parametrize("known", [10, 9, 0])
def test_a_paired_batch_has_labels_only_if_ten_samples_do(known):
    numbers = np.arange(40)
    samples = Samples([numbers[:, None]], numbers, np.where(numbers % 4 == 0, 1, -1))
    samples.labels[4 * known :] = -1
    epoch = list(islice(batches.paired(samples, 4, 8, 1, np.random.default_rng(0)), 5))
    x, y, mask, u = (np.concatenate([batch["batch/" + name] for batch in epoch]) for name in ("x", "y", "mask", "u"))
    assert sorted(u.ravel()) == list(range(40))
    assert (set(y), set(mask)) == (({1}, {1}) if known == 10 else ({-1}, {0}))
    assert known < 10 or set(x.ravel()) == set(range(0, 40, 4))


def test_a_paired_batch_tells_each_samples_first_time_from_its_repeats():
    samples = Samples([np.arange(12)[:, None]], np.arange(12), np.full(12, -1))
    epochs = list(islice(batches.paired(samples, 8, 8, 1, np.random.default_rng(0)), 6))
    assert sorted(np.concatenate([each["batch/u"][each["batch/unmet"] > 0, 0] for each in epochs])) == list(range(12))


def test_a_long_stretch_with_no_labels_does_not_make_the_column_suspect(write):
    assert describe(write(csv([""] * 200 + ["idle"] * 20))).problems == ()
