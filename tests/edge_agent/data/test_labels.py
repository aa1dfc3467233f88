import pytest

from fedge_agent.data.files import load


@pytest.fixture
def labelled(write):
    return lambda *labels: write("a;b;label\n" + "".join(f"1;2;{label}\n" for label in labels))


def test_a_numeric_class_matches_however_the_number_is_written(labelled, series, listed):
    path = labelled("1", "1.0", "1,00", "1.0e+01", "10", "1.5")
    assert listed(load(path, series(classes=(10, 1), window=1), 0).all)[1] == [1, 1, 1, 0, 0]


def test_other_labels_end_a_run_and_are_counted_but_not_quoted(labelled, series):
    data = load(labelled("idle", "idle", "secret", "idle", "private"), series(), 0)
    assert len(data.all) == 1
    assert data.notes == ("left out 2 rows whose label is not among the job's classes (first: pump.csv, line 4)",)


def test_a_stray_misspelling_is_pointed_out_and_not_corrected(labelled, series):
    data = load(labelled("idle", "idel", "idle"), series(window=1), 0)
    assert len(data.all) == 2
    assert data.notes == ('left out 1 row whose label may be a misspelling of "idle" (pump.csv, line 3)',)


@pytest.mark.parametrize(("label", "meant"), [("runing", "running"), ("go up", "go_up")])
def test_a_misspelling_that_would_lose_a_whole_class_is_an_error(labelled, series, refusal, label, meant):
    error = refusal(labelled("idle", label), series(classes=("idle", meant), window=1))
    assert f'line 3: the label "{label}" looks like a misspelling of the class "{meant}"' in str(error)
    assert label not in error.public


@pytest.mark.parametrize(("label", "other"), [("bearing_fault_2", "bearing_fault_1"), ("abnormal", "normal")])
def test_a_different_class_with_a_similar_name_is_only_left_out(labelled, series, label, other):
    assert len(load(labelled("idle", label), series(classes=("idle", other), window=1), 0).all) == 1


def test_when_no_label_matches_only_the_owner_sees_those_found(labelled, series, refusal):
    error = refusal(labelled("on", "off", "on"), series())
    assert str(error).endswith('the labels found are "on", "off"')
    assert error.public == """the device's data: no label is among the job's classes ("idle", "run")"""


def test_data_with_no_labels_is_refused(labelled, series, refusal):
    assert refusal(labelled("", ""), series()).public == "the device's data: no row has a label"
