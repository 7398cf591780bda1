import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize(("dtype", "error"), [(pb.float64, 1e-8), (pb.float32, 1e-3)])
def test_it_reaches_the_bottom_of_rosenbrocks_valley(dtype, error):
    x = pb.asarray([-1.2, 1.0] * 3, dtype=dtype)
    value = optim.minimize(rosenbrock, x)
    assert_close(x, np.ones(6), error)
    assert value.dtype == dtype and value.item() == pytest.approx(rosenbrock(x).item(), abs=1e-9)


def test_a_lazy_module_gets_the_least_squares_solution_and_frozen_weights_stay():
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(20, 3))), np.float32(random.normal(size=(20, 1)))
    model = nn.Sequential(nn.Linear(3, 3).freeze(), nn.Linear(None, 1))
    features = np.c_[np.asarray(model[0](x)), np.ones(20)]
    optim.minimize(lambda model: nn.mse_loss(model(x), y), model)
    assert_close(np.c_[np.asarray(model[0](x)), np.ones(20)], features)
    np.testing.assert_allclose(model(x), features @ np.linalg.lstsq(features, y)[0], atol=1e-3)


def test_floats_move_and_the_objective_may_branch_or_be_undefined_further_on():
    def objective(p):
        barrier = 100 * p["a"] - pb.log(p["a"])
        return barrier + ((p["b"] - 2) ** 2 if p["b"] > 0 else 4 - 4 * p["b"])

    point = {"a": 0.5, "b": -1.0, "name": "x"}
    optim.minimize(objective, point)
    assert_close([point["a"], point["b"]], [0.01, 2], 1e-3)


def test_a_struct_moves_by_its_own_move():
    @pb.differentiable
    class Direction:
        vector: pb.Tensor
        Tangent = float

        def move(self, by):
            x, y = self.vector
            self.vector = pb.cos(by) * self.vector + pb.sin(by) * pb.stack([-y, x])

    direction = Direction(pb.asarray([1.0, 0.0]))
    optim.minimize(lambda d: -d.vector @ pb.asarray([3.0, 4.0]), direction)
    assert_close(direction.vector, [0.6, 0.8], 1e-3)


def test_every_evaluation_draws_the_same_numbers():
    target, x = pb.random.normal(3), pb.zeros(3)
    pb.random.seed(0)
    optim.minimize(lambda x: ((x - pb.random.normal(3)) ** 2).sum(), x)
    assert_close(x, target)
    assert pb.random.normal(3).tolist() != target.tolist()


def test_a_derivative_through_it_is_refused_and_one_around_it_is_not():
    def solved(target):
        optim.minimize(lambda x: (x - target) ** 2, x := pb.zeros(()))
        return x

    with pytest.raises(TypeError, match="minimize has no derivative"):
        pb.gradient(solved, 3.0)
    assert_close(pb.gradient(lambda a: a * solved(pb.without_derivative(a)), pb.asarray(3.0)), 3)


def test_it_stops_at_its_limits_and_a_failure_leaves_an_accepted_point():
    start, calls = [-1.2, 1.0], []
    for limits in ({"steps": 0}, {"tolerance": 1000}):
        optim.minimize(rosenbrock, x := pb.asarray(start, dtype=pb.float64), **limits)
        assert x.tolist() == start

    def failing(x):
        calls.append(None)
        return rosenbrock(x) / (len(calls) < 9) ** -1

    with pytest.raises(ZeroDivisionError):
        optim.minimize(failing, x)
    assert rosenbrock(x) < 5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.minimize(pb.log, pb.asarray(-1.0)), "NaN or infinite at the start"),
        (lambda: optim.minimize(pb.sin, pb.ones(2)), r"shape \(\)"),
        (lambda: optim.minimize(pb.sin, 1.0), "cannot be moved in place"),
        (lambda: optim.minimize(pb.sin, pb.asarray(1)), "a float parameter"),
        (lambda: optim.minimize(pb.sin, pb.ones(()), steps=-1), "steps"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
