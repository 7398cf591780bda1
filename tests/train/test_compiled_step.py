"""A learner's step is replayed where it can be, followed where it must be, and never stale."""

import contextlib
import gc
import os

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback.train import _calls, _step
from tests.helpers import counting
from tests.train import toy


class Counting(nn.Module):
    def __init__(self):
        self.layers, self.calls = toy.network(), 0

    def __call__(self, x):
        self.calls += 1
        return self.layers(x) * float(os.environ.get("PULLBACK_TEST_SCALE", "1"))


def weights(learner):
    return np.concatenate([np.ravel(x) for x in pb.leaves(learner.model).values()])


@pytest.mark.parametrize(
    "beta",
    [
        lambda learner: 1 if learner.epoch >= 1 else 0,
        lambda learner: learner.step / 10,
        lambda learner: learner.batch == 7,
        lambda learner: float(learner.training),
        lambda learner: len(learner.history),
        lambda learner: learner.optimizer.updates % 3,
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_that_reads_the_learner_trains_as_it_does_eagerly(beta, accumulate):
    def fitted(way):
        learner = toy.classifier(optimizer=optim.SGD(0.05), accumulate=accumulate)
        learner.loss_function = lambda x, y: nn.cross_entropy(x, y) + beta(learner) * (x * x).mean()
        with way():
            return toy.fitted(learner, epochs=2)

    ours, eager = fitted(contextlib.nullcontext), fitted(pb.eager)
    np.testing.assert_allclose(weights(ours), weights(eager), atol=1e-5)
    for row, expected in zip(ours.history, eager.history, strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "bfloat16"}])
def test_a_plain_learner_stops_running_its_python(followed_calls, options):
    learner = toy.fitted(toy.classifier(**options), epochs=3)
    followed_calls.clear()
    learner.fit(epochs=5)
    assert not followed_calls


def test_a_garbage_collectors_callback_does_not_stop_the_replay(followed_calls):
    gc.callbacks.append(callback := lambda phase, details: None)
    try:
        learner = toy.fitted(toy.classifier(), epochs=3)
    finally:
        gc.callbacks.remove(callback)
    followed_calls.clear()
    learner.fit(epochs=4)
    assert not followed_calls


def test_the_gradient_and_update_of_a_followed_model_are_replayed(followed_calls):
    learner = toy.fitted(toy.classifier(model=Counting), epochs=3)
    followed_calls.clear()
    with counting() as counted:
        toy.fitted(learner, epochs=5)
    assert learner.model.calls == 5 * (10 + 2) and counted.compilations == 0
    assert set(followed_calls) == {_step.train_step, _step.validation_step, _calls.call_model}


@pytest.mark.parametrize("model", [toy.network, Counting])
def test_a_batch_is_one_program_with_a_metric_that_has_sums_of_its_own(model):
    learner = toy.fitted(toy.classifier(model=model, metrics=[train.F1()]), epochs=1)
    with counting() as counted:
        learner.fit(epochs=3)
    assert (counted.compiled_runs, counted.compilations) == (2 * (10 + 2), 0)


def test_following_and_replay_give_the_same_bits():
    followed, replayed = (
        toy.fitted(toy.classifier(model=x), epochs=3) for x in (Counting, toy.network)
    )
    assert weights(followed).tobytes() == weights(replayed).tobytes()
    assert followed.history == replayed.history


def test_a_model_that_counts_and_reads_a_config_has_one_program(monkeypatch):
    model = Counting()
    model.layers = nn.Sequential(nn.Linear(4, 13), nn.relu, nn.Linear(13, 3))
    loader = data.Loader(toy.samples(), batch_size=5)
    learner = train.Learner(model, optim.SGD(0.1), nn.cross_entropy, loader, progress=False)
    pb.barrier()
    with counting() as counted:
        learner.fit(epochs=3)
        before = weights(learner)
        monkeypatch.setenv("PULLBACK_TEST_SCALE", "0")
        learner.fit(epochs=4)
    assert counted.compilations == 1 and (weights(learner) == before).all()
    assert learner.history[-1]["train/loss"] == pytest.approx(np.log(3))


@pytest.mark.parametrize("model", [toy.network, Counting])
@pytest.mark.parametrize("event", [None, "after_loss", "after_backward", "after_step"])
def test_a_learner_updates_its_weights_in_place(model, event):
    callbacks = [toy.at(event, lambda learner: None)] if event else []
    learner = toy.fitted(toy.classifier(None, *callbacks, model=model), steps=15)
    tensors = pb.leaves([learner.model, learner.optimizer.state]).values()
    places = [x._node.value.view().ctypes.data for x in tensors]
    learner.fit(steps=16)
    assert [x._node.value.view().ctypes.data for x in tensors] == places
