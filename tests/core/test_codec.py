"""Each coding, through real bytes: what comes back, how biased it is, and what it costs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toys
from fedge_core import entropy, fixed
from fedge_core.codec import decode_pieces, encode_pieces
from fedge_core.codings import Adaptive, Fixed, Statistic, weight_codings
from fedge_core.errors import PeerError
from fedge_core.packing import compress, expand
from fedge_core.pieces import Drawn, Factors, Grid, Whole, applied
from fedge_core.quantize import quantize
from fedge_core.tensors import layout_of, zeros

DEFAULT = weight_codings(toys.job(training={"rounds": 60}), 100_000)[0]


def send(change, coding, residuals=None, seed=0):
    """What arrives of one tensor, the bytes that it took, the residuals, and the piece."""
    changes = {"w": np.asarray(change, np.float32)}
    layout = layout_of(changes)
    pieces, residuals = quantize(changes, {"w": coding}, {}, residuals or {}, np.random.default_rng(seed))
    coded = encode_pieces(pieces, layout)
    return applied(decode_pieces(coded, layout), zeros(layout), {})["w"], len(coded), residuals, pieces["w"]


def error(found, expected):
    return np.sum(np.square(found - expected, dtype=float)) / np.sum(np.square(expected, dtype=float))


def low_rank(random, rank=4, shape=(200, 500)):
    return random.normal(size=(shape[0], rank)) @ random.normal(size=(rank, shape[1]))


def test_pieces_decode_to_what_hand_arithmetic_gives():
    model = {
        "grid": np.ones(10, "f"),
        "factors": np.zeros((2, 1, 3), "f"),
        "counter": np.array(0),
        "untouched": np.full(2, 7, "f"),
    }
    pieces = {
        "grid": Grid(0.5, np.array([1, 9]), np.array([-3, 70000])),
        "factors": Factors(0.25, np.array([2, 1], "u1"), np.array([[1, 0], [1, -1]]), np.array([[1, 2, 3], [0, 0, 4]])),
        "counter": Whole(np.array(2**53 + 1)),
    }
    new = applied(decode_pieces(encode_pieces(pieces, layout_of(model)), layout_of(model)), model, {})
    assert new["grid"].tolist() == [1, -0.5, 1, 1, 1, 1, 1, 1, 1, 35001]
    assert new["factors"].tolist() == [[[0.5, 1, 2.5]], [[0, 0, -1]]]
    assert (new["counter"].dtype, new["counter"], new["untouched"].tolist()) == (np.int64, 2**53 + 1, [7, 7])


@given(st.lists(st.lists(st.integers(-(2**30), 2**30) | st.integers(-130, 130)), min_size=1, max_size=3))
@settings(derandomize=True, deadline=None)
def test_any_integers_survive_entropy_coding(streams):
    packed = entropy.pack(*(entropy.fold(np.array(stream, np.int64)) for stream in streams))
    assert [entropy.unfold(found).tolist() for found in entropy.unpack(packed, *map(len, streams))] == streams


@pytest.mark.parametrize("spread", [0.6, 1.5, 8])
def test_entropy_coding_is_within_a_fifth_of_a_bit_of_the_entropy(spread):
    levels = np.rint(np.random.default_rng(0).normal(0, spread, 50_000))
    shares = np.unique(levels, return_counts=True)[1] / len(levels)
    assert 8 * len(entropy.pack(entropy.fold(levels))) < len(levels) * (0.2 - (shares * np.log2(shares)).sum())


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_random_rounding_is_unbiased_within_its_width_and_variance(bits):
    values = np.linspace(-1, 1, 41, dtype=np.float32)
    step, levels = fixed.rounded_at_random(np.tile(values, 10_000), bits, np.random.default_rng(0))
    errors = (step * levels).reshape(-1, 41) - values
    deviation = step if bits == 1 else step / 2
    assert len(np.unique(levels)) <= 2**bits
    assert np.abs(errors.mean(0)).max() < 4 * deviation / 100
    assert errors.std(0).max() < 1.001 * deviation


@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.001), (4, 0.07), (2, 0.8), (1, 0.8)])
def test_a_fixed_width_costs_no_more_than_its_bits(bits, most_error):
    change = np.random.default_rng(0).normal(size=100_000)
    found, size, _, _ = send(change, Fixed(bits, 1.0))
    assert size < bits * len(change) / 8 + 150
    assert error(found, change) < most_error


def test_sparsifying_sends_the_largest_and_owes_the_rest():
    found, _, residuals, _ = send([0.1, -4, 0.2, 4, -0.3], Fixed(8, 0.4))
    assert found == pytest.approx([0, -4, 0, 4, 0])
    assert residuals["w"] == pytest.approx([0.1, 0, 0.2, 0, -0.3])


@pytest.mark.parametrize("coding", [DEFAULT, Fixed(1, 1.0), Fixed(2, 0.1), Fixed(8, 0.05)], ids=str)
def test_with_error_feedback_the_sum_of_what_arrives_follows_the_sum_of_changes(coding):
    random = np.random.default_rng(0)
    drift = random.normal(size=(60, 100))
    total = arrived = 0
    residuals = {}
    for round in range(300):
        change = drift + random.normal(size=drift.shape)
        found, _, residuals, _ = send(change, coding, residuals, round)
        total, arrived = total + change, arrived + found
    assert error(arrived, total) < 0.04
    assert error(send(drift, coding)[0], drift) > 0.2


def test_the_default_finds_low_rank_structure_and_sparse_structure_alike():
    random = np.random.default_rng(0)
    smooth, spiky = low_rank(random), random.normal(size=(200, 500)) * (random.random((200, 500)) < 0.01)
    for change, kind in (smooth, Factors), (smooth.T, Factors), (spiky, Grid):
        found, size, _, piece = send(change, DEFAULT)
        assert isinstance(piece, kind)
        assert error(found, change) < 0.1
        assert size < 4 * change.size / 150


@pytest.mark.parametrize("bits", [0.1, 0.35, 2.0, 5.0])
@pytest.mark.parametrize("shape", [(100_000,), (200, 100, 5), (5000, 20)])
def test_the_default_spends_about_its_budget_even_on_noise(bits, shape):
    change = np.random.default_rng(0).normal(size=shape)
    found, size, _, _ = send(change, Adaptive(bits, 1e-6))
    assert 0.5 * bits < 8 * size / change.size < 1.2 * bits
    assert error(found, change) < min(1, 2.2 * 4 ** (-8 * size / change.size))  # Shannon's bound is 4 ** -bits


@pytest.mark.parametrize("scale", [1e-18, 1e-6, 1e6, 1e18])
def test_the_default_does_the_same_on_any_scale(scale):
    change = low_rank(np.random.default_rng(0))
    assert error(send(scale * change, DEFAULT)[0] / scale, send(change, DEFAULT)[0]) < 0.01


@pytest.mark.parametrize("coding", [DEFAULT, Fixed(1, 1.0), Fixed(4, 0.5)], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (20, 20)])
def test_no_change_arrives_as_no_change(coding, shape):
    assert np.abs(send(np.zeros(shape), coding)[0]).max() < 1e-30


@pytest.mark.parametrize("factor", [1e-9, 1e-3, 0.9, 1.01, 1e6])
def test_statistics_are_exact_to_their_own_channels_spread_and_variances_stay_positive(factor):
    model = {"mean": np.array([0, 1000, -3], "f"), "variance": np.array([1e-3, 1, 1e4], "f")}
    wanted = {"mean": model["mean"] + np.array([0.02, -0.7, 55]), "variance": model["variance"] * float(factor)}
    codings = dict.fromkeys(model, Statistic("variance"))
    pieces, _ = quantize({name: wanted[name] - model[name] for name in model}, codings, model, {}, None)
    new = applied(decode_pieces(encode_pieces(pieces, layout_of(model)), layout_of(model)), model, codings)
    assert (new["variance"] > 0).all()
    assert (
        np.abs(new["variance"] - wanted["variance"]) < 0.04 * wanted["variance"] + 1e-7 * model["variance"] + 1e-7
    ).all()
    assert (np.abs(new["mean"] - wanted["mean"]) < np.sqrt(model["variance"]) / 60).all()


def test_drawn_weights_have_their_distribution_and_never_change():
    uniform, normal = Drawn("uniform", -2, 4, 1).values(100_000), Drawn("normal", 3, 0.5, 1).values(100_000)
    assert (uniform.min(), uniform.max(), uniform.mean()) == pytest.approx((-2, 4, 1), abs=0.02)
    assert np.quantile(normal, [0.02275, 0.5, 0.84134]) == pytest.approx([2, 3, 3.5], abs=0.015)
    assert uniform[0] == np.float32(-2 + 6 * 0.5118216247002567)  # the first draw of NumPy's generator for seed 1


def test_damaged_bytes_decode_to_something_that_fits_or_are_refused():
    random = np.random.default_rng(0)
    changes = {"a": low_rank(random, 1, (20, 30)), "b": random.normal(size=40) ** 5, "c": np.ones(3)}
    model = {name: np.zeros(value.shape, "f") for name, value in changes.items()} | {"n": np.array(1)}
    pieces, _ = quantize(changes, dict.fromkeys(changes, Adaptive(1, 0.1)), {}, {}, random)
    layout = layout_of(model)
    coded, refused = encode_pieces(pieces | {"n": Whole(model["n"])}, layout), 0
    for _ in range(3000):
        damaged = bytearray(coded)
        damaged[random.integers(len(coded))] = random.integers(256)
        try:
            with np.errstate(all="ignore"):
                assert layout_of(applied(decode_pieces(bytes(damaged), layout), model, {})) == layout
        except PeerError:
            refused += 1
    assert refused > 500


def test_a_bomb_is_not_expanded_past_its_limit():
    with pytest.raises(PeerError, match="limit of 1000 bytes"):
        expand(compress(bytes(10**7)), 1000)
