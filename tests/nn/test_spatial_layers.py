"""Small cases that can be worked out by hand. tests/peers compares many more with PyTorch."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, assert_equal

RANDOM = np.random.default_rng(0)


def along(layer, values):
    """Apply a layer to one sequence of one channel."""
    return layer(pb.asarray(values, dtype=float)[None, :, None]).reshape(-1).tolist()


def summing(kind, *args, **options):
    return kind(1, 1, *args, **options, bias=False, weight_init=pb.ones)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: summing(nn.Conv1d, 2, padding="same"), [3, 5, 7, 4]),
        (lambda: summing(nn.Conv1d, 3, padding=1, padding_mode="reflect"), [5, 6, 9, 10]),
        (lambda: summing(nn.Conv1d, 3, padding=1, padding_mode="replicate"), [4, 6, 9, 11]),
        (lambda: summing(nn.Conv1d, 3, padding=1, padding_mode="circular"), [7, 6, 9, 8]),
        (lambda: summing(nn.ConvTranspose1d, 3, 2), [1, 1, 3, 2, 5, 3, 7, 4, 4]),
        (lambda: summing(nn.ConvTranspose1d, 3, 2, "same"), [1, 1, 3, 2, 5, 3, 7, 4]),
        (lambda: summing(nn.ConvTranspose1d, 3, 2, 1, 1), [1, 3, 2, 5, 3, 7, 4, 4]),
        (lambda: summing(nn.ConvTranspose1d, 1, 2, "same"), [1, 0, 2, 0, 3, 0, 4, 0]),
        (lambda: nn.MaxPool1d(3, ceil_mode=True), [3, 4]),
        (lambda: nn.AvgPool1d(2), [1.5, 3.5]),
        (lambda: nn.AvgPool1d(2, padding=1), [0.5, 2.5, 2]),
        (lambda: nn.AvgPool1d(2, padding=1, count_include_pad=False), [1, 2.5, 4]),
        (lambda: nn.AvgPool1d(3, ceil_mode=True), [2, 4]),
        (lambda: nn.AdaptiveAvgPool1d(3), [1.5, 2.5, 3.5]),
        (lambda: nn.AdaptiveAvgPool1d(5), [1, 1.5, 2.5, 3.5, 4]),
        (lambda: nn.AdaptiveMaxPool1d(5), [1, 2, 3, 4, 4]),
        (nn.GlobalAvgPool, [2.5]),
        (nn.GlobalMaxPool, [4]),
        (lambda: nn.Upsample(scale_factor=2), [1, 1, 2, 2, 3, 3, 4, 4]),
        (lambda: nn.Upsample(6), [1, 1, 2, 3, 3, 4]),
        (lambda: nn.Upsample(8, mode="linear"), [1, 1.25, 1.75, 2.25, 2.75, 3.25, 3.75, 4]),
        (lambda: nn.Upsample(7, mode="linear", align_corners=True), [1, 1.5, 2, 2.5, 3, 3.5, 4]),
        (lambda: nn.Pad(1, value=9), [9, 1, 2, 3, 4, 9]),
        (lambda: nn.Pad((2, 0), "reflect"), [3, 2, 1, 2, 3, 4]),
    ],
)
def test_a_layer_on_one_two_three_four(make, expected):
    layer = make()
    assert along(layer, [1, 2, 3, 4]) == expected
    assert layer(pb.ones((0, 4, 1))).size == 0


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_transposed_convolution_is_the_adjoint_of_a_convolution(rank):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "bias": False}
    forward = getattr(nn, f"Conv{rank}d")(2, 3, **options)
    backward = getattr(nn, f"ConvTranspose{rank}d")(3, 2, **options)
    backward.weight[...] = forward.weight.mT
    x, y = RANDOM.normal(size=(2, *[5] * rank, 2)), RANDOM.normal(size=(2, *[3] * rank, 3))
    assert_close((backward(y) * x).sum(), float((forward(x) * y).sum()))


@pytest.mark.parametrize("channels", [3, None])
def test_a_separable_convolution_filters_each_channel_and_then_mixes(channels):
    layer, x = nn.SeparableConv1d(channels, 2, 4, multiplier=2), RANDOM.normal(size=(5, 4, 3))
    y, (filters, mixer, bias) = layer(x), map(np.asarray, pb.leaves(layer).values())
    filtered = np.einsum("btc,tcm->bcm", x, filters.reshape(4, 3, 2)).reshape(5, 1, 6)
    assert_close(y, filtered @ mixer[0] + bias)


def test_padding_starts_from_the_last_spatial_axis():
    x = RANDOM.integers(9, size=(2, 3, 4, 2))
    assert_equal(nn.Pad((1, 2, 3, 0))(x), np.pad(x, [(0, 0), (3, 0), (1, 2), (0, 0)]))


def test_reshape_keeps_the_batch():
    assert_equal(nn.Reshape(2, -1)(pb.arange(12).reshape(2, 6)), np.arange(12).reshape(2, 2, 3))
    assert nn.Reshape((2, -1))(pb.ones((0, 6))).shape == (0, 2, 3)


@pytest.mark.parametrize("shape", [(2, 3), (None, 3), (..., 3), (2, ..., 3), [...]])
def test_ensure_shape_passes_what_fits(shape):
    x = pb.ones((2, 3))
    assert nn.ensure_shape(x, shape) is nn.EnsureShape(shape)(x) is x


@pytest.mark.parametrize("shape", [(3, 2), (None,), (..., 2), (None, 2, ..., 3)])
def test_ensure_shape_names_both_shapes(shape):
    with pytest.raises(ValueError, match=r"Expected the shape \([^E]*\), but got \(2, 3\)"):
        nn.EnsureShape(shape)(pb.ones((2, 3)))


@pytest.mark.parametrize(
    "make",
    [
        lambda size: nn.Conv2d(size, 4, 1),
        lambda size: nn.ConvTranspose2d(size, 4, 2),
        lambda size: nn.DepthwiseConv2d(size, 2),
        lambda size: nn.SeparableConv2d(size, 4, 2),
        lambda size: nn.InstanceNorm(size, affine=True),
        lambda size: nn.GroupNorm(1, size),
        nn.BatchNorm,
        nn.LayerNorm,
        nn.RMSNorm,
        nn.PReLU,
    ],
)
def test_an_inferred_size_acts_as_a_given_one_and_names_the_layout(make):
    x, results = RANDOM.normal(size=(2, 4, 5, 3)), []
    for size in (3, None):
        pb.random.seed(1)
        results.append(((layer := make(size))(x).tolist(), repr(layer)))
        with pytest.raises(pb.ShapeError, match=r"(?s)\(2, 3, 4, 5\).*last.*moveaxis\(x, 1, -1\)"):
            layer(np.moveaxis(x, -1, 1))
    assert results[0] == results[1]
