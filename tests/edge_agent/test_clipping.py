from types import SimpleNamespace

import numpy as np
import pytest

from fedge_agent.uploads import let_out
from fedge_core.codec import decode_pieces
from fedge_core.codings import Adaptive, Exact, Fixed
from fedge_core.learner import CLIPPED
from fedge_core.pieces import applied
from fedge_core.plan import Plan, Upload
from fedge_core.tensors import layout_of

RANDOM = np.random.default_rng(0)
MODEL = {"model/w": RANDOM.normal(size=(40, 60)).astype("f4"), "model/b": RANDOM.normal(size=40).astype("f4")}
CODINGS = [Exact(), Adaptive(0.35, 0.05), Adaptive(4, 0.01), Fixed(1, 1), Fixed(2, 0.3), Fixed(8, 1)]


def length(tensors):
    return np.sqrt(sum(np.sum(np.float64(value) ** 2) for value in tensors.values()))


def direction(size):
    change = {"model/w": np.outer(RANDOM.normal(size=40), RANDOM.normal(size=60)), "model/b": RANDOM.normal(size=40)}
    return {name: (value * size / length(change)).astype("f4") for name, value in change.items()}


def sent(coding, change, bound, residuals=()):
    """What the coordinator would add up, whether it was clipped, and what the device keeps."""
    values = {name: MODEL[name] + value for name, value in change.items()} | {CLIPPED: np.zeros(1, "f4")}
    updates = (Upload(name, coding, "mean", "update", "train") for name in MODEL)
    plan, layout = Plan((), (*updates, Upload(CLIPPED, Exact(), "sum", "aggregate", "train"))), layout_of(values)
    program = SimpleNamespace(layout=layout, plans={}, job=None)
    coded, left = let_out(program, plan, values, {"train": 50}, MODEL, dict(residuals), RANDOM, bound=bound)
    pieces = decode_pieces(coded, layout)
    bit, start = pieces.pop(CLIPPED).values[0], {name: value * (coding == Exact()) for name, value in MODEL.items()}
    return {name: value - start[name] for name, value in applied(pieces, start, {}).items()}, bit, left


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("bound", [1e-6, 1e-3, 1.0])
def test_what_is_sent_is_within_the_bound_after_rounding(coding, bound):
    for size in 0.999, 1.001, 30, 1e6:
        assert length(sent(coding, direction(size * bound), bound)[0]) <= bound


@pytest.mark.parametrize("coding", [Exact(), Adaptive(4, 0.01), Fixed(8, 1)])
def test_an_update_is_scaled_as_a_whole_and_only_if_it_is_too_long(coding):
    change = direction(5.0)
    for bound, share, clipped in (2.0, 0.4, 1), (6.0, 1.0, 0):
        found, bit, left = sent(coding, change, bound)
        assert bit == clipped
        assert length({name: found[name] - share * change[name] for name in change}) < 0.11 * 5 * share
        assert length(left) < 0.11 * 5 * share  # what was cut off is not owed


def test_the_residual_is_added_before_clipping():
    found, bit, _ = sent(Adaptive(4, 0.01), direction(0.1), 1.0, residuals=direction(10.0))
    assert bit == 1
    assert 0.9 < length(found) <= 1
