"""Sorts, searches and running totals, against array-api-strict and NumPy."""

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pullback as pb
from tests.helpers import assert_close, assert_equal, counting, place

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=5)
DTYPES = st.sampled_from(["int8", "uint8", "int64", "uint64", "float32", "float64"])


def with_ties(dtype, shape):
    if np.dtype(dtype).kind == "f":
        values = [-np.inf, -1.5, -0.0, 0.0, 1.0, 2.0, np.inf, np.nan]
    else:
        values = [np.iinfo(dtype).min, 0, 1, 2, 3, np.iinfo(dtype).max]
    return arrays.arrays(dtype, shape, elements=st.sampled_from(values), fill=st.nothing())


@st.composite
def with_an_axis(draw):
    x = draw(with_ties(draw(DTYPES), SHAPES))
    return x, draw(st.integers(-x.ndim, x.ndim - 1))


def standard(name, *operands, **options):
    with np.errstate(all="ignore"):
        result = getattr(strict, name)(*map(strict.asarray, operands), **options)
    return np.from_dlpack(result)


@quick
@given(with_an_axis(), st.booleans())
def test_sorts_are_the_standards(case, descending):
    x, axis = case
    for name in ("sort", "argsort"):
        options = {"axis": axis, "descending": descending}
        assert_equal(getattr(pb, name)(x, **options), standard(name, x, **options))


@quick
@given(with_an_axis(), st.sampled_from(["largest", "smallest"]), st.integers(0, 5))
def test_top_k_is_the_start_of_a_stable_sort(case, mode, k):
    x, axis = case
    k = min(k, x.shape[axis])
    order = standard("argsort", x, axis=axis, descending=mode == "largest")
    found = pb.top_k(x, k, axis=axis, mode=mode)
    assert_equal(found.indices, order.take(np.arange(k), axis))
    assert_equal(found.values, np.take_along_axis(x, np.asarray(found.indices), axis))


@quick
@given(st.data(), DTYPES, st.sampled_from(["left", "right"]))
def test_searches_are_numpys(data, dtype, side):
    table = data.draw(with_ties(dtype, st.integers(0, 19)))
    values = data.draw(with_ties(dtype, SHAPES))
    expected = np.searchsorted(np.sort(table), values, side)
    assert_equal(pb.searchsorted(np.sort(table), values, side=side), expected)
    assert_equal(pb.searchsorted(table, values, side=side, sorter=np.argsort(table)), expected)
    assert_equal(pb.isin(values, table[:3]), np.isin(values, table[:3]))
    assert_equal(pb.isin(table, values, invert=True), np.isin(table, values, invert=True))


def test_searches_take_python_numbers():
    assert pb.searchsorted(pb.asarray([1, 2, 3]), 2.5).tolist() == 2
    assert pb.isin(2, pb.asarray([1, 2])).tolist() is True
    assert pb.isin(pb.asarray([1, 2]), 2).tolist() == [False, True]


@quick
@given(st.data(), DTYPES)
def test_unique_elements_are_the_standards(data, dtype):
    x = data.draw(with_ties(dtype, st.just(()) | SHAPES))
    for name in ("unique_all", "unique_counts", "unique_inverse"):
        found, expected = getattr(pb, name)(x), strict.unique_all(strict.asarray(x))
        assert found._fields == getattr(strict, name)(strict.asarray(x))._fields
        for field in found._fields:
            assert_equal(getattr(found, field), np.from_dlpack(getattr(expected, field)))
    assert_equal(pb.unique_values(x), np.from_dlpack(expected.values))


def test_booleans_sort_and_count():
    x = pb.asarray([True, False, True])
    assert pb.sort(x).tolist() == [False, True, True]
    assert [each.tolist() for each in pb.unique_counts(x)] == [[False, True], [1, 2]]
    assert_equal(pb.cumulative_sum(x), np.array([1, 1, 2]))


@quick
@given(with_an_axis(), st.booleans(), st.sampled_from([None, "float64"]))
def test_running_totals_are_the_standards(case, include_initial, dtype):
    x, axis = case
    for name in ("cumulative_sum", "cumulative_prod"):
        options = {"axis": axis, "include_initial": include_initial}
        expected = standard(name, x, dtype=dtype and strict.float64, **options)
        assert_equal(getattr(pb, name)(x, dtype=dtype, **options), expected)


@quick
@given(st.data(), DTYPES, st.booleans())
def test_prod_is_the_standards(data, dtype, keepdims):
    x = data.draw(with_ties(dtype, st.just(()) | SHAPES))
    options = {"axis": data.draw(st.none() | arrays.valid_tuple_axes(x.ndim)), "keepdims": keepdims}
    assert_equal(pb.prod(x, **options), standard("prod", x, **options))


def test_a_long_float32_running_sum_keeps_growing():
    x = np.ones(1001, np.float32)
    x[0] = 2**24
    assert float(pb.cumulative_sum(x)[-1]) == 2**24 + 1000


@pytest.mark.parametrize(
    ("x", "expected"),
    [([2.0, 3, 4], [12, 8, 6]), ([2.0, 0, 4], [0, 8, 0]), ([0.0, 3, 0], [0, 0, 0]), ([0.0], [1])],
)
def test_the_gradient_of_prod_is_the_product_of_the_others(x, expected):
    assert pb.gradient(pb.prod, pb.asarray(x)).tolist() == expected


def test_the_second_derivative_of_prod_is_right_at_two_zeros():
    row = pb.gradient(lambda x: pb.gradient(pb.prod, x)[0], pb.asarray([0.0, 3, 0, 2]))
    assert row.tolist() == [0, 0, 6, 0]


def test_a_running_product_that_overflows_unused_spoils_no_gradient():
    x = pb.asarray([2.0, 3, 1e30, 1e30, 0, 5])
    assert pb.gradient(lambda x: pb.cumulative_prod(x)[1], x).tolist() == [3, 2, 0, 0, 0, 0]


def test_a_zero_cancels_an_overflow_in_the_gradient_of_prod():
    x = pb.asarray([1e30, 1e30, 2, 0, 2, 1e30, 1e30])
    assert pb.gradient(pb.prod, x).tolist() == [0, 0, 0, np.inf, 0, 0, 0]


def test_gradients_return_to_where_the_elements_came_from():
    x, weights = pb.asarray([3.0, 1, 3, 2]), pb.asarray([1.0, 10, 100, 1000])
    assert pb.gradient(lambda x: pb.sort(x) @ weights, x).tolist() == [100, 1, 1000, 10]
    assert pb.gradient(lambda x: pb.top_k(x, 1).values.sum(), x).tolist() == [1, 0, 0, 0]
    assert pb.gradient(lambda x: pb.unique_values(x) @ weights[:3], x).tolist() == [100, 1, 0, 10]


def test_compiled_code_sorts_and_searches_without_tracing_again():
    def nucleus(x):
        shares = pb.cumulative_sum(pb.sort(x, descending=True)) / x.sum()
        return pb.searchsorted(shares, 0.8), pb.top_k(x, 2).indices, pb.gradient(pb.prod, x)

    compiled, generator = pb.compile(nucleus), np.random.default_rng(0)
    with counting() as added:
        for x in generator.uniform(0.5, 1.5, (3, 11)):
            count, top, slopes = compiled(x)
            assert int(count) == (np.cumsum(np.sort(x)[::-1]) / x.sum() < 0.8).sum()
            assert_equal(top, np.argsort(-x)[:2])
            assert_close(slopes, x.prod() / x)
    assert (added.traces, added.compilations) == (1, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: pb.sort(x, axis=2), IndexError, "Axis 2"),
        (lambda x: pb.argsort(x[0, 0]), IndexError, r"shape \(\)"),
        (lambda x: pb.top_k(x, 4), ValueError, "Cannot take 4"),
        (lambda x: pb.top_k(x, -1), ValueError, "at least 0"),
        (lambda x: pb.top_k(x, 1.0), TypeError, "k must be an integer"),
        (lambda x: pb.top_k(x, 1, mode="max"), ValueError, "'largest' or 'smallest'"),
        (lambda x: pb.searchsorted(x, 1), ValueError, "searches a vector"),
        (lambda x: pb.searchsorted(x[0], 1, side="up"), ValueError, "'left' or 'right'"),
        (lambda x: pb.searchsorted(x[0], 1, sorter=[0, 1]), ValueError, "sorter of shape"),
        (lambda x: pb.cumulative_sum(x), ValueError, "needs an axis"),
        (lambda x: pb.prod(x, axis=(0, 0)), ValueError, "twice"),
    ],
)
def test_bad_arguments_are_refused_at_the_users_line(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(pb.ones((2, 3)))
    assert f"{place().partition(':')[0]}:{call.__code__.co_firstlineno}" in str(caught.value)
