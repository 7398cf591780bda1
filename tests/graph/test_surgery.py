import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback.graph import load, named, trace
from tests.helpers import assert_close, assert_equal

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def on_numpy():
    with pb.eager():
        yield


class Classifier(nn.Module):
    def __init__(self):
        self.features = nn.Sequential(nn.Linear(3, 5), nn.relu)
        self.head = nn.Linear(5, 2)

    def __call__(self, x, temperature):
        return self.head(self.features(x)) / temperature


def test_features_are_cut_from_a_saved_model_without_its_head(tmp_path):
    trace(model := Classifier(), X, 2.0).save(tmp_path / "model")
    graph = load(tmp_path / "model")
    assert graph.names == ["x", "temperature", "features.0", "features", "head", "output"]
    features, head = graph.cut(outputs="features"), graph.cut(inputs="features")
    assert (list(features.inputs), list(head.inputs)) == (["x"], ["features", "temperature"])
    assert list(features.weights) == ["features.0.weight", "features.0.bias"]
    assert list(head.weights) == ["head.weight", "head.bias"]
    assert_equal(features(X), model.features(X))
    assert_equal(head(np.ones((4, 5)), 4), model.head(pb.ones((4, 5))) / 4)
    assert_equal(features.append(head)(X, 3), model(X, 3))


def test_a_value_is_chosen_as_it_is_printed():
    graph = trace(lambda x: pb.sin(pb.exp(-x)), X)
    assert "v2: float32 (4, 3) = exp(v1)" in str(graph)
    assert_close(graph.cut("v1", "v2")(X), np.exp(X))
    assert_close(graph.cut(outputs=["v1", "output"])(X)["v1"], -X)


def test_a_cut_reaches_into_a_checkpoint():
    model = Classifier()
    graph = trace(lambda x: pb.checkpoint(model)(x, 2.0), X)
    features = graph.cut(outputs="model.features")
    assert len(features.weights) == 2
    assert_equal(features(X), model.features(X))


@pytest.mark.parametrize(
    "both",
    [
        lambda a, b: pb.cond(a > 0, lambda: (2 * a, b), lambda: (a, 2 * b)),
        lambda a, b: pb.scan(lambda s, _: ((s[0] + a, s[1] * b), None), (a, b), length=1)[0],
        lambda a, b: pb.while_loop(lambda s: s[0] < 6, lambda s: (s[0] + a, s[1] * b), (a, b)),
        pb.checkpoint(lambda a, b: pb.cond(a > 0, lambda: (2 * a, b), lambda: (a, 2 * b))),
    ],
    ids=["cond", "scan", "while_loop", "checkpoint"],
)
def test_an_input_that_only_the_rest_of_a_body_needs_is_left_behind(both):
    first = trace(lambda a, b: both(a, b), 1.0, 1.0).cut(outputs="output.0")
    assert (list(first.inputs), float(first(3))) == (["a"], 6)


def test_a_part_keeps_only_the_changes_of_what_it_reads():
    first, second = pb.zeros(()), pb.zeros(())

    def function(a, b):
        first[...] += a
        second[...] += b
        return {"one": first + 0, "two": second + 0}

    part = trace(function, 1.0, 1.0).cut(outputs="one")
    assert ([float(part(2)), float(part(2))], list(part.weights)) == ([2, 4], ["first"])


def test_a_cut_that_cannot_be_made_says_why():
    graph = trace(lambda x: pb.scan(lambda s, r: (named(s + r, "total"), None), x[0], x)[0], X)
    with pytest.raises(ValueError, match="'total' is computed inside a loop"):
        graph.cut(outputs="total")
    with pytest.raises(ValueError, match="Did you mean 'output'"):
        graph.cut(outputs="outpot")
    with pytest.raises(TypeError, match="by name"):
        graph.cut(outputs=3)


def test_names_are_rebound_everywhere():
    model = Classifier()
    graph = trace(lambda x: {"y": pb.checkpoint(model)(x, 2.0)}, X)
    renamed = graph.rename({"x": "image", "y": "logits", "model": "net", "model.head": "top"})
    assert list(renamed.weights)[1:3] == ["net.features.0.bias", "top.weight"]
    assert renamed.names == ["image", "net.features.0", "net.features", "top", "net", "logits"]
    assert_equal(renamed(image=X)["logits"], graph(x=X)["y"])
    with pytest.raises(ValueError, match="nothing named 'mod'"):
        graph.rename({"mod": "net"})
    with pytest.raises(ValueError, match=r"would have the name 'model\.head\.bias'"):
        graph.rename({"x": "model.head.bias"})


def test_appending_joins_by_name_and_keeps_the_rest():
    first = trace(lambda a, b: {"sum": a + b, "product": a * b}, 1.0, 1.0)
    second = trace(lambda c, sum, a: {"result": (sum - a) * c}, 1.0, 1.0, 1.0)
    both = first.append(second)
    assert list(both.inputs) == ["a", "b", "c"]
    assert {name: float(x) for name, x in both(2, 3, 10).items()} == {"product": 6, "result": 30}


def test_appended_graphs_share_their_state_in_order():
    count = pb.ones(())

    def scale(x):
        count[...] *= 2
        return x * count

    twice = trace(scale, 1.0).append(trace(scale, 1.0))
    assert (float(twice(1)), float(twice.weights["count"])) == (8, 4)


def test_two_models_need_different_names_for_their_weights():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    one, two = trace(first, X), trace(second, X)
    with pytest.raises(ValueError, match="different weights under the name 'weight'"):
        one.append(two)
    assert_equal(one.append(two.rename(lambda name: f"two.{name}"))(X), second(first(X)))
    with pytest.raises(ValueError, match=r"needs x as float32 \(\), but gets float32 \(4, 3\)"):
        one.append(trace(lambda x: x, 1.0))
