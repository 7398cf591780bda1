"""A learner's step is replayed where it can be, followed where it must be, and never stale."""

import contextlib
import copy
import functools
import gc
import os
from unittest import mock

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback.train._step.calls import call_model
from pullback.train._step.steps import train_step, validation_step
from tests.helpers import counting
from tests.train import toy
from tests.train.toy import scalar_learner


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
@pytest.mark.parametrize("lr", [0.01, lambda updates: 0.01 / (1 + updates)])
def test_a_plain_learner_stops_running_its_python(followed_calls, options, lr):
    learner = toy.fitted(toy.classifier(optimizer=optim.Adam(lr), **options), epochs=3)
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
    assert set(followed_calls) == {train_step, validation_step, call_model}


@pytest.mark.parametrize("model", [toy.network, Counting])
def test_a_batch_is_one_program_with_a_metric_that_has_sums_of_its_own(model):
    learner = toy.fitted(toy.classifier(model=model, metrics=[train.F1()]), epochs=1)
    with counting() as counted:
        learner.fit(epochs=3)
    assert (counted.compiled_runs, counted.compilations) == (2 * (10 + 2), 0)


def by_name(event, learner):
    if event == "after_epoch":
        print(end="heard")


def by_member(event, learner):
    if event not in (train.Event.AFTER_EPOCH, train.Event.ON_ERROR):
        return
    print(end="heard")


def by_match(event, learner):
    match event:
        case train.Event.AFTER_EPOCH:
            print(end="heard")


@pytest.mark.parametrize("callback", [by_name, by_member, by_match])
def test_a_function_that_ignores_a_steps_events_lets_it_be_replayed(
    followed_calls, capsys, callback
):
    learner = toy.fitted(toy.classifier(None, callback), epochs=3)
    followed_calls.clear()
    with mock.patch(
        "pullback.train._stepper.train_step", side_effect=AssertionError
    ):  # With a hook.
        toy.fitted(learner, epochs=5)
    assert not followed_calls
    assert capsys.readouterr().out == "heard" * 5


def test_a_function_that_starts_to_listen_is_heard_at_once():
    wanted, settings, heard = "after_epoch", {"event": "after_epoch"}, []

    def by_cell(event, learner):
        if event == wanted:
            heard.append(("cell", event, learner.step))

    def by_item(event, learner):
        if event == settings["event"]:
            heard.append(("item", event, learner.step))

    def by_step(event, learner):
        if (lambda: learner)() is learner and learner.step == 16 and event == "before_step":
            heard.append(("step", event, learner.step))

    for callback in (by_cell, by_item, by_step):
        wanted = settings["event"] = "on_error"
        learner = toy.fitted(toy.classifier(None, callback), steps=16)
        wanted = settings["event"] = "before_step"
        learner.fit(steps=17)
    assert heard == [(name, "before_step", 16) for name in ("cell", "item", "step")]


def test_a_step_whose_loss_is_edited_has_its_update_replayed(followed_calls):
    def halve(learner):
        learner.loss = learner.loss / 2

    edited = toy.classifier(None, toy.at("after_loss", halve), optimizer=optim.SGD(0.2))
    toy.fitted(edited, epochs=2), followed_calls.clear(), toy.fitted(edited, epochs=3)
    assert not followed_calls
    plain = toy.fitted(toy.classifier(optimizer=optim.SGD(0.1)), epochs=3)
    np.testing.assert_allclose(weights(edited), weights(plain), atol=1e-6)


@pytest.mark.parametrize(
    "divisor", [lambda: 8.0, lambda: pb.asarray(8.0)], ids=["number", "tensor"]
)
def test_compiling_the_loss_changes_no_weight_of_its_terms(divisor):
    def fitted(decorator):
        scale, listener = divisor(), toy.at("after_loss", lambda learner: None)
        learner = toy.classifier(None, listener, optimizer=optim.SGD(0.01), accumulate=2)
        learner.loss_function = decorator(lambda x, y: (x * x).sum() / scale)
        return toy.fitted(learner, epochs=2)

    ours, plain = fitted(pb.compile), fitted(lambda function: function)
    assert (ours.history, weights(ours).tolist()) == (plain.history, weights(plain).tolist())


@pytest.mark.parametrize("calls", [None, []], ids=["replayed", "followed"])
def test_a_count_and_an_equal_literal_on_one_line_stay_apart(calls, followed_calls):
    def loss(outputs, targets):
        calls is None or calls.append(None)
        return outputs.sum() / len(outputs) + (outputs * outputs).sum() / 2

    split = toy.scalar_learner(*[[1, 2], [3, 4]] * 10, lr=1e-3, accumulate=2)
    whole = toy.scalar_learner(*[[1, 2, 3, 4]] * 10, lr=1e-3)
    for learner in (split, whole):
        learner.loss_function = loss
        toy.fitted(learner, epochs=1), followed_calls.clear(), toy.fitted(learner, epochs=2)
        assert bool(followed_calls) == (calls is not None)
    assert float(split.model.w) == pytest.approx(float(whole.model.w), rel=1e-5)


def test_a_compiled_metric_follows_the_loss_as_the_plain_one_does():
    def seen(metric):
        learner = toy.classifier(model=Counting, metrics=[metric])
        inputs, labels = map(pb.asarray, toy.samples(4))
        outside = [float(metric(inputs[:, :3], labels)) for _ in range(4)]
        for ignored in (0, 1):
            learner.loss_function = functools.partial(nn.cross_entropy, ignore_index=ignored)
            learner.fit(more_epochs=1)
            outside.append(float(metric(inputs[:, :3], labels)))
        return learner.history, outside

    assert seen(pb.compile(train.accuracy)) == seen(train.accuracy)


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


def with_more_state():
    model, norm = Counting(), nn.BatchNorm(3)
    model.layers.append(nn.Dropout()).append(norm).append(nn.Linear(3, 3)).append(norm)
    return model


@pytest.mark.parametrize("model", [toy.network, Counting, with_more_state])
@pytest.mark.parametrize("event", [None, "after_loss", "after_backward", "after_step"])
def test_a_learner_updates_its_weights_in_place(model, event):
    callbacks = [toy.at(event, lambda learner: None)] if event else []
    learner = toy.fitted(toy.classifier(None, *callbacks, model=model), steps=15)
    tensors = pb.leaves([learner.model, learner.optimizer.state]).values()
    tensors = [x for x in tensors if not isinstance(x, nn.Buffer)]
    places = [x._node.value.view().ctypes.data for x in tensors]
    toy.fitted(learner, steps=16)
    assert [x._node.value.view().ctypes.data for x in tensors] == places


def test_a_followed_step_trains_the_parameters_that_the_model_has_now():
    def edit(event, learner):
        if event == "after_loss":
            learner.loss = learner.loss * 1.0
        elif event == "before_batch" and learner.step == 5:
            learner.model.w = pb.asarray(100.0)
        elif event == "before_batch" and learner.step == 7:
            learner.model.freeze()
            learner.model.spare = pb.asarray(0.0)

    learner = scalar_learner(*[[2.0]] * 9, callbacks=[edit])
    with pytest.warns(UserWarning, match="does not depend"):
        learner.fit(1)
    assert float(learner.model.w) == 100 - 2 * 2


def test_a_deep_copy_of_a_learner_has_its_own_memory_and_trains_like_it():
    learner = toy.fitted(toy.classifier(None), steps=15)
    twin, grads = copy.deepcopy(learner), [np.array(x) for x in pb.leaves(learner.grads).values()]
    pb.random.seed(3)  # Both draw their dropout from the one generator.
    toy.fitted(learner, steps=20)
    pb.random.seed(3)
    for x, expected in zip(pb.leaves(twin.grads).values(), grads, strict=True):
        assert (x + 0).tolist() == expected.tolist()
    assert weights(toy.fitted(twin, steps=20)).tolist() == weights(learner).tolist()
