"""What the comparisons with PyTorch in tests/peers leave out, or need it for."""

import itertools

import numpy as np
import pytest
from scipy import ndimage, special

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close, assert_equal

random = np.random.default_rng(0)


def test_ctc_loss_is_the_sum_over_every_alignment():
    logits = random.normal(size=(3, 5, 3))
    logits[1, 4] = np.nan  # Beyond its length.
    labels, frames, sizes = [[1, 1, 2], [2, -100, -100], [1, 1, 1]], [5, 4, 4], [3, 1, 3]
    expected = []
    for p, label, time, size in zip(
        special.softmax(logits, -1), labels, frames, sizes, strict=True
    ):
        paths = itertools.product(range(3), repeat=time)
        fits = [x for x in paths if [k for k, _ in itertools.groupby(x) if k] == label[:size]]
        expected.append(sum(p[range(time), x].prod() for x in fits))
    losses, pullback = pb.value_with_pullback(
        lambda x: nn.ctc_loss(x, labels, frames, sizes, reduction="none"), logits
    )
    assert_close(pb.exp(-losses), expected)
    grad = np.asarray(pullback(pb.ones_like(losses)))
    assert expected[2] == 0 and np.isfinite(grad).all() and not grad[2].any() and grad[0].all()


def test_spectral_norm_makes_the_largest_singular_value_one_even_after_zeros():
    layer = nn.SpectralNorm(nn.Linear(6, 4, bias=False, weight_init=pb.zeros))
    assert not layer(pb.ones((1, 6))).any()
    layer.layer.weight[...] = random.normal(size=(6, 4)) * [5, 1, 1, 1]
    for _ in range(8):
        layer(pb.ones((1, 6)))
    before = layer.v.tolist()
    assert_close(np.linalg.norm(layer.eval()(pb.eye(6)), 2), 1, 1e-4)
    assert layer.v.tolist() == before


def test_grid_sample_is_scipys_interpolation():
    image, grid = random.normal(size=(5, 7)), random.uniform(-1.2, 1.2, (3, 4, 2))
    places = (grid[..., 1] + 1) * 2, (grid[..., 0] + 1) * 3
    expected = ndimage.map_coordinates(image, places, order=1, mode="grid-constant")
    grid[0, 0], expected[0, 0] = np.nan, np.nan
    found = nn.grid_sample(image[None, ..., None], grid[None], align_corners=True)
    assert_close(found[0, ..., 0], expected)


def test_unit_vectors_in_half_precision_do_not_overflow():
    x = pb.asarray([[3000.0, 4000.0], [0.0, 0.0]], dtype=pb.float16)
    assert_equal(nn.normalize(x), np.array([[0.6, 0.8], [0, 0]], np.float16))
    assert_equal(nn.cosine_similarity(x, -x), np.array([-1, 0], np.float16))


def test_a_step_with_each_of_them_is_replayed(followed_calls):
    model = nn.Sequential(nn.SpectralNorm(nn.Conv2d(1, 4, 1)), nn.PixelShuffle(2), nn.DropPath(0.2))
    optimizer, grid = optim.SGD(0.1), pb.asarray(random.uniform(-1, 1, (2, 4, 3, 2)), dtype=float)

    def loss(model):
        logits = nn.normalize(nn.grid_sample(model(grid[..., :1]), grid)[..., 0])
        return nn.ctc_loss(logits, [[1], [2]], [4, 3], [1, 1])

    step = pb.compile(lambda: optimizer.update(model, pb.gradient(loss, model)))
    for _ in range(5):
        followed_calls.clear()
        before = model[0].u.tolist()
        step()
    assert not followed_calls and model[0].u.tolist() != before


LOGITS = np.zeros((1, 4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ctc_loss(LOGITS.swapaxes(0, 1), [[1]], [4], [1]), "batch comes first"),
        (lambda: nn.ctc_loss(LOGITS, [[1, 0]], [4], [2]), "which is the blank"),
        (lambda: nn.ctc_loss(LOGITS, [[3]], [4], [1]), "Label 3 is out of range"),
        (lambda: nn.ctc_loss(LOGITS, [[1]], [5], [1]), "Count of frames 5 is out of range"),
        (lambda: nn.PixelShuffle(2)(pb.ones((1, 4, 2, 2))), "multiple of 4 channels"),
        (lambda: nn.grid_sample(pb.ones((1, 3, 3, 1)), pb.ones((1, 2, 3, 3))), "a grid of"),
        (lambda: nn.SpectralNorm(nn.Linear(None, 2)), "its input size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call().tolist()
