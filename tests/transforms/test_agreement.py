"""One function, called through each transform, does what it does by itself."""

import collections
import dataclasses
import functools
import itertools
import random
import sys
import sysconfig
import types

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._base.errors import TracingError
from tests.onnx.runtime import run


def in_gradient(function, *arguments):
    return pb.value_with_pullback(function, *arguments)[0]


def in_cond(function, *arguments):
    return pb.cond(pb.asarray(True), function, function, *arguments)


def in_custom_derivative(function, *arguments):
    wrapped = pb.custom_derivative(function)
    pb.derivative_of(wrapped)(lambda *x: pb.value_with_pullback(function, *x))
    return in_gradient(wrapped, *arguments)


CALLS = {
    "compile": lambda f, *x: pb.compile(f)(*x),
    "gradient": in_gradient,
    "second gradient": lambda f, *x: in_gradient(lambda *y: in_gradient(f, *y), *x),
    "gradient of checkpoint": lambda f, *x: in_gradient(pb.checkpoint(f), *x),
    "gradient of compile": lambda f, *x: in_gradient(pb.compile(f), *x),
    "cond": in_cond,
    "checkpoint": lambda f, *x: pb.checkpoint(f)(*x),
    "trace": lambda f, *x: pb.graph.trace(f, *x)(*x),
}
LOOPS = {
    "scan": lambda f, x: pb.scan(lambda s, _: (f(s), None), x, length=1)[0],
    "unrolled": lambda f, x: pb.scan(lambda s, _: (f(s), None), x, length=1, unroll=True)[0],
    "while_loop": lambda f, x: pb.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x)
    )[1],
}


def each(table):
    return pytest.mark.parametrize("call", table.values(), ids=table)


def cyclic(x):
    tree = {"x": x, "inner": []}
    tree["inner"].append((tree,))
    return tree


def doubled(tree):
    return cyclic(2 * tree["inner"][0][0]["x"])


@each(CALLS | LOOPS)
def test_a_dict_that_contains_itself_goes_in_and_comes_out(call):
    result = call(doubled, cyclic(pb.asarray([1.0, 2.0])))
    assert result["x"].tolist() == [2, 4]
    assert result["inner"][0][0] is result


def test_a_dict_that_contains_itself_has_a_gradient_and_is_a_seed():
    _, pullback = pb.value_with_pullback(doubled, cyclic(pb.ones(1)))
    gradient = pullback(cyclic(pb.asarray([3.0])))
    assert (gradient["x"].tolist(), gradient["inner"]) == ([6], [(None,)])


def test_a_dict_that_contains_itself_is_exported(tmp_path):
    pb.onnx.export(doubled, (cyclic(pb.ones((2, 3))),), tmp_path / "m.onnx")
    assert run(tmp_path / "m.onnx", np.ones((1, 3), np.float32))[0].tolist() == [[2, 2, 2]]


def test_a_graph_is_saved_unless_its_result_contains_itself(tmp_path):
    example = cyclic(pb.ones(1))
    pb.graph.trace(lambda tree: doubled(tree)["x"], example).save(tmp_path / "a")
    assert pb.graph.load(tmp_path / "a")(example).tolist() == [2]
    with pytest.raises(ValueError, match="contains itself"):
        pb.graph.trace(doubled, example).save(tmp_path / "b")
    assert not (tmp_path / "b").exists()


@each(CALLS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_change_in_place_reaches_the_callers_array(call, dtype):
    def bump(x, array, nested):
        array += 1
        nested["a"][0][1] = 7
        return x * 2

    array, inner = np.zeros(2, dtype), np.zeros(2, dtype)
    call(bump, pb.ones(1), array, nested := {"a": [inner]})
    assert (array.tolist(), inner.tolist()) == ([1, 1], [0, 7])
    assert nested["a"][0] is inner


@pytest.mark.parametrize(("flag", "expected"), [(True, 1), (False, 10)])
def test_only_the_chosen_branch_changes_an_array(flag, expected):
    def add(amount):
        def branch(array):
            array += amount

        return branch

    pb.cond(pb.asarray(flag), add(1), add(10), array := np.zeros(1))
    assert array.tolist() == [expected]


def test_a_branch_may_read_an_array_that_it_does_not_change():
    pick = lambda array: pb.ones(()) * (2 if array[0] > 0 else 3)  # noqa: E731
    assert float(in_cond(pick, np.ones(1))) == 2


@each(LOOPS)
def test_an_array_that_starts_a_loop_is_left_alone_as_a_tensor_is(call):
    def bump(state):
        state += 1
        return state

    for first in (np.zeros(1), pb.zeros(1)):
        assert (call(bump, first).tolist(), first.tolist()) == ([1], [0])


@pytest.mark.parametrize("call", [CALLS["compile"], in_gradient])
def test_a_large_dict_of_arrays_is_not_taken_for_a_vocabulary(call):
    def bump(arrays):
        arrays[70] += 1
        return pb.asarray(isinstance(arrays[3], pb.Tensor), dtype=float)

    arrays = {n: np.zeros(1) for n in range(100)}
    assert (float(call(bump, arrays)), arrays[70].tolist()) == (1, [1])


def test_a_large_list_of_floats_has_a_gradient_and_moves():
    numbers = [1.0] * 100
    gradient = pb.gradient(lambda x: 3 * x[70] + x[2], numbers)
    pb.move(numbers, gradient)
    assert [float(numbers[n]) for n in (2, 3, 70)] == [2, 1, 4]


FORMULAS = {
    "product": lambda k, x: k * x,
    "among numbers": lambda k, x: x * (1 - k * k / 3) + -k,
    "function": lambda k, x: pb.maximum(k, x - 1),
    "padding": lambda k, x: pb.pad(x, (1, 0), constant_values=k),
    "tiny factor": lambda k, x: (k * 1e-7) * (x * 30000),
    "conversion": lambda k, x: pb.asarray(k, dtype=x.dtype) * x,
}


@each(CALLS | {"custom_derivative": in_custom_derivative})
@pytest.mark.parametrize("dtype", [pb.float16, pb.float32, pb.float64])
@pytest.mark.parametrize("number", [0.1, np.float64(0.1)], ids=["float", "float64"])
def test_a_float_argument_gives_what_it_gives_in_python(call, dtype, number):
    def function(k, x):
        return [formula(k, x) for formula in FORMULAS.values()]

    x = pb.ones(1, dtype=dtype)
    for actual, expected in zip(call(function, number, x), function(0.1, x), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, rtol=2 * np.finfo(dtype).eps)


@pb.differentiable
class Spring:
    k: float


@pytest.mark.parametrize(("dtype", "tenth"), [(pb.float32, np.float32(0.1)), (pb.float64, 0.1)])
def test_a_float_field_meets_a_tensor_in_that_tensors_dtype(dtype, tenth):
    x, spring = pb.asarray(0.1, dtype=dtype), Spring(0.1)
    value, gradient = pb.value_with_gradient(lambda s: s.k * x, spring)
    assert (value.dtype, gradient.k.dtype) == (dtype, dtype)
    assert (value.item(), gradient.k.item(), spring.k) == (tenth * tenth, tenth, 0.1)
    optim.SGD(1).update(spring, gradient)
    assert abs(float(spring.k)) < 1e-8


def test_a_float_input_of_a_graph_is_float64_only_beside_float64():
    for dtype in (pb.float32, pb.float64):
        graph = pb.graph.trace(lambda k, x: k * x, 2.0, pb.ones(1, dtype=dtype))
        assert graph.inputs["k"].dtype == dtype
    assert graph(0.1, [1]).item() == 0.1


@pytest.mark.parametrize("start", [0.0, 0])
@pytest.mark.parametrize("dtype", [pb.float32, pb.float64])
def test_a_clock_counts_as_in_python_and_widens_nothing(start, dtype):
    def step(state):
        t, y = state
        return t + 0.1, y + t

    expected = state = start, pb.zeros(1, dtype=dtype)
    while expected[0] < 1:  # Eleven times, where float32 would stop after ten.
        expected = step(expected)
    for t, y in (
        pb.while_loop(lambda state: state[0] < 1, step, state),
        pb.scan(lambda state, _: (step(state), None), state, length=11)[0],
    ):
        assert (float(t), t.dtype, y.dtype) == (expected[0], dtype, dtype)
        assert y.tolist() == expected[1].tolist()


@pytest.mark.parametrize("unroll", [False, True, 2])
def test_the_times_of_a_float64_scan_are_float64(unroll):
    state = 0.1, pb.zeros(1, dtype=pb.float64)
    _, times = pb.scan(lambda s, _: ((s[0] + 0.1, s[1]), s[0]), state, length=3, unroll=unroll)
    assert times.tolist() == [0.1, 0.1 + 0.1, 0.1 + 0.1 + 0.1]


def test_a_float_that_a_branch_chooses_is_still_a_float():
    rate = pb.cond(pb.asarray(True), lambda: 0.1, lambda: 1)
    assert (rate * pb.ones((), dtype=pb.float64)).item() == 0.1
    assert (rate * pb.ones((), dtype=pb.float16)).dtype == pb.float16
    assert repr(rate) == "Tensor(0.1, dtype=float32)"


def test_a_compiled_function_sees_each_new_float_from_a_branch():
    scale = pb.compile(lambda k: k * pb.ones((), dtype=pb.float64))
    for k in (0.1, 0.2, 0.3, 0.4):
        assert scale(pb.cond(pb.asarray(True), lambda k=k: k, lambda: 1.0)).item() == k


class Counter:
    total = 0

    def __init__(self):
        self.count = 0

    def bump(self):
        self.count += 1

    @functools.cached_property
    def one(self):
        return 1.0


def effects():
    log, flags, seen, counter, array = [], {}, set(), Counter(), np.zeros(2)
    numbers, source, layer = itertools.count(), np.random.default_rng(0), nn.Dropout(0.5)
    queue, counts, rows = collections.deque(), dict.fromkeys(range(100), 0), (x for x in range(9))
    return {
        "log.0": lambda: log.append(1),
        "flags.nan": lambda: flags.update(nan=True),
        "seen": lambda: seen.add(1),
        "counter.count": lambda: counter.bump(),
        "Counter.total": lambda: setattr(Counter, "total", Counter.total + 1),
        "array": lambda: array.fill(1),
        "numbers": lambda: next(numbers),
        "rows": lambda: next(rows),
        "source": lambda: source.random(),
        "layer.training": lambda: layer.eval(),
        "queue.0": lambda: queue.append(1),
        "counts": lambda: counts.update({3: 1}),
        "random numbers": lambda: random.random(),
    }


@pytest.mark.parametrize("name", effects())
@each({"cond": in_cond, "scan": LOOPS["scan"], "while_loop": LOOPS["while_loop"]})
def test_a_body_that_changes_python_state_is_refused(call, name):
    effect = effects()[name]
    with pytest.raises(TracingError, match=rf"{name}, which would happen once.*\n.*test_agreement"):
        call(lambda x: (effect(), x)[1], pb.ones(()))


def test_a_refused_body_leaves_what_it_assigned_as_it_was():
    state = types.SimpleNamespace(total=(total := pb.zeros(())), count=0, rows=[])

    def step(_, x):
        state.total, state.count = state.total + x, state.count + 1
        state.rows.append(x)
        return None, None

    with pytest.raises(TracingError, match=r"state\.rows"):
        pb.scan(step, None, pb.ones(3))
    assert (state.total is total, state.count, state.rows) == (True, 0, [])


def test_a_body_may_fill_a_cache_or_assign_what_is_there_already():
    cache, settings, idle = {}, {"sizes": [2], "name": "ab"}, (x for x in range(3))
    counter = Counter()

    def step(total, x):
        settings.update(sizes=[2], name="".join("ab"))
        mask = cache.setdefault("mask", np.ones(2))
        return total + x * mask * bool(idle) * counter.one, None

    assert pb.scan(step, 0.0, pb.ones(3))[0].tolist() == [3, 3]


def test_a_body_may_replace_whole_objects_that_hold_tensors():
    @dataclasses.dataclass
    class Box:
        value: pb.Tensor

    one = pb.asarray(1)
    state = types.SimpleNamespace(last=Box(one), this=types.SimpleNamespace(pair=(one, one)))

    def step(*_):
        a, b = state.this.pair
        state.last, state.this = Box(a), types.SimpleNamespace(pair=(b, a + b))
        return None, None

    pb.scan(step, None, length=5)
    assert [int(x) for x in (state.last.value, *state.this.pair, one)] == [5, 8, 13, 1]


def test_an_installed_module_is_reached_like_any_other(monkeypatch):
    module = types.ModuleType("installed_helper")
    module.__file__ = f"{sysconfig.get_path('purelib')}/installed_helper.py"
    exec(
        "def add(x):\n    _add(x)\ndef _add(x):\n    global total\n    total = total + x",
        vars(module),
    )
    module.total = pb.zeros(())
    monkeypatch.setitem(sys.modules, module.__name__, module)
    pb.scan(lambda _, x: (None, module.add(x)), None, pb.ones(3))
    assert float(module.total) == 3
