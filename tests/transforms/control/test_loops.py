import dataclasses
import math
import os
import queue
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import nn, optim
from pullback._backends import programs
from pullback._backends.cpu.nests import FusedLoop
from pullback._backends.cpu.regions import Jump
from pullback._backends.cpu.rules import control
from pullback._base.errors import TracingError


def normal(*shape, seed=0):
    return pb.asarray(np.random.default_rng(seed).normal(size=shape))


def assert_trees_close(actual, expected):
    actual, expected = pb.leaves(actual), pb.leaves(expected)
    assert actual.keys() == expected.keys() != set()
    for path in expected:
        assert_allclose(actual[path], expected[path], rtol=1e-9, atol=1e-12, err_msg=path)


def last_program():
    return next(reversed(programs.compiled._programs.values())).executable


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_scan_gives_running_totals(mode, length, reverse):
    x = np.arange(2.0 * length).reshape(2, length).T
    total, totals = pb.scan(
        lambda s, row: (s + row, s + row), 0, pb.asarray(x.T).T, reverse=reverse
    )
    order = slice(None, None, -1 if reverse else 1)
    assert_array_equal(total, x.sum(0))
    assert_array_equal(totals, x[order].cumsum(0)[order])


def test_scan_of_nothing_gives_its_state_and_no_rows(mode):
    state, rows = pb.scan(lambda s, x: (s + 1, x * s), pb.asarray(3.0), pb.zeros((0, 2)))
    assert (float(state), rows.shape) == (3, (0, 2))


def test_carries_may_change_places_or_start_as_one_tensor(mode):
    one = pb.asarray(1)
    (a, b), rows = pb.scan(lambda s, _: ((s[1], s[0] + s[1]), s[0]), (one, one), length=7)
    assert (int(a), int(b), np.asarray(rows).tolist()) == (21, 34, [1, 1, 2, 3, 5, 8, 13])


def recurrence(unroll, reverse):
    def loss(weight, bias, first, inputs):
        def step(state, x):
            hidden = pb.tanh(state["hidden"] @ weight + x + bias)
            return {"hidden": hidden, "unused": state["unused"] * 2}, hidden * state["hidden"]

        start = {"hidden": first, "unused": first}
        last, rows = pb.scan(step, start, inputs, unroll=unroll, reverse=reverse)
        return pb.sum(rows * rows) + last["hidden"].sum()

    return loss


ARGUMENTS = [(6, 6), (6,), (2, 6), (4, 2, 6)]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_equals_its_unrolled_form_to_second_order(mode, reverse):
    def derivatives(unroll):
        loss, arguments = recurrence(unroll, reverse), [normal(*shape) for shape in ARGUMENTS]

        def steepness(*arguments):
            return sum(pb.sum(each * each) for each in pb.gradient(loss, *arguments))

        return pb.value_with_gradient(loss, *arguments), pb.gradient(steepness, *arguments)

    with pb.eager():
        expected = derivatives(unroll=True)
    assert_trees_close(derivatives(unroll=False), expected)


def test_a_gradient_runs_the_forward_scan_once_whatever_its_length():
    def jumps_back(length):
        arguments = [normal(*shape) for shape in [*ARGUMENTS[:-1], (length, 2, 6)]]
        pb.compile(lambda *x: pb.value_with_gradient(recurrence(False, False), *x))(*arguments)
        return int((last_program().table.rows[:, 4] < 0).sum()), len(last_program().emitted.kernels)

    assert jumps_back(20) == jumps_back(30)
    assert jumps_back(20)[0] == 2


@pytest.mark.parametrize("steps", [0, 1, 7, 8, 9, 64, 75, 513])
def test_an_unbounded_while_loop_differentiates(mode, steps):
    def f(x, rate, steps):
        return pb.while_loop(
            lambda s: s[0] < steps, lambda s: (s[0] + 1, s[1] + rate * pb.sin(s[1])), (0, x)
        )[1]

    x, rate, by_x, by_rate = 0.3, 0.01, 1.0, 0.0
    for _ in range(steps):
        slope = 1 + rate * math.cos(x)
        x, by_x, by_rate = x + rate * math.sin(x), by_x * slope, by_rate * slope + math.sin(x)
    arguments = pb.asarray(np.float64(0.3)), pb.asarray(np.float64(rate)), pb.asarray(steps)
    value, grads = pb.value_with_gradient(lambda *x: f(*x) + 0 * x[1], *arguments)
    assert_allclose([float(value), *map(float, grads[:2])], [x, by_x, by_rate], rtol=1e-11)


def test_while_loop_differentiates_twice(mode):
    def power(x):
        return pb.while_loop(lambda y: y < 100, lambda y: y * x, x, max_steps=10)

    assert float(pb.gradient(lambda x: pb.gradient(power, x), pb.asarray(3.0))) == 20 * 3**3


def test_loops_and_branches_nest(mode):
    def steps_to_one(_, n):
        def collatz(state):
            n, count = state
            return pb.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return None, pb.while_loop(lambda state: state[0] != 1, collatz, (n, 0))[1]

    assert np.asarray(pb.scan(steps_to_one, None, pb.asarray([1, 6, 27]))[1]).tolist() == [
        0,
        8,
        111,
    ]


def test_nested_loops_and_branches_differentiate(mode):
    def f(weight, inputs):
        def step(state, x):
            inner, _ = pb.scan(lambda s, each: (pb.sin(s * weight) + each, None), state, x)
            halved = pb.while_loop(lambda s: abs(s) > 0.3, lambda s: s * weight, inner)
            return pb.cond(halved > 0, pb.exp, lambda s: s * weight, halved), inner

        last, rows = pb.scan(step, weight, inputs)
        return last + rows.sum()

    arguments = pb.asarray(np.float64(0.6)), normal(4, 3)
    with pb.eager():
        expected = pb.gradient(f, *arguments)
    assert_trees_close(pb.gradient(f, *arguments), expected)


def test_max_steps_raises_only_if_it_cuts_the_loop_short(mode):
    total = pb.zeros(())

    def body(i):
        total[...] += 1
        return i + 1

    assert int(pb.while_loop(lambda i: i < 5, body, 0, max_steps=5)) == 5
    with pytest.raises(pb.PullbackError, match=r"max_steps=4 steps.\n  at .*test_loops"):
        int(pb.while_loop(lambda i: i < 5, body, 0, max_steps=4))
    assert float(total) == (9 if mode == "eager" else 5)


def test_a_bad_index_stops_a_loop_that_would_not_end(mode):
    x = pb.ones(3)
    with pytest.raises(IndexError, match="Index 3 "):
        int(pb.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))
    with pytest.raises(IndexError, match="Index 9 "):
        np.asarray(pb.scan(lambda _, i: (None, x[i]), None, pb.asarray([0, 9, 1]))[1])


def test_ctrl_c_stops_an_endless_compiled_loop():
    count = pb.compile(lambda limit: pb.while_loop(lambda i: i != limit, lambda i: i + 2, 0))
    assert int(count(pb.asarray(4))) == 4
    alarm = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            alarm.start()
            count(pb.asarray(5))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert int(count(pb.asarray(6))) == 6


def test_a_loop_writes_into_a_buffer_in_place_and_leaves_the_original(mode):
    empty = pb.asarray(np.zeros((50, 4)))

    def body(state):
        i, buffer = state
        buffer[i] = buffer[i - 1] + i
        return i + 1, buffer

    filled = np.asarray(pb.while_loop(lambda state: state[0] < 50, body, (1, empty))[1])
    if mode == "cpu":
        assert last_program().arena_bytes < filled.nbytes
    assert_array_equal(filled[:, 0], np.arange(50).cumsum())
    assert not np.asarray(empty).any()


def _write(buffer, i, y):
    buffer[i] = y


def _recur(buffer, i, y):
    buffer[i] += y + 0.5 * buffer[i - 1]


def _write_elements(buffer, i, y):
    buffer[i, 1] = y[0] + 0.5 * buffer[i - 1, 1]


@pytest.mark.parametrize("loop", ["scan", "while_loop", "vmap"])
@pytest.mark.parametrize("update", [_write, _recur, _write_elements])
def test_a_turn_of_the_gradient_of_a_buffer_costs_only_its_rows(update, loop, monkeypatch):
    monkeypatch.setattr(control, "_MOST_STEPS", 0)  # So that each step is seen by itself.

    def loss(weight, xs):
        def step(state):
            i, y, buffer = state
            update(buffer, i, y := pb.tanh(y * weight + xs[i]))
            return i + 1, y, buffer

        state = 0, pb.ones_like(weight), pb.zeros_like(xs)
        if loop == "while_loop":
            state = pb.while_loop(lambda state: state[0] < 6, step, state)
        else:
            state = pb.scan(lambda state, _: (step(state), None), state, length=6)[0]
        return pb.sin(state[2]).sum()

    def gradient(weight, xs):
        return pb.gradient(loss, weight, xs)

    arguments = normal(4), normal(300, 4)
    if loop == "vmap":
        gradient, arguments = pb.vmap(gradient, (0, None)), (normal(2, 4), arguments[1])
    with pb.eager():
        expected = gradient(*arguments)
    assert_trees_close(pb.compile(gradient)(*arguments), expected)
    phases = last_program().emitted.phases
    back = [(n, x.distance) for n, x in enumerate(phases) if isinstance(x, Jump) and x.distance < 0]
    repeated = [
        x for n, distance in back for x in phases[n + distance : n] if isinstance(x, FusedLoop)
    ]
    assert max(x.size for x in repeated) < 300


def test_a_loop_carries_randomness_statistics_and_lazy_layers():
    def run(unroll):
        pb.random.seed(1)
        model = nn.Sequential(nn.Linear(None, 3), nn.BatchNorm(None), nn.Dropout(0.5))

        def loss(model):
            return pb.sum(
                pb.scan(lambda _, x: (None, model(x)), None, normal(4, 5, 3), unroll=unroll)[1] ** 2
            )

        return pb.gradient(loss, model), model, pb.random.normal((2,))

    pb.set_default_float(pb.float64)
    assert_trees_close(run(unroll=False), run(unroll=True))


@pytest.mark.parametrize("compile", [lambda function: function, pb.compile])
def test_a_whole_training_loop_fits_in_a_scan(compile):
    def run(unroll):
        pb.random.seed(1)
        model, optimizer = nn.Linear(3, 1), optim.Adam(lr=0.1)

        def step(_, x):
            loss, grads = pb.value_with_gradient(lambda model: pb.mean(model(x) ** 2), model)
            optimizer.update(model, grads)
            return None, loss

        fit = compile(lambda batches: pb.scan(step, None, batches, unroll=unroll)[1])
        return [fit(normal(3, 5, 3, seed=seed)) for seed in range(3)], model

    pb.set_default_float(pb.float64)
    assert_trees_close(run(unroll=False), run(unroll=True))


def test_a_reassigned_variable_is_carried_and_its_old_tensor_is_not(mode):
    total = start = pb.zeros(())

    def step(_, x):
        nonlocal total
        total = total + x + start
        return None, None

    pb.scan(step, None, pb.asarray([1.0, 2.0, 4.0]))
    assert (float(total), float(start)) == (7, 0)


def test_the_numbers_of_an_object_are_carried_only_if_they_change(mode):
    @dataclasses.dataclass
    class Ball:
        height: float
        substeps: int

    def fall(ball):
        for _ in range(ball.substeps):
            ball.height -= 0.5
        return ball

    first = Ball(10.0, 3)
    last = pb.while_loop(lambda ball: ball.height > 0, fall, first)
    assert (float(last.height), last.substeps, first.height) == (-0.5, 3, 10)


def test_a_tensor_cannot_leave_a_body():
    rows, hidden = [], queue.SimpleQueue()
    with pytest.raises(TracingError, match="stores one of its tensors in rows"):
        pb.scan(lambda s, x: (s, rows.append(x)), None, pb.ones(3))
    pb.scan(lambda s, x: (s, hidden.put(x)), None, pb.ones(3))
    later = hidden.get() + 1
    with pytest.raises(TracingError, match="made inside the body"):
        float(later)
    pb.barrier()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.scan(lambda s, x: s, pb.ones(2), pb.ones(3)), "must return a pair"),
        (lambda: pb.scan(lambda s, x: (s, x), 0, (pb.ones(3), pb.ones(4))), r"have \[3, 4\]"),
        (lambda: pb.scan(lambda s, x: (s, x), 0), "length="),
        (lambda: pb.scan(lambda s, x: (s, x), 0, 5), "single number"),
        (lambda: pb.scan(lambda s, x: ((s, s), x), 0, pb.ones(3)), "a single value, but returns"),
        (lambda: pb.scan(lambda s, x: (s[1:], x), pb.ones(2), pb.ones(3)), r"\(2,\), but returns"),
        (lambda: pb.while_loop(lambda s: s < 3, lambda s: s + 0.5, pb.asarray(0)), "as int64"),
        (lambda: pb.while_loop(lambda s: s < 3, lambda s: s + 1, pb.ones(2)), "one value"),
        (lambda: pb.while_loop(True, lambda s: s, 0), "takes a function"),
    ],
)
def test_mistakes_name_their_cause_and_line(call, message):
    with pytest.raises(pb.PullbackError, match=rf"{message}.*\n  at .*test_loops"):
        call()


def test_a_scan_of_no_rows_may_hold_a_branch(mode):
    def step(total, x):
        return pb.cond(x > 0, lambda: total + x, lambda: total), x

    total, rows = pb.scan(step, 2.0, pb.zeros(0))
    assert (float(total), rows.shape) == (2, (0,))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("unroll", [1, 2, 3, 6, 7])
def test_a_partly_unrolled_scan_gives_running_totals(mode, unroll, reverse):
    rows, order = np.arange(1, 7 + (unroll == 3)), slice(None, None, -1 if reverse else 1)
    total, totals = pb.scan(lambda x, y: (x + y, x + y), 0, rows, reverse=reverse, unroll=unroll)
    assert (int(total), totals.tolist()) == (rows.sum(), rows[order].cumsum()[order].tolist())
