import numpy as np
import pytest

import toys
from fedge_coordinator.aggregation.aggregate import Aggregate
from fedge_core.codec import encode_pieces
from fedge_core.codings import Exact
from fedge_core.errors import PeerError
from fedge_core.pieces import Factors, Grid, Whole
from fedge_core.plan import Plan, Program, Upload
from fedge_core.tensors import layout_of

MODEL = {"model/a": np.ones(2, "f"), "model/b": np.zeros((2, 2), "f")}
LAYOUT = layout_of(MODEL)
PLAN = Plan((), tuple(Upload(name, Exact(), "mean", "update", "train") for name in MODEL))
PROGRAM = Program(toys.job(), None, (), LAYOUT, {"train": PLAN}, {}, {})


def update(a, b):
    pieces = {"model/a": Whole(np.array(a, "f")), "model/b": b}
    return encode_pieces(pieces, layout_of({"model/a": np.array(a, "f"), "model/b": MODEL["model/b"]}))


def add(aggregate, samples, data):
    aggregate.count(aggregate.read(samples, data), {})


ONE = Grid(0.5, np.array([3]), np.array([2]))


def test_changes_in_any_form_are_averaged_by_samples():
    aggregate = Aggregate(PROGRAM, "train", MODEL, 2)
    add(aggregate, {"train": 10}, update([5, 1], ONE))
    add(
        aggregate,
        {"train": 30},
        update([1, -3], Factors(2.0, np.array([1], "u1"), np.array([[1, 2]]), np.array([[1, -1]]))),
    )
    totals = aggregate.totals()
    assert (totals["model/a"].tolist(), totals["model/b"].tolist()) == ([1, -3], [[1.5, -1.5], [3, -2.75]])


@pytest.mark.parametrize(
    ("samples", "data"),
    [
        (10, update([2, 2], Whole(np.full((2, 2), np.nan, "f")))),
        (10, update([2, 2], Whole(np.full((2, 2), -np.inf, "f")))),
        (10, update([2, 2], Grid(1e30, np.array([0]), np.array([2**30])))),
        (10, update([2, 2], Factors(1e30, np.array([9], "u1"), np.array([[1, 2]]), np.array([[1, -1]])))),
        (10, update([2, 2], Grid(1.0, np.array([4]), np.array([1])))),
        (10, update([2, 2], None)),
        (10, update([2, 2, 2], ONE)),
        (0, update([2, 2], ONE)),
        (10, b"rubbish"),
    ],
    ids=range(9),
)
def test_a_bad_update_is_refused_whole(samples, data):
    aggregate = Aggregate(PROGRAM, "train", MODEL, 2)
    add(aggregate, {"train": 10}, update([5, 1], ONE))
    with pytest.raises(PeerError):
        add(aggregate, {"train": samples}, data)
    assert (aggregate.samples, aggregate.totals()["model/a"].tolist()) == ({"train": 10}, [4, 0])


@pytest.mark.parametrize("wire", [{"compression": "8bit", "keep": 0.2}, {"compression": "1bit"}, {}], ids=str)
def test_compressed_runs_learn_and_keep_statistics_valid(tmp_path, waves, wire):
    job = toys.job(model={"args": {"widths": [8, 16], "batch_norm": True}}, training={"rounds": 12}, wire=wire)
    assert toys.run(tmp_path, waves, job).holdout["accuracy"] > 0.9
    model = toys.model(tmp_path)
    assert model["model/norm2.running_var"].min() > 0
    assert model["model/norm2.num_batches_tracked"].dtype == np.int64


@pytest.mark.parametrize("compression", ["auto", "4bit"])
def test_no_update_is_longer_than_its_budget(tmp_path, waves, compression):
    wide = {"name": "mlp", "args": {"hidden": [300]}}
    for folder, budget in ("free", None), ("bound", 700):
        job = toys.job(model=wide, wire={"compression": compression, "update_bytes": budget})
        toys.run(tmp_path / folder, waves, job)
        sent = np.diff([entry.bytes_up for entry in toys.Fleet(tmp_path / folder).history()])[1:-1] / 3
        assert (sent.max() <= 700 + 110) == bool(budget)  # the envelope and the header take under 110 bytes


def test_a_budget_that_cannot_be_met_says_so(tmp_path, waves):
    assert "raise wire.update_bytes" in toys.run(tmp_path, waves, toys.job(wire={"update_bytes": 20})).detail
