"""Native sorts, selections and running totals, against NumPy."""

import numpy as np
import pytest

import pullback as pb


def rows(length, dtype):
    """Shuffled, with ties, in order, reversed, all equal, and mostly masked."""
    random = np.random.default_rng(length)
    if dtype is np.bool_:
        return random.random((6, length)) < np.linspace(0, 1, 6)[:, None]
    mixed = np.frombuffer(random.bytes(length * dtype().itemsize), dtype)
    is_float = np.issubdtype(dtype, np.floating)
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    few = [limits.min, limits.max, 0, 1] + [-0.0, np.nan, -np.nan, np.inf, -np.inf] * is_float
    tied, ordered = random.choice(np.array(few, dtype), length), np.sort(mixed)
    masked = np.where(random.random(length) < 3 / length, mixed, dtype(limits.min))
    return np.stack([mixed, tied, ordered, ordered[::-1], np.ones_like(mixed), masked])


def stable_order(x, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # All NaNs are one, the last.
    return np.argsort(-ranks if descending else ranks, stable=True)


def require_numpys_order(dtype, cases):
    inputs = [rows(length, dtype) for length, _ in cases]

    @pb.compile
    def positions(inputs):
        return [
            [pb.top_k(x, k, mode=mode).indices for mode in ("smallest", "largest")]
            for x, (_, k) in zip(inputs, cases, strict=True)
        ]

    for x, (_, k), found in zip(inputs, cases, positions(inputs), strict=True):
        for descending, each in enumerate(found):
            np.testing.assert_array_equal(each, stable_order(x, descending)[:, :k])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_way_of_sorting_is_stable(dtype, target):
    require_numpys_order(dtype, [(1, 1), (37, 37), (700, 700), (67, 2), (3001, 7), (3001, 200)])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int32, np.uint32, np.uint64])
def test_integers_sort_over_their_whole_range(dtype):
    require_numpys_order(dtype, [(300, 300), (300, 3)])


def test_any_axis_of_a_view_may_be_sorted():
    x = np.random.default_rng(0).standard_normal((5, 200, 3), np.float32)
    found = pb.compile(lambda x: [pb.sort(x.mT[::-1], axis=axis) for axis in range(3)])(x)
    for axis, each in enumerate(found):
        np.testing.assert_array_equal(each, np.sort(x.mT[::-1], axis))


@pytest.mark.parametrize("shape", [(1, 50, 1), (7, 50, 1), (5, 9, 3), (2, 9, 70)], ids=str)
def test_running_totals_are_those_of_float64_in_either_direction(shape, target):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x[0, 0] = -0.0

    @pb.compile
    def totals(x):
        backwards = pb.cumulative_sum(x[:, ::-1], axis=1)
        return (
            pb.cumulative_sum(x, axis=1),
            backwards,
            backwards[:, ::-1],
            pb.cumulative_prod(x, axis=1),
        )

    wide = x.astype(np.float64)
    backwards = wide[:, ::-1].cumsum(1)
    expected = wide.cumsum(1), backwards, backwards[:, ::-1], wide.cumprod(1)
    for found, each in zip(totals(x), expected, strict=True):
        assert np.asarray(found).tobytes() == each.astype(np.float32).tobytes()
