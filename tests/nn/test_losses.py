import math

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
LABELS = np.array([[0, 3, 1], [2, 2, 0]])


@pytest.fixture(params=[lambda function: function, pb.compile], ids=["lazy", "compiled"])
def loss_and_gradient(request):
    def function(logits, labels):
        return pb.value_with_gradient(lambda x: nn.cross_entropy(x, labels), pb.asarray(logits))

    return request.param(function)


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(np.uint8), np.eye(4, dtype="f4")[LABELS]])
def test_cross_entropy_equals_its_formula(loss_and_gradient, labels):
    loss, gradient = loss_and_gradient(LOGITS, labels)
    wanted = np.eye(4)[LABELS]
    assert loss.dtype == pb.float32
    assert_close(loss, -(wanted * np.log(PROBABILITIES)).sum() / 6)
    assert_close(gradient, (PROBABILITIES - wanted) / 6)


def test_ignored_labels_are_left_out_of_the_mean(loss_and_gradient):
    loss, gradient = loss_and_gradient(LOGITS[0], np.array([-100, 3, -100]))
    assert_close(loss, -np.log(PROBABILITIES[0, 1, 3]))
    assert_close(gradient, [np.zeros(4), PROBABILITIES[0, 1] - np.eye(4)[3], np.zeros(4)])


def test_every_label_ignored_gives_zero_even_for_impossible_logits(loss_and_gradient):
    loss, gradient = loss_and_gradient([[1.0, 2], [-math.inf, -math.inf]], np.array([-100, -100]))
    assert (float(loss), gradient.tolist()) == (0, [[0, 0], [0, 0]])


@pytest.mark.parametrize("labels", [[1.0, 0, 0], 0])
def test_impossible_class_costs_nothing(loss_and_gradient, labels):
    loss, gradient = loss_and_gradient([0, -math.inf, 0], labels)
    assert_close(loss, math.log(2))
    assert_close(gradient, [-0.5, 0, 0.5])


def test_mse_loss_equals_its_formula():
    assert_close(nn.mse_loss(LOGITS, PROBABILITIES), ((LOGITS - PROBABILITIES) ** 2).mean())
