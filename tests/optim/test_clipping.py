import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim


def test_a_long_gradient_keeps_its_direction():
    grads = {"a": pb.asarray([3.0, 0.0]), "b": [pb.asarray(-4.0, dtype=pb.float64), None]}
    clipped = optim.clip_by_norm(grads, 1.0)
    np.testing.assert_allclose(clipped["a"], [0.6, 0], rtol=1e-6)
    assert float(clipped["b"][0]) == pytest.approx(-0.8)
    assert (clipped["a"].dtype, clipped["b"][1]) == (pb.float32, None)


@pytest.mark.parametrize("values", [[0.1, 0.3], [0.0, 0.0]])
def test_a_short_gradient_keeps_every_bit(values):
    grad = pb.asarray(values)
    assert optim.clip_by_norm(grad, 1.0).tolist() == grad.tolist()


def test_a_tied_gradient_counts_once():
    grad = pb.asarray([3.0, 4.0])
    first, second = optim.clip_by_norm([grad, grad], 2.5)
    assert first is second
    assert first.tolist() == [1.5, 2]


def test_a_models_gradient_stays_one():
    model = nn.Linear(2, 1)
    grads = optim.clip_by_norm(pb.gradient(lambda m: m(pb.full((1, 2), 2.0)).sum(), model), 1.0)
    np.testing.assert_allclose((3 * grads).weight, [[2], [2]], rtol=1e-6)


@pytest.mark.parametrize("limit", [0, -1.0, float("nan")])
def test_the_limit_must_be_positive(limit):
    with pytest.raises(pb.PullbackError, match="max_norm must be positive"):
        optim.clip_by_norm(pb.ones(2), limit)


def test_clip_by_value_limits_each_element():
    clipped = optim.clip_by_value({"a": pb.asarray([-3.0, 0.25, 2.0]), "b": None}, 0.5)
    assert (clipped["a"].tolist(), clipped["b"]) == ([-0.5, 0.25, 0.5], None)


def test_a_limit_is_as_exact_as_the_gradient():
    clipped = optim.clip_by_norm(pb.asarray([3, 4], dtype=pb.float64), 0.1)
    assert clipped.tolist() == pytest.approx([0.06, 0.08], rel=1e-14)


@pytest.mark.parametrize("clip", [optim.clip_by_norm, optim.clip_by_value])
def test_a_limit_must_be_a_number(clip):
    with pytest.raises(pb.PullbackError, match="must be a number, not None"):
        clip(pb.ones(2), None)


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [
        (pb.float32, 1e19, 1),
        (pb.float32, 8e37, 1e-3),
        (pb.float32, 1e-25, 1e-30),
        (pb.float64, 1e200, 1),
        (pb.float64, 1e-200, 1e-210),
    ],
    ids=str,
)
def test_squares_that_overflow_or_vanish_do_not_spoil_the_norm(dtype, size, limit):
    grads = [pb.asarray([3 * size], dtype=dtype), pb.asarray([4 * size], dtype=dtype)]
    clipped = [float(x[0]) / limit for x in optim.clip_by_norm(grads, limit)]
    assert clipped == pytest.approx([0.6, 0.8])
