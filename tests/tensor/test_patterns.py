"""Padding against NumPy, and the derivatives of functions that are made of several ops."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pullback as pb
from tests.helpers import assert_close, assert_equal
from tests.transforms.autodiff.test_rules import assert_gradient_matches, slope_along

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
MATRIX = np.random.default_rng(0).normal(size=(3, 4))
EXPRESSIONS = [
    *(f"xp.pad(x, ((1, 0), (2, 5)), {mode!r})" for mode in MODES),
    "xp.pad(x, 1, constant_values=x[0, 0])",
    "xp.tile(x, (2, 1, 2))",
    "xp.repeat(x, 2, axis=1)",
    "xp.repeat(x, [2, 0, 1], axis=0)",
    "xp.roll(x, (1, -1), axis=(0, 1))",
    "xp.tril(x) - xp.triu(x, k=2)",
    "xp.diff(x, n=2, prepend=x[:, :1], append=1.5)",
    "xp.stack(xp.unstack(x, axis=1))",
    "xp.stack(xp.meshgrid(x[0], x[:, 1]))",
    "xp.linspace(x[0, 0], x[0, 1], 5, dtype=xp.float64)",
    "xp.copysign(x, x[0]) + xp.nextafter(x, 0) + xp.reciprocal(x)",
    "xp.logaddexp(x, x[1]) + xp.hypot(x, 0) + xp.atan2(0, x)",
    "x.std(0) + x.clip(-0.5, x[0] ** 2)",
    "x.swapaxes(0, -1) + x.transpose() + x.transpose(1, 0) + x.transpose((1, 0))",
    "x.flatten() + x.copy().round().sum(dtype=xp.float64)",
]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(arrays.array_shapes(max_dims=3, max_side=4), st.sampled_from(MODES), st.data())
def test_pad_equals_numpys_however_wide_the_margins(shape, mode, data):
    x = np.arange(math.prod(shape)).reshape(shape) + 1
    width = st.integers(0, 9)
    pair = st.tuples(width, width)
    widths = data.draw(width | pair | st.tuples(*[pair] * len(shape)))
    assert_equal(pb.pad(x, widths, mode), np.pad(x, widths, mode))


def test_pad_of_booleans_of_nothing_and_of_a_number():
    assert pb.pad([True], (1, 0)).tolist() == [False, True]
    assert pb.pad(pb.zeros(0), 1, constant_values=-pb.inf).tolist() == [-math.inf] * 2
    assert pb.pad(3, 1).tolist() == 3


def function_of(expression, xp=pb):
    return eval(f"lambda x: {expression}", {"xp": xp})


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_compiled_value_is_numpys_and_derivatives_match_finite_differences(expression):
    function, generator = function_of(expression), np.random.default_rng(1)
    expected = function_of(expression, np)(MATRIX)
    assert_close(pb.compile(function)(pb.asarray(MATRIX)), expected, 1e-12)
    weights = generator.normal(size=expected.shape)

    def objective(tensors):
        return (weights * pb.sin(function(*tensors))).sum()

    slope = slope_along(objective, [generator.normal(size=MATRIX.shape)])
    for each in (objective, slope):
        assert_gradient_matches(each, [MATRIX], generator, expression)


@pytest.mark.parametrize(
    ("expression", "point", "expected"),
    [
        ("xp.hypot(x[0], x[1])", [0, 0], [0, 0]),
        ("xp.atan2(x[0], x[1])", [0, 0], [0, 0]),
        ("xp.atan2(x[0], x[1]) * 1e30", [1e30, 1e30], [0.5, -0.5]),
        ("xp.logaddexp(x[0], x[1])", [-math.inf, -math.inf], [0.5, 0.5]),
        ("xp.logaddexp(x[0], x[1])", [-math.inf, 1], [0, 1]),
        ("xp.logaddexp(x[0], x[1])", [1000, -1000], [1, 0]),
        ("xp.asinh(x[0]) * 1e30", [1e30], [1]),
        ("x.std()", [2, 2], [0, 0]),
    ],
)
def test_gradient_at_an_awkward_point(expression, point, expected):
    point = pb.asarray(point, dtype=pb.float32)
    assert_close(pb.gradient(function_of(expression), point), expected)


def test_second_derivative_of_logaddexp_far_out_and_at_a_tie():
    def slope(x):
        return pb.gradient(lambda x: pb.logaddexp(x, 0).sum(), x).sum()

    assert pb.gradient(slope, pb.asarray([-1000.0, 0, 1000])).tolist() == [0, 0.25, 0]


@pytest.mark.parametrize("half", [pb.float16, pb.bfloat16], ids=str)
def test_nextafter_steps_through_half_precision(half):
    x = np.array([-np.inf, -1, -0.0, 1, 300], half)
    assert_equal(pb.nextafter(x[:, None], x), np.nextafter(x[:, None], x))
