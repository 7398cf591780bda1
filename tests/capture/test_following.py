"""A line that repeats what it did before gives what a first, eager call of it gives."""

import random

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._tensor.following import followed

LAYERS = {}
# Each is one line, so all of its calls look each other up, whatever `n`, `c` and the shapes are.
LINES = [
    lambda x, y, n, c: x * c + y,
    lambda x, y, n, c: c - x / (abs(y) + 1),
    lambda x, y, n, c: x * x + x * y,
    lambda x, y, n, c: 1 / (x * 0 * c + 1) + pb.copysign(y, c),
    lambda x, y, n, c: (abs(x) + 1) ** c,
    lambda x, y, n, c: x ** (n + 1),
    lambda x, y, n, c: pb.tanh(x @ y.T) @ x,
    lambda x, y, n, c: x - x.sum(axis=n % 2, keepdims=True),
    lambda x, y, n, c: (
        x + pb.mean(y, **[{"axis": 0, "keepdims": 1}, {"keepdims": 0, "axis": 0}][n % 2])
    ),
    lambda x, y, n, c: pb.clip(x, **[{"min": c}, {"max": c}][n % 2]),
    lambda x, y, n, c: pb.where(x > c, x, y),
    lambda x, y, n, c: x[n % 2] + y[:, n % 2 :].sum(),
    lambda x, y, n, c: pb.concat([x, y][:: 1 - 2 * (n % 2)])[: len(x)],
    lambda x, y, n, c: pb.roll(x, n, axis=1),
    lambda x, y, n, c: pb.einsum(["ij,ij->ij", "ij,kj->ij"][n % 2], x, y),
    lambda x, y, n, c: nn.softmax(x, axis=n % 2) + nn.gelu(y),
    lambda x, y, n, c: x + pb.random.normal(x.shape, dtype=x.dtype),
    lambda x, y, n, c: LAYERS["linear"][n % 2](x),
    lambda x, y, n, c: LAYERS["norm"].train(n > 0)(x),
    lambda x, y, n, c: setattr(LAYERS["dropout"], "p", n / 4) or LAYERS["dropout"](x),
    lambda x, y, n, c: x + nn.mse_loss(x, y, reduction=["mean", "sum"][n % 2]) / 10,
]


def play(seed, decorator):
    draw, arrays, seen = random.Random(seed), np.random.default_rng(seed), []
    pb.random.seed(seed)
    LAYERS.update(
        linear=[nn.Linear(3, 3), nn.Linear(3, 3, bias=False)],
        norm=nn.BatchNorm(3),
        dropout=nn.Dropout(),
    )
    lines = draw.sample(LINES, k=3)

    @decorator
    def function(x, y, choices):
        def objective(x):
            for line, n, c, is_same in choices:
                x = pb.broadcast_to(lines[line](x, x if is_same else y, n, c), y.shape)
            return (x * y).sum()

        seen.append(None)  # So that it is followed.
        return pb.value_with_gradient(objective, x)

    for _ in range(12):
        x, y = map(pb.asarray, arrays.normal(size=(2, draw.choice([4, 5]), 3)).astype(np.float32))
        choices = [
            (line, draw.randrange(3), draw.choice([0.0, -0.0, 1, 0.5, 2.0]), draw.random() < 0.3)
            for line in range(3)
        ]
        seen += map(np.asarray, [*function(x, y, choices), *pb.leaves(LAYERS).values()])
    return [x for x in seen if x is not None]


@pytest.mark.filterwarnings("ignore:This line has compiled")  # Its shapes and axes do change.
@pytest.mark.parametrize("seed", range(30))
def test_random_lines_give_the_eager_values_gradients_and_state(seed):
    with pb.eager():
        expected = play(seed, lambda function: function)
    # Small work outside `compile` is interpreted, which is quicker to test.
    actual = play(seed, pb.compile if seed < 2 else lambda function: function)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, strict=True)


def test_a_followed_line_still_refuses_bad_operands_and_names_itself():
    def pick(x, index):
        return x[index] @ pb.ones(2)

    line = f"test_following.py:{pick.__code__.co_firstlineno + 1}"
    for _ in range(3):
        assert float(pick(pb.ones((3, 2)), pb.asarray(2))) == 2
    with pytest.raises(IndexError, match=line):
        float(pick(pb.ones((3, 2)), pb.asarray(3)))
    with pytest.raises(pb.ShapeError, match=line):
        pick(pb.ones((3, 3)), pb.asarray(2))


def test_a_function_that_reaches_other_tensors_is_not_followed():
    scale, count = pb.asarray(2.0), pb.asarray(0.0)
    reading = followed(lambda x: x * scale)
    writing = followed(lambda x: (count.__iadd__(x), -x)[1])
    for number in range(1, 5):
        scale[...] = number
        assert float(reading(pb.asarray(1.0))) == number
        assert (float(writing(pb.asarray(1.0))), float(count)) == (-1, number)


def test_a_mode_that_is_set_on_the_class_is_seen(monkeypatch):
    layer, largest = nn.Dropout(0.5), []
    for training in (True, True, False):
        monkeypatch.setattr(nn.Dropout, "training", training)
        largest.append(float(layer(pb.ones(100)).max()))
    assert largest == [2, 2, 1]
