import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, assert_equal, counting, values_of

X = np.random.default_rng(0).normal(3, 2, size=(3, 4, 5, 6)).astype(np.float32)
GROUPED = X.reshape(3, 20, 2, 3)


def standardised(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (nn.BatchNorm, standardised(X, (0, 1, 2))),
        (nn.LayerNorm, standardised(X, -1)),
        (lambda: nn.LayerNorm((5, 6)), standardised(X, (2, 3))),
        (lambda: nn.InstanceNorm(affine=True), standardised(X, (1, 2))),
        (lambda: nn.GroupNorm(2), standardised(GROUPED, (1, 3)).reshape(X.shape)),
        (nn.RMSNorm, X / np.sqrt((X * X).mean(-1, keepdims=True))),
    ],
)
def test_a_norm_equals_its_formula(make, expected):
    assert_close((layer := make())(X), expected)
    layer.weight *= pb.arange(6)
    assert_close(layer(X), expected * np.arange(6))


def test_a_large_mean_does_not_spoil_the_variance():
    x = np.float32(10_000) + np.float32([[-1, 0, 1, 2]])
    assert_close(pb.compile(nn.LayerNorm(4))(x), standardised(x, -1))


@pytest.mark.parametrize(("kind", "shape"), [(nn.LayerNorm, (1, 400)), (nn.BatchNorm, (400, 1))])
def test_half_precision_stays_half_and_its_sums_do_not_overflow(kind, shape):
    signs = np.float16([1, -1] * 200).reshape(shape)
    assert_equal(kind()(300 * signs), signs)


def test_batch_norm_has_the_first_and_second_derivatives_of_its_formula():
    pb.set_default_float(pb.float64)
    layer, x = nn.BatchNorm(6), pb.asarray(X[0, 0], dtype=pb.float64)
    layer.weight += pb.arange(6)

    def formula(layer, x):
        return (x - x.mean(0)) / pb.sqrt(x.var(0) + layer.eps) * layer.weight + layer.bias

    def derivatives(function):
        def first(layer, x):
            return pb.gradient(lambda layer, x: pb.sin(function(layer, x)).sum(), layer, x)

        second = pb.gradient(lambda layer, x: (first(layer, x)[1] ** 2).sum(), layer, x)
        return pb.leaves([first(layer, x), second]).values()

    with pb.eager():
        for pair in zip(derivatives(nn.BatchNorm.__call__), derivatives(formula), strict=True):
            assert_close(*pair, 1e-9)


@pytest.mark.parametrize("prepare", [lambda x: x, pb.compile], ids=["plain", "compiled"])
def test_running_statistics_take_the_unbiased_variance(prepare):
    layer, x = nn.BatchNorm(None), pb.asarray([[1.0], [2], [3], [6]])
    step = prepare(lambda layer: pb.gradient(lambda layer: layer(x).sum(), layer))
    assert list(pb.leaves(step(layer))) == ["weight", "bias"]
    assert_close(layer.running_var, [1.3667], 1e-4)
    for _ in range(2):
        step(layer)
    mean, variance = 3 * (1 - 0.9**3), 0.9**3 + 14 / 3 * (1 - 0.9**3)
    before = values_of(layer.eval())
    assert_close(layer(x), (np.asarray(x) - mean) / np.sqrt(variance + 1e-5))
    assert values_of(layer) == before


def test_freezing_leaves_the_statistics_running():
    (layer := nn.BatchNorm(6).freeze())(X)
    assert_close(layer.running_mean, 0.1 * X.mean((0, 1, 2)))


@pytest.mark.parametrize("at_first", [None, 0.1])
def test_with_no_momentum_the_statistics_are_the_mean_over_batches(at_first):
    compiled = pb.compile(layer := nn.BatchNorm(6, momentum=at_first))
    layer.momentum = None
    for sample in X:
        compiled(sample)
    assert_close(layer.running_mean, X.mean((0, 1, 2)))


def test_changing_the_momentum_compiles_nothing():
    compiled = pb.compile(layer := nn.BatchNorm(6))
    compiled(X)
    layer.momentum = 1.0
    with counting() as added:
        compiled(X)
    assert added.compilations == 0
    assert_close(layer.running_mean, X.mean((0, 1, 2)))


@pytest.mark.parametrize("shape", [(1, 6), (1, 1, 1, 6), (0, 6)])
def test_training_on_one_value_a_channel_is_refused(shape):
    before = values_of(layer := nn.BatchNorm(6))
    with pytest.raises(ValueError, match="more than one value"):
        layer(pb.ones(shape))
    assert values_of(layer) == before
    assert layer.eval()(pb.ones(shape)).shape == shape


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rms_norms_eps_follows_the_dtype(dtype):
    x = np.array([1e-5], dtype)
    expected = x / np.sqrt(x**2 + np.finfo(dtype).eps)
    np.testing.assert_allclose(nn.RMSNorm(1)(x), expected, rtol=1e-6)
