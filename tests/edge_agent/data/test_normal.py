"""Data for anomaly detection: what counts as normal, and that nothing else is trained on."""

import numpy as np
import pytest

from fedge_agent.data.files import load
from fedge_core.job import Data


def table(**changes):
    return Data(kind="table", task="anomaly", channels=("a",), **changes)


def rows(*labels):
    return "a,label\n" + "".join(f"{number},{label}\n" for number, label in enumerate(labels))


@pytest.mark.parametrize("text", ["a\n" + "".join(f"{n}\n" for n in range(40)), rows(*["ok", "worn"] * 20)])
def test_without_normal_labels_all_rows_are_normal_and_no_label_is_missed(write, listed, text):
    data = load(write(text), table(), 0.25)
    assert listed(data.train) == ([[n] for n in range(30)], [0] * 30)
    assert (len(data.validation), data.notes) == (10, ())


def test_anomalies_are_only_scored_and_rows_with_no_label_are_normal(write, listed):
    data = load(write(rows(*["unhealthy"] * 6, *["Healthy", ""] * 20, *["worn"] * 4)), table(normal=("healthy",)), 0.25)
    assert listed(data.train) == ([[n] for n in range(6, 36)], [0] * 30)
    assert listed(data.validation) == ([[n] for n in (*range(36, 46), *range(6), *range(46, 50))], [0] * 10 + [1] * 10)
    assert len(data.all) == 50


@pytest.mark.parametrize(("normal", "faults", "scored"), [(40, 9, [0] * 10), (20, 10, [1] * 10)])
def test_fewer_than_ten_of_either_label_are_not_scored(write, listed, normal, faults, scored):
    data = load(write(rows(*["ok"] * normal, *["worn"] * faults)), table(normal=("ok",)), 0.25)
    assert listed(data.validation)[1] == scored
    assert not any(listed(data.train)[1])


def test_a_misspelt_normal_label_is_no_anomaly(write, listed):
    data = load(write(rows(*["healthy"] * 20, *["helthy"] * 12)), table(normal=("healthy",)), 0)
    assert listed(data.all)[1] == [0] * 20
    assert 'may be a misspelling of "healthy"' in data.notes[0]


def test_a_device_with_no_normal_label_says_which_it_has(write, refusal):
    error = refusal(write(rows(*["fine"] * 20)), table(normal=("ok",)))
    assert 'no label is among data.normal ("ok")' in error.public
    assert "fine" in str(error)
    assert "fine" not in error.public


def test_no_window_spans_the_start_of_a_fault(write, listed):
    spec = Data(task="anomaly", channels=("a",), window=2, stride=2, normal=("ok",))
    x, y = listed(load(write(rows("ok", "", "ok", *["worn"] * 20)), spec, 0).all)
    assert (x[:2], y[:2]) == ([[[0, 1]], [[3, 4]]], [0, 1])


@pytest.mark.parametrize(("normal", "labels"), [((), [0] * 20), ((7,), [0, 1] * 10)])
def test_integers_in_arrays_are_names(tmp_path, listed, normal, labels):
    np.savez(tmp_path / "a.npz", x=np.zeros((20, 1)), y=[7, 0] * 10)
    assert listed(load(tmp_path, table(normal=normal), 0).all)[1] == labels


def test_folders_label_their_files_and_those_at_the_top_are_normal(write, listed, tmp_path):
    for name in "a.csv", "ok/may/b.csv", "worn/c.csv":
        write("a\n" + "1\n" * 10, name)
    assert listed(load(tmp_path, table(normal=("ok",), label_from="folder"), 0).all)[1] == [0] * 20 + [1] * 10


def test_a_misspelt_normal_folder_is_left_out(write, listed, tmp_path):
    for name in "healthy/a.csv", "helthy/b.csv":
        write("a\n" + "1\n" * 10, name)
    assert listed(load(tmp_path, table(normal=("healthy",), label_from="folder"), 0).all)[1] == [0] * 10
