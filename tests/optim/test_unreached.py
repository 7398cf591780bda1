"""A parameter that the loss does not reach stays as it is, whatever its gradient goes through."""

import copy

import numpy as np
import pytest

import pullback as pb
from pullback import distributed, nn, optim, train

X = np.ones((2, 1), np.float32)


class Forked(nn.Module):
    def __init__(self):
        self.used, self.spare = pb.ones(1), pb.ones(1)

    def __call__(self, x):
        return x * self.used * (self.spare if len(x) == 1 else 1)


def gradient_of(model, x=X):
    return pb.gradient(lambda model: model(x).sum(), model)


ROUTES = {
    "plain": gradient_of,
    "compiled": pb.compile(gradient_of),
    "clipped by norm": lambda model: optim.clip_by_norm(gradient_of(model), 0.1),
    "clipped by value": lambda model: optim.clip_by_value(gradient_of(model), 0.1),
    "summed": lambda model: sum([gradient_of(model), gradient_of(model)]) / 2,
    "negated": lambda model: -0.5 * -gradient_of(model),
    "mapped": lambda model: pb.map_leaves(pb.tanh, gradient_of(model)),
    "copied": lambda model: copy.deepcopy(gradient_of(model)),
    "reduced": lambda model: distributed.all_reduce(gradient_of(model), "mean"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_does_not_decay_and_its_gradient_reads_as_zeros(route):
    model, optimizer = Forked(), optim.Adam(0.01, weight_decay=1e-4)
    for _ in range(4):
        optimizer.update(model, grads := ROUTES[route](model))
    assert (model.spare.tolist(), grads.spare.tolist()) == ([1], [0])
    assert float(model.used[0]) == pytest.approx(0.96, abs=1e-3)


def test_its_momentum_and_count_of_steps_wait_for_it():
    model, optimizer = Forked(), optim.AdamW(0.1, weight_decay=0.5)
    alone, its_optimizer = pb.ones(1), optim.AdamW(0.1, weight_decay=0.5)
    step = pb.compile(lambda x: optimizer.update(model, gradient_of(model, x)))
    for size in (2, 1, 2, 2, 1, 2):
        if size == 1:
            its_optimizer.update(alone, +model.used)
        step(X[:size])
    np.testing.assert_allclose(model.spare, alone, rtol=1e-6)


def test_a_reached_gradient_of_zero_still_decays():
    model = Forked()
    optim.SGD(0.5, weight_decay=1).update(model, gradient_of(model, 0 * X[:1]))
    assert model.spare.tolist() == [0.5]


@pytest.mark.parametrize("way", ["in place", "item", "mapped", "added"])
def test_a_gradient_that_is_given_a_value_is_used(way):
    model = Forked()
    grads = gradient_of(model)
    if way == "in place":
        grads.spare += 1
    elif way == "item":
        grads.spare[0] = 1
    elif way == "mapped":
        grads = pb.map_leaves(lambda grad: grad + 1, grads)
    else:
        grads = grads + gradient_of(model, X[:1])
    optim.SGD(0.25).update(model, grads)
    assert model.spare.tolist() == [0.75]


@pytest.mark.parametrize(("sizes", "moves"), [((2, 2), False), ((1, 2), True), ((2, 1), True)])
def test_a_window_reaches_what_any_of_its_batches_does_across_a_restart(sizes, moves, tmp_path):
    def learner(*callbacks):
        batches = [(0 * X[:size], X[:size]) for size in sizes]
        return train.Learner(
            Forked(),
            optim.SGD(0.5, weight_decay=1),
            nn.mse_loss,
            batches,
            callbacks=[train.ClipGradients(1.0), *callbacks],
            run_dir=tmp_path,
            accumulate=2,
            progress=False,
        )

    def crash(event, learner):
        if event == train.Event.BEFORE_BATCH and learner.batch == 1:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        learner(crash).fit(epochs=1)
    (resumed := learner()).fit(epochs=1)
    assert resumed.model.spare.tolist() == [0.5 if moves else 1]
