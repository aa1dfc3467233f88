"""The lasting split and the memory of a board, on real files and a real store."""

from queue import Queue

import numpy as np
import pytest
from msgspec import json
from msgspec.structs import replace

from fedge import parse_job
from fedge_agent import continual
from fedge_agent.clerk import attend
from fedge_agent.continual.counting import new_samples
from fedge_agent.continual.source import Keeper
from fedge_agent.data.folder import Files
from fedge_agent.data.own import Reader
from fedge_agent.origins import source_of
from fedge_agent.sensing.blocks import Block, Signal
from fedge_agent.sensing.clock import Clock
from fedge_agent.sensing.store import Store
from fedge_agent.settings import Settings, changed
from fedge_agent.work import WorkerSettings
from fedge_core.errors import FedgeError
from fedge_core.messages import Request
from fedge_core.requests import CountNew, Finding

WINDOW = 10


def job(classes="ab", data=None, **tables):
    data = data or {"channels": ["x"], "window": WINDOW, "stride": 5}
    return parse_job({"name": "job", "data": data | {"classes": list(classes)}, **tables})


STANDING = job(continual={"new_samples": 10})
REPLAYING = job("cab", training={"method": "replay"})


def write(folder, name, first, count, label):
    """Each row holds its own number, so a window shows which rows it is made of."""
    (folder / "data").mkdir(exist_ok=True)
    rows = "".join(f"{number},{label}\n" for number in range(first, first + count))
    (folder / "data" / f"{name}.csv").write_text("x,label\n" + rows)


def keeper(folder, room=0):
    return Keeper(Files(folder / "data"), folder / "state", room)


def read(folder, the_job, series, room=0):
    return keeper(folder, room).for_run(the_job.data, the_job, series)


def rows(samples):
    return set(samples.take(np.arange(len(samples)))[0].ravel().tolist()) if len(samples) else set()


def classes(samples):
    return np.bincount(samples.take(np.arange(len(samples)))[1], minlength=3).tolist()


def test_the_first_cycle_is_split_as_any_run_is(tmp_path):
    write(tmp_path, "a", 0, 505, "a"), write(tmp_path, "b", 1000, 305, "b")
    lasting, plain = read(tmp_path, STANDING, 1), read(tmp_path, job(), 2)
    assert (len(lasting.train), len(lasting.validation)) == (84 + 50, 15 + 9)
    assert (rows(lasting.train), rows(lasting.validation)) == (rows(plain.train), rows(plain.validation))


def test_no_row_that_has_trained_ever_validates_and_new_rows_train_at_once(tmp_path):
    changes = [("m", 0, 2000), ("z", 3000, 105), ("a", 5000, 900), ("z", 3000, 400), ("copy", 5000, 900)]
    trained, validated = set(), set()
    for series, (name, first, count) in enumerate(changes, 1):
        write(tmp_path, name, first, count, "a")
        data = read(tmp_path, STANDING, series)
        trained, validated = trained | rows(data.train), validated | rows(data.validation)
        assert first in rows(data.train)
    assert not trained & validated
    assert 0.12 < len(validated) / len(trained | validated) < 0.2
    assert trained & rows(read(tmp_path, job(), 9).validation)  # as a fresh split would have it


def test_samples_that_come_during_a_run_wait_for_the_next_but_judge_a_release(tmp_path):
    write(tmp_path, "old", 0, 505, "a")
    before = read(tmp_path, STANDING, 1)
    write(tmp_path, "new", 1000, 205, "a")
    during = read(tmp_path, STANDING, 1)
    assert (rows(during.train), rows(during.validation)) == (rows(before.train), rows(before.validation))
    assert rows(keeper(tmp_path).untrained(STANDING.data, 0.15).validation) == rows(before.validation) | set(
        range(1000, 1205)
    )


def test_a_board_that_fits_a_release_learns_from_samples_that_no_run_has_met(tmp_path):
    write(tmp_path, "old", 0, 505, "a")
    read(tmp_path, REPLAYING, 1)
    write(tmp_path, "new", 1000, 505, "c")
    fitting, later = keeper(tmp_path).untrained(REPLAYING.data, 0.15, fits=True), read(tmp_path, REPLAYING, 2)
    assert classes(fitting.train) == [84, 84, 0]
    assert (rows(fitting.train), rows(fitting.validation)) == (rows(later.train), rows(later.validation))


def test_equal_windows_under_two_labels_are_new_only_once(tmp_path):
    write(tmp_path, "one", 0, 505, "a"), write(tmp_path, "copy", 0, 505, "b")
    assert keeper(tmp_path).news(STANDING.data) == 200
    read(tmp_path, STANDING, 1)
    assert keeper(tmp_path).news(STANDING.data) == 0


def test_new_and_relabelled_samples_are_counted_in_tens_and_renamed_files_are_not(tmp_path):
    def count():
        return new_samples(str(tmp_path / "data"), tmp_path / "state", STANDING.data)

    write(tmp_path, "one", 0, 505, "a")
    read(tmp_path, STANDING, 1)
    (tmp_path / "data/one.csv").rename(tmp_path / "data/two.csv")
    assert count() == 0
    write(tmp_path, "more", 1000, 50, "b")
    assert count() == 0
    write(tmp_path, "more", 1000, 125, "b")
    assert count() == count() == 20
    write(tmp_path, "two", 0, 505, "b")
    assert count() == 120
    read(tmp_path, STANDING, 2)
    assert count() == 0


def test_equal_rows_of_a_table_are_samples_of_their_own(tmp_path):
    table = job(data={"kind": "table", "channels": ["x"]}, continual={"new_samples": 10})
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").write_text("x,label\n" + "1,a\n" * 100)
    assert len(read(tmp_path, table, 1).validation) == 15
    (tmp_path / "data/rows.csv").write_text("x,label\n" + "1,a\n" * 140)
    assert keeper(tmp_path).news(table.data) == 40


def test_a_full_ring_store_has_new_samples_and_keeps_its_sides_as_its_windows_shift(tmp_path):
    def record(first, count):
        parts = np.arange(first, first + count, dtype=np.float32).reshape(-1, 503)
        blocks = [Block(json.encode(Signal(1, ("x",))), part.tobytes(), 503, 0, 10, True, "a") for part in parts]
        with Store(tmp_path) as store:
            store.append(blocks, 100_000, Clock("boot", 0, True))
            return store.counts()

    board, size = Keeper(source_of("serial://port", tmp_path), tmp_path), 503 * 8
    full, trained, validated = record(0, 503 * 100), set(), set()
    for series in range(1, 5):
        data = board.for_run(STANDING.data, STANDING, series)
        trained, validated = trained | rows(data.train), validated | rows(data.validation)
        assert board.news(STANDING.data) == 0
        counts = record(503 * 100 + (series - 1) * size, size)
        assert abs(counts["labelled"] - full["labelled"]) < size / 2
        assert board.news(STANDING.data) == pytest.approx(size / 5, abs=2)
    assert validated
    assert not trained & validated


@pytest.fixture
def remembered(tmp_path):
    """A board that had 200 windows of one class and 60 of another, and now has 100 of a third."""
    write(tmp_path, "a", 0, 1005, "a"), write(tmp_path, "b", 2000, 305, "b")
    first = read(tmp_path, job(), 1, room=7000)
    for name in "ab":
        (tmp_path / f"data/{name}.csv").unlink()
    write(tmp_path, "c", 5000, 505, "c")
    return rows(first.train), rows(first.validation)


def test_deleted_samples_are_replayed_on_their_own_side_by_name_and_in_balance(tmp_path, remembered):
    data, (trained, validated) = read(tmp_path, REPLAYING, 2, room=7000), remembered
    [new, *old] = np.add(classes(data.train), classes(data.validation))
    assert (new, sorted(old)) == (99, [30, 30])  # 73 bytes each, and a third of the room is the new class's
    assert {row for row in rows(data.train) if row < 5000} <= trained
    assert set() < {row for row in rows(data.validation) if row < 5000} <= validated
    x, y = data.train.take(np.arange(len(data.train))[::-1])
    assert np.array_equal(y, np.array([1, 2, 0])[np.digitize(x[:, 0, 0], [2000, 5000])])
    assert classes(data.train.where(data.practice)) == [84, 84, 84]
    assert sum(path.stat().st_size for path in continual.memories(tmp_path / "state")) <= 7000


def test_nothing_is_replayed_unless_the_job_asks_and_a_dropped_class_never(tmp_path, remembered):
    assert classes(read(tmp_path, job("cab"), 2, room=7000).train) == [84, 0, 0]
    dropped = replace(REPLAYING, data=job("cb").data)
    assert not rows(read(tmp_path, dropped, 3, room=7000).train) & set(range(2000))


def test_a_sample_that_gets_another_label_is_not_replayed_under_the_old(tmp_path, remembered):
    write(tmp_path, "b", 2000, 305, "c")
    assert classes(read(tmp_path, REPLAYING, 2, room=7000).train)[2] == 0


@pytest.mark.parametrize(("optional", "replayed"), [(["z"], 84), ([], 0)])
def test_a_sample_that_lacks_a_channel_is_replayed_only_while_that_is_optional(tmp_path, optional, replayed):
    data = {"channels": ["x", "z"], "window": WINDOW, "stride": 5}
    write(tmp_path, "a", 0, 505, "a")
    read(tmp_path, job(data=data | {"optional": ["z"]}), 1, room=100_000)
    (tmp_path / "data/a.csv").write_text("x,z,label\n" + "".join(f"{row},1,b\n" for row in range(505)))
    later = job(data=data | {"optional": optional}, training={"method": "replay"})
    assert classes(read(tmp_path, later, 2, room=100_000).train) == [replayed, 84, 0]


def test_without_its_owners_word_a_board_keeps_no_sample(tmp_path):
    write(tmp_path, "a", 0, 505, "a")
    read(tmp_path, REPLAYING, 1)
    assert Settings().remember is None
    assert not continual.memories(tmp_path / "state")


def test_a_lower_limit_holds_at_once_and_off_deletes_it_all(tmp_path, remembered):
    continual.keep_within(state := tmp_path / "state", 3000)
    assert 2500 < continual.memories(state)[0].stat().st_size <= 3000
    assert min(classes(read(tmp_path, REPLAYING, 2, room=3000).train)) > 5
    continual.keep_within(state, changed(Settings(remember=10_000), {"remember": "off"}).remember)
    assert not continual.memories(state)
    assert changed(Settings(), {"remember": "4MB"}).remember == 4_000_000
    with pytest.raises(FedgeError, match="--remember takes a size"):
        changed(Settings(), {"remember": "on"})


def test_a_damaged_memory_is_not_trained_on(tmp_path, remembered):
    [path] = continual.memories(tmp_path / "state")
    path.write_bytes(path.read_bytes()[:3000] + b"?" + path.read_bytes()[3001:])
    assert classes(read(tmp_path, REPLAYING, 2, room=7000).train) == [84, 0, 0]


def test_a_board_that_remembers_can_have_known_anomalies(tmp_path):
    write(tmp_path, "a", 0, 40, "ok"), write(tmp_path, "b", 100, 12, "worn")
    spec = {"kind": "table", "task": "anomaly", "channels": ["x"], "normal": ["ok"]}
    assert classes(read(tmp_path, job("", spec), 1, room=7000).all) == [40, 12, 0]


def test_images_from_a_reader_of_fractions_are_replayed_as_they_were(tmp_path):
    (tmp_path / "own.py").write_text("import numpy\ndef read(path): yield numpy.load(path), path.stem")
    (data := tmp_path / "data").mkdir()
    np.save(data / "a.npy", np.arange(20).reshape(20, 1, 1, 1) / 32)
    board = Keeper(Files(Reader(data, f"{tmp_path}/own.py:read")), tmp_path / "state", 10_000)
    the_job = job(data={"kind": "images", "shape": [1, 1, 1]}, training={"method": "replay"})
    before = rows(board.for_run(the_job.data, the_job, 1).train)
    (data / "a.npy").unlink()
    np.save(data / "b.npy", np.arange(20).reshape(20, 1, 1, 1) + 100)
    assert {value for value in rows(board.for_run(the_job.data, the_job, 2).train) if value < 1} == before


def test_a_reader_that_prints_does_not_spoil_the_count(tmp_path):
    (tmp_path / "own.py").write_text("def read(path):\n    print('reading', path)\n    yield [[1]] * 20, 'a'")
    write(tmp_path, "a", 0, 1, "a")
    origin = str(Reader(tmp_path / "data", f"{tmp_path}/own.py:read"))
    asks, answers = CountNew(job(data={"kind": "table", "channels": ["x"]}).data), Queue()
    attend(
        Request(1, 1, 1, 0, asks),
        None,
        WorkerSettings("", str(tmp_path), origin, str(tmp_path), 1, 1 << 30),
        answers.put,
    )
    assert answers.get(timeout=120).finding == Finding(new_samples=20)
