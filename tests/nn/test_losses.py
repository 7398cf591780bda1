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


def test_class_weights_weight_the_mean():
    weight, costs = np.array([1, 2, 0, 0.5]), -np.log(PROBABILITIES[0])
    expected = (2 * costs[0, 1] + 0.5 * costs[2, 3]) / 2.5
    assert_close(nn.cross_entropy(LOGITS[0], [1, -100, 3], weight), expected)
    assert float(nn.cross_entropy(LOGITS[0], [2, 2, 2], weight)) == 0


@pytest.mark.parametrize("labels", [LABELS, np.eye(4, dtype="f4")[LABELS]])
def test_label_smoothing_spreads_a_share_of_each_label(labels):
    wanted = 0.8 * np.eye(4)[LABELS] + 0.05
    losses = nn.cross_entropy(LOGITS, labels, label_smoothing=0.2, reduction="none")
    assert_close(losses, -(wanted * np.log(PROBABILITIES)).sum(-1))


X, Y = np.array([-3.0, -0.5, 0, 0.25, 2]), np.array([0, 1, 0.5, 0, 1])
FORMULAS = {
    nn.binary_cross_entropy_with_logits: np.log1p(np.exp(X)) - X * Y,
    nn.mse_loss: (X - Y) ** 2,
    nn.l1_loss: abs(X - Y),
    nn.huber_loss: np.array([2.5, 1, 0.125, 0.03125, 0.5]),
    nn.log_cosh_loss: np.log(np.cosh(X - Y)),
    nn.hinge_loss: np.array([0, 1.5, 1, 1.25, 0]),
    nn.poisson_nll_loss: np.exp(X) - X * Y,
    nn.kl_div: np.array([0, 0.5, 0.5 * math.log(0.5), 0, -2]),
}
every_loss = pytest.mark.parametrize("loss", FORMULAS, ids=lambda loss: loss.__name__)


@every_loss
def test_loss_equals_its_formula(loss):
    assert_close(loss(X, Y, reduction="none"), FORMULAS[loss], 1e-12)
    assert_close(loss(X, Y, reduction="sum"), FORMULAS[loss].sum(), 1e-12)
    assert_close(loss(X, Y), FORMULAS[loss].mean(), 1e-12)


@every_loss
def test_loss_refuses_to_broadcast(loss):
    with pytest.raises(pb.ShapeError, match=rf"{loss.__name__} .*\(5, 1\) and the targets \(5,\)"):
        loss(X[:, None], Y)


@every_loss
def test_targets_may_be_integers_or_booleans(loss):
    x, y = pb.asarray([0.5, -1.0]), np.array([1, 0])
    assert loss(x, y).dtype == pb.float32
    assert float(loss(x, y)) == float(loss(x, y == 1)) == float(loss(x, [1.0, 0.0]))


def test_binary_cross_entropy_of_extreme_logits_is_exact():
    logits, targets = pb.asarray([1000, -1000, math.inf, -math.inf]), [0, 0, 1, 0]
    loss, gradient = pb.value_with_gradient(
        lambda x: nn.binary_cross_entropy_with_logits(x, targets, reduction="sum"), logits
    )
    assert (float(loss), gradient.tolist()) == (1000, [1, 0, 0, 0])


def test_log_cosh_neither_overflows_nor_vanishes():
    losses = nn.log_cosh_loss([1000.0, 1e-3], [0, 0], reduction="none")
    np.testing.assert_allclose(losses, [1000 - math.log(2), 5e-7], rtol=1e-3)


def test_kl_div_ignores_a_class_that_both_sides_rule_out():
    log_q = pb.asarray([[0, -math.inf]])
    for target, log_target in [([[1.0, 0]], False), (log_q, True)]:
        loss, pullback = pb.value_with_pullback(
            lambda x, y, log=log_target: nn.kl_div(x, y, reduction="batchmean", log_target=log),
            log_q,
            pb.asarray(target),
        )
        of_model, of_target = pullback(pb.ones(()))
        assert (float(loss), of_model.tolist()) == (0, [[-1, 0]])
        assert pb.isfinite(of_target).all()


@pytest.mark.parametrize(
    ("loss", "curvature"),
    [(nn.binary_cross_entropy_with_logits, 0.25), (nn.log_cosh_loss, 1), (nn.huber_loss, 1)],
)
def test_smooth_loss_is_curved_at_zero(loss, curvature):
    assert_close(pb.gradient(lambda x: pb.gradient(lambda x: loss(x, 0.0), x), 0.0), curvature)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.mse_loss(X, Y, reduction="avg"), "reduction must be"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, reduction=None), "reduction must be"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, [1, 2]), "each of 4 classes"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, label_smoothing=2), "from 0 to 1"),
        (lambda: nn.huber_loss(X, Y, delta=0), "delta must be positive"),
        (lambda: nn.binary_cross_entropy_with_logits(X, Y, X[:, None]), "Cannot broadcast"),
    ],
)
def test_bad_option_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
