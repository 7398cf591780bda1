import copy

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from tests.helpers import assert_close, counting, values_of


def normal(*shape):
    return np.asarray(pb.random.normal(shape))


def test_multihead_attention_equals_its_formula():
    layer, x, memory = nn.MultiheadAttention(6, 2, kdim=4, vdim=4), normal(2, 3, 6), normal(2, 5, 4)
    q, k, v = map(np.asarray, (layer.query(x), layer.key(memory), layer.value(memory)))
    heads = []
    for part in (slice(0, 3), slice(3, 6)):
        shares = np.exp(q[..., part] @ k[..., part].mT / np.sqrt(3))
        heads.append(shares / shares.sum(-1, keepdims=True) @ v[..., part])
    assert_close(layer(x, memory), layer.out_proj(np.concatenate(heads, -1)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_multiplies_each_pair_by_a_complex_phase(interleaved):
    x, positions = normal(2, 3, 4), np.array([[0, 1, 2], [7, 8, 40]])
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * positions[..., None] * [1, 0.1])
    y = np.asarray(nn.rotary(x, positions, base=100, interleaved=interleaved))
    assert_close(y[..., real] + 1j * y[..., imaginary], turned, 1e-4)
    assert_close(nn.rotary(x[0], base=100, interleaved=interleaved), y[0])


def block(**options):
    return nn.TransformerBlock(8, 4, 16, norm_first=True, **options).eval()


@pytest.mark.parametrize("options", [{}, {"rotary": nn.rotary, "num_kv_heads": 2}])
@pytest.mark.parametrize("mask", [None, np.arange(7) != 1, np.linspace(-1, 1, 7)])
def test_pieces_through_a_cache_equal_the_whole_sequence(options, mask):
    layer, x, cache = block(**options), normal(2, 6, 8), nn.KeyValueCache(7)
    pieces = [
        layer(x[:, a:b], mask=mask, causal=True, cache=cache) for a, b in [(0, 3), (3, 4), (4, 6)]
    ]
    whole = layer(x, mask=None if mask is None else mask[:6], causal=True)
    assert_close(pb.concat(pieces, axis=1), whole, 1e-4)
    assert cache.length == 6


def test_without_causal_a_query_sees_all_that_the_cache_holds():
    layer, x, cache = nn.MultiheadAttention(4, 2), normal(1, 5, 4), nn.KeyValueCache(9)
    layer(x[:, :2], cache=cache)
    assert_close(layer(x[:, 2:], cache=cache), layer(x)[:, 2:])


def test_one_program_serves_every_token_and_a_full_cache_is_an_error():
    layer, x, cache = block(rotary=nn.rotary), normal(1, 6, 8), nn.KeyValueCache(6)
    step = pb.compile(lambda token: layer(token, causal=True, cache=cache))
    outputs = [step(x[:, [n]]) for n in range(2)]
    with counting() as counted:
        outputs += [step(x[:, [n]]) for n in range(2, 6)]
    assert (counted.traces, counted.compilations, counted.compiled_runs) == (0, 0, 4)
    assert_close(pb.concat(outputs, axis=1), layer(x, causal=True), 1e-4)

    before = values_of(cache)
    with pytest.raises(IndexError, match="Cache position 6 is out of range"):
        step(x[:, :1])
    assert values_of(cache) == before
    cache.reset()
    assert step(x[:, :1]).tolist() == outputs[0].tolist()


def test_a_new_cache_works_inside_a_scan():
    layer, x, cache = block(rotary=nn.rotary), normal(1, 4, 8), nn.KeyValueCache(4)
    _, outputs = pb.scan(lambda _, row: (0, layer(row[None, None], cache=cache)[0, 0]), 0, x[0])
    assert_close(outputs, layer(x, causal=True)[0], 1e-4)


def test_gradients_pass_through_a_cache():
    layer, x = nn.MultiheadAttention(4, 2), normal(1, 3, 4)

    def last_output(x, cache):
        layer(x[:, :2], cache=cache)
        return layer(x[:, 2:], cache=cache).sum()

    expected = pb.gradient(lambda x: layer(x)[:, 2:].sum(), x)
    assert_close(pb.gradient(lambda x: last_output(x, nn.KeyValueCache(4)), x), expected)


def test_a_lazy_block_gets_the_weights_that_its_size_would_have_given():
    def weights(width):
        pb.random.seed(1)
        layer = copy.deepcopy(nn.TransformerBlock(width, 2, 3, cross_attention=True))
        layer(np.ones((1, 2, 4), "f4"), np.ones((1, 3, 4), "f4"))
        return values_of(layer)

    assert weights(None) == weights(4)


def test_dropout_acts_only_in_training():
    layer, x = nn.MultiheadAttention(4, 2, dropout=0.5), normal(1, 6, 4)
    assert layer(x).tolist() != layer(x).tolist()
    assert layer.eval()(x).tolist() == layer(x).tolist()


def test_a_projection_may_be_replaced_by_any_layer():
    layer, x = nn.MultiheadAttention(4, 2), normal(1, 3, 4)
    expected = layer(x)
    layer.query = nn.Sequential(layer.query)
    assert_close(layer(x), expected)
    assert "Sequential" in repr(layer)


def reused_cache():
    layer, cache = nn.MultiheadAttention(4, 2), nn.KeyValueCache(5)
    layer(normal(1, 1, 4), cache=cache), layer(normal(2, 1, 4), cache=cache)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiheadAttention(6, 4), "width of 6 does not divide into 4 heads"),
        (lambda: nn.MultiheadAttention(None, 4)(normal(1, 2, 6)), "width of 6"),
        (lambda: nn.MultiheadAttention(8, 4, num_kv_heads=3), "do not divide into 3 groups"),
        (lambda: nn.MultiheadAttention(8, 4, batch_first=False), "batch_first cannot be False"),
        (lambda: nn.MultiheadAttention(8, 4, rotary=True), "like nn.rotary"),
        (lambda: block()(normal(2, 3, 7)), r"8.*\(2, 3, 7\)"),
        (lambda: block()(normal(8)), "takes \\(batch, time, features\\)"),
        (lambda: block()(normal(4, 3, 8), mask=np.ones((4, 3, 3), bool)), "batch or the heads"),
        (lambda: block()(normal(2, 3, 8), np.ones((3, 3), bool)), "A mask goes by name"),
        (lambda: block(activation="swish"), "activation must be one of"),
        (reused_cache, "Make a new cache"),
        (lambda: nn.rotary(normal(2, 3)), "even width"),
        (lambda: nn.rotary(normal(3, 2), np.zeros((4, 3))), "Cannot broadcast"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
