import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback.graph import PythonOp, load, trace
from tests.graph import python_ops
from tests.graph.files import edit
from tests.helpers import assert_close, counting, place

X = np.array([0.5, -1, 2], np.float32)
MODULE = python_ops.__name__


def test_a_python_op_runs_once_in_each_replay_of_a_compiled_step():
    seen = []

    def cube(x):
        seen.append(x)
        return x**3

    op = PythonOp(cube, lambda seed, y, x: 3 * seed * x * x)
    step = pb.compile(lambda x: pb.value_with_gradient(lambda x: op(2 * x).sum(), x))
    with counting() as counted:
        results = [step(X + shift) for shift in range(3)]
    assert (counted.traces, counted.compilations) == (1, 1)
    for shift, (value, gradient) in enumerate(results):
        assert_close(value, (8 * (X + shift) ** 3).sum())
        assert_close(gradient, 24 * (X + shift) ** 2)
    assert [x.tolist() for x in seen] == [(2 * (X + shift)).tolist() for shift in range(3)]


def test_only_some_inputs_and_results_need_have_a_gradient():
    def largest(x, scale, unused):
        return x.max() * scale, x.argmax(), x.min()

    def gradient(seeds, results, x, scale, unused):
        assert (seeds[1], seeds[2]) == (None, 0)
        return seeds[0] * scale * (np.arange(len(x)) == results[1]), None, None

    op = PythonOp(largest, gradient, like=largest)
    dx, dscale = pb.gradient(lambda x, scale: op(x, scale, 1)[0], pb.asarray(X), 3.0)
    assert (dx.tolist(), float(dscale), op(X, 1.0, 1)[1].dtype) == ([0, 0, 3], 0, pb.int64)


def test_a_python_op_runs_inside_a_loop():
    sine = python_ops.scaled_sine(2.0)
    final, _ = pb.scan(lambda x, _: (sine(x), None), pb.asarray(X), length=2)
    assert_close(final, 2 * np.sin(2 * np.sin(X)))


def test_a_missing_derivative_is_an_error_and_not_zero():
    with pytest.raises(TypeError, match="sin has no gradient"):
        pb.gradient(lambda x: PythonOp(np.sin)(x), 1.0)
    with pytest.raises(TypeError, match="no second derivative"):
        pb.gradient(lambda x: pb.gradient(python_ops.scaled_sine(1), x), 1.0)


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda x: x[:2], X, r"must return shape \(3,\), but returned \(2,\)"),
        (lambda x: (x, x), X, "must return 1 value, not 2"),
        (lambda x: None, X, "must return float32, but returned None"),
        (lambda x: x / 2, np.arange(3), "must return int64, but returned float64"),
        (lambda x: {}["key"], X, "raised KeyError: 'key'"),
    ],
)
def test_a_failing_op_names_its_line_and_changes_nothing(function, example, message):
    total, op = pb.zeros(3), PythonOp(function)
    with pytest.raises(pb.PullbackError, match=f"{message}.*\n  at .*{place(1)}"):
        total += op(example)
        pb.barrier()
    pb.barrier()
    assert total.tolist() == [0, 0, 0]


def test_an_op_that_changes_its_argument_changes_no_tensor():
    x = pb.asarray(X)
    doubled = PythonOp(lambda x: np.multiply(x, 2, out=x))(x)
    assert (doubled.tolist(), x.tolist()) == ((2 * X).tolist(), X.tolist())


@pytest.fixture
def saved(tmp_path):
    def function(x):
        return python_ops.scaled_sine(3)(x) + python_ops.scaled_sine(factor=0.5)(2 * x)

    trace(function, 1.0).save(tmp_path / "graph")
    return tmp_path / "graph"


def test_a_saved_op_works_in_another_process_that_allows_it(saved):
    script = f"""
import sys, pullback as pb
try:
    pb.graph.load({str(saved)!r})
except ImportError as error:
    assert "allow=['{MODULE}']" in str(error) and {MODULE!r} not in sys.modules
    graph = pb.graph.load({str(saved)!r}, allow=[{MODULE!r}])
    with pb.eager():
        print(*map(float, pb.value_with_gradient(graph, 1.0)))
"""
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    expected = [3 * np.sin(1) + 0.5 * np.sin(2), 3 * np.cos(1) + np.cos(2)]
    assert_close(list(map(float, printed.split())), expected)


def test_a_graph_pickles_with_its_weights_bodies_and_python_ops():
    scale = pb.asarray(2.0)

    def function(x):
        return {"y": pb.cond(x > 0, lambda: scale * python_ops.scaled_sine(3)(x), lambda: x)}

    graph = pickle.loads(pickle.dumps(trace(function, 1.0)))
    with pb.eager():
        assert_close([graph(1.0)["y"], graph(x=-1.0)["y"]], [6 * np.sin(1), -1])


def test_a_file_can_call_nothing_but_a_builder(saved):
    with edit(saved) as (content, _):
        content["python"][0] = [MODULE, "not_a_builder", "[[], {}]"]
    with pytest.raises(ImportError, match="no builder named 'not_a_builder'"):
        load(saved, allow=[MODULE])
    with pytest.raises(ImportError, match="would run that code"):
        load(saved, allow=["tests", "tests.graph"])
    with pytest.raises(TypeError, match="list of modules"):
        load(saved, allow=MODULE)


def test_an_op_that_no_other_process_could_find_is_not_saved(tmp_path):
    local = pb.graph.builder(lambda: PythonOp(np.sin))
    for op in (PythonOp(np.sin), local()):
        with pytest.raises(ValueError, match="cannot be saved"):
            trace(op, X).save(tmp_path / "graph")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="must be JSON"):
        python_ops.scaled_sine(X)
