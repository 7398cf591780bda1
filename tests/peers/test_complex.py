"""Complex gradients and updates follow PyTorch's."""

import numpy as np
import pytest
import torch

import pullback as pb
from tests.helpers import assert_close


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adamax"])
def test_training_a_complex_matrix(name):
    real, imag, x = np.random.default_rng(0).normal(size=(3, 4, 4))

    def loss(xp, w, x):
        z = xp.linalg.solve(w, xp.fft.fft(x)) @ xp.tanh(w / 4).conj()
        return (abs(z - 1j) ** 2).mean() + xp.fft.irfft(z).sum() + abs(xp.linalg.eigvals(w)).max()

    ours, theirs = pb.asarray(real + 1j * imag), torch.tensor(real + 1j * imag, requires_grad=True)
    optimizer, peer = (
        getattr(pb.optim, name)(lr=0.01),
        getattr(torch.optim, name)([theirs], lr=0.01),
    )
    for _ in range(3):
        peer.zero_grad()
        loss(torch, theirs, torch.tensor(x)).backward()
        grads = pb.gradient(lambda w: loss(pb, w, pb.asarray(x)), ours)
        assert_close(grads, theirs.grad.resolve_conj().numpy(), 1e-9)
        optimizer.update(ours, grads)
        peer.step()
    assert_close(ours, theirs.detach().numpy(), 1e-9)
