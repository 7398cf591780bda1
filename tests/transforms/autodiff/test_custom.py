"""Most rules here are wrong on purpose, so that a test can tell that the rule was used."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, counting, place, values_of


@pb.custom_derivative
def softplus(x):
    return pb.log1p(pb.exp(x))


@pb.derivative_of(softplus)
def _(x):
    return softplus(x), lambda seed: seed * nn.sigmoid(x)


@pb.custom_derivative
def doubling(x):
    """Its value is x, and its rule says that its slope is twice its value."""
    return x


@pb.derivative_of(doubling)
def _(x):
    y = doubling(x)
    return y, lambda seed: 2 * y * seed


def nth(order, function):
    return (lambda x: pb.gradient(nth(order - 1, function), x)) if order else function


def test_rule_mends_a_gradient_that_would_overflow(gradient):
    assert gradient(lambda x: softplus(x).sum(), pb.asarray([0.0, 100])).tolist() == [0.5, 1]
    assert_close(softplus(pb.asarray(0.0)), math.log(2))


def test_rule_that_uses_its_function_holds_to_any_order(gradient):
    x = pb.asarray(3.0)
    assert [float(gradient(nth(n, doubling), x)) for n in (0, 1, 4)] == [6, 12, 96]


def test_rule_survives_a_replay_that_was_traced_without_a_derivative():
    function, x = pb.compile(lambda x: doubling(x) + 1), pb.asarray(3.0)
    assert [float(function(x)) for _ in range(2)] == [4, 4]
    with counting() as counts:
        assert [float(nth(n, function)(x)) for n in (1, 2)] == [6, 12]
    assert counts.traces == 0


@pytest.mark.parametrize(
    "twice",
    [
        lambda x: pb.scan(lambda y, _: (doubling(y), None), x, length=2)[0],
        lambda x: pb.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, doubling(s[1])), (0, x), max_steps=3
        )[1],
        lambda x: pb.cond(x > 0, lambda x: doubling(doubling(x)), lambda x: x, x),
        pb.checkpoint(lambda x: doubling(doubling(x))),
    ],
    ids=["scan", "while_loop", "cond", "checkpoint"],
)
def test_rule_survives_in_a_body_to_second_order(twice):
    # With y = f(x) and z = f(y), z' = 2z * 2y, and z'' = 4z'y + 4z * 2y.
    assert [float(nth(n, twice)(pb.asarray(3.0))) for n in (0, 1, 2)] == [3, 36, 504]


def test_rule_survives_in_a_saved_graph(tmp_path):
    x = pb.asarray(3.0)
    pb.graph.trace(doubling, x).save(tmp_path / "rule.pullback")
    loaded = pb.graph.load(tmp_path / "rule.pullback")
    assert [float(nth(n, loaded)(x)) for n in (0, 1, 2)] == [3, 6, 12]


@pb.custom_derivative
def sine(x):
    return pb.sin(pb.without_derivative(x))


@pb.custom_derivative
def cosine(x):
    return pb.cos(pb.without_derivative(x))


pb.derivative_of(sine)(lambda x: (sine(x), cosine(x).__mul__))
pb.derivative_of(cosine)(lambda x: (cosine(x), (-sine(x)).__mul__))


def test_rules_may_call_each_other():
    x = pb.asarray(0.5)
    assert_close(nth(5, sine)(x), math.cos(0.5))
    assert_close(nth(3, pb.compile(sine))(x), -math.cos(0.5))
    with pytest.raises(pb.PullbackError, match="reach order 3"):
        nth(4, pb.compile(sine))(x)


def test_none_is_zero_and_settings_need_no_gradient(gradient):
    @pb.custom_derivative
    def clipped(x, y, limit=1.0, *, name="a"):
        assert (type(limit), name) == (float, "b")
        return x * y

    @pb.derivative_of(clipped)
    def _(x, y, limit, name):
        return x * y, lambda seed: (pb.clip(seed * y, -limit, limit), None)

    result = gradient(lambda x, y: clipped(x, y=y, name="b"), pb.asarray(2.0), pb.asarray(5.0))
    assert values_of(result) == {"0": 1, "1": 0}


def test_input_without_a_rule_is_differentiated_through_the_code(gradient):
    @pb.custom_derivative
    def function(x, y, z):
        return x * x * y + z

    @pb.derivative_of(function, wrt="x")
    def _(x, y, z):
        return function(x, y, z), lambda seed: 100 * seed

    pb.derivative_of(function, wrt=[2])(lambda x, y, z: (function(x, y, z), lambda seed: -seed))
    x, y = pb.asarray(3.0), pb.asarray(5.0)
    assert values_of(gradient(function, x, y, x)) == {"0": 100, "1": 9, "2": -1}
    assert float(gradient(lambda x: pb.gradient(lambda y: function(x, y, 0), y), x)) == 6


def test_method_of_a_struct_with_several_results(gradient):
    @pb.differentiable
    class Lever:
        arm: float

        @pb.custom_derivative
        def __call__(self, x):
            return {"force": self.arm * x, "unused": x + 1, "count": 2}

    @pb.derivative_of(Lever.__call__)
    def _(self, x):
        return self(x), lambda seed: (Lever.Tangent(7 * seed["force"]), seed["unused"] + 1)

    result = gradient(lambda lever, x: 2 * lever(x)["force"], Lever(2.0), pb.asarray(3.0))
    assert values_of(result) == {"0.arm": 14, "1": 1}


def test_layer_with_a_rule_keeps_its_state_and_its_own_gradient(gradient):
    class Reversal(nn.Module):
        def __init__(self):
            self.weight, self.calls = pb.asarray(2.0), nn.Buffer(pb.zeros(()))

        @pb.custom_derivative
        def __call__(self, x):
            self.calls = self.calls + 1
            return self.weight * x

    @pb.derivative_of(Reversal.__call__, wrt="x")
    def _(self, x):
        return self(x), lambda seed: -seed * self.weight

    layer = Reversal()
    result = gradient(lambda layer, x: layer(x), layer, pb.asarray(3.0))
    assert (values_of(result), float(layer.calls)) == ({"0.weight": 3, "1": -2}, 1)


def test_rule_is_not_spoilt_by_later_changes_in_place(gradient):
    def function(x):
        x = x * 1
        y = doubling(x) + softplus(x)
        z = doubling(x)
        x *= 0
        z *= 0
        return y

    assert_close(gradient(function, pb.asarray(3.0)), 6 + 1 / (1 + math.exp(-3)))


def test_rule_draws_the_functions_random_numbers(gradient):
    @pb.custom_derivative
    def noisy(x):
        return x * pb.random.normal(x.shape)

    @pb.derivative_of(noisy)
    def _(x):
        noise = pb.random.normal(x.shape)
        return x * noise, lambda seed: seed * noise

    result, following = gradient(lambda x: noisy(x).sum(), pb.ones(2)), pb.random.normal((2,))
    pb.random.seed(0)
    assert_close(result, np.asarray(pb.random.normal((2,))))
    assert_close(following, np.asarray(pb.random.normal((2,))))


def test_function_and_rule_may_use_numpy():
    @pb.custom_derivative
    def cube(x):
        return np.asarray(x) ** 3

    @pb.derivative_of(cube)
    def _(x):
        return cube(x), lambda seed: np.asarray(seed) * 3 * np.asarray(x) ** 2

    compiled = pb.compile(lambda x: 2 * cube(x))
    assert float(pb.gradient(cube, 2.0)) == 12
    assert [float(pb.gradient(compiled, x)) for x in pb.asarray([1.0, 2.0, 3.0])] == [6, 24, 54]


def test_compiled_function_notices_a_new_rule_and_what_the_rule_reads():
    function = pb.custom_derivative(lambda x: x)
    compiled, slope = pb.compile(function), None
    assert float(pb.gradient(compiled, 1.0)) == 1
    pb.derivative_of(function)(lambda x: (x, lambda seed: seed * slope))
    for slope in (2.0, 2.0, 2.0, 3.0):
        assert float(pb.gradient(compiled, 1.0)) == slope


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda y: (y, lambda seed: (seed.sum(), None)), r"argument 0.*\(2,\).*gradient of \(\)"),
        (lambda y: (y, lambda seed: (None, [seed] * 2)), r"argument 1.*\(2,\).*\(2, 2\)"),
        (lambda y: (y, lambda seed: seed), "must give 2 gradient.*gives 1"),
        (lambda y: (y, lambda seed: (seed,) * 3), "must give 2 gradient.*gives 3"),
        (lambda y: (y.sum(), lambda seed: (seed, seed)), r"values of shapes \[\(\)\]"),
        (lambda y: y, "must return a pair"),
    ],
)
def test_faulty_rule_is_named_with_its_line(gradient, returned, message):
    @pb.custom_derivative
    def product(a, b):
        return a * b

    line = place(2)

    @pb.derivative_of(product)
    def product_rule(a, b):
        return returned(a * b)

    with pytest.raises(pb.PullbackError, match=f"(?s)product_rule for product.*{message}.*{line}"):
        gradient(lambda a, b: product(a, b).sum(), pb.ones(2), pb.ones(2))


def capturing(weight, x):
    """`weight**2 * sin(x)`, with a rule that doubles the slope in `x`."""
    scaled = pb.custom_derivative(lambda x: weight * weight * pb.sin(x))
    pb.derivative_of(scaled)(lambda x: (scaled(x), lambda seed: 2 * weight**2 * pb.cos(x) * seed))
    return scaled(x)


def in_a_loop(weight, x):
    return pb.scan(lambda _, row: (None, capturing(weight, row)), None, x[None])[1][0]


@pytest.mark.parametrize("function", [capturing, in_a_loop])
def test_a_captured_tensor_is_differentiated_through_the_code(gradient, function):
    weight, x = pb.asarray(3.0), pb.asarray(0.5)
    for _ in range(3):
        assert_close(gradient(function, weight, x), (6 * np.sin(0.5), 18 * np.cos(0.5)))
    both = gradient(lambda x: function(x, x), x)
    assert_close(both, np.sin(0.5) + 0.5 * np.cos(0.5))
    of_weight = gradient(lambda w, x: pb.gradient(lambda w: function(w, x), w), weight, x)
    assert_close(of_weight, (2 * np.sin(0.5), 6 * np.cos(0.5)))


def test_a_function_that_captures_changes_state_once_and_may_read_values():
    calls = nn.Buffer(pb.zeros(()))

    def function(weight):
        @pb.custom_derivative
        def scaled(x):
            calls[...] += 1
            return weight * x if x > 0 else x

        pb.derivative_of(scaled)(lambda x: (scaled(x), lambda seed: weight * seed))
        return scaled(pb.asarray(2.0))

    assert pb.gradient(function, 3.0) == 2 and calls == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pb.custom_derivative(3), "decorates a function"),
        (lambda: pb.derivative_of(pb.exp), "exp cannot be given a rule"),
        (lambda: pb.derivative_of(softplus, wrt="y"), r"some of \['x'\]"),
        (lambda: pb.derivative_of(softplus, wrt=("x", 0)), "once each"),
        (lambda: pb.derivative_of(softplus)(None), "A rule is a function"),
    ],
)
def test_mistaken_declaration_is_explained(mistake, message):
    with pytest.raises(pb.PullbackError, match=message):
        mistake()
