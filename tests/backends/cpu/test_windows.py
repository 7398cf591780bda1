"""Convolutions, pools and resampling in the forms that only the native back end has.

The elements are small whole numbers, so every order of summing gives the reference's very result.
"""

import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._graph import ops
from pullback._graph.ops import Geometry, Window
from pullback._tensor.applying import apply


def require_the_references_results(function, *shapes):
    random = np.random.default_rng(0)

    def whole_numbers(shape):
        return pb.asarray(random.integers(-3, 4, shape).astype(np.float32))

    def differentiated(inputs, seed):
        value, pullback = pb.value_with_pullback(lambda inputs: function(*inputs), inputs)
        return value, *pullback(seed)

    inputs = list(map(whole_numbers, shapes))
    with pb.eager():
        seed = whole_numbers(function(*inputs).shape)
        expected = list(map(np.asarray, differentiated(inputs, seed)))
    for ours, theirs in zip(pb.compile(differentiated)(inputs, seed), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def random_windows(seed):
    random = np.random.default_rng(seed)
    windows = tuple(
        Window(*map(int, [*random.integers(1, [6, 4, 3]), *random.integers(0, 4, 2)]))
        for _ in range(1 + seed % 2)
    )
    return windows, [max(1, x.span - x.before - x.after) + int(random.integers(7)) for x in windows]


def convolution(windows, groups=1):
    return lambda x, weight: apply(ops.convolution, x, weight, geometry=Geometry(windows, groups))


@pytest.mark.filterwarnings("ignore:This line has compiled")
@pytest.mark.parametrize("seed", range(12))
def test_any_stride_dilation_and_padding(seed):
    windows, space = random_windows(seed)
    kernel = [window.size for window in windows]
    inputs, outputs, groups = [(3, 10, 1), (10, 2, 1), (5, 5, 5)][seed % 3]
    shapes = (2, *space, inputs), (*kernel, inputs // groups, outputs)
    require_the_references_results(convolution(windows, groups), *shapes)
    require_the_references_results(lambda x: apply(ops.max_pool, x, windows=windows), shapes[0])


def test_a_large_depthwise_convolution(target):
    layer = convolution((Window(3, 1, 1, 1, 1), Window(3, 2, 1, 1, 1)), groups=40)
    require_the_references_results(layer, (4, 30, 29, 40), (3, 3, 1, 40))


def test_an_infinite_seed_reaches_only_its_own_patch():
    layer, weight = convolution((Window(3, 2),) * 2), pb.ones((3, 3, 3, 16))
    seed = np.zeros((1, 4, 4, 16), np.float32)
    seed[0, 1, 2, 5] = np.inf
    found = pb.compile(lambda x: pb.value_with_pullback(lambda x: layer(x, weight), x)[1](seed))
    expected = np.zeros((1, 9, 9, 3), np.float32)
    expected[0, 2:5, 4:7] = np.inf
    np.testing.assert_array_equal(found(pb.ones(expected.shape)), expected)


def test_upsampling_in_chunks_of_the_batch(target):
    require_the_references_results(nn.Upsample(scale_factor=2, mode="bilinear"), (4, 24, 20, 70))


def test_sums_and_broadcasts_over_a_short_last_axis(target):
    require_the_references_results(lambda x: x * x.sum((1, 3), keepdims=True), (2, 40, 6, 3))


def test_a_transpose_in_tiles(target):
    require_the_references_results(lambda x, y: x.mT + y, (2, 256, 384), (384, 256))


@pytest.mark.parametrize("sizes", [(3, 1, 1), ((4, 2), (2, 1), 0)])
def test_overlapping_windows_of_a_sum(sizes):
    pool = nn.AvgPool2d(*sizes)
    count = math.prod(np.broadcast_to(sizes[0], 2))
    require_the_references_results(lambda x: pool(x) * count, (3, 9, 8, 5))
