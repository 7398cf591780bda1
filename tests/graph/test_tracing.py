import collections
import copy
import dataclasses
import xml.etree.ElementTree

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._runtime.context import context
from pullback.graph import load, trace
from tests.helpers import assert_close, assert_equal, place, values_of

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    image: object
    weight: object


@pytest.fixture(autouse=True)
def on_numpy():
    with pb.eager():
        yield


@pytest.fixture(params=["traced", "loaded"])
def graph_of(request, tmp_path):
    def make(*args, **kwargs):
        graph = trace(*args, **kwargs)
        if request.param == "loaded":
            graph.save(tmp_path / "graph")
            return load(tmp_path / "graph")
        return graph

    return make


def mlp():
    return nn.Sequential(nn.Linear(None, 5), nn.relu, nn.Linear(5, 2))


def test_a_model_gives_its_outputs_on_other_inputs(graph_of):
    graph = graph_of(model := mlp(), X)
    assert list(graph.weights) == list(pb.leaves(model))
    assert_equal(graph(2 * X), model(2 * X))


def test_nested_inputs_and_outputs_keep_their_names_and_nesting(graph_of):
    def function(batch, scales, mode):
        y = batch.image * batch.weight
        return {"range": Pair(y.min(), y.max()), "all": [y * scales["a"][0], None, mode]}

    zeros = pb.zeros(3)
    graph = graph_of(function, Batch(zeros, zeros), {"a": (1.0,)}, mode="fast")
    assert list(graph.inputs) == ["batch.image", "batch.weight", "scales.a.0"]
    assert list(graph.outputs) == ["range.low", "range.high", "all.0"]
    result = graph(Batch([1, 2, 3], [2, 2, 1]), mode="fast", scales={"a": [10]})
    assert (float(result["range"].low), float(result["range"].high)) == (2, 4)
    assert [result["all"][0].tolist(), *result["all"][1:]] == [[20, 40, 30], None, "fast"]


def test_a_gradient_is_captured_and_feeds_an_optimizer(graph_of):
    model = mlp()
    model(X)

    def gradient(model, x):
        return pb.gradient(lambda m: (m(x) ** 2).sum(), model)

    graph, other = graph_of(gradient, model, X), mlp()
    other(X)
    assert graph.weights == {}
    expected = copy.deepcopy(other)
    optim.SGD(0.1).update(expected, gradient(other, X))
    optim.SGD(0.1).update(other, graph(other, X))
    assert values_of(other) == values_of(expected)


def test_control_flow_stays_in_the_graph(graph_of):
    def function(x, n):
        total, _ = pb.scan(lambda total, row: (total + row.sum(), None), pb.zeros(()), x)
        _, power = pb.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, total))
        return pb.cond(power > 0, lambda y: y, lambda y: -10 * y, power)

    graph = graph_of(function, np.ones((2, 2), np.float32), 1)
    assert float(graph([[1, 2], [3, 4]], 3)) == 80
    assert float(graph([[1, 2], [3, -7]], 2)) == 40
    assert pb.gradient(lambda x: graph(x, 3), pb.ones((2, 2))).tolist() == [[8, 8], [8, 8]]


def test_a_custom_derivative_is_kept_through_a_cut(graph_of):
    @pb.custom_derivative
    def rounded(x):
        return pb.round(x), x

    @pb.derivative_of(rounded)
    def _(x):
        return rounded(x), lambda seeds: 7 * seeds[0]

    graph = graph_of(lambda x: rounded(x), 0.0).cut(outputs="output.0")
    assert [float(x) for x in pb.value_with_gradient(graph, 1.3)] == [1, 7]


def test_a_graph_trains_as_its_model_does_and_leaves_the_model_alone(graph_of):
    model = mlp()
    model(X)
    model[0].freeze()
    graph, before = graph_of(model, X), values_of(model)
    for trained in (graph, twin := copy.deepcopy(model)):
        optimizer = optim.Adam(0.1)
        for _ in range(2):
            optimizer.update(trained, pb.gradient(lambda m: (m(X) ** 2).sum(), trained))
    assert values_of(graph.weights) == values_of(twin) != before == values_of(model)


def test_a_learner_fits_and_resumes_a_graph(tmp_path):
    def fit(epochs, folder):
        pb.random.seed(0)
        graph = trace(mlp(), X)
        loader = data.Loader((X, X[:, :2]), batch_size=4)
        options = {"loss": nn.mse_loss, "train": loader, "run_dir": folder, "progress": False}
        train.Learner(graph, optim.SGD(0.1), **options).fit(epochs=epochs)
        return values_of(graph)

    assert fit(1, tmp_path / "a") != fit(2, tmp_path / "a") == fit(2, tmp_path / "b")


def test_state_and_random_numbers_advance_as_in_the_model(graph_of):
    model = nn.Sequential(nn.BatchNorm(3), nn.Dropout(0.5))
    before = values_of(model)
    graph = graph_of(model, X)
    assert values_of(model) == before
    results = []
    for each in (model, graph):
        pb.random.seed(1)
        results.append([each(X + 1).tolist(), each(X + 1).tolist()])
    assert results[0] == results[1] != results[0][::-1]
    assert values_of(graph.weights) == values_of(model) != before


def test_a_whole_training_step_starts_from_an_untouched_optimizer(graph_of):
    model, optimizer = mlp(), optim.Adam(0.1)

    def step(x):
        loss, grads = pb.value_with_gradient(lambda m: (m(x) ** 2).sum(), model)
        optimizer.update(model, grads)
        return loss

    graph = graph_of(step, X)
    assert optimizer.updates == 0
    assert_close([float(graph(X)) for _ in range(3)], [float(step(X)) for _ in range(3)])


def test_a_replaced_tensor_is_state_too(graph_of):
    class Delay(nn.Module):
        def __init__(self):
            self.last = (pb.zeros(()), pb.zeros(()))

        def __call__(self, x):
            oldest, self.last = self.last[0], (self.last[1], x)
            return oldest

    graph = graph_of(model := Delay(), 9.0)
    assert [float(graph(x)) for x in (1, 2, 3, 4)] == [0, 0, 1, 2]
    assert values_of(model) == {"last.0": 0, "last.1": 0}


def test_an_argument_that_is_changed_in_place_changes_for_the_caller(graph_of):
    def double(x):
        x *= 2

    graph = graph_of(double, example := pb.ones(2))
    graph(tensor := pb.ones(2)), graph(array := np.ones(2, np.float32))
    assert (example.tolist(), tensor.tolist(), array.tolist()) == ([1, 1], [2, 2], [2, 2])


def test_an_example_that_is_also_captured_is_two_things(graph_of):
    w = pb.asarray([1.0, 2.0])
    assert graph_of(lambda x: x - w, w)([5, 5]).tolist() == [4, 3]


def test_a_tied_weight_is_one_weight(graph_of):
    layer = nn.Linear(3, 3, bias=False)
    graph = graph_of(model := nn.Sequential(layer, layer), X)
    ours, theirs = (pb.leaves(pb.gradient(lambda m: m(X).sum(), m)) for m in (graph, model))
    assert list(ours) == ["weights.0.weight"]
    assert_close(ours["weights.0.weight"], theirs["0.weight"])


def test_a_captured_array_is_kept_but_not_trained(graph_of):
    graph = graph_of(lambda x: x * X, X)
    assert_equal(graph(X), X * X)
    assert pb.leaves(pb.gradient(lambda g: g(X).sum(), graph)) == {}


def test_a_compiled_function_takes_a_graph_whole():
    graph = trace(model := mlp(), X)
    expected = model(X).tolist()
    with context.changed(eager=False):
        call = pb.compile(lambda graph, x: graph(x))
        assert_close(call(graph, X), expected)
        graph.weights["2.bias"] += 1
        assert_close(call(graph, X), np.add(expected, 1))


def test_an_error_names_the_line_of_the_op(graph_of):
    where = place(3)

    def lookup(table, index):
        return table[index]

    with pytest.raises(IndexError, match=f"Index 7 .*\n  at .*{where}"):
        graph_of(lookup, X, 0)(X, 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g(X[:2], {"a": 1}), ValueError, r"'x' of shape \(4, 3\), but got \(2, 3\)"),
        (lambda g: g(X, {"a": 1.5}), TypeError, "'d.a' as int64"),
        (lambda g: g(X, {"b": 1}), ValueError, r"d must have the parts \['a'\]"),
        (lambda g: g(X, {"a": np.uint64(2**63)}), TypeError, "uint64 does not fit int64"),
        (lambda g: g(X), TypeError, r"takes \(x, d\)"),
        (lambda g: g(X, {"a": 1}, x=X), TypeError, r"takes \(x, d\)"),
        (lambda g: g("text", {"a": 1}), TypeError, "'x' as float32"),
        (lambda g: g(None, {"a": 1}), TypeError, "'x' as float32"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(trace(lambda x, d: x + d["a"], X, {"a": 0}))


def test_what_no_graph_can_hold_is_refused_and_changes_nothing():
    count, w = pb.zeros(()), pb.ones(2)

    def branching(x):
        count[...] += 1
        return x if x > 0 else -x

    with pytest.raises(RuntimeError, match=f"reads a tensor's value.*\n  at .*{place(-2)}"):
        trace(branching, 1.0)
    assert float(count) == 0
    scheduled = optim.SGD(lambda updates: 0.1 if updates < 100 else 0.01)
    with pytest.raises(RuntimeError, match="schedule"):
        trace(lambda: scheduled.update(w, w))
    with pytest.raises(TypeError, match="cannot take or return f, a function"):
        trace(lambda f: 1, branching)
    state = {"cache": w}
    with pytest.raises(RuntimeError, match=r"changes state\.cache from float32 \(2,\)"):
        trace(lambda x: state.update(cache=pb.concat([state["cache"], x])), w)
    assert state["cache"] is w


def test_a_change_of_python_state_gets_a_warning():
    counter = {"calls": 0}

    def function(x):
        counter["calls"] += 1
        return x * counter["calls"]

    with pytest.warns(pb.PullbackWarning, match=r"counter\.calls"):
        trace(function, 1.0)


def test_a_graph_prints_its_ops_and_bodies(graph_of):
    w = pb.ones(2)
    graph = graph_of(lambda p, x: {"y": pb.cond(p, lambda: x * w, lambda: -x) + 0.5}, True, w)
    assert str(graph).splitlines() == [
        "graph(p: bool (), x: float32 (2,)):",
        "  weight w: float32 (2,)",
        "  v4: float32 (2,) = cond(p, x, w)",
        "    if_false(w0: float32 (2,), w1: float32 (2,)):",
        "      w2: float32 (2,) = negative(w0)",
        "      return w2",
        "    if_true(w0: float32 (2,), w1: float32 (2,)):",
        "      w2: float32 (2,) = multiply(w0, w1)",
        "      return w2",
        "  v5: float32 (2,) = add(v4, 0.5)",
        "  return y=v5",
    ]


def test_names_stay_text_in_pictures():
    name = '"]; <b>&amp; \\N'
    graph = trace(lambda x: {name: pb.cond(x > 0, pb.exp, pb.sin, x)}, 1.0)
    dot = graph.to_dot()
    assert r'label="\"]; <b>&amp;amp; \\N\nfloat32 ()"' in dot
    assert dot.count("subgraph cluster") == 2
    texts = [x.text for x in xml.etree.ElementTree.fromstring(graph._repr_svg_()).iter()]
    assert {name, "cond", "x"} <= set(texts)
