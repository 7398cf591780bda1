import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close


def root(a):
    return pb.fixed_point(lambda r: (r + a / r) / 2, 1.0, tolerance=1e-12)


def test_a_root_has_its_derivatives_to_the_third_order(mode):
    a, slope = pb.asarray(4.0, dtype=pb.float64), lambda a: pb.gradient(root, a)
    assert root(a).item() == 2
    assert_close(slope(a), 1 / 4, 1e-10)
    assert_close(pb.jvp(root, (a,), (1.0,))[1], 1 / 4, 1e-10)
    assert_close(pb.hessian(root, a), -1 / 32, 1e-10)
    assert_close(pb.gradient(lambda a: pb.gradient(slope, a), a), 3 / 256, 1e-10)


def test_the_gradient_is_that_of_the_solution_even_from_the_solution_and_for_a_tiny_seed():
    random = np.random.default_rng(0)
    matrix, b = random.normal(size=(4, 4)) / 5, random.normal(size=4)
    inverse = np.linalg.inv(np.eye(4) - matrix)

    def loss(matrix, b, start):
        return 1e-20 * pb.fixed_point(lambda z: {"z": matrix @ z["z"] + b}, {"z": start})["z"].sum()

    gradient = pb.compile(pb.gradient)
    for _ in range(3):
        of_matrix, of_b, of_start = gradient(loss, matrix, b, inverse @ b)
        assert_close(1e20 * of_b, inverse.sum(0))
        assert_close(1e20 * of_matrix, np.outer(inverse.sum(0), inverse @ b))
        assert of_start.tolist() == [0] * 4


def test_a_small_part_converges_beside_a_large_one():
    def solve(a):
        return pb.fixed_point(lambda z: (z[0] / 2 + 1e6, 0.9 * z[1] + a), (0 * a, 0 * a))

    a = pb.asarray(1.0, dtype=pb.float64)
    assert_close(solve(a)[1], 10, 1e-4)
    assert_close(pb.gradient(lambda a: 1e6 * solve(a)[0] + solve(a)[1], a), 10, 1e-4)


def test_a_seed_that_has_overflowed_gives_nan():
    assert pb.isnan(pb.gradient(lambda a: np.inf * root(a), pb.asarray(4.0)))


def test_a_layer_with_dropout_converges_and_state_changes_once():
    layer, dropout, calls = nn.Linear(None, 3), nn.Dropout(0.5), pb.zeros(())

    def step(z):
        calls[...] += 1
        return pb.tanh(0.2 * dropout(layer(z)) + 1)

    first, second = (pb.fixed_point(step, pb.zeros((8, 3))) for _ in range(2))
    assert calls == 2 and first.tolist() != second.tolist()


@pytest.mark.parametrize("function", [lambda z: z + 1, lambda z: z * 1e30, lambda z: pb.log(-z)])
def test_what_does_not_converge_raises(function, mode):
    with pytest.raises(RuntimeError, match="not converged in max_steps=50"):
        pb.fixed_point(function, pb.ones(2), max_steps=50).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pb.fixed_point(pb.cos, 1.0, tolerance=-1), "not negative"),
        (lambda: pb.fixed_point(pb.cos, 1.0, max_steps=0), "max_steps"),
        (lambda: pb.fixed_point(lambda n: n // 2, pb.asarray(8)), "a state of floats"),
        (lambda: pb.fixed_point(pb.sum, pb.ones(2)), r"float32 \(2,\), but returns float32 \(\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
