"""Losses as people write them, where the size of a batch equals one of their other numbers."""

import types
import warnings

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train

SAMPLES, STEPS, CLASSES, TEMPERATURE, ACCUMULATE, BETA = 11, 3, 4, 4.0, 3, 4
ARGS = types.SimpleNamespace(temperature=3, tasks=2, sigma=2.0)
CONFIG = {"latent": 4}

_source = np.random.default_rng(0)
X = _source.normal(size=(SAMPLES, STEPS, 2)).astype(np.float32)
Y = _source.normal(size=(SAMPLES, STEPS, CLASSES)).astype(np.float32)
START = _source.normal(size=(2, CLASSES)).astype(np.float32) / 2


class Pointwise(nn.Module):
    """It works along neither of a batch's first two axes."""

    def __init__(self):
        self.weight = pb.asarray(START)

    def __call__(self, x):
        return x @ self.weight


def divergences(o):
    mean, log_variance = o[:, 0], o[:, 1]
    return -0.5 * (1 + log_variance - mean**2 - pb.exp(log_variance))


def vae_summed(o, t):
    return nn.mse_loss(o, t, reduction="sum") + divergences(o).sum()


def vae_per_sample(o, t):
    n = o.shape[0]
    return (nn.mse_loss(o, t, reduction="sum") + BETA * divergences(o).sum()) / n


def vae_per_dimension(o, t):
    return nn.mse_loss(o, t) + divergences(o).sum() / (len(o) * CONFIG["latent"])


def soft_divergences(o, t, temperature):
    teacher = nn.log_softmax(t / temperature)
    return pb.exp(teacher) * (teacher - nn.log_softmax(o / temperature))


def distilled(o, t, temperature=4.0):
    soft = soft_divergences(o, t, temperature).sum() * temperature**2 / o.shape[0]
    return 0.9 * soft + 0.1 * nn.cross_entropy(o, t.argmax(-1))


class Distillation:
    def __init__(self):
        self.temperature, self.classes = 3, 4

    def __call__(self, o, t):
        total = soft_divergences(o, t, self.temperature).sum()
        return total * (self.temperature * self.temperature) / len(o) / self.classes


def similarities(o, t):
    return nn.log_softmax((o[:, :1] * t).sum(-1) / TEMPERATURE)


def dice(o, t):
    p, truth = nn.sigmoid(o), t > 0
    return 1 - (2 * (p * truth).sum((1, 2)) + 1) / (p.sum((1, 2)) + truth.sum((1, 2)) + 1)


def dice_by_class(o, t):
    total = 0.0
    for n in range(CLASSES):
        total += dice(o[..., n : n + 1], t[..., n : n + 1]).mean()
    return total / CLASSES


def focal(o, t):
    p = nn.sigmoid(pb.where(t > 0, o, -o))
    positives = (t > 0).sum()
    return (-((1 - p) ** 2) * pb.log(p)).sum() / pb.maximum(positives, 1)


def tasks(o, t):
    losses = [nn.mse_loss(o[:, n], t[:, n], reduction="sum") for n in range(STEPS)]
    return sum(losses) / len(losses)


def named_tasks(o, t):
    losses = {"depth": abs(o - t).mean(), "class": nn.cross_entropy(o, t.argmax(-1))}
    return sum(losses.values()) / len(losses)


def gaussian(o, t):
    return 0.5 * (o[:, 1] + (t[:, 0] - o[:, 0]) ** 2 / pb.exp(o[:, 1]))


def by_shape(o, t):
    b, steps, classes = o.shape
    return ((o - t) ** 2).sum() / (b * steps) + abs(o).sum() / classes


def chosen(o, t, average=True):
    total = ((o - t) ** 2).sum()
    return total / len(o) if average else total


def guarded(o, t):
    total = abs(o - t).sum()
    total /= max(len(o), 1)
    return total


LOSSES = {
    "vae, summed": vae_summed,
    "vae, per sample": vae_per_sample,
    "vae, per dimension": vae_per_dimension,
    "vae, over a width": lambda o, t: divergences(o).sum() / CONFIG["latent"],
    "vae, over a shape": lambda o, t: divergences(o).sum() / o.shape[-1],
    "distilled": distilled,
    "distilled by an object": Distillation(),
    "distilled, summed": lambda o, t: soft_divergences(o, t, TEMPERATURE).sum() / TEMPERATURE,
    "contrastive": lambda o, t: -similarities(o, t)[:, 0].mean(),
    "contrastive, summed": lambda o, t: -(o * t).sum() / ARGS.temperature,
    "triplet": lambda o, t: nn.relu(((o - t) ** 2).sum(-1)[:, 0] - 1).sum() / float(len(o)),
    "dice": lambda o, t: dice(o, t).mean(),
    "dice, summed": lambda o, t: dice(o, t).sum() / o.shape[0],
    "dice by class": dice_by_class,
    "focal": focal,
    "pixels": lambda o, t: abs(o - t).mean((1, 2)).sum(),
    "pixels over classes": lambda o, t: abs(o - t).sum() / CLASSES,
    "pixels over a length": lambda o, t: abs(o - t).sum() / o.shape[1],
    "tasks": tasks,
    "named tasks": named_tasks,
    "tasks by a setting": lambda o, t: (abs(o - t).sum() + (o**2).sum()) / ARGS.tasks,
    "gaussian": lambda o, t: gaussian(o, t).sum(-1).mean(),
    "gaussian, summed": lambda o, t: gaussian(o, t).mean(1).sum(),
    "gaussian, fixed": lambda o, t: ((o - t) ** 2).sum() / (2 * ARGS.sigma),
    "evidence bound": lambda o, t: gaussian(o, t).sum() * SAMPLES / len(o),
    "a mean over a window": lambda o, t: nn.mse_loss(o, t) / ACCUMULATE,
    "a sum over a window": lambda o, t: nn.mse_loss(o, t, reduction="sum") / ACCUMULATE,
    "by shape": by_shape,
    "chosen": chosen,
    "guarded": guarded,
}


class TorchLike:
    """It has what the learner asks of PyTorch's `DataLoader`, with a collate of the user's."""

    drop_last = False

    def __init__(self, size):
        self.batch_size, self.dataset, self.collate_fn = size, X, lambda samples: samples

    def __iter__(self):
        return iter(listed(self.batch_size))

    def __len__(self):
        return -(-SAMPLES // self.batch_size)


def listed(size):
    return [(X[n : n + size], Y[n : n + size]) for n in range(0, SAMPLES, size)]


SOURCES = listed, TorchLike, lambda size: data.Loader((X, Y), size)


def assert_like_one_batch(loss, source, whole=None):
    x, y, options = pb.asarray(X), pb.asarray(Y), {"progress": False}
    value, grads = pb.value_with_gradient(lambda m: (whole or loss)(m(x), y), Pointwise())
    learner = train.Learner(Pointwise(), optim.SGD(0.0), loss, source, source, **options)
    learner.fit(epochs=1)
    for name in ("train/loss", "valid/loss"):
        assert learner.history[0][name] == pytest.approx(float(value), rel=1e-4)
    learner = train.Learner(Pointwise(), optim.SGD(1.0), loss, source, accumulate=9, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* gradients are added up")
        learner.fit(epochs=1)
    np.testing.assert_allclose(START - learner.model.weight, grads.weight, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_what_one_batch_gives(name):
    """Batches of 4 end with one of 3, which are the numbers of classes and of steps."""
    with pb.eager():
        assert_like_one_batch(LOSSES[name], SOURCES[list(LOSSES).index(name) % 3](4))


@pytest.mark.parametrize("name", ["pixels", "distilled, summed"])
def test_so_it_does_when_compiled(name):
    assert_like_one_batch(LOSSES[name], listed(4))


@pytest.mark.parametrize("source", SOURCES, ids=["list", "torch", "loader"])
def test_a_letter_is_the_batch_size_only_if_it_has_that_value(source):
    def over(n):
        return lambda o, t: abs(o - t).sum() / n

    with pb.eager():
        assert_like_one_batch(over(4), source(4), lambda o, t: abs(o - t).sum() / 12)
        assert_like_one_batch(over(3), source(4))
