import copy
import math
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, assert_equal, values_of

IMAGES = np.random.default_rng(0).normal(size=(2, 7, 8, 4)).astype(np.float32)


def patches(x, size, stride, padding, dilation=(1, 1), fill=0):
    """`(batch, height, width, channels, *size)`."""
    x = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    spans = [(n - 1) * step + 1 for n, step in zip(size, dilation, strict=True)]
    slid = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    return slid[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def test_linear_acts_on_the_last_axis():
    layer = nn.Linear(4, 3)
    assert_close(layer(IMAGES), IMAGES @ np.asarray(layer.weight) + np.asarray(layer.bias))
    layer = nn.Linear(4, 3, bias=False)
    assert_close(layer(IMAGES[0, 0, 0]), IMAGES[0, 0, 0] @ np.asarray(layer.weight))


@pytest.mark.parametrize(
    ("options", "geometry"),
    [
        ({"kernel_size": 3}, [(3, 3), (1, 1), [(0, 0), (0, 0)]]),
        ({"kernel_size": (2, 3), "padding": "same"}, [(2, 3), (1, 1), [(0, 1), (1, 1)]]),
        ({"kernel_size": 3, "stride": 2, "padding": "same"}, [(3, 3), (2, 2), [(1, 1), (0, 1)]]),
        (
            {"kernel_size": 2, "stride": (1, 3), "padding": (2, 1), "dilation": (3, 2)},
            [(2, 2), (1, 3), [(2, 2), (1, 1)], (3, 2)],
        ),
    ],
)
def test_convolution_equals_its_formula(options, geometry):
    layer = nn.Conv2d(4, 5, **options)
    expected = np.einsum("bhwcij,ijco->bhwo", patches(IMAGES, *geometry), np.asarray(layer.weight))
    assert_close(layer(IMAGES), expected + np.asarray(layer.bias))


def test_same_convolution_pads_at_the_end():
    layer = nn.Conv2d(1, 1, (1, 2), padding="same", bias=False)
    layer.weight[...] = 1
    assert layer(pb.arange(1, 5).reshape(1, 1, 4, 1)).reshape(4).tolist() == [3, 5, 7, 4]


def test_groups_keep_channels_apart():
    layer = nn.Conv2d(4, 4, 1, groups=4, bias=False)
    assert_close(layer(IMAGES), IMAGES * np.asarray(layer.weight).reshape(4))


def test_max_pool_equals_its_formula():
    halved = patches(IMAGES, (2, 2), (2, 2), [(0, 0)] * 2)
    assert_equal(nn.MaxPool2d(2)(IMAGES), halved.max((-2, -1)))
    padded = patches(IMAGES - 9, (3, 3), (2, 2), [(1, 1)] * 2, fill=-np.inf)
    assert_equal(nn.MaxPool2d(3, 2, 1)(IMAGES - 9), padded.max((-2, -1)))


def test_flatten():
    assert_equal(nn.Flatten()(IMAGES), IMAGES.reshape(2, -1))
    assert_equal(nn.Flatten(0, 1)(IMAGES), IMAGES.reshape(14, 8, 4))
    assert nn.Flatten()(IMAGES[:0]).shape == (0, 224)


def test_activations():
    assert_equal(nn.relu([-1, 2, math.nan]), np.float32([0, 2, math.nan]))
    assert_close(nn.softmax(IMAGES, 1), np.exp(IMAGES) / np.exp(IMAGES).sum(1, keepdims=True))
    assert nn.log_softmax([1000.0, 0]).tolist() == [0, -1000]


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    layer, x = nn.Dropout(0.75), pb.ones(10_000)
    first, second = layer(x), layer(x)
    assert set(first.tolist()) == {0, 4}
    assert float(first.mean()) == pytest.approx(1, abs=0.07)
    assert first.tolist() != second.tolist()
    assert not nn.Dropout(1)(x).any()
    assert_equal(layer.eval()(x), x)


@pytest.mark.parametrize(
    ("make", "fan_in"),
    [(lambda: nn.Linear(50, 200), 50), (lambda: nn.Conv2d(8, 200, 3, groups=2), 36)],
)
def test_parameters_start_uniform_within_one_over_the_root_of_the_fan_in(make, fan_in):
    for parameter in pb.leaves(make()).values():
        scaled = np.asarray(parameter) * math.sqrt(fan_in)
        assert -1 <= scaled.min() < -0.9 < 0.9 < scaled.max() <= 1
    assert values_of(make()) != values_of(make())


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x, pb.compile, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["plain", "compiled", "copied", "pickled"],
)
def test_lazy_layers_get_the_weights_of_sized_ones(prepare):
    def build(channels, features):
        pb.random.seed(3)
        return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.Flatten(), nn.Linear(features, 3))

    sized, lazy = build(4, 60), prepare(build(None, None))
    pb.random.seed(4)
    assert_close(lazy(IMAGES), np.asarray(sized(IMAGES)))
    assert list(values_of(lazy).values()) == list(values_of(sized).values())


def test_lazy_layer_may_be_frozen_before_its_first_use():
    model = nn.Sequential(nn.Linear(None, 2).freeze(), nn.Linear(None, 1))

    def trained():
        return list(pb.leaves(pb.gradient(lambda model: model(pb.ones(3)).sum(), model)))

    assert trained() == ["1.weight", "1.bias"]
    model.unfreeze()
    assert trained() == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_modes_reach_modules_in_containers():
    model = nn.Module()
    model.parts = {"layers": [nn.Dropout()]}
    assert model.eval() is model
    assert not model.parts["layers"][0].training
    assert model.train().parts["layers"][0].training


def test_buffer_stays_a_buffer():
    model = nn.Module()
    model.seen = nn.Buffer(pb.zeros(()))
    model.seen = 2
    model.seen += 1
    model.seen = model.seen * 2
    assert (type(model.seen), model.seen.dtype, float(model.seen)) == (nn.Buffer, pb.float32, 6)
    assert type(copy.deepcopy(model).seen) is nn.Buffer


def test_sequential_indexes_slices_and_prints():
    model = nn.Sequential(nn.Linear(None, 2), nn.relu, nn.Dropout(0.1))
    assert (len(model), model[-2], model[1:][1]) == (3, nn.relu, model[2])
    assert repr(model) == "Sequential(\n  0: Linear(None, 2)\n  1: relu\n  2: Dropout(0.1)\n)"
