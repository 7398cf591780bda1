import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import values_of


def square_with_slope(slope):
    square = pb.custom_derivative(lambda x: x * x)
    pb.derivative_of(square)(lambda x: (square(x), lambda seed: seed * slope(x)))
    return square


def test_right_gradient_of_any_tree_passes_and_nothing_changes():
    def function(model, x, scale, count):
        x *= scale
        return {"output": model(x) * count, "index": x.argmax()}

    model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm(5), nn.Dropout(0.5), pb.tanh)
    x = pb.random.normal((6, 7))
    before = values_of([model, x])
    assert pb.check_gradient(function, model, x, 0.5, 3)
    assert values_of([model, x]) == before
    assert pb.ones(()).dtype == pb.float32


def test_tensor_passed_twice_is_checked_as_two():
    x = pb.asarray([1.0, 2])
    assert pb.check_gradient(lambda a, b: a * b * b, x, x, order=3)


def test_wrong_element_is_named_with_both_values():
    square = square_with_slope(lambda x: pb.where(x > 2, 2.001, 2) * x)
    message = r"for 'w' of argument 1 at \[0, 1\] is 6.003, but finite differences give 6\."
    with pytest.raises(AssertionError, match=message):
        pb.check_gradient(lambda _, tree: square(tree["w"]).sum(), 2, {"w": pb.asarray([[1.0, 3]])})


def test_one_wrong_element_of_a_large_tensor_is_found():
    square = square_with_slope(lambda x: pb.where(x == 1, 2.1, 2) * x)
    with pytest.raises(pb.PullbackError, match="along a random direction"):
        pb.check_gradient(square, np.linspace(0, 1, 1000))


def test_rule_that_is_right_only_to_first_order():
    square = square_with_slope(lambda x: 2 * pb.without_derivative(x))
    assert pb.check_gradient(square, 3.0)
    with pytest.raises(AssertionError, match=r"of order 2 for argument 0 is 0, but .* give 2"):
        pb.check_gradient(square, 3.0, order=2)


def test_linear_function_passes_to_second_order():
    assert pb.check_gradient(lambda x: 3 * x, 1.0, order=2)


def test_nan_gradient_fails():
    with pytest.raises(AssertionError, match="is nan"):
        pb.check_gradient(lambda x: pb.sqrt(x * x), 0.0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((pb.exp,), {}, "and then its arguments"),
        ((pb.exp, 1), {}, "no floats"),
        ((str, 1.0), {}, "without float tensors"),
        ((pb.exp, 1.0), {"order": 0}, "order"),
        ((pb.exp, 1.0), {"step": 0}, "must be positive"),
    ],
)
def test_check_that_would_check_nothing_is_refused(arguments, options, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.check_gradient(*arguments, **options)
