"""The small helpers, against NumPy's."""

import numpy as np
import pytest

import pullback as pb
from pullback._tensor.numerics import isclose
from tests.helpers import assert_close, assert_equal

X = np.random.default_rng(0).normal(size=(3, 6, 2))


@pytest.mark.parametrize("sections", [1, 3, [], [2], [1, 5], [-2, 9], [0, 3, 3]], ids=str)
def test_split(sections):
    expected = np.split(X, sections, axis=1)
    for ours, theirs in zip(pb.split(X, sections, axis=-2), expected, strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize("k", [0, 1, -2])
def test_diag(k):
    for x in (np.array([1.0, np.inf, 3]), X[..., 0], np.arange(0)):
        assert_equal(pb.diag(x, k), np.diag(x, k))
    assert pb.check_gradient(lambda x: pb.diag(x, k), X[0, 0])


def test_one_hot():
    labels = np.array([[2, 0], [1, 2]], np.uint8)
    assert_equal(pb.one_hot(labels, 4), np.eye(4, dtype=np.float32)[labels])
    assert pb.one_hot(1, 2, dtype=pb.bool).tolist() == [False, True]


def test_isclose_and_allclose():
    values = np.array([0, 1e-9, 1, 1 + 1e-6, 1.1, np.inf, -np.inf, np.nan])
    for options in [{}, {"rtol": 0.2, "atol": 0}, {"equal_nan": True}]:
        expected = np.isclose(values[:, None], values, **options)
        assert_equal(isclose(values[:, None], values, **options), expected)
    assert pb.allclose(pb.asarray([1j, 2]), [1j, 2 + 1e-6])
    assert not pb.allclose(pb.ones(3), pb.arange(3))
    assert pb.allclose(np.uint8([3]), np.uint8([4]), atol=1)


def test_nan_to_num():
    x = np.array([1, np.nan, np.inf, -np.inf], np.float32)
    assert_equal(pb.nan_to_num(x), np.nan_to_num(x))
    assert pb.nan_to_num(x, nan=5, posinf=6, neginf=7).tolist() == [1, 5, 6, 7]
    assert pb.nan_to_num(complex(np.nan, 2)).item() == 2j
    assert pb.gradient(lambda x: pb.nan_to_num(x, 0, 0, 0).sum(), x).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("xp", [[0.0], [-1.0, 0.5], [-1.0, 0, 0, 0.25, 2, 2]], ids=str)
def test_interp(xp):
    x, xp = np.array([*X.flat, *xp, np.inf, -np.inf]), np.array(xp)
    fp = np.cos(np.arange(len(xp)))
    assert_close(pb.interp(x, xp, fp), np.interp(x, xp, fp), 1e-14)
    assert_close(pb.interp(x, xp, fp * 1j, 5, 6), np.interp(x, xp, fp * 1j, 5, 6), 1e-14)
    assert pb.isnan(pb.interp(np.nan, xp, fp))


def test_interp_has_a_gradient_for_each_argument():
    assert pb.check_gradient(pb.interp, X[0], np.array([-1, 0.2, 0.9]), X[:, 0, 0])
    assert pb.interp(1.5, [1, 2], [10, 20]).item() == 15


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantile(method):
    x = X.copy()
    x[0, 0, 0] = np.nan
    for q, axis in [(0.3, None), ([0, 0.5, 0.9, 1], 1), ([[0.25]], (2, 0))]:
        options = {"axis": axis, "method": method, "keepdims": axis != 1}
        assert_close(pb.quantile(x, q, **options), np.quantile(x, q, **options), 1e-14)


def test_quantile_has_gradients_and_takes_infinities():
    assert pb.check_gradient(lambda x, q: pb.quantile(x, q, axis=1), X[0].T, np.array([0.3, 0.7]))
    assert pb.quantile([1, 2, np.inf], [0, 0.5, 0.75, 1]).tolist() == [1, 2, np.inf, np.inf]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.split(X, 2), "does not split into 2 equal parts"),
        (lambda: pb.split(X, [2, 2, 2], axis=1), r"(?s)looks like sizes.*Pass \[2, 4\]"),
        (lambda: pb.diag(X), "a vector or a matrix"),
        (lambda: pb.one_hot([0, 3], 3).tolist(), "Label 3 is out of range"),
        (lambda: pb.one_hot([-1], 3).tolist(), "Label -1 is out of range"),
        (lambda: pb.one_hot([0.5], 3), "integers"),
        (lambda: pb.interp(1, [2, 1], [0, 1]).item(), "ascending"),
        (lambda: pb.interp(1, [1, 2], [0]), "one length"),
        (lambda: pb.quantile(X, 50).item(), "q from 0 to 1"),
        (lambda: pb.quantile(pb.ones(0), 0.5), "no elements"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_interp_tells_large_integers_apart():
    seconds = 1_700_000_000 + np.arange(0, 50, 10)
    found = pb.interp(seconds[[0, 2]] + 5, seconds, pb.arange(5.0))
    assert found.tolist() == [0.5, 2.5] and found.dtype == pb.float32
