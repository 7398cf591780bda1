"""The front end on tensors whose sizes vary."""

import itertools
import operator
import random

import numpy as np
import pytest

import pullback as pb
from pullback._capture.tracer import capture, symbol
from pullback._graph.bounds import lower_bound
from pullback._graph.resizing import Resizing
from pullback._graph.sizes import Values, larger, smaller
from pullback._graph.traced_sizes import TracedSizes
from pullback._graph.types import TensorType
from pullback._tensor.applying import call
from pullback._tensor.shape import sliced
from tests.graph.sized_programs import NAMES, RANDOM, program, sample, with_gradient
from tests.helpers import assert_equal


def traced(function, hints, dtype=pb.float32):
    sizes = TracedSizes()
    shape = (*map(sizes.variable, hints), 4)
    found = capture(function, [symbol(TensorType(shape, dtype))], "The function")

    def at(x):
        values = Values(sizes, x.shape[:2])
        assert not [sizes.text(n) for n, answer in sizes.conditions.items() if values(n) != answer]
        graph = Resizing(values)(found.graph)
        return call(graph, [each._node for each in (pb.asarray(x), *found.inputs)])

    return at


@pytest.fixture(autouse=True)
def _without_compiling():
    with pb.eager():
        yield


@pytest.mark.parametrize("name", [*NAMES, *RANDOM])
def test_a_trace_at_one_size_gives_a_plain_calls_bits_at_another(name):
    """The batch equals the width by accident. The lengths agree in their remainders."""
    length = 6 if name in ("search", "product") else 19  # These unroll by its logarithm.
    function, x = with_gradient(program(name)), sample(3, length)
    pb.random.seed(0)
    expected = function(pb.asarray(x))
    at = traced(function, (4, 7))
    pb.random.seed(0)
    for got, wanted in zip(at(x), expected, strict=False):
        assert_equal(got, wanted)


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16, pb.float64, pb.int8, pb.uint64])
def test_a_size_as_an_operand_gives_the_bits_of_a_python_number(dtype):
    def function(x):
        n = x.shape[1]
        return x / n, x * (1 / n), n - x, x < n, x * n**0.5, pb.full(2, n), pb.asarray(n / 3)

    x = (abs(sample(2, 7)) * 9).astype(dtype)
    for got, expected in zip(
        traced(function, (3, 5), dtype)(x), function(pb.asarray(x)), strict=True
    ):
        assert got.dtype == expected.dtype
        assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()


@pytest.mark.parametrize("specialises", [True, False])
def test_a_slice_selects_what_pythons_does_wherever_its_conditions_hold(specialises):
    bounds = [None, -3, -1, 0, 2, 5]
    for part in itertools.starmap(slice, itertools.product(bounds, bounds, [None, 2, -1, -3])):
        sizes = TracedSizes()
        sizes.specialises = specialises
        positions = sliced(sizes.variable(4), part)
        for n in range(1, 9):
            values = Values(sizes, [n])
            if values.meet_the_conditions() or not specialises:
                assert Resizing(values)(positions) == range(n)[part]


def test_no_size_is_below_its_lower_bound():
    draw = random.Random(0)
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    for _ in range(100):
        sizes = TracedSizes()
        found = [sizes.variable(7), sizes.variable(9), 1, 2, 3, -4]
        for _ in range(6):
            function, (a, b) = draw.choice([*functions, smaller, larger]), draw.choices(found, k=2)
            if function not in functions[3:] or lower_bound(b) > 0:
                found.append(function(a, b))
        bounds = list(map(lower_bound, found))
        for point in itertools.product([1, 2, 5, 12], repeat=2):
            assert all(map(operator.ge, map(Values(sizes, point), found), bounds))
