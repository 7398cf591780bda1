import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close

X = np.linspace(-7, 7, 14)
SIGMOID, SOFTPLUS = 1 / (1 + np.exp(-X)), np.log1p(np.exp(X))
FORMULAS = {
    nn.relu6: np.clip(X, 0, 6),
    nn.leaky_relu: np.maximum(X, X / 100),
    nn.elu: np.where(X > 0, X, np.expm1(X)),
    nn.selu: 1.050701 * np.where(X > 0, X, 1.673263 * np.expm1(X)),
    nn.gelu: [x * math.erfc(-x / math.sqrt(2)) / 2 for x in X],
    nn.sigmoid: SIGMOID,
    nn.tanh: np.tanh(X),
    nn.silu: X * SIGMOID,
    nn.softplus: SOFTPLUS,
    nn.log_sigmoid: np.log(SIGMOID),
    nn.mish: X * np.tanh(SOFTPLUS),
    nn.hardsigmoid: np.clip(X / 6 + 0.5, 0, 1),
    nn.hardswish: X * np.clip(X / 6 + 0.5, 0, 1),
    nn.glu: X[:7] * SIGMOID[7:],
    nn.logsumexp: np.log(np.exp(X).sum()),
}


@pytest.mark.parametrize("function", FORMULAS)
def test_an_activation_equals_its_formula(function):
    assert_close(function(X), FORMULAS[function])


def test_huge_inputs_give_finite_values_and_gradients():
    functions = [*FORMULAS, lambda x: nn.gelu(x, "tanh")]

    @pb.compile
    def everything(x):
        return [pb.value_with_gradient(lambda x, f=f: f(x).sum(), x) for f in functions]

    results = pb.leaves(everything(pb.asarray([-1e30, -200, 200, 1e30])))
    assert [path for path, x in results.items() if not np.isfinite(x).all()] == []


def test_small_tails_keep_their_precision_in_native_code():
    x = np.float32([-80, -30, -16, -10])
    for function in (nn.softplus, nn.sigmoid):
        np.testing.assert_allclose(pb.compile(function)(x), np.exp(x.astype(float)), rtol=1e-4)


def test_softplus_is_curved_at_zero():
    assert float(pb.gradient(lambda x: pb.gradient(nn.softplus, x), 0.0)) == 0.25


def test_logsumexp_of_large_masked_and_empty_rows():
    x = pb.asarray([[1000, 1000], [0, -math.inf], [-math.inf, -math.inf]])
    y, pullback = pb.value_with_pullback(nn.logsumexp, x)
    assert_close(y, [1000 + math.log(2), 0, -math.inf])
    assert pullback(pb.ones(3)).tolist() == [[0.5, 0.5], [1, 0], [0, 0]]
    assert nn.logsumexp(pb.ones((1, 0)), keepdims=True).tolist() == [[-math.inf]]
    assert float(nn.logsumexp([math.inf, 0.0])) == math.inf


def test_alpha_dropout_keeps_the_mean_and_variance():
    x = pb.random.normal(20_000)
    y = np.asarray((layer := nn.AlphaDropout(0.3))(x))
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.04)
    assert np.unique(y, return_counts=True)[1].max() == pytest.approx(6000, rel=0.04)
    assert layer.eval()(x) is x


def test_gaussian_noise_has_its_deviation_in_training_only():
    x = pb.ones(20_000)
    y = np.asarray((layer := nn.GaussianNoise(0.5))(x))
    assert (y.mean(), y.std()) == pytest.approx((1, 0.5), abs=0.02)
    assert layer.eval()(x) is x
