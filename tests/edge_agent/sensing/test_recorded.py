import numpy as np
import pytest
from msgspec import json

from fedge_agent.data.resample import Resampler
from fedge_agent.origins import resolved, source_of
from fedge_agent.sensing import recorded
from fedge_agent.sensing.blocks import Block, Signal
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.store import Store
from fedge_core.errors import DataError
from fedge_core.job import Data

XY = Signal(2, ("x", "y"))


def job(**keys):
    return Data(**{"channels": ("x", "y"), "classes": ("a", "b"), "window": 10, "stride": 5} | keys)


def ramp(start, stop):
    return np.float32([(value, -value) for value in range(start, stop)])


def put(folder, rows, label="a", signal=XY, follows=True, pace=50, limit=10**9, size=100):
    """Stores the rows as blocks that arrived at `pace` samples a second."""
    parts = [rows[at : at + size] for at in range(0, len(rows), size)]
    blocks = [
        Block(json.encode(signal), part.tobytes(), len(part), 0, len(part) / pace, follows or at > 0, label)
        for at, part in enumerate(parts)
    ]
    with Store(folder) as store:
        store.append(blocks, limit, Clock("boot", 0, True))


def source(folder, query=""):
    return source_of(f"serial://port?{query}", folder)


def everything(samples):
    return samples.take(np.arange(len(samples)))


def test_windows_lie_within_one_label_and_never_across_a_gap(tmp_path):
    put(tmp_path, ramp(0, 22))
    put(tmp_path, ramp(22, 34), follows=False)
    put(tmp_path, ramp(34, 40), "B")
    put(tmp_path, ramp(40, 44), "b")
    put(tmp_path, ramp(44, 99), "")
    put(tmp_path, ramp(99, 200), "other")
    data = source(tmp_path).dataset(job(), 0)
    x, y = everything(data.all)
    assert np.array_equal(x, [ramp(start, start + 10).T for start in (0, 5, 10, 22, 34)])
    assert y.tolist() == [0, 0, 0, 0, 1]
    assert "not among the job's classes" in data.notes[0]


def test_new_data_joins_and_validation_is_the_latest(tmp_path):
    put(tmp_path, ramp(0, 505))
    device = source(tmp_path)
    assert len(device.dataset(job(), 0.1).all) == 100
    put(tmp_path, ramp(505, 10005))
    data = device.dataset(job(), 0.1)
    assert np.array_equal(everything(data.all)[0], [ramp(start, start + 10).T for start in range(0, 10000, 5)])
    assert everything(data.train)[0][:, 0].max() < everything(data.validation)[0][:, 0].min() == 9000


def test_channels_are_renamed_scaled_and_matched_by_name(tmp_path):
    query = "rename=raw:x&scale=x:0.5&offset=1"
    put(tmp_path, np.float32([(7, 9, 4)] * 10), signal=Signal(3, ("Y", "spare", "raw"), None, "scale=x%3A0.5&offset=1"))
    assert everything(source(tmp_path, query).dataset(job(), 0).all)[0][0, :, 0].tolist() == [3, 8]


def test_a_change_of_scale_leaves_earlier_samples_out_until_the_owner_says_what_they_are(tmp_path):
    put(tmp_path, np.ones((10, 2), np.float32))
    put(tmp_path, np.ones((10, 2), np.float32), signal=Signal(2, ("x", "y"), None, "scale=2"))

    def found(more):
        data = source(tmp_path, f"scale=2{more}").dataset(job(), 0)
        return everything(data.all)[0][:, 0, 0].tolist(), len(data.notes)

    assert [found(""), found("&earlier=keep"), found("&earlier=convert")] == [([2], 1), ([1, 2], 0), ([2, 2], 0)]


def test_a_missed_header_is_made_up_for_by_the_last_one_seen(tmp_path):
    put(tmp_path, ramp(0, 10), signal=Signal(2, ("y", "x")))
    put(tmp_path, ramp(0, 10), signal=Signal(2))
    assert everything(source(tmp_path).dataset(job(), 0).all)[0][:, 0, 1].tolist() == [-1, -1]


@pytest.mark.parametrize("rate", [20, 104, 1000])
def test_a_declared_rate_is_resampled_as_the_whole_run_would_be(tmp_path, rate):
    rows = np.random.default_rng(0).normal(size=(9000, 2)).astype(np.float32)
    put(tmp_path, rows, signal=Signal(2, ("x", "y"), rate), pace=rate)
    resampler = Resampler(rate, 50, 2)
    whole = np.concatenate([resampler.push(rows), resampler.finish()])
    data = source(tmp_path).dataset(job(rate=50), 0)
    expected = [whole[at : at + 10].T for at in range(0, len(whole) - 9, 5)]
    np.testing.assert_allclose(everything(data.all)[0], expected, atol=1e-6)
    assert data.notes == (f"the sensor's {rate} samples a second are resampled to 50",)


def test_a_rate_that_nobody_declared_must_be_the_jobs(tmp_path):
    put(tmp_path, ramp(0, 1000), pace=101)
    with pytest.raises(DataError, match=r"sends about 101 samples a second.*add rate="):
        source(tmp_path).dataset(job(rate=50), 0)
    assert len(source(tmp_path).dataset(job(rate=100), 0).all) == 199
    assert len(source(tmp_path, "rate=100").dataset(job(rate=50), 0).all) == 99


def test_samples_evicted_during_a_round_give_way_to_others_of_their_class(tmp_path):
    for start in range(0, 100_000, 10_000):
        put(tmp_path, ramp(start, start + 10_000), "ab"[start // 10_000 % 2], size=2000)
    samples = source(tmp_path).dataset(job(), 0).train
    put(tmp_path, ramp(0, 60_000), size=2000, limit=10**6)
    x, y = everything(samples)
    assert x[:, 0, 0].min() > 30_000
    assert np.array_equal(x[:, 0] - x[:, 0, :1], np.tile(np.arange(10), (len(x), 1)))
    assert y.tolist() == (x[:, 0, 0] // 10_000 % 2).tolist() == np.asarray(samples.labels).tolist()


def test_a_round_whose_samples_have_all_gone_fails(tmp_path):
    put(tmp_path, ramp(0, 100))
    samples = source(tmp_path).dataset(job(), 0).train
    put(tmp_path, ramp(0, 150_000), "b", size=2000, limit=10**6, follows=False)
    with pytest.raises(DataError, match="larger store="):
        everything(samples)


def test_a_regressions_windows_run_across_labels_and_take_the_last(tmp_path):
    for start, label in (0, "1.5"), (8, "2"), (12, "-3"), (16, "warm"), (20, "4"):
        put(tmp_path, ramp(start, start + (4 if start else 8)), label)
    x, y = everything(source(tmp_path).dataset(job(task="regression", classes=()), 0).all)
    assert (x[:, 0, 0].tolist(), y.tolist()) == ([0, 5], [2, -3])


def test_the_description_has_the_boards_names_and_units_and_the_measured_rate(tmp_path):
    signal = Signal(2, ("raw", "y"), None, "scale=2")
    for label in "a", "b", "a", "":
        put(tmp_path, np.float32([(1.5, 0), (2.5, 1)] * 100), label, signal, pace=49.7)
    found = source(tmp_path, "rename=raw:x&scale=2").describe()
    assert [(column.name, column.mean) for column in found.columns[:2]] == [("x", 4), ("y", 1)]
    assert (found.columns[2].values, found.rates) == ({"a": 400, "b": 200}, {50: 600})


def test_a_run_at_another_pace_does_not_hide_in_the_mean_of_a_sensor_that_declares_no_rate(tmp_path):
    put(tmp_path, ramp(0, 5000), pace=50)
    put(tmp_path, ramp(5000, 5400), "b", pace=100, follows=False)
    data = source(tmp_path).dataset(job(rate=50), 0)
    assert everything(data.all)[0][:, 0].max() == 4999
    assert data.notes == ("left out 400 samples that did not arrive at about 50 a second (first: the sensor's store)",)


def test_labels_that_are_amounts_are_described_as_a_quantity(tmp_path):
    put(tmp_path, ramp(0, 300), "10.5")
    put(tmp_path, ramp(300, 400), "14.5")
    label = source(tmp_path).describe().columns[-1]
    assert (label.kind, label.whole, label.mean, label.spread) == ("number", False, 11.5, pytest.approx(3**0.5))


def test_a_very_large_store_gives_fewer_windows_and_its_latest_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "MOST_WINDOWS", 8)
    monkeypatch.setattr(recorded, "MOST_SPANS", 2)
    monkeypatch.setattr("fedge_agent.sensing.stored.MOST_SPANS", 2)
    for start in 0, 50, 100:
        put(tmp_path, ramp(start, start + 50), follows=False)
    data = source(tmp_path).dataset(job(), 0)
    assert everything(data.all)[0][:, 0, 0].tolist() == [50, 65, 80, 100, 115, 130]
    assert len(data.notes) == 2


def test_each_sample_is_a_row_of_a_table(tmp_path):
    put(tmp_path, ramp(0, 3))
    x, _ = everything(source(tmp_path).dataset(job(kind="table", window=None, stride=None), 0).all)
    assert np.array_equal(x, ramp(0, 3))


@pytest.mark.parametrize(
    ("rows", "label", "signal", "message"),
    [
        (0, "", XY, "no samples have come"),
        (50, "", XY, "nothing is labelled yet; use `fedge record`"),
        (9, "a", XY, "the longest run has 9"),
        (50, "a", Signal(2, ("x", "z")), 'no channel "y", only x, z; rename'),
    ],
)
def test_a_store_that_does_not_suit_the_job_says_why(tmp_path, rows, label, signal, message):
    put(tmp_path, ramp(0, rows), label, signal)
    with pytest.raises(DataError, match=message):
        source(tmp_path).dataset(job(), 0)


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        ("serial://", "names no port"),
        ("serial://port?bauds=9600", 'did you mean "baud"'),
        ("serial://port?baud=fast", "a whole number"),
        ("serial://port?rate=0", "above zero"),
        ("serial://port?scale=x:nan", "one number, or pairs"),
        ("serial://port?channels=x,X", "each column once"),
        ("serial://port?store=5", "1MB or more"),
        ("serial://port?rename=x", "pairs of old and new"),
        ("/dev/null", "write it like serial:///dev/null"),
    ],
)
def test_a_wrong_url_is_refused_at_the_start(origin, message):
    with pytest.raises(DataError, match=message):
        resolved(origin)


def test_unlabelled_stretches_train_if_the_job_asks_and_new_ones_join(tmp_path):
    put(tmp_path, ramp(0, 12), "", size=5)
    device = source(tmp_path)
    assert everything(device.dataset(job(unlabelled=True), 0).train)[1].tolist() == [-1]
    put(tmp_path, ramp(12, 22))
    put(tmp_path, ramp(22, 33), "other")
    put(tmp_path, ramp(33, 40), "")
    put(tmp_path, ramp(40, 55), "", follows=False, size=4)
    data = device.dataset(job(unlabelled=True), 0)
    x, y = everything(data.train)
    assert (x[:, 0, 0].tolist(), y.tolist(), len(data.all)) == ([12, 0, 40, 45], [0, -1, -1, -1], 1)
