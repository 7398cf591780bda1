"""Taking a few rows of a value makes only those, and changes no value, gradient or draw."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._graph import ops
from pullback._graph.graph import uncomputed
from pullback._importing.pushdown import Pushdown, last_readers
from pullback._runtime.context import context

BATCH, TIME, HEADS, WIDTH = 3, 9, 2, 8
PADDING = (np.arange(TIME) < np.array([[9], [5], [7]]))[:, None, None]
BIAS = np.linspace(-1, 1, TIME * TIME, dtype=np.float32).reshape(TIME, TIME)


def run(steps, outputs, values):
    """Interpret `{name: (function, *operands)}` as an importer does."""
    last = last_readers([*(operands for _, *operands in steps.values()), outputs])
    pushdown, values = Pushdown(), dict(values)
    with context.changed(numbers_are_constants=True), pushdown.recording():
        for number, (name, (function, *operands)) in enumerate(steps.items()):
            result = function(*[values[x] for x in operands])
            values[name] = pushdown.result(result, number, last.get(name, number))
    return [values[name] for name in outputs]


def heads(x):
    return pb.moveaxis(x.reshape(*x.shape[:2], HEADS, -1), 1, 2)


def rotated(x):
    angles = pb.arange(x.shape[2], dtype=pb.float32)[:, None]
    return x * pb.cos(angles) + pb.concat([-x[..., 2:], x[..., :2]], axis=-1) * pb.sin(angles)


def by_hand(q, k, v):
    return nn.Dropout(0.3)(nn.softmax(q @ k.mT + BIAS)) @ v


def block(attend, take):
    return {
        "h": (lambda x, w: x @ w[0], "x", "w"),
        "q": (lambda h, w: rotated(heads(h @ w[1])), "h", "w"),
        "k": (lambda h, w: heads(h @ w[2]), "h", "w"),
        "a": (lambda q, k: pb.moveaxis(attend(q, k, k), 1, 2), "q", "k"),
        "r": (lambda a, h, w: h + nn.Dropout(0.3)(a.reshape(h.shape) @ w[3]), "a", "h", "w"),
        "n": (lambda r: nn.LayerNorm(WIDTH, elementwise_affine=False)(r), "r"),
        "m": (lambda n, w: nn.gelu(n @ w[4]) + pb.arange(n.shape[1])[:, None], "n", "w"),
        "s": (lambda m, n: n + m / pb.sqrt((m * m).mean(-1, keepdims=True)), "m", "n"),
        "y": (take, "s"),
    }


def operands(batch=BATCH, time=TIME):
    generator = np.random.default_rng(0)
    x, w = (generator.normal(0, 0.4, shape) for shape in [(batch, time, WIDTH), (5, WIDTH, WIDTH)])
    return {"x": pb.asarray(x, dtype=pb.float32), "w": list(pb.asarray(w, dtype=pb.float32))}


def rows_of_products(results):
    """For each product with a weight that the results need, in order."""
    nodes = uncomputed([x._node for x in results])
    return [x.shape[0] for x in nodes if x.op is ops.matmul and len(x.shape) == 2]


def assert_as_eager(steps, outputs, values):
    """Eager ops run at once, so they are always whole."""

    def loss(values):
        return sum(pb.sin(y).sum() for y in run(steps, outputs, values))

    pb.random.seed(0)
    found = pb.leaves(pb.value_with_gradient(loss, values))
    with pb.eager():
        pb.random.seed(0)
        expected = pb.leaves(pb.value_with_gradient(loss, values))
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, atol=2e-5, rtol=1e-4, err_msg=name)


ATTENTIONS = {
    "plain": nn.attention,
    "padded": lambda *x: nn.attention(*x, PADDING, dropout=0.3),
    "causal": lambda *x: nn.attention(*x, causal=True),
    "both": lambda *x: nn.attention(*x, PADDING, causal=True, dropout=0.3),
    "biased": lambda *x: nn.attention(*x, BIAS, causal=True),
    "by hand": by_hand,
}
WHOLE = BATCH * TIME


@pytest.mark.parametrize("attend", ATTENTIONS)
@pytest.mark.parametrize(
    ("take", "count"),
    [(lambda x: x[:, 0], 1), (lambda x: x[:, :2:-4], 2), (lambda x: x[:, [7, 2]], 2)],
)
def test_only_keys_and_values_are_made_for_every_token(attend, take, count):
    steps = block(ATTENTIONS[attend], take)
    assert rows_of_products(run(steps, ["y"], operands())) == [WHOLE] * 2 + [BATCH * count] * 3
    assert_as_eager(steps, ["y"], operands())


def test_a_token_of_each_sample_is_made_alone_after_attention():
    steps = block(ATTENTIONS["both"], lambda x: x[pb.arange(BATCH), [8, 4, 6]])
    assert rows_of_products(run(steps, ["y"], operands())) == [WHOLE] * 3 + [BATCH] * 2
    assert_as_eager(steps, ["y"], operands())


@pytest.mark.parametrize(("other", "narrowed"), [("s", 0), ("m", 0), ("r", 1), ("q", 2), ("h", 3)])
def test_a_value_that_is_also_an_output_stays_whole(other, narrowed):
    steps = block(ATTENTIONS["padded"], lambda x: x[:, -1])
    rows = rows_of_products(run(steps, ["y", other], operands()))
    assert rows == [WHOLE] * (5 - narrowed) + [BATCH] * narrowed
    assert_as_eager(steps, ["y", other], operands())


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x[:, 0] + x[:, 1],
        lambda x: x[:, 1:],
        lambda x: x[..., 0],
        lambda x: nn.softmax(x, axis=1)[:, 0],
        lambda x: (x - x.mean(1, keepdims=True))[:, 0],
        lambda x: pb.cumulative_sum(x, axis=1)[:, -1],
        lambda x: pb.concat([x, x], axis=1)[:, 10],
        lambda x: x[:, ::-1][:, 0],
        lambda x: x.reshape(BATCH, WIDTH, TIME)[:, 0],
    ],
)
def test_ops_that_mix_tokens_read_them_all(take):
    steps = block(nn.attention, take)
    assert rows_of_products(run(steps, ["y"], operands())) == [WHOLE] * 5
    assert_as_eager(steps, ["y"], operands())


def test_products_stay_in_half_precision():
    steps = block(ATTENTIONS["both"], lambda x: x[:, -1])
    with context.changed(products_in=pb.bfloat16):
        pb.random.seed(0)
        [whole, _] = run(steps, ["y", "s"], operands())
        pb.random.seed(0)
        [y] = run(steps, ["y"], operands())
    assert {x.dtype for x in uncomputed([y._node]) if x.op is ops.matmul} == {pb.bfloat16}
    assert rows_of_products([y])[2:] == [BATCH] * 3
    np.testing.assert_allclose(y, whole, atol=0.05)


def test_a_custom_derivative_is_kept():
    reversed_gradient = pb.custom_derivative(lambda x: x + 0)
    pb.derivative_of(reversed_gradient)(lambda x: (x + 0, lambda seed: -seed))
    steps = block(nn.attention, lambda x: reversed_gradient(x)[:, 0])
    assert_as_eager(steps, ["y"], operands())


def test_axes_may_be_free():
    steps, weights = block(ATTENTIONS["causal"], lambda x: x[:, -1]), operands()["w"]
    steps["r"] = (lambda a, h, w: h + a.reshape(h.shape) @ w[3], "a", "h", "w")

    def model(x):
        return run(steps, ["y"], {"x": x, "w": weights})[0]

    graph = pb.graph.trace(model, pb.graph.free(operands()["x"], batch=0, time=1))
    for x in (operands(1, 1)["x"], operands(2, 3)["x"], operands(4, 20)["x"]):
        with pb.eager():
            expected = model(x)
        np.testing.assert_allclose(graph(x), expected, atol=1e-5)
