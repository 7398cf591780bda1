"""Everyday functions and layers, with their gradients, against PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import pullback as pb
from pullback import nn
from tests.helpers import assert_close

random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def compare(ours, theirs, *arrays, tolerance=1e-4):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = theirs(*tensors)
    seed = normal(*expected.shape)
    slopes = torch.autograd.grad(expected, tensors, torch.tensor(seed), materialize_grads=True)

    @pb.compile
    def both(seed, *arguments):
        value, pullback = pb.value_with_pullback(lambda xs: ours(*xs), arguments)
        return value, pullback(seed)

    value, grads = both(pb.asarray(seed), *arrays)
    for actual, wanted in zip([value, *grads], [expected.detach(), *slopes], strict=True):
        assert_close(actual, wanted.numpy(), tolerance)


def channels_first(function):
    return lambda x, *others: function(x.movedim(-1, 1), *others).movedim(1, -1)


@pytest.mark.parametrize(("p", "axis"), [(2, -1), (1, 0), (3, 1), (np.inf, -1)])
def test_normalize(p, axis):
    x = normal(3, 4, 5)
    compare(lambda x: nn.normalize(x, p, axis), lambda x: functional.normalize(x, p, axis), x)


def test_cosine_similarity_broadcasts_and_takes_vectors_of_zeros():
    a, b = normal(3, 1, 5), normal(4, 5)
    compare(nn.cosine_similarity, lambda a, b: functional.cosine_similarity(a, b, -1), a, b)
    a[0] = 0
    expected = functional.cosine_similarity(torch.tensor(a), torch.tensor(b), -1)
    assert_close(nn.cosine_similarity(a, b), expected.numpy())
    assert np.isfinite(pb.gradient(lambda a: nn.cosine_similarity(a, b).sum(), a)).all()


def test_pixel_shuffle():
    compare(nn.PixelShuffle(3), channels_first(torch.nn.PixelShuffle(3)), normal(2, 3, 4, 18))


def test_drop_path_is_dropout_of_one_channel_that_holds_the_whole_sample():
    x = np.ones((4000, 2, 3), np.float32)
    ours = np.asarray(nn.DropPath(0.25)(x))
    torch.manual_seed(0)
    theirs = functional.dropout1d(torch.tensor(x).reshape(4000, 1, 6), 0.25).numpy()
    assert_close(np.unique(ours.reshape(4000, 6), axis=0), np.unique(theirs[:, 0], axis=0))
    assert abs((ours == 0).mean() - (theirs == 0).mean()) < 0.03


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize(
    ("padding", "corners"), [("zeros", False), ("border", True), ("reflection", False)]
)
def test_grid_sample(mode, padding, corners):
    theirs = channels_first(lambda x, grid: functional.grid_sample(x, grid, mode, padding, corners))
    arrays = normal(2, 5, 6, 3), normal(2, 4, 3, 2)
    compare(lambda x, grid: nn.grid_sample(x, grid, mode, padding, corners), theirs, *arrays)


def test_grid_sample_of_a_volume():
    theirs = channels_first(lambda x, grid: functional.grid_sample(x, grid, align_corners=False))
    compare(nn.grid_sample, theirs, normal(2, 3, 4, 5, 2), 0.7 * normal(2, 2, 3, 2, 3))


@pytest.mark.parametrize(("reduction", "blank"), [("mean", 0), ("sum", 4), ("none", 0)])
def test_ctc_loss_with_repeats_an_empty_label_and_one_that_cannot_fit(reduction, blank):
    labels = np.array([[1, 1, 2, 3], [2, 3, -100, -100], [3, 0, 0, 0], [1, 1, 1, 2], [3, 2, 1, 3]])
    frames, sizes = np.array([12, 7, 5, 5, 4]), np.array([4, 2, 0, 4, 4])
    options = {"blank": blank, "reduction": reduction, "zero_infinity": True}

    def theirs(logits):
        given = map(torch.tensor, (labels.clip(0), frames, sizes))
        return functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *given, **options)

    compare(
        lambda x: nn.ctc_loss(x, labels, frames, sizes, **options), theirs, 3 * normal(5, 12, 5)
    )


def test_ctc_loss_of_a_long_utterance():
    labels, frames, sizes = random.integers(1, 30, (2, 80)), [600, 450], [80, 61]

    def theirs(logits):
        log_p = logits.double().log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(log_p, torch.tensor(labels), frames, sizes).float()

    compare(lambda x: nn.ctc_loss(x, labels, frames, sizes), theirs, normal(2, 600, 30))


def test_scatter_add_in_both_of_pytorchs_forms():
    each, rows = random.integers(0, 4, (3, 6)), random.integers(0, 4, 6)
    arrays = normal(3, 4), normal(3, 6)
    for indices, theirs in [(each, torch.scatter_add), (rows, torch.index_add)]:
        compare(
            lambda x, y, indices=indices: pb.scatter_add(x, indices, y, axis=1),
            lambda x, y, at=indices, f=theirs: f(x, 1, torch.tensor(at), y),
            *arrays,
        )


def test_spectral_norm_over_several_updates():
    theirs = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Conv2d(3, 5, 2))
    weight = theirs.parametrizations.weight
    ours = nn.SpectralNorm(nn.Conv2d(3, 5, 2))
    ours.layer.weight = weight.original.detach().permute(2, 3, 1, 0).numpy()
    ours.layer.bias = theirs.bias.detach().numpy()
    ours.u, ours.v = (
        weight[0]._u.numpy(),
        weight[0]._v.reshape(3, 2, 2).permute(1, 2, 0).flatten().numpy(),
    )
    x, optimizers = (
        normal(2, 4, 4, 3),
        (pb.optim.SGD(0.5), torch.optim.SGD(theirs.parameters(), 0.5)),
    )
    for _ in range(4):
        optimizers[0].update(ours, pb.gradient(lambda layer: (layer(x) ** 2).mean(), ours))
        optimizers[1].zero_grad()
        (channels_first(theirs)(torch.tensor(x)) ** 2).mean().backward()
        optimizers[1].step()
    expected = channels_first(theirs.eval())(torch.tensor(x)).detach().numpy()
    assert_close(ours.eval()(x), expected, 1e-4)


@pytest.mark.parametrize(("name", "theirs"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
def test_a_sparse_table_over_several_updates(name, theirs):
    ours, table = nn.Embedding(50, 4, 3, sparse=True), torch.nn.Embedding(50, 4, 3, sparse=True)
    ours.weight = table.weight.detach().numpy()
    first, second = getattr(pb.optim, name)(0.1), getattr(torch.optim, theirs)([table.weight], 0.1)
    for tokens in random.integers(0, 20, (6, 3, 4)):
        first.update(ours, pb.gradient(lambda x, at=tokens: (x(at) ** 2).sum(), ours))
        second.zero_grad()
        (table(torch.tensor(tokens)) ** 2).sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            second.step()
    assert_close(ours.weight, table.weight.detach().numpy(), 1e-4)
