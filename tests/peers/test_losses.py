"""Each loss's value and gradient against PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import pullback as pb
from pullback import nn
from tests.helpers import assert_close

_generator = np.random.default_rng(0)
X, Y = 2 * _generator.normal(size=(2, 6, 4))
SHARES, WEIGHT = _generator.dirichlet(np.ones(4), 6), _generator.uniform(0.1, 2, 4)
LABELS = np.array([0, 3, -100, 1, 1, 2])

# PyTorch has no function for these.
WRITTEN_OUT = {
    "log_cosh_loss": lambda x, y, reduction: functional.l1_loss(
        torch.log(torch.cosh(x - y)), 0 * y, reduction=reduction
    ),
    "hinge_loss": lambda x, y, reduction: functional.margin_ranking_loss(
        x, 0 * y, y, margin=1, reduction=reduction
    ),
}
CASES = [
    *[
        ("cross_entropy", X, labels, weight | smoothing)
        for labels in (LABELS, SHARES)
        for weight in ({}, {"weight": WEIGHT})
        for smoothing in ({}, {"label_smoothing": 0.1})
    ],
    ("cross_entropy", X, LABELS % 4, {"ignore_index": 1}),
    ("binary_cross_entropy_with_logits", X, SHARES, {}),
    ("binary_cross_entropy_with_logits", X, SHARES, {"weight": SHARES, "pos_weight": WEIGHT}),
    ("mse_loss", X, Y, {}),
    ("l1_loss", X, Y, {}),
    ("huber_loss", X, Y, {}),
    ("huber_loss", X, Y, {"delta": 2.5}),
    ("log_cosh_loss", X, Y, {}),
    ("hinge_loss", X, np.sign(Y), {}),
    ("poisson_nll_loss", X, abs(Y).round(), {}),
    ("poisson_nll_loss", abs(X), abs(Y).round(), {"log_input": False, "eps": 0.01}),
    ("kl_div", X, SHARES, {}),
    ("kl_div", X, SHARES * (Y > 0), {"reduction": "batchmean"}),
    ("kl_div", X, np.log(SHARES), {"log_target": True}),
]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "x", "y", "options"), CASES, ids=[case[0] for case in CASES])
def test_loss_and_gradient_equal_pytorchs(name, x, y, options, reduction):
    options = {"reduction": reduction, **options}
    theirs = {key: torch.tensor(v) if np.ndim(v) else v for key, v in options.items()}
    their_x = torch.tensor(x, requires_grad=True)
    expected = (WRITTEN_OUT.get(name) or getattr(functional, name))(
        their_x, torch.tensor(y), **theirs
    )
    expected.square().sum().backward()

    @pb.compile
    def ours(x):
        loss, pullback = pb.value_with_pullback(lambda x: getattr(nn, name)(x, y, **options), x)
        return loss, pullback(2 * loss)

    loss, gradient = ours(x)
    assert_close(loss, expected.detach().numpy(), 1e-10)
    assert_close(gradient, their_x.grad.numpy(), 1e-10)


def test_accumulated_heads_equal_one_large_batch_of_pytorchs():
    def loss(functions, outputs, labels, weight):
        first = functions.cross_entropy(outputs[:, :3], labels[:, 0], weight)
        second = functions.cross_entropy(outputs[:, 3:], labels[:, 1], ignore_index=0)
        return first + 0.5 * second + 0.1 * (outputs**2).sum()

    source = np.random.default_rng(0)
    x, start, weight = source.normal(size=(9, 2)), source.normal(size=(2, 6)), source.random(3)
    labels = source.integers(0, 3, (9, 2))
    labels[:5, 0] = -100
    peer = torch.tensor(start, requires_grad=True)
    given = torch.tensor(x) @ peer, torch.tensor(labels), torch.tensor(weight)
    (expected := loss(torch.nn.functional, *given)).backward()

    model = nn.Linear(2, 6, bias=False)
    model.weight = pb.asarray(start, dtype=pb.float64)
    batches = [(x[rows], labels[rows]) for rows in (slice(0, 4), slice(4, 6), slice(6, 9))]
    parts = model, pb.optim.SGD(), lambda *pair: loss(nn, *pair, weight), batches
    (learner := pb.train.Learner(*parts, accumulate=3, progress=False)).fit(epochs=1)
    np.testing.assert_allclose(learner.grads.weight, peer.grad.numpy(), rtol=1e-10)
    assert learner.history[0]["train/loss"] == pytest.approx(expected.item(), rel=1e-10)
