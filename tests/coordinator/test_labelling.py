import time

import pytest

from fedge import FedgeError, Fleet
from fedge_coordinator.spans import moment, read_spans
from fedge_coordinator.store import Store
from fedge_core.requests import Coverage, Finding

NOON = 1_719_835_200  # UTC, on 1 July 2024


@pytest.fixture(autouse=True)
def central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text",
    [
        "2024-07-01 14:00",
        "2024/7/1 14:00:00",
        "2024-07-01T12:00Z",
        "2024-07-01 12:00:00,0 UTC",
        "2024-07-01 08:30-03:30",
        "1719835200",
        "01.07.2024 14:00",
    ],
)
def test_a_time_is_read_in_its_zone_or_else_the_machines(text):
    assert moment(text) == NOON


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/07/2024 14:00", "year first"),
        ("2024-07-01", "year first"),
        ("2024-07-01 2:00 pm", "year first"),
        ("2024-02-30 14:00", "out of range"),
        ("2024-10-27 02:30", "clocks changed"),
        ("2024-03-31 02:30", "clocks changed"),
        ("2999-01-01 00:00", "yet to come"),
    ],
)
def test_a_doubtful_time_is_refused(text, cause):
    with pytest.raises(FedgeError, match=cause):
        moment(text)


def test_a_file_of_spans_is_read_by_its_headings_and_a_fault_names_its_line(tmp_path):
    text = "Label,Device,From,To,who\nworn, pump 1,2024-07-01 14:00,2024-07-01 14:01,x\n\n"
    (path := tmp_path / "spans.csv").write_text(text)
    assert read_spans(path, None) == [("pump 1", NOON, NOON + 60, "worn")]
    path.write_text(text + "worn,pump 1,2024-07-01 15:00,2024-07-01 14:00\n")
    with pytest.raises(FedgeError, match="line 4: the span must end after it starts"):
        read_spans(path, None)


@pytest.mark.parametrize("dates", [("1/7/2024", "21/7/2024"), ("7/1/2024", "7/21/2024")])
def test_one_date_of_a_spreadsheet_shows_the_order_of_the_others(tmp_path, dates):
    (path := tmp_path / "spans.csv").write_text("from,to,label\n" + "".join(f"{d} 14:00,{d} 14:01,a\n" for d in dates))
    assert [span[1] for span in read_spans(path, "pump")] == [NOON, NOON + 20 * 86400]


def test_nothing_is_queued_if_one_device_is_unknown(tmp_path):
    (fleet := Fleet(tmp_path)).enroll("pump1")
    with pytest.raises(FedgeError, match='did you mean "pump1"'):
        fleet.label([("pump1", NOON, NOON + 1, "a"), ("pump11", NOON, NOON + 1, "a")])
    assert fleet.labels() == []


@pytest.mark.parametrize(
    ("finding", "problem"),
    [
        (Finding(coverage=(Coverage(5, True),)), "its clock was not set"),
        (Finding(coverage=(Coverage(5, False),), skew=-3600), "3,600 s behind"),
    ],
)
def test_an_unreliable_clock_is_flagged(tmp_path, finding, problem):
    (fleet := Fleet(tmp_path)).enroll("pump")
    [queued] = fleet.label([("pump", NOON, NOON + 1, "worn")])
    with Store(tmp_path) as store:
        store.settle_request(1, finding)
    assert (queued.samples, fleet.labels()[0].samples) == (None, 5)
    assert problem in fleet.labels()[0].problem
