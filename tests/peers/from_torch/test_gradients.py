"""What `torch.export` alone would get wrong, and randomness."""

import contextlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pullback as pb
from tests.peers.from_torch.comparing import Applying, assert_alike, assert_near, floats


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, seed):
        return -ctx.scale * seed, None


class Signs(torch.autograd.Function):
    @staticmethod
    def forward(x, y):
        return x.sign() * y, x.argmax(1), y.round()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, seed, _, other):
        x, y = ctx.saved_tensors
        seed = seed.clone()
        seed[x.abs() > 1] = 0
        return seed * y, (seed * x.sign()).sum(0) + other


reverse = Reversed.apply


def without_gradients(self, x):
    y = self.layer(x)
    with torch.no_grad():
        target = self.layer(x * 2).softmax(1)
        self.mean.mul_(0.9).add_(y.mean(0), alpha=0.1)
        with torch.enable_grad():
            inner = y.sin()
    return y * target + y.detach() * y.data + self.mean + inner


def with_clipped_weights(self, x):
    self.layer.weight.data.clamp_(-0.2, 0.2)
    self.layer.bias.data = self.layer.bias.data * 0.5
    y = self.layer(x) * 3
    with torch.no_grad():
        y.round_()
    return y * x


def through_views_of_data(self, x):
    self.layer.weight.data[0].zero_()
    self.layer.weight.data.T[1] *= 0.5
    with torch.no_grad():
        torch.clamp(self.layer.bias, -0.1, 0.1, out=self.layer.bias)
        self.layer.weight.data.chunk(2)[1].mul_(2)
    y = self.layer(x) * 3
    y.data[:, 0].clamp_(-0.1, 0.1)
    F.relu(y.detach()[1:], inplace=True)
    return y * x


def asking_for_gradients(self, x):
    y = self.layer(x)
    asked = [self.layer.weight, self.mean, y, y.detach(), y.argmax()]
    return y * sum(2**n for n, each in enumerate(asked) if each.requires_grad)


def with_a_mixture(self, x):
    """Each expert takes its own rows, so the shapes depend on the data."""
    y, choices = torch.zeros_like(x), self.layer(x).argmax(1)
    for expert in range(4):
        [rows] = torch.where(choices == expert)
        y.index_add_(0, rows, self.layer(x[rows]) * expert)
    return y


def with_a_new_buffer(self, x):
    self.mean = self.mean * 0.5 + x.detach().mean(0)
    return self.layer(x) - self.mean


FORWARDS = {
    "no_grad": without_gradients,
    "data": with_clipped_weights,
    "views": through_views_of_data,
    "requires_grad": asking_for_gradients,
    "assigned": with_a_new_buffer,
    "mixture": with_a_mixture,
    "functions": lambda self, x: (reverse(self.layer(x), 0.5), *Signs.apply(x, self.layer.bias)),
    "checkpoints": lambda self, x: [checkpoint(self.layer, x, use_reentrant=r) for r in (1, 0)],
    "cond": lambda self, x: torch.cond(x.sum() > 0, self.layer, lambda x: x.sin(), (x,)),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_and_changes_are_pytorchs(name):
    mean = torch.nn.Buffer(floats(4))
    module = Applying(FORWARDS[name], layer=torch.nn.Linear(4, 4), mean=mean)
    with pb.eager() if name not in ("data", "functions", "cond") else contextlib.nullcontext():
        model = assert_alike(module, (floats(3, 4),))
    with pb.eager():
        assert_alike(module, (floats(5, 4),), model)
    assert_near(model.layer.weight, module.layer.weight)


def test_a_backward_hook_is_refused():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    module[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="0 has a backward hook"):
        pb.from_torch(module, (floats(3, 2),))
    module = torch.nn.Linear(2, 2)
    hooking = Applying(lambda self, x: self.layer(x).register_hook(torch.neg), layer=module)
    with pytest.raises(RuntimeError, match=r"(?s)backward hook on a tensor.*torch.neg"):
        pb.from_torch(hooking, (floats(3, 2),))
    module.bias.register_hook(torch.neg)
    with pytest.raises(NotImplementedError, match="bias has a backward hook"):
        pb.from_torch(module, (floats(3, 2),))


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.25),
    "channels": lambda x: F.dropout2d(x.view(2, -1, 1, 1), 0.25),
    "alpha": lambda x: F.alpha_dropout(x, 0.25, True),
    "paths": lambda x: x.new_empty(len(x), 1).bernoulli_(0.7).div_(0.7),
    "uniform": lambda x: torch.rand_like(x) + torch.empty_like(x).uniform_(2, 4),
    "normal": lambda x: torch.randn(len(x)) + torch.normal(x, 2.0) + x.clone().normal_(1, 3),
    "integers": lambda x: torch.randint(2, 9, x.shape) + torch.randperm(len(x)) % 3,
    "choices": lambda x: torch.multinomial(x[:, None] * torch.tensor([1.0, 0, 3]), 1),
    "gumbel": lambda x: F.gumbel_softmax(x[:, None] * torch.tensor([1.0, 2]), hard=True)[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 4, 1)] * 3, dropout_p=0.5),
}


@pytest.mark.usefixtures("eagerly")
def test_draws_are_new_at_each_call_and_distributed_as_pytorchs():
    module, x = Applying(lambda _, x: {name: f(x) for name, f in DRAWS.items()}), torch.ones(20_000)
    model = pb.from_torch(module, (x,))
    first, second = model(x), model(x)
    for name, theirs in module(x).items():
        ours, spread = np.asarray(first[name]), float(theirs.float().std())
        assert not np.array_equal(ours, second[name]), name
        assert abs(ours.mean() - float(theirs.float().mean())) < 0.05 * spread, name
        assert abs(ours.std() - spread) < 0.05 * spread, name
