"""Attention in blocks, against the reference's whole scores in float64."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._backends import cpu, programs
from pullback._backends.cpu import threads
from pullback._backends.cpu.target import host
from pullback._graph.ops.attention import attention_gradients
from pullback._tensor.applying import apply_several
from tests.backends.cpu.test_overwriting import run

random = np.random.default_rng(0)


def with_gradients(q, k, v, mask, **options):
    y, pullback = pb.value_with_pullback(lambda *x: nn.attention(*x, mask, **options), q, k, v)
    return y, *pullback(pb.sin(y))


def normal(*shapes, dtype=np.float32):
    return [pb.asarray(random.normal(size=shape).astype(dtype)) for shape in shapes]


def window(queries, keys, reach):
    return abs(np.arange(queries)[:, None] - np.arange(keys)) < reach


def padding(keys, *lengths):
    return np.arange(keys) < np.array(lengths)[:, None, None, None]


# The batch, the heads of queries and of keys, queries, keys, both widths, a mask and options.
CASES = {
    "causal, in parts": (1, 1, 1, 1100, 1100, 8, 8, None, {"causal": True}),
    "awkward": (2, 3, 3, 75, 163, 23, 37, None, {"causal": True}),
    "more queries than keys": (1, 2, 2, 150, 70, 16, 1, None, {"causal": True}),
    "padded, grouped": (3, 4, 2, 40, 200, 16, 16, padding(200, 200, 77, 0), {}),
    "window": (1, 2, 1, 300, 250, 5, 20, window(300, 250, 30), {"dropout": 0.3}),
    "bias": (
        1,
        2,
        2,
        33,
        100,
        1,
        4,
        np.where(window(33, 100, 60), random.random(100), -np.inf),
        {},
    ),
    "by query": (1, 1, 1, 20, 9, 4, 4, random.random((20, 1)) < 0.5, {}),
    "few queries": (
        2,
        4,
        2,
        2,
        190,
        40,
        24,
        padding(190, 100, 190),
        {"causal": True, "dropout": 0.5},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_agree_with_the_whole(name):
    batch, heads, groups, queries, keys, width, value_width, mask, options = CASES[name]
    inputs = normal(
        (batch, heads, queries, width),
        (batch, groups, keys, width),
        (batch, groups, keys, value_width),
    )
    mask = None if mask is None else pb.asarray(mask)
    pb.random.seed(0)
    with pb.eager():
        expected = with_gradients(*(x.astype(pb.float64) for x in inputs), mask, **options)
    pb.random.seed(0)
    actual = pb.compile(lambda *x: with_gradients(*x, **options))(*inputs, mask)
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=3e-6 * abs(np.asarray(wanted)).max())


@pytest.mark.parametrize("name", ["awkward", "few queries"])
def test_blocks_suit_every_vector(name, target):
    test_blocks_agree_with_the_whole(name)


def test_a_query_whose_keys_all_have_the_lowest_float_added_sees_them_equally():
    (q, k, v), mask = normal((5, 4), (90, 4), (90, 3)), pb.full((90,), np.finfo("f").min)
    y, *_, on_v = pb.compile(with_gradients)(q, k, v, mask)
    mean = np.asarray(v).mean(0)
    np.testing.assert_allclose(y, np.broadcast_to(mean, (5, 3)), atol=1e-6)
    np.testing.assert_allclose(on_v, np.broadcast_to(np.sin(mean) * 5 / 90, (90, 3)), atol=1e-6)


def test_dropout_keeps_the_weights_that_a_dropout_layer_would():
    pb.random.seed(3)
    expected = nn.Dropout(0.3)(pb.full((2, 70, 80), 1 / 80))
    pb.random.seed(3)
    attend = pb.compile(lambda *x: nn.attention(*x, dropout=0.3))
    np.testing.assert_allclose(
        attend(pb.zeros((2, 70, 1)), pb.zeros((80, 1)), pb.eye(80)), expected, 1e-6
    )


def test_the_bits_depend_neither_on_the_threads_nor_on_a_cut(monkeypatch):
    inputs, found = normal(*[(1, 1100, 8)] * 3), []
    for team in map(threads.Team, (1, 3)):
        monkeypatch.setattr(threads, "team", lambda team=team: team)
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        found.append(pb.compile(lambda *x: with_gradients(*x, None, causal=True))(*inputs))
    y = pb.compile(nn.attention)(*inputs, causal=True)

    def backward(y, *inputs):
        return apply_several(attention_gradients, pb.sin(y), y, *inputs, causal=True, scale=8**-0.5)

    found.append([y, *pb.compile(backward)(y, *inputs)])
    for each in found[1:]:
        np.testing.assert_array_equal(np.stack(each), np.stack(found[0]))


@pytest.fixture
def graphs(monkeypatch):
    found, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda x, *rest: found.append(x) or prepare(x, *rest))
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    return found


def test_memory_is_linear_in_the_length(graphs):
    length = 2048
    inputs = *normal(*[(1, 2, length, 8)] * 3), pb.asarray(padding(length, 2000))
    pb.compile(lambda *x: with_gradients(*x, causal=True, dropout=0.1))(*inputs)
    assert cpu.Executable(graphs[-1], host()).arena_bytes < length * length


@pytest.mark.parametrize(("dtype", "groups"), [(pb.float32, 4), (pb.bfloat16, 2)])
def test_decoding_neither_copies_the_cache_nor_reads_past_its_length(graphs, dtype, groups):
    q, k, v = (x.astype(dtype) for x in normal((2, 4, 90, 16), *[(2, groups, 90, 16)] * 2))
    expected = np.asarray(nn.attention(q, k, v, causal=True).astype(pb.float32))
    cache = nn.KeyValueCache(5000)
    nn.attention(*(x[:, :, :80] for x in (q, k, v)), causal=True, cache=cache)
    cache.values[90:] = np.nan
    step = pb.compile(lambda cache, *x: nn.attention(*x, causal=True, cache=cache))
    for start, stop in [(80, 88), (88, 89), (89, 90)]:
        rows = [x[:, :, start:stop] for x in (q, k, v)]
        pb.barrier()
        y = np.asarray(step(cache, *rows))
        np.testing.assert_allclose(
            y.astype("f"), expected[:, :, start:stop], atol=1e-5 if dtype == pb.float32 else 0.02
        )

    graph = graphs[-1]
    pairs = {
        number: graph.parameters.index(node.inputs[0])
        for number, node in enumerate(graph.outputs)
        if node.shape == cache.keys.shape
    }
    assert len(pairs) == 2
    executable = cpu.Executable(graph, host(), pairs)
    assert executable.arena_bytes < cache.keys.size
    arrays = [(random.random(x.shape) * 2).astype(x.dtype) for x in graph.parameters]
    assert run(executable, graph, arrays, pairs) == run(
        cpu.Executable(graph, host()), graph, arrays, ()
    )
