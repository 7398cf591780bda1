"""Graphs whose inputs have free axes."""

import copy
import json
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn, plan
from pullback._base import trees
from pullback._base.errors import FormatError, ShapeError, TracingError
from pullback._storage.container import Format
from pullback.graph import free, load, named, trace
from tests.graph.files import edit, mutated
from tests.graph.sized_programs import NAMES, RANDOM, TABLE, program, sample, with_gradient
from tests.helpers import assert_close

EXAMPLE = free(sample(2, 5), batch=0, time=1)
FILE = Format("graph", 2)


def assert_alike(graph, function, *inputs):
    with pb.eager():
        pb.random.seed(0)
        results = pb.leaves(graph(*inputs))
        pb.random.seed(0)
        expected = pb.leaves(trees.transform(function(*map(pb.asarray, inputs)), pb.asarray))
    for got, wanted in zip(results.values(), expected.values(), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert_close(got, np.asarray(wanted), 1e-4)


def encoder():
    pb.random.seed(0)
    convolution, pool = nn.Conv1d(4, 4, 3, stride=2), nn.MaxPool1d(3, 2, "same")

    def function(x):
        y = named(convolution(x + pb.asarray(TABLE)[: x.shape[1]]), "features")
        total, _ = pb.scan(lambda total, row: (total + row, None), y[:, 0], y.swapaxes(0, 1))
        return {"peaks": pool(y), "mean": total / y.shape[1], "scale": x.shape[1] ** -0.5}

    return function


@pytest.mark.parametrize("name", [*NAMES, *RANDOM])
def test_a_saved_graph_matches_its_function_at_other_sizes(name, tmp_path):
    function = with_gradient(program(name))
    trace(function, free(sample(1, 1), batch=0, time=1)).save(tmp_path / "graph")
    assert_alike(load(tmp_path / "graph"), function, sample(3, 7))


def test_the_same_graph_gives_the_same_bytes(tmp_path):
    trace(encoder(), EXAMPLE).save(tmp_path / "one")
    (graph := load(tmp_path / "one"))(sample(1, 9))
    graph.save(tmp_path / "two")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


def test_a_graph_shows_its_axes_and_what_it_needs_of_them():
    graph = trace(encoder(), EXAMPLE)
    assert graph.inputs["x"].shape == ("batch", "time", 4)
    assert str(graph.outputs["mean"]) == "float32 (batch, 4)"
    assert graph._conditions == ["time <= 40", "time >= 3"]
    assert "(batch, (time - 3) // 2 + 1, 4) = convolution(" in str(graph)
    assert "needs time <= 40" in str(graph) and "batch, time" in graph.to_dot()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 41, 4), r"(?s)needs time <= 40, but time is 41.*needs it is at \S*test_free_axes.py"),
        ((1, 2, 4), "needs time >= 3, but time is 2"),
        ((0, 5, 4), "needs batch >= 1"),
        ((1, 5, 3), r"of shape \(batch, time, 4\), but got \(1, 5, 3\)"),
        ((5, 4), r"of shape \(batch, time, 4\), but got \(5, 4\)"),
    ],
)
def test_a_call_with_impossible_sizes_says_why(shape, message):
    with pytest.raises(ShapeError, match=message):
        trace(encoder(), EXAMPLE)(np.zeros(shape, np.float32))


def test_axes_of_one_name_have_one_size():
    example = free({"x": np.ones(3), "y": np.ones(3)}, n=0), free(np.ones((3, 3)), n=(0, -1))
    graph = trace(lambda pair, w: pair["x"] @ w @ pair["y"], *example)
    assert graph({"x": np.ones(2), "y": np.ones(2)}, np.ones((2, 2))) == 4
    with pytest.raises(ShapeError, match=r"n is 2 in 'pair.x', but 1 in 'pair.y'"):
        graph({"x": np.ones(2), "y": np.ones(1)}, np.ones((2, 2)))
    with pytest.raises(ShapeError, match="n has size 3 in x, but 2 in y"):
        trace(lambda x, y: x, free(np.ones(3), n=0), free(np.ones(2), n=0))


def test_sizes_that_agree_only_sometimes_are_a_condition():
    def function(x):
        return x + nn.Upsample(scale_factor=2)(x[:, ::2])

    graph = trace(function, free(sample(2, 4), time=1))
    assert_alike(graph, function, sample(2, 10))
    with pytest.raises(ShapeError, match="but time is 7"):
        graph(sample(2, 7))


def test_a_division_of_sizes_by_zero_is_an_error():
    graph = trace(
        lambda x: x * (100 // (copy.deepcopy(x.shape)[1] // 3)), free(sample(2, 4), time=1)
    )
    assert float(graph(pb.ones((2, 7, 4))).max()) == 50
    with pytest.raises(ShapeError, match="division by zero"):
        graph(sample(2, 2))


def swallowing(x):
    try:
        return x * int(x.shape[1])
    except Exception:
        return x


# Each is on one line, which the error must name.
FIXING = {
    "branches on `time > 3`": lambda x: x if x.shape[1] > 3 else -x,
    "branches on `batch == 2`": lambda x: x * (len(x) == 2),
    "branches on `time == 5`": lambda x: x * (x.shape[1:] == (5, 4)),
    "branches on `time <": lambda x: x[:, : max(3, x.shape[1])] if x.shape[1] < 9 else x,
    "branches on `time - 2": lambda x: -x if x.shape[1] % 2 else x,
    "value of `time`": lambda x: sum(x[:, n] for n in range(x.shape[1])),
    "value of `batch`": lambda x: sum(row for row in x),
    "value of `time` ": lambda x: x / math.sqrt(x.shape[1]),
    "value of `batch` ": lambda x: x + np.ones(x.shape, np.float32),
    "value of `time`  ": lambda x: x * {5: 1}.get(x.shape[1], 2),
    "needs `batch * time == 10`": lambda x: x[..., 0].reshape(10),
    "needs `time == 5`": lambda x: x + pb.ones((5, 1)),
    "needs `time // 2 == 2`": lambda x: nn.MaxPool1d(2)(x).mT @ pb.ones(2),
    "fails unless it is a plain integer": lambda x: x * len(json.dumps(x.shape)),
}


@pytest.mark.parametrize("message", FIXING)
def test_python_that_depends_on_a_free_size_is_an_error_at_its_line(message):
    with pytest.raises(TracingError, match="cannot stay free") as caught:
        trace(FIXING[message], EXAMPLE)
    assert message.strip() in str(caught.value)
    assert f"test_free_axes.py:{FIXING[message].__code__.co_firstlineno}" in str(caught.value)


def test_no_size_is_fixed_silently():
    with pytest.raises(TracingError, match="value of `time`"):
        trace(swallowing, EXAMPLE)
    with pytest.raises(TracingError, match="needs `time <= 1`"):
        trace(lambda x: pb.ones(1)[: x.shape[1]], free(sample(2, 1), time=1))


def test_python_may_measure_print_and_assert_what_is_always_true(capsys):
    def function(x):
        assert x.shape == (len(x), x.shape[1], 4) and len(x) > 0
        print(x.shape, f"{2 * len(x)}")
        return x.reshape(len(x), -1)

    plain = len
    assert trace(function, EXAMPLE)(sample(3, 2)).shape == (3, 8)
    assert capsys.readouterr().out == "(2, 5, 4) 4\n(batch, time, 4) 2 * batch\n"
    assert len is plain


def test_tracing_leaves_nothing_without_a_value_behind():
    class Model(nn.Module):
        def __init__(self):
            self.head, self.norm, self.last = nn.Linear(None, 2), nn.BatchNorm(4), None

        def __call__(self, x):
            self.last = self.head(self.norm(x))
            return self.last

    model, x = Model(), copy.copy(EXAMPLE)
    graph = trace(model, x)
    assert np.array_equal(model.norm.running_mean, np.zeros(4)) and np.array_equal(x, sample(2, 5))
    assert np.asarray(model.last).shape == (2, 5, 2) and "last" not in graph.weights
    assert_alike(graph, model, sample(3, 4))
    assert_close(graph.weights["norm.running_var"], np.asarray(model.norm.running_var))


def test_state_that_is_read_cannot_take_a_free_size():
    state = {"total": pb.zeros((2, 4))}

    def function(x):
        state["total"] = state["total"][:1] + x.sum(1)
        return state["total"]

    with pytest.raises(TracingError, match="needs `batch == 2`"):
        trace(function, EXAMPLE)


def test_a_graph_trains_compiled_on_batches_of_different_sizes(followed_calls):
    pb.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.GlobalAvgPool())
    graph = pickle.loads(pickle.dumps(trace(model, EXAMPLE)))
    slopes = pb.compile(lambda graph, x: pb.gradient(lambda graph: graph(x).sum(), graph))
    for shape in [(1, 3)] * 4 + [(3, 2)]:
        x = pb.asarray(sample(*shape))
        expected = np.outer(sample(*shape).mean(1).sum(0), [1, 1])
        assert_close(slopes(graph, x).weights["0.weight"], expected)
    assert len(followed_calls) < 5


def test_a_graph_can_be_called_in_another_trace():
    function = encoder()
    inner = trace(function, EXAMPLE)
    outer = trace(lambda y: inner(pb.concat([y, y], axis=1)), free(sample(1, 3), n=1))
    assert_alike(outer, lambda y: function(pb.concat([y, y], axis=1)), sample(1, 7))
    with pytest.raises(ShapeError, match=r"needs 2 \* n <= 40"):
        outer(sample(1, 21))


def test_the_parts_of_a_graph_keep_their_free_axes(tmp_path):
    function = encoder()
    graph = trace(function, EXAMPLE).rename({"x": "signal"})
    front, back = graph.cut(outputs="features"), graph.cut("features", ["peaks", "mean"])
    assert {name: x.shape for name, x in back.inputs.items()} == {
        "features": ("batch", "features_1", 4)
    }
    back.save(tmp_path / "back")
    whole = front.append(load(tmp_path / "back"))
    for length in (3, 12):
        assert_alike(whole, lambda x: list(function(x).values())[:2], sample(3, length))
    # The scale needs the length of the signal, which that of the features does not settle.
    rest, x = graph.cut("features"), sample(2, 10)
    assert_alike(lambda x: rest(front(x), x), function, x)
    with pytest.raises(ShapeError, match="time is 20 and features_1 is 4"):
        rest(front(x), sample(2, 20))


def test_fixed_and_free_graphs_can_be_appended():
    fixed, function = trace(lambda x: x * 2, sample(3, 9)), encoder()
    whole = fixed.append(trace(function, EXAMPLE))
    assert whole.outputs["peaks"].shape == (3, 2, 4)
    assert_alike(whole, lambda x: function(x * 2), sample(3, 9))
    with pytest.raises(ShapeError, match=r"needs x as float32 \(3, 9, 4\), but gets"):
        trace(abs, EXAMPLE).append(fixed)


def test_a_plan_runs_its_graphs_at_any_size(tmp_path):
    grow = trace(lambda x: {"x": pb.concat([x, x[-1:] + x[-2:-1]])}, free(np.ones(2, int), n=0))
    mean = trace(lambda x: {"mean": x.mean()}, free(np.ones(5, int), n=0))
    plan.Plan([plan.Step(grow, repeat=3), mean]).save(tmp_path / "plan")
    space = plan.load(tmp_path / "plan").run(plan.Workspace(x=[1, 1, 2]))
    assert (space["x"].tolist(), float(space["mean"])) == ([1, 1, 2, 3, 5, 8], np.float32(20 / 6))


@pytest.mark.parametrize(
    ("example", "axes", "error", "message"),
    [
        (np.ones(2), {}, ValueError, "needs a name for each axis"),
        (np.ones(2), {"n": 1}, IndexError, "Axis 1 is out of range"),
        (np.ones(2), {"n": 0, "m": -1}, ValueError, "cannot be both n and m"),
        (np.ones(2), {"n": None}, TypeError, "must be an integer"),
        ([1, 2], {"n": 0}, TypeError, "takes a tensor, an array or a tree"),
    ],
)
def test_a_bad_mark_is_refused(example, axes, error, message):
    with pytest.raises(error, match=message):
        free(example, **axes)


def test_a_file_of_version_2_still_opens():
    graph = load(Path(__file__).with_name("version-2.pullback"))
    # Sums of three at every second place, plus the first rows of 0, 1, ... 7; over the length.
    with pb.eager():
        result = graph(np.arange(8, dtype=np.float32).reshape(1, 8, 1))
    assert result.tolist() == [[[3 / 8], [10 / 8], [17 / 8]]]
    assert graph._conditions == ["time >= 3", "time <= 18"]


def test_an_edited_file_is_refused_or_runs_within_its_types(tmp_path):
    trace(encoder(), EXAMPLE).save(path := tmp_path / "graph")
    (original, arrays), generator, runs = FILE.load(path), random.Random(0), 0
    for turn in range(160):
        content = mutated(original, generator)
        if turn % 2:
            content = original | {"sizes": mutated(original["sizes"], generator)}
        FILE.write(path, content, arrays)
        try:
            graph = load(path)
        except FormatError:
            continue
        assert str(graph)
        for length in (1, 8, 41):
            try:
                with pb.eager():
                    graph(sample(1, length))
                runs += 1
            except pb.PullbackError:
                pass
    assert runs > 10


def test_a_file_cannot_drop_a_condition_that_its_ops_need(tmp_path):
    trace(encoder(), EXAMPLE).save(path := tmp_path / "graph")
    with edit(path) as (content, _):
        content["sizes"][0]["conditions"] = []
    with pytest.raises(ShapeError, match="needs time <= 40"):
        load(path)(sample(1, 41))


@pytest.mark.parametrize(
    "atom",
    [
        ["eval", "1"],
        ["power", 9, {"size": [[2**40, 1]]}],
        ["power", -1.5, {"size": [[1, 1]]}],
        ["quotient", {"size": [[1, 99]]}, 2],
        ["min", {"size": [[1, *[0] * 100]]}, 2],
        ["axis", "\x1b[2J", 1],
        ["axis", "unused", 1],
    ],
)
def test_a_file_with_a_bad_size_is_refused(atom, tmp_path):
    trace(encoder(), EXAMPLE).save(path := tmp_path / "graph")
    with edit(path) as (content, _):
        content["sizes"][0]["atoms"].append(atom)
    with pytest.raises(FormatError, match="not a valid graph"):
        load(path)
