"""The lowering for a GPU. XLA's own attention stands in for cuDNN's, so that it runs here."""

import jax
import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from pullback._backends import programs
from pullback._backends.xla import hardware, lowering, settings, tensor_cores
from pullback._graph import ops
from pullback._tensor.applying import apply

HALF = pb.bfloat16


@pytest.fixture
def gpu(monkeypatch):
    """Lower as for an A100. Gives the StableHLO of the programs, and the calls of attention."""
    texts, calls = [], []
    real_attention, real_prepared = jax.nn.dot_product_attention, lowering.prepared

    def attention(*arrays, implementation, **options):
        calls.append((implementation, *{x.dtype for x in arrays if x is not None}))
        queries, keys = (x.shape[1] for x in arrays[:2])
        assert queries % 2 == keys % 2 == 0  # What JAX requires for cuDNN.
        assert arrays[3] is None or arrays[3].shape[2:] == (queries, keys)
        if (dtype := arrays[0].dtype) == pb.float16:  # XLA's own takes that only on a GPU.
            return real_attention(*(x.astype(pb.float32) for x in arrays), **options).astype(dtype)
        return real_attention(*arrays, **options)

    def prepared(graph, target):
        graph = real_prepared(graph, hardware.XlaTarget("gpu", (8, 0)))
        types = [jax.ShapeDtypeStruct(*node.type) for node in graph.parameters]
        with settings.tracing():
            traced = jax.jit(lambda *inputs: lowering.evaluate(graph, inputs)).trace(*types)
            texts.extend(traced.lower(lowering_platforms=("cuda",)).as_text().splitlines())
        return graph

    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    monkeypatch.setattr(lowering, "prepared", prepared)
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    return texts, calls


def check(function, *shapes, dtype=HALF):
    """Compare a value and its gradients with the reference's."""
    inputs = [
        pb.asarray(np.random.default_rng(n).normal(size=x), dtype=dtype)
        for n, x in enumerate(shapes)
    ]

    def both(*inputs):
        value, pullback = pb.value_with_pullback(function, *inputs)
        return [value, *pullback(pb.cos(value))]

    with pb.eager():
        pb.random.seed(0)
        expected = both(*inputs)
    pb.random.seed(0)
    for actual, wanted in zip(pb.compile(both)(*inputs), expected, strict=True):
        assert actual.dtype == wanted.dtype
        actual, wanted = (np.asarray(x).astype(float) for x in (actual, wanted))
        assert np.linalg.norm(actual - wanted) < 0.03 * np.linalg.norm(wanted)


def convolve_and_project(x, kernel, weight):
    y = apply(ops.convolution, x, kernel, geometry=ops.Geometry((ops.Window(3),) * 2))
    return nn.MaxPool2d(2)(y) @ weight * 0.1


def products_in(lines):
    return [x for x in lines if "stablehlo.dot_general" in x or "stablehlo.convolution" in x]


def test_half_precision_products_and_their_gradients_take_halves(gpu):
    check(convolve_and_project, (2, 6, 6, 4), (3, 3, 4, 4), (4, 5))
    operands = [line.rpartition(" : ")[2].partition("->")[0] for line in products_in(gpu[0])]
    assert len(operands) == 6
    assert all(types.count("xbf16>") == 2 for types in operands)


@pytest.mark.parametrize(("setting", "word"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_float32_products_are_in_full_precision_unless_jax_is_told_otherwise(gpu, setting, word):
    with jax.default_matmul_precision(setting):
        check(convolve_and_project, (2, 6, 6, 4), (3, 3, 4, 4), (4, 5), dtype=pb.float32)
    products = products_in(gpu[0])
    assert products and all(word in x and ("HIGHEST" in x) == (not setting) for x in products)
    assert not any("select_and_scatter" in line for line in gpu[0])  # It is not deterministic.


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_half_precision_attention_reaches_cudnn_in_both_passes(gpu, batch):
    check(lambda *x: nn.attention(*x, causal=True), *[(*batch, 5, 8)] * 3)
    assert gpu[1] == [("cudnn", HALF)] * 4  # Forward and backward, for the text and for the run.


def penalties(dtype):
    """The second query sees no key, and the third's scores are all moved far down."""
    mask = np.random.default_rng(0).normal(size=(3, 5, 7))
    mask[:, :, 2], mask[:, 1], mask[:, 2] = -np.inf, -np.inf, -49152
    return pb.asarray(mask, dtype=dtype)


LEFT_PADDING = np.arange(7) >= np.array([0, 3]).reshape(2, 1, 1, 1)


@pytest.mark.parametrize(
    ("batch", "queries", "dtype", "options"),
    [
        ((), 2, HALF, {"causal": True}),
        ((), 3, HALF, {}),
        ((2, 3), 7, HALF, {"mask": LEFT_PADDING, "causal": True}),
        ((2, 2, 3), 4, HALF, {"mask": LEFT_PADDING}),
        ((2, 3), 5, HALF, {"mask": penalties}),
        ((2, 3), 5, pb.float16, {"mask": penalties, "dropout": 0.25}),
        ((2, 3), 7, HALF, {"mask": LEFT_PADDING, "causal": True, "dropout": 0.5}),
    ],
)
def test_masks_and_dropout_reach_cudnn_and_keep_their_meaning(gpu, batch, queries, dtype, options):
    options = {name: x(dtype) if callable(x) else x for name, x in options.items()}
    shapes = [(*batch, length, 8) for length in (queries, 7, 7)]
    check(lambda *x: nn.attention(*x, **options), *shapes, dtype=dtype)
    assert set(gpu[1]) == {("cudnn", dtype)}


@pytest.mark.parametrize(("width", "dtype"), [(8, pb.float32), (12, HALF)])
def test_attention_that_cudnn_would_refuse_is_decomposed(gpu, width, dtype, monkeypatch):
    # The CPU cannot run all of these products as halves. tests/gpu_offline checks their dtypes.
    monkeypatch.setattr(tensor_cores, "narrowed", lambda graph: graph)
    check(lambda *x: nn.attention(*x, dropout=0.25), *[(6, width)] * 3, dtype=dtype)
    assert not gpu[1]


class Attend(nn.Module):
    def __call__(self, x):
        return nn.attention(x, 2 * x, x + 1)


def test_mixed_precision_training_gives_every_product_halves(gpu):
    tokens = np.random.default_rng(0).normal(size=(4, 6, 16)).astype(np.float32)
    model = nn.Sequential(nn.Conv1d(16, 16, 1), Attend(), nn.Linear(16, 3))
    batches = [(tokens, (tokens[..., 0] > 0).astype(int))]
    learner = train.Learner(
        model, optim.SGD(lr=0.5), nn.cross_entropy, batches, precision="bfloat16", progress=False
    )
    learner.fit(epochs=1)
    assert set(gpu[1]) == {("cudnn", HALF)}
    own = [line for line in products_in(gpu[0]) if "batching_dims" not in line]  # Not attention's.
    assert own and all(x.rpartition(" : ")[2].partition("->")[0].count("xbf16>") == 2 for x in own)
    assert {x.dtype for x in pb.leaves(model).values()} == {pb.float32}
    assert 0.5 < learner.history[0]["train/loss"] < 1.5
