"""A loss that is a module is trained with the model."""

import functools

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from tests.train.callbacks.toy import BATCHES, Crash, Line, crash_at, gradient


class Uncertain(nn.Module):
    def __init__(self):
        self.log_variance = pb.zeros(())

    def __call__(self, outputs, targets):
        return nn.mse_loss(outputs, targets) * pb.exp(-self.log_variance) + self.log_variance


def descent(batches, max_norm=np.inf, own_rate=0.05):
    weight, s = np.zeros((3, 1)), 0.0
    for x, y in batches:
        of_weight = gradient(weight, x, y) * np.exp(-s)
        of_s = 1 - np.mean((x @ weight - y) ** 2) * np.exp(-s)
        factor = min(1, max_norm / np.sqrt((of_weight**2).sum() + of_s**2))
        weight, s = weight - 0.05 * factor * of_weight, s - own_rate * factor * of_s
    return weight, s


def learner_of(loss, groups=None, **options):
    optimizer = optim.SGD(0.05, groups=groups)
    return train.Learner(Line(), optimizer, loss, BATCHES, progress=False, **options)


def assert_at(learner, loss, expected):
    np.testing.assert_allclose(learner.model.weight, expected[0], rtol=1e-4)
    np.testing.assert_allclose(loss.log_variance, expected[1], rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda x: x, functools.partial, pb.compile, lambda x: x.__call__])
def test_its_parameter_is_trained(wrap):
    (learner := learner_of(wrap(loss := Uncertain()))).fit(epochs=1)
    assert_at(learner, loss, descent(BATCHES))
    assert learner.optimizer.updates == 4


def test_it_is_accumulated_clipped_grouped_and_saved(tmp_path):
    def started(*callbacks):
        groups = {"loss_function.*": {"lr": 0.5}, "weight": {"lr": 0.05}}
        callbacks = [train.ClipGradients(2.0), *callbacks]
        return learner_of(Uncertain(), groups, callbacks=callbacks, accumulate=2, run_dir=tmp_path)

    with pytest.raises(Crash):
        started(crash_at(1)).fit(epochs=1)
    (learner := started()).fit(epochs=1)
    pairs = [[np.concatenate(x) for x in zip(*BATCHES[n : n + 2], strict=True)] for n in (0, 2)]
    assert_at(learner, learner.loss_function, descent(pairs, 2.0, own_rate=0.5))


def test_what_is_frozen_or_only_passed_to_a_loss_is_not_trained():
    def distil(outputs, targets, teacher):
        return teacher(outputs, targets)

    passed, frozen = Uncertain(), Uncertain().freeze()
    for loss in (functools.partial(distil, teacher=passed), frozen):
        learner_of(loss).fit(epochs=1)
    assert float(passed.log_variance) == float(frozen.log_variance) == 0
