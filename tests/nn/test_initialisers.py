import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, assert_equal

SHAPE, FAN_IN, FAN_OUT = (3, 3, 20, 100), 180, 900


@pytest.mark.parametrize(
    ("family", "variance"),
    [("glorot", 2 / (FAN_IN + FAN_OUT)), ("he", 2 / FAN_IN), ("lecun", 1 / FAN_IN)],
)
def test_variance_follows_the_fans(family, variance):
    uniform, normal = (
        np.asarray(getattr(nn, f"{family}_{kind}")(SHAPE, gain=2)) / (2 * math.sqrt(variance))
        for kind in ("uniform", "normal")
    )
    for draws in (uniform, normal):
        assert (draws.mean(), draws.var()) == pytest.approx((0, 1), abs=0.04)
    assert abs(uniform).max() <= math.sqrt(3) + 1e-6 < 3 < abs(normal).max()


@pytest.mark.parametrize("shape", [(4, 4), (3, 7), (2, 2, 3, 5)])
def test_orthogonal_weights_keep_lengths(shape):
    matrix = np.asarray(nn.orthogonal(shape, gain=3)).reshape(-1, shape[-1])
    assert_close(np.linalg.svd(matrix, compute_uv=False), [3] * min(matrix.shape))


def test_orthogonal_weights_prefer_no_sign():
    assert {float(pb.sign(nn.orthogonal((2, 2))[0, 0])) for _ in range(20)} == {-1, 1}


def test_truncated_normal_is_redrawn_and_not_clipped():
    draws = (np.asarray(nn.truncated_normal(20_000, std=0.5, mean=1)) - 1) / 0.5
    density_at_two = math.exp(-2) / math.sqrt(math.tau)
    assert draws.var() == pytest.approx(1 - 4 * density_at_two / math.erf(2**0.5), abs=0.02)
    assert 1.99 < abs(draws).max() <= 2


def test_a_lazy_layer_uses_its_initialisers_even_inside_a_compiled_call():
    layer = nn.Linear(None, 3, weight_init=nn.orthogonal, bias_init=pb.zeros)
    weight = np.asarray(pb.compile(layer)(pb.eye(3)))
    assert_close(weight.T @ weight, np.eye(3))
    assert_equal(layer.bias, np.zeros(3, np.float32))
