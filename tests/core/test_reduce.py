from fractions import Fraction

import numpy as np
import pytest

from fedge_core.reduce import NarrowSum, WideSum


def total(kind, terms, divisor=1):
    reducer = kind(len(terms[0][0]))
    for values, weight in terms:
        reducer.add(values, weight)
    return reducer.total(divisor)


@pytest.mark.parametrize("kind", [NarrowSum, WideSum])
def test_a_mean_is_weighted(kind):
    terms = [(np.array([1.0, -2.0]), 10), (np.array([3.0, 0.5]), 30)]
    assert total(kind, terms, 40).tolist() == [2.5, -0.125]


@pytest.mark.parametrize("kind", [NarrowSum, WideSum])
def test_the_order_of_terms_changes_no_bit(kind):
    random = np.random.default_rng(0)
    terms = [(random.normal(0, 10.0 ** random.integers(-6, 3), 500), int(random.integers(10, 999))) for _ in range(40)]
    assert not np.array_equal(*(sum(v * w for v, w in order) for order in (terms, terms[::-1])))
    assert np.array_equal(total(kind, terms), total(kind, terms[::-1]))


@pytest.mark.parametrize("scale", [1e-20, 1e-9, 1.0, 1e12, 1e30])
def test_a_wide_sum_keeps_double_precision_on_any_scale(scale):
    values = np.random.default_rng(1).uniform(-1, 3, (100, 1)) * scale
    exact = float(sum(map(Fraction, values[:, 0])))
    assert total(WideSum, [(row, 1) for row in values])[0] == pytest.approx(exact, rel=1e-14, abs=0)


@pytest.mark.parametrize("scale", [1e-3, 30.0, 2000.0])
def test_products_of_factors_add_up_exactly_however_they_are_gathered(scale):
    random = np.random.default_rng(0)
    terms = [(random.normal(0, scale, (9, 300)), random.integers(-128, 128, (9, 500), np.int8)) for _ in range(40)]
    expected = sum(np.rint(left * (7 * 2.0**30)).astype(np.int64).T @ right.astype(np.int64) for left, right in terms)
    for order in terms, terms[::-1]:
        reducer = NarrowSum(300 * 500)
        for left, right in order:
            reducer.add_product(left, right, 7)
        reducer.add(-expected.ravel().astype(float) / 2**30, 1)
        # What is left is the part of the integers that a float64 cannot hold, so it shows every last bit.
        assert np.array_equal(reducer.total(1) * 2**30, (expected - expected.astype(float).astype(np.int64)).ravel())
