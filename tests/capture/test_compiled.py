"""When a compiled function is traced and compiled, and what a failed call leaves."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._runtime import pending
from tests.helpers import assert_close, counting, values_of


def ones(*shape):
    return pb.asarray(np.ones(shape, np.float32))


def test_each_signature_is_traced_once_and_each_call_is_one_native_run():
    function = pb.compile(lambda x, scale: (x * scale).sum())
    with counting() as counted:
        for _ in range(10):
            assert [float(function(ones(n), scale)) for n, scale in [(2, 1), (3, 1), (3, 2)]] == [
                2,
                3,
                6,
            ]
    assert (counted.traces, counted.compiled_runs, counted.interpreted_runs) == (3, 30, 0)
    assert counted.compilations <= 3  # For each size, and for any while the second was new.


def test_changed_settings_compile_nothing():
    model, optimizer, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)), optim.Adam(), ones(2, 3)

    @pb.compile
    def step():
        optimizer.update(model, pb.gradient(lambda model: model(x).sum(), model))

    step(), step()
    with counting() as for_rates:
        for optimizer.lr in (0.1, 0.2, lambda updates: 1 / updates):
            step()
    with counting() as for_dropout:
        model[1].p = 0.25
        step()
    assert (for_rates.traces, for_rates.compilations, for_rates.compiled_runs) == (0, 0, 3)
    assert (for_dropout.traces, for_dropout.compilations) == (1, 0)


def test_compiled_calls_and_their_gradients_join_one_program():
    inner, x = pb.compile(pb.tanh), ones(2)
    with counting() as counted, pending.step():
        result = pb.gradient(lambda x: inner(inner(x)).sum(), x)
    assert (counted.compiled_runs, counted.interpreted_runs) == (1, 0)
    assert_close(result, [(np.cosh(1) * np.cosh(np.tanh(1))) ** -2] * 2)


def test_threads_share_a_compiled_function():
    layer = nn.Linear(3, 1)
    function = pb.compile(lambda x: pb.gradient(lambda layer: layer(x).sum(), layer).weight)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: function(ones(1 + n % 2, 3) * n).tolist(), range(200)))
    assert results == [[[n * (1 + n % 2)]] * 3 for n in range(200)]


def test_trace_longer_than_the_pending_limit_is_replayed_whole(monkeypatch):
    weight, optimizer = ones(), optim.SGD(lambda updates: pb.asarray(0.5) * 2)

    @pb.compile
    def step(x):
        for _ in range(30):
            x = x + 1
        optimizer.update(weight, x)

    monkeypatch.setattr(pending, "MOST_PENDING", 20)
    for number in range(4):
        step(pb.asarray(float(number)))
    assert float(weight) == 1 - (30 + 31 + 32 + 33)


@pytest.mark.parametrize("calls_before", [0, 1, 2], ids=["traced", "checked", "replayed"])
def test_failed_call_undoes_its_assignments(calls_before):
    state = {"total": ones(), "calls": ones()}

    @pb.compile
    def function(index):
        state["calls"] += 1
        state["total"] = state["total"] + pb.arange(3.0)[index]

    for _ in range(calls_before):
        function(pb.asarray(2))
    with pytest.raises(IndexError, match="Index 3"):
        function(pb.asarray(3))
    assert values_of(state) == {"total": 1 + 2 * calls_before, "calls": 1 + calls_before}


def test_failed_call_undoes_assignments_to_any_argument_and_in_a_later_branch():
    @pb.compile
    def function(state, index):
        state["calls"] += 1
        name = "early" if state["calls"] < 5 else "late"
        state[name] = state[name] + (pb.arange(3.0)[index] if name == "early" else ones(4)[index])

    used, fresh = ({"calls": 0, "early": ones(), "late": ones()} for _ in range(2))
    for _ in range(12):
        function(used, pb.asarray(1))
    for state in (used, fresh):
        with pytest.raises(IndexError):
            function(state, pb.asarray(9))
    assert values_of([used, fresh]) == {"0.early": 5, "0.late": 9, "1.early": 1, "1.late": 1}


def test_compiled_function_keeps_no_model_alive():
    class Recurrent(nn.Module):
        def __init__(self):
            self.layer, self.state = nn.Linear(2, 2), ones(2)

        def __call__(self, x):
            self.state = self.layer(x)

    function, model = pb.compile(lambda model, x: model(x)), Recurrent()
    for _ in range(12):
        function(model, ones(2))
    weight = weakref.ref(model.layer.weight)
    del model
    gc.collect()
    assert weight() is None


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("make", [ones, np.ones], ids=["tensor", "array"])
def test_argument_may_be_as_deep_as_any_tree_and_no_deeper(make):
    total = pb.compile(lambda tree: sum(x.sum() for x in pb.leaves(tree).values()))
    assert float(total(nested(make(2), 250))) == 2
    with pytest.raises(pb.PullbackError, match="nested more than 256 deep"):
        total(nested(make(2), 5000))


def test_arguments_may_share_a_value_in_one_call_and_not_in_the_next():
    function, x = pb.compile(lambda x, y: x - 2 * y), ones(1)
    results = [float(function(x, y)) for y in (x.copy(), x.copy(), x.copy(), x + 1, ones(1))]
    assert results == [-1, -1, -1, -3, -1]


def test_call_on_computed_values_names_the_line_of_a_bad_index():
    def pick(x, index):
        return x[index]

    compiled, x = pb.compile(pick), ones(3)
    for index in range(3):
        compiled(x, pb.asarray(index))
    with pytest.raises(IndexError, match=f"test_compiled.py:{pick.__code__.co_firstlineno + 1}"):
        compiled(x, pb.asarray(3))


def test_keyword_may_be_named_self():
    assert float(pb.compile(lambda self: -self)(self=ones())) == -1


@pytest.mark.parametrize("calls_before", [0, 1, 2], ids=["traced", "checked", "replayed"])
def test_call_whose_python_op_raises_leaves_nothing_to_fail_later(calls_before):
    state = {"root": ones()}
    root = pb.graph.PythonOp(lambda x: np.float32(math.sqrt(x)), like=np.abs)

    @pb.compile
    def function(x):
        state["root"] = root(x)

    for _ in range(calls_before):
        function(ones())
    with pytest.raises(pb.PullbackError, match="ValueError"):
        function(pb.asarray(-1.0))
    pb.barrier()
    assert float(state["root"]) == 1
