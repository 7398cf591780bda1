"""What a call stores on its module is not a weight. What it creates there is."""

import copy

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from tests.helpers import assert_equal, values_of
from tests.train.toy import classifier, fitted, lose_snapshots_after, outcome


class Keeps(nn.Module):
    def __init__(self):
        self.a, self.maps, self.by_name = nn.Linear(None, 3), [], {"seen": [], "last": None}
        self.placeholder = pb.zeros(0)

    def __call__(self, x):
        self.features = y = self.a(x)
        self.placeholder, self.pair, self.labels = 2 * y, (y, [y + 1]), y.argmax(-1)
        self.maps.append(y)
        self.by_name["last"] = self.inputs = 2 * pb.asarray(x)
        self.states = [pb.zeros(3)]
        self.states[0] = self.states[0] + y
        return y


class Creates(nn.Module):
    def __call__(self, x):
        if not hasattr(self, "weight"):
            self.weight = pb.random.normal((x.shape[-1], 3)) * 0.1
            self.weight = self.weight / 2
            self.biases = [pb.asarray(np.ones(5, np.float32))[:3], pb.zeros_like(x[0, :3])]
            self.inner, self.total = nn.Linear(3, 3), nn.Buffer(x.sum())
        self.weight = pb.clip(self.weight, -5, 5)
        return self.inner(x @ self.weight + sum(self.biases))


def loss_of(x):
    return lambda model: model(x).sum()


def eagerly(model, x):
    with pb.eager():
        return pb.gradient(loss_of(x), model)


WAYS = {
    "plain": lambda model, x: model(x),
    "array": lambda model, x: model(np.asarray(x)) if isinstance(model, Keeps) else model(x),
    "evaluation": lambda model, x: model.eval()(x).tolist(),
    "gradient": lambda model, x: pb.gradient(loss_of(x), model),
    "eager": eagerly,
    "compile": lambda model, x: pb.compile(model)(x),
    "step": lambda model, x: pb.compile(pb.gradient)(loss_of(x), model),
}


@pytest.mark.filterwarnings("ignore::pullback.PullbackWarning")
@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("way", WAYS)
def test_a_stored_value_is_not_trained_or_saved(way, calls, tmp_path):
    model, x = Keeps(), pb.ones((2, 4))
    for _ in range(calls):
        WAYS[way](model, x)
    assert list(pb.leaves(model)) == ["a.weight", "a.bias"] and len(model.maps) == calls
    nn.save_weights(model, tmp_path / "weights")
    nn.load_weights(other := Keeps(), tmp_path / "weights")
    assert_equal(other.a.weight, model.a.weight)

    grads = pb.gradient(loss_of(x), model)
    before = model.features.tolist()
    optim.AdamW(0.1).update(model, grads)
    assert list(pb.leaves(grads)) == ["a.weight", "a.bias"] and model.features.tolist() == before


@pytest.mark.filterwarnings("ignore::pullback.PullbackWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_that_a_call_creates_is_trained_and_saved(way):
    model, x = Creates(), pb.ones((2, 4))
    trained = ["weight", "biases.0", "biases.1", "inner.weight", "inner.bias"]
    for _ in range(2):
        WAYS[way](model, x)
        assert list(pb.leaves(model)) == [*trained, "total"]
    assert list(pb.leaves(pb.gradient(loss_of(x), model))) == trained


def test_a_stored_value_is_an_ordinary_tensor():
    model, x = Keeps(), pb.ones((2, 4))
    assert model(x) is model.features
    assert pb.gradient(pb.sum, model.features).tolist() == [[1] * 3] * 2
    grads = pb.gradient(lambda model: model(x).sum() + model.features.sum(), copy.deepcopy(model))
    assert grads.a.bias.tolist() == [4] * 3


def test_another_method_may_store_a_value_under_a_derivative():
    def loss(model):
        model.code = model.a(pb.ones((2, 4)))
        return model.code.sum()

    pb.gradient(loss, model := Keeps())
    assert "code" not in pb.leaves(model)


def test_noise_that_each_call_draws_again_is_no_parameter():
    class Noisy(nn.Module):
        def __call__(self, x):
            self.noise = pb.random.normal(x.shape)
            return x + self.noise

    model = Noisy()
    model(model(pb.ones(2)))
    assert not pb.leaves(model)


def test_an_attribute_takes_a_parameter_again_once_it_is_deleted():
    (model := Keeps())(pb.ones((2, 4)))
    model.features = pb.zeros(3)  # A reset of state.
    assert "features" not in pb.leaves(model)
    del model.features
    model.features = pb.zeros(3)
    assert "features" in pb.leaves(model)


def test_a_file_that_holds_a_stored_value_loads(tmp_path):
    (model := Keeps())(pb.ones((2, 4)))
    nn.save_weights({"a": nn.Linear(4, 3), "features": pb.ones(1)}, tmp_path / "weights")
    assert nn.load_weights(model, tmp_path / "weights") == ([], [])


class Carries(nn.Module):
    def __init__(self):
        self.a, self.state = nn.Linear(None, 3), None

    def __call__(self, x):
        if self.state is None:
            self.state = pb.zeros(3)
        y = self.a(x) + self.state
        self.state = pb.tanh(y.mean(0))
        return y


def test_carried_state_is_left_alone_and_resumes_to_the_bit(tmp_path):
    def result():
        callbacks = train.Snapshots(train.Every(steps=3), keep=None), train.WeightAverage()
        learner = classifier(tmp_path, *callbacks, model=Carries, optimizer=optim.AdamW(0.1))
        learner = fitted(learner, steps=6)
        assert list(values_of(learner.model)) == ["a.weight", "a.bias"]
        return outcome(learner), learner.model.state.tolist()

    unbroken = result()
    lose_snapshots_after(tmp_path, 3)
    assert result() == unbroken


def test_checkpoint_keeps_a_stored_value_out_of_the_weights():
    class Block(nn.Module):
        def __init__(self):
            self.a = nn.Linear(4, 3)

        def __call__(self, x):
            self.features = self.a(x)
            return self.features

    model = nn.Sequential(pb.checkpoint(Block()))
    for _ in range(2):
        pb.gradient(loss_of(pb.ones((2, 4))), model)
        assert len(pb.leaves(model)) == 2
