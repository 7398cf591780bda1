"""Random nests of branches and loops must do what Python's own do, to second order.

For a longer search, set PULLBACK_TEST_PROGRAMS to a number of programs.
"""

import copy
import os
import random
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import nn

PROGRAMS = int(os.environ.get("PULLBACK_TEST_PROGRAMS", "6"))


class Python:
    """The meaning of the four functions."""

    def cond(predicate, if_true, if_false, *operands):
        return (if_true if predicate else if_false)(*operands)

    def scan(step, state, inputs, reverse, unroll):
        rows = {}
        for turn in range(len(inputs))[:: -1 if reverse else 1]:
            state, rows[turn] = step(copied(state), inputs[turn])
        return state, pb.stack([rows[turn] for turn in sorted(rows)]) if rows else inputs

    def while_loop(condition, body, state, max_steps):
        while condition(state):
            state = body(copied(state))
        return state

    def checkpoint(function):
        return function


def copied(tree):
    return pb.map_leaves(copy.copy, tree)


@pb.custom_derivative
def squash(x, scale):
    return pb.tanh(x * scale)


@pb.derivative_of(squash, wrt="x")
def _(x, scale):  # Not the true slope, so that losing the rule shows.
    return squash(x, scale), lambda seed: seed * pb.cos(x) * scale


class Layer(nn.Module):
    def __init__(self, weight):
        self.weight, self.calls = weight, nn.Buffer(pb.zeros(()))

    def __call__(self, x):
        self.calls = self.calls + 1
        return pb.tanh(x @ self.weight / self.calls)


@pb.differentiable
class State:
    vector: pb.Tensor
    other: pb.Tensor
    scalar: pb.Tensor
    narrow: pb.Tensor
    table: pb.Tensor
    count: pb.Tensor
    layer: Layer


# Each statement changes the state, or the world outside of the bodies.


def mix(state, world):
    state.vector = pb.sin(state.vector * state.scalar + state.other)


def multiply(state, world):
    state.other = pb.tanh(state.vector[None] @ world.weight)[0]


def swap(state, world):
    state.vector, state.other = state.other, state.vector


def reduce(state, world):
    state.scalar = pb.cos(state.vector.sum() + world.scale)


def reset(state, world):
    state.other = world.bias * 1


def scale_in_place(state, world):
    state.vector *= world.scale


def accumulate(state, world):
    world.total += state.vector * state.scalar


def reassign(state, world):
    world.last = pb.sin(world.last + state.scalar)


def read_back(state, world):
    state.vector = state.vector + pb.sin(world.total) * world.last


def draw(state, world):
    state.other = state.other * pb.random.uniform(state.other.shape)


def write_row(state, world):
    state.table[state.count % 3] = state.vector * state.table[(state.count + 1) % 3]
    state.count = state.count + 1


def write_outside(state, world):
    world.table[state.count % 3] = state.other
    state.vector = state.vector + world.table[(state.count + 2) % 3]


def run_layers(state, world):
    state.vector = state.layer(state.vector) + world.layer(state.other)


def move_layer(state, world):
    state.layer.weight = state.layer.weight * pb.cos(state.scalar)


def use_rule(state, world):
    state.vector = squash(state.vector, state.scalar)


def stop(state, world):
    state.other = pb.without_derivative(state.other) * state.scalar


def narrow(state, world):
    state.other = state.other + state.narrow.astype(pb.float64)
    state.narrow = pb.sin(state.vector).astype(state.narrow.dtype)


def order(state, world):
    state.other = pb.cumulative_sum(pb.sort(state.vector)) / 2


def descend(state, world):
    state.vector = pb.gradient(lambda x: pb.sin(x * state.other + x).sum(), state.vector)


STATEMENTS = [
    *(mix, multiply, swap, reduce, reset, scale_in_place, accumulate, reassign, read_back, draw),
    *(write_row, write_outside, run_layers, move_layer, use_rule, stop, narrow, order, descend),
]


def block(source, depth):
    """Return a list of statements, and of `(construct, blocks and settings...)`."""
    parts = source.choices(STATEMENTS, k=source.randint(0 if depth else 1, 3))
    for _ in range(source.choice([1, 1, 2]) if depth else 0):
        body, count = block(source, source.randrange(depth)), source.choice([0, 1, 2, 3, 3])
        constructs = [
            (branch, body, block(source, 0), source.random() < 0.5),
            (scan, body, count, source.random() < 0.5, source.choice([False, False, True, 2])),
            (repeat, body, count, source.choice([None, max(count, 1)])),
            (checkpoint, body),
        ]
        parts.insert(source.randint(0, len(parts)), source.choice(constructs))
    return parts


def run(parts, control, state, world):
    state = copied(state)
    for part in parts:
        if isinstance(part, tuple):
            state = part[0](control, state, world, *part[1:])
        else:
            part(state, world)
    return state


def branch(control, state, world, if_true, if_false, flipped):
    return control.cond(
        (state.scalar > 0.4) ^ flipped,
        lambda state: run(if_true, control, state, world),
        lambda _: run(if_false, control, state, world),
        state,
    )


def scan(control, state, world, body, length, reverse, unroll):
    def step(state, row):
        state.other += row
        state = run(body, control, state, world)
        return state, state.vector

    state, rows = control.scan(step, state, state.table[:length], reverse=reverse, unroll=unroll)
    state.table = pb.concat([rows, state.table[length:]])
    return state


def repeat(control, state, world, body, steps, max_steps):
    def advance(pair):
        return pair[0] + 1, run(body, control, pair[1], world)

    return control.while_loop(lambda pair: pair[0] < steps, advance, (0, state), max_steps)[1]


def checkpoint(control, state, world, body):
    return control.checkpoint(lambda state: run(body, control, state, world))(state)


def outcome(seed, control, wrap=lambda function: function):
    """Return the value, the state and two orders of derivatives, and the next random number."""
    source, numbers = random.Random(seed), np.random.default_rng(seed)
    program, width = block(source, source.choice([1, 2, 2, 3])), source.choice([0, 1, 2, 3, 3, 5])
    dtype = source.choice([pb.float64] * 4 + [pb.float16, pb.bfloat16])
    shapes = [(width,), (width, width), (), (3, width)]
    arguments = [pb.asarray(numbers.normal(size=shape)) for shape in shapes]

    def loss(bias, weight, scale, table):
        world = types.SimpleNamespace(bias=bias, weight=weight, scale=scale, table=table * 2)
        world.total, world.last, world.layer = pb.zeros(width), scale * 1, Layer(weight * 1)
        vectors = bias * 1, table[0], pb.cos(scale), table[1].astype(dtype), table * 1
        state = run(program, control, State(*vectors, pb.asarray(0), Layer(weight.T)), world)
        found = {path: x * 1 for path, x in pb.leaves(copied([state, vars(world)])).items()}
        return sum(pb.sin(x.astype(pb.float64)).sum() for x in found.values()), found

    def steepness(*arguments):
        value, grads = pb.value_with_gradient(loss, *arguments, has_aux=True)
        return sum(pb.sin(grad).sum() for grad in grads), (value, grads)

    pb.random.seed(seed)
    found = wrap(lambda *x: pb.value_with_gradient(steepness, *x, has_aux=True))(*arguments)
    pb.barrier()
    tensors = pb.leaves([found, pb.random.uniform(())])
    arrays = {path: np.asarray(x).astype(np.float64) for path, x in tensors.items()}
    return arrays, 1e-7 if dtype == pb.float64 else 0.1


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_does_what_python_does(mode, seed):
    pb.set_default_float(pb.float64)
    with pb.eager():
        expected, tolerance = outcome(seed, Python)
    found, _ = outcome(seed, pb, *[pb.compile] * (seed % 2))
    assert_agree(found, expected, tolerance)


@pytest.mark.parametrize("seed", range(PROGRAMS // 3))
def test_a_random_program_under_vmap_does_what_a_loop_does(seed):
    def mapped(function):
        def call(bias, weight, scale, table):
            bias, scale = (pb.stack([x, -0.7 * x, x + 1]) for x in (bias, scale))
            return pb.vmap(function, (0, None, 0, None))(bias, weight, scale, table)

        return call

    pb.set_default_float(pb.float64)
    with pb.eager():
        expected, tolerance = outcome(seed, Python, mapped)
    assert_agree(outcome(seed, pb, mapped)[0], expected, tolerance)


def assert_agree(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        scale = max(1, np.abs(array).max(initial=0))
        assert_allclose(found[path], array, rtol=0, atol=tolerance * scale, err_msg=path)
