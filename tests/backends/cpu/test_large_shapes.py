"""Sizes past the points where work is blocked, packed, transposed or summed in stages."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

random = np.random.default_rng(0)


def whole_numbers(*shape):
    """Their sums are exact in any order, so one misplaced element shows."""
    return random.integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("batch", "rows", "length", "columns"),
    [
        ((), 131, 67, 600),
        ((), 5, 1500, 70),
        ((), 9, 4096, 33),
        ((), 3, 10_007, 5),
        ((), 1, 300, 257),
        ((), 257, 9001, 1),
        ((), 200, 530, 3),
        ((3, 2), 29, 17, 45),
    ],
)
def test_matmul_in_every_arrangement(batch, rows, length, columns, target):
    a, b = whole_numbers(*batch, rows, length), whole_numbers(*batch, length, columns)

    @pb.compile
    def products(a, b, a_transposed, b_transposed):
        return [x @ y for x in (a, a_transposed.mT) for y in (b, b_transposed.mT)]

    for product in products(a, b, a.mT, b.mT):
        np.testing.assert_array_equal(np.asarray(product), a @ b)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((7, 30, 31, 3), (3, 20, 3, 1, "same")),
        ((1, 64, 66, 5), (5, 7, 5, 2, 2)),
        ((4, 9, 9, 70), (70, 66, 3, 1, 1)),
        ((6, 23, 20, 8), (8, 12, (3, 2), (3, 2), (2, 0), (2, 4), 4)),
        ((3, 15, 15, 18), (18, 34, 1, 2)),
        ((2, 33, 49, 6), (6, 20, 16, 16, 1, 1, 2)),
        ((2, 9, 9, 3), (3, 4, 3, (500, 1))),
        ((5, 19, 17, 21), (21, 21, 3, 1, 1, 1, 21)),
        ((3, 12, 14, 5), (5, 15, 3, 2, 1, 1, 5)),
    ],
)
def test_convolution_and_both_gradients(shape, arguments, target):
    layer = nn.Conv2d(*arguments)
    layer = pb.map_leaves(lambda x: pb.asarray(whole_numbers(*x.shape)), layer)
    x = pb.asarray(whole_numbers(*shape))

    def everything(layer, x):
        y, pullback = pb.value_with_pullback(lambda layer, x: layer(x), layer, x)
        return y, pullback(pb.clip(y, -2, 2))

    with pb.eager():
        expected = pb.leaves(everything(layer, x))
    for path, actual in pb.leaves(pb.compile(everything)(layer, x)).items():
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected[path]))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((100_003,), (0,)),
        ((3, 65_536), (1,)),
        ((1009, 37), (0,)),
        ((40, 5, 30, 70), (0, 2)),
        ((30, 7, 600), (0, 2)),
        ((50_000, 3), (1,)),
    ],
)
def test_long_reductions(shape, axes, target):
    x = whole_numbers(*shape)
    x.flat[random.integers(x.size, size=9)] = random.integers(-99, 99, 9)
    actual = pb.compile(lambda x: (x.sum(axes), x.max(axes), x.min(axes)))(x)
    for ours, theirs in zip(actual, (x.sum(axes), x.max(axes), x.min(axes)), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs)


def test_a_long_float32_sum_keeps_its_accuracy():
    x = np.full((2**23, 2), 0.1, np.float32)
    columns, everything = pb.compile(lambda x: (x.sum(0), x.sum()))(x)
    np.testing.assert_allclose(np.asarray(columns), 0.1 * 2**23, rtol=1e-5)
    np.testing.assert_allclose(float(everything), 0.1 * 2**24, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 37, 50), "float32"),
        ((1, 5, 700), "float64"),
        ((2, 2100, 17), "int8"),
        ((1, 32, 16), "bool"),
    ],
)
def test_transposes_in_squares_with_edges(shape, dtype, target):
    x, y = whole_numbers(*shape).astype(dtype), whole_numbers(*shape).mT.astype(dtype, order="C")
    copied, chosen = pb.compile(lambda x, y: (x.mT, pb.where(y == 0, x[:, ::-1].mT, y)))(x, y)
    np.testing.assert_array_equal(np.asarray(copied), x.mT)
    np.testing.assert_array_equal(np.asarray(chosen), np.where(y == 0, x[:, ::-1].mT, y))


@pytest.mark.parametrize(("queries", "keys"), [(128, 128), (203, 203), (270, 301)])
def test_causal_attention_in_float64(queries, keys):
    q, k, v = (pb.asarray(random.normal(size=(2, 1, count, 8))) for count in (queries, keys, keys))

    def everything(*inputs):
        y, pullback = pb.value_with_pullback(lambda *x: nn.attention(*x, causal=True), *inputs)
        return y, *pullback(pb.sin(y))

    with pb.eager():
        expected = everything(q, k, v)
    for actual, wanted in zip(pb.compile(everything)(q, k, v), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-12)


def test_the_cotangents_of_neighbouring_slices_keep_every_bit():
    def gradient(x, seeds):
        return pb.value_with_pullback(lambda x: [x[:, 1:3], x[:, 3:4], x[:, 4:9]], x)[1](seeds)

    seeds = [
        pb.asarray(-0.0 * whole_numbers(3, n) + n % 2 * whole_numbers(3, n)) for n in (2, 1, 5)
    ]
    with pb.eager():
        expected = np.asarray(gradient(pb.zeros((3, 9)), seeds))
    assert np.asarray(pb.compile(gradient)(pb.zeros((3, 9)), seeds)).tobytes() == expected.tobytes()
