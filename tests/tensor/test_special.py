"""The special functions against mpmath's, on each back end."""

import functools

import mpmath
import numpy as np
import pytest

import pullback as pb
from pullback._tensor import elementwise
from tests.helpers import assert_close, assert_equal

both_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])
back_ends = pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["numpy", "native"])
POSITIVE = np.concatenate([np.geomspace(1e-8, 1e8, 30), np.linspace(0.01, 12, 90), [1.001, 1.999]])
NEGATIVE = np.random.default_rng(0).uniform(-20, 0, 40)


# Each function is compiled by the same line.
pytestmark = pytest.mark.filterwarnings("ignore:This line has compiled")


@functools.cache
def exactly(function, points):
    with mpmath.workdps(25):
        return np.array([float(mpmath.re(function(x))) for x in points])


def errors(run, ours, theirs, x, dtype, floor=0):
    """In epsilons, relative to the true value or to `floor`."""
    x = x.astype(dtype)
    expected, actual = exactly(theirs, tuple(x.tolist())), np.asarray(run(ours)(pb.asarray(x)))
    assert actual.dtype == dtype
    least = max(floor, float(np.finfo(dtype).tiny))
    return abs(actual - expected) / np.maximum(abs(expected), least) / np.finfo(dtype).eps


@both_floats
@back_ends
def test_the_gamma_functions_are_right_to_a_few_roundings(run, dtype):
    assert errors(run, pb.lgamma, mpmath.loggamma, POSITIVE, dtype).max() < 8
    assert errors(run, pb.lgamma, mpmath.loggamma, NEGATIVE, dtype, floor=1).max() < 16
    assert errors(run, pb.digamma, mpmath.digamma, POSITIVE, dtype, floor=1).max() < 8
    assert errors(run, pb.digamma, mpmath.digamma, NEGATIVE, dtype, floor=1).max() < 16
    for n in (1, 2):
        pair = lambda x, n=n: elementwise.polygamma(n, x), lambda x, n=n: mpmath.polygamma(n, x)
        assert errors(run, *pair, POSITIVE, dtype).max() < 16
        assert errors(run, *pair, NEGATIVE, dtype, floor=100).max() < 32


@both_floats
@back_ends
def test_the_error_functions_keep_their_digits_in_the_tails(run, dtype):
    x = np.linspace(-6, 27, 300)
    assert errors(run, pb.erfc, mpmath.erfc, x, dtype).max() < 6
    near_one = 1 - np.geomspace(np.finfo(dtype).epsneg, 0.5, 40)
    y = np.concatenate([np.linspace(-0.999, 0.999, 60), np.geomspace(1e-30, 1e-2, 9), near_one])
    assert errors(run, pb.erfinv, mpmath.erfinv, y, dtype).max() < 6


@both_floats
@back_ends
def test_poles_and_limits(run, dtype):
    inf, nan = np.inf, np.nan
    cases = {
        pb.lgamma: {0: inf, -1: inf, -20: inf, 1: 0, 2: 0, inf: inf, -inf: inf, nan: nan},
        pb.digamma: {0: -inf, -1: nan, inf: inf, -inf: nan, nan: nan},
        pb.erfc: {0: 1, inf: 0, -inf: 2, 40: 0, nan: nan},
        pb.erfinv: {0: 0, 1: inf, -1: -inf, 1.5: nan, inf: nan, nan: nan},
    }
    for function, table in cases.items():
        actual = run(function)(pb.asarray(list(table), dtype=dtype))
        assert_equal(actual, np.array(list(table.values()), dtype))


def test_lgamma_has_derivatives_of_any_order():
    function, x = pb.lgamma, pb.asarray(2.7, dtype=pb.float64)
    for order in range(4):
        function = lambda x, lower=function: pb.gradient(lower, x)  # noqa: E731
        assert_close(function(x), float(mpmath.polygamma(order, 2.7)), 1e-13)


def test_integers_count_as_floats_and_complex_numbers_are_refused():
    assert_close(pb.exp(pb.lgamma(pb.arange(1, 6))), [1, 1, 2, 6, 24])
    with pytest.raises(pb.DtypeError, match="lgamma takes no complex numbers"):
        pb.lgamma(1j)
