import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, values_of


def normal(*shape):
    return pb.random.normal(shape)


def test_attention_is_a_softmax_of_scaled_products_times_the_values():
    q, k, v = (np.asarray(normal(2, 3, n, 4)) for n in (5, 6, 6))
    shares = np.exp(np.einsum("bhqw,bhkw->bhqk", q, k) / 2)
    assert_close(nn.attention(q, k, v), shares / shares.sum(-1, keepdims=True) @ v)


@pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["plain", "compiled"])
def test_query_that_sees_no_key_gives_zeros_and_finite_gradients(run):
    q, k, v = normal(1, 1, 2, 4), normal(1, 1, 3, 4), normal(1, 1, 3, 4)
    mask = np.array([[True, False, True], [False, False, False]])

    def outputs_and_gradients(q, k, v):
        y, pullback = pb.value_with_pullback(lambda *x: nn.attention(*x, mask), q, k, v)
        return y, pullback(pb.ones_like(y))

    y, gradients = run(outputs_and_gradients)(q, k, v)
    assert y[0, 0, 1].tolist() == gradients[0][0, 0, 1].tolist() == [0] * 4
    assert_close(y[:, :, :1], nn.attention(q[:, :, :1], k[:, :, ::2], v[:, :, ::2]))
    assert all(pb.isfinite(gradient).all() for gradient in gradients)


def test_causal_aligns_the_last_query_with_the_last_key():
    k, v = pb.zeros((1, 1, 3, 1)), pb.asarray([1.0, 2, 6]).reshape(1, 1, 3, 1)
    assert_close(nn.attention(k[:, :, :1], k, v, causal=True).reshape(-1), [3])
    assert_close(nn.attention(k, k, v, causal=True).reshape(-1), [1, 1.5, 3])


def test_each_head_of_the_keys_serves_a_group_of_the_queries_heads():
    q, k, v = normal(2, 6, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)
    expected = nn.attention(q, np.repeat(k, 3, axis=1), np.repeat(v, 3, axis=1))
    assert_close(nn.attention(q, k, v), expected)


def test_leading_axes_broadcast():
    q, k, v = normal(2, 3, 4), normal(5, 1, 6, 4), normal(5, 2, 6, 4)
    expected = nn.attention(np.broadcast_to(q, (5, 2, 3, 4)), np.repeat(k, 2, axis=1), v)
    assert_close(nn.attention(q, k, v), expected)


@pytest.mark.parametrize(("time", "mask"), [(2, None), (1, np.ones((3, 1, 1, 3), bool))])
def test_a_call_that_fails_leaves_the_cache_as_it_was(time, mask):
    cache, x = nn.KeyValueCache(3), np.asarray(normal(1, 1, 2, 4))
    nn.attention(x, x, x, cache=cache)
    before, x = values_of(cache), x[:, :, :time]
    with pytest.raises(pb.PullbackError, match=r"Cache position 3|does not fit scores"):
        np.asarray(nn.attention(x, x, x, mask, cache=cache))
    assert values_of(cache) == before


def test_dropout_drops_weights_and_scales_the_rest():
    q, k = pb.zeros((500, 1)), pb.zeros((4, 1))
    weights = np.asarray(nn.attention(q, k, pb.eye(4), dropout=0.5))
    assert set(weights.flat) == {0, 0.5}
    assert weights.mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": (2, 3, 6, 7)}, pb.ShapeError, r"\(2, 3, 5, 4\) do not fit keys of shape"),
        ({"k": (2, 2, 6, 4), "v": (2, 2, 6, 4)}, pb.ShapeError, "do not fit keys"),
        ({"v": (2, 3, 5, 4)}, pb.ShapeError, "Values of shape"),
        ({"q": (4,)}, pb.ShapeError, "batch, heads, time, width"),
        ({"mask": np.ones((2, 6), bool)}, pb.ShapeError, r"mask\[:, None, None\]"),
        ({"mask": np.ones((5, 6), int)}, pb.DtypeError, "mask != 0"),
    ],
)
def test_attention_names_what_does_not_fit(changes, error, message):
    given = {"q": (2, 3, 5, 4), "k": (2, 3, 6, 4), "v": (2, 3, 6, 4), **changes}
    with pytest.raises(error, match=message):
        nn.attention(**{name: pb.zeros(x) if name != "mask" else x for name, x in given.items()})


@pytest.mark.parametrize("dtype", [pb.bool, pb.float32])
def test_a_mask_that_could_be_for_the_batch_or_the_heads_is_refused(dtype):
    q, mask = pb.ones((2, 2, 3, 4)), pb.ones((2, 3, 3), dtype=dtype)
    with pytest.raises(pb.ShapeError, match=r"mask\[:, None\]"):
        nn.attention(q, q, q, mask)
    for x, allowed in [(q, mask[:, None]), (q, mask[:1]), (q[:1], mask), (q[0], mask)]:
        assert nn.attention(x, x, x, allowed).shape == x.shape
