"""The reference against plain loops and mathematics, since it is the oracle for the rest."""

import math

import numpy as np
import pytest

import pullback as pb
from pullback._backends import reference
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.passes import decompose
from pullback._graph.types import TensorType
from pullback._tensor.applying import apply
from tests.helpers import assert_close, assert_equal
from tests.samples import COMPUTING, SAMPLES


@pytest.fixture(autouse=True)
def on_the_reference():
    with pb.eager():
        yield


def small(op):
    return [sample for sample in SAMPLES[op] if sample.smooth and sample.inputs[0].size < 2000]


def visits(space, windows):
    """Yield each output place, place within the window and input place, but skip padding."""
    counts = [
        len(range(0, w.before + n + w.after - (w.size - 1) * w.dilation, w.stride))
        for w, n in zip(windows, space, strict=True)
    ]
    for output in np.ndindex(*counts):
        for within in np.ndindex(*(w.size for w in windows)):
            along = zip(output, within, windows, strict=True)
            source = [at * w.stride + tap * w.dilation - w.before for at, tap, w in along]
            if all(0 <= at < n for at, n in zip(source, space, strict=True)):
                yield output, within, source


@pytest.mark.parametrize("op", COMPUTING, ids=str)
def test_rule_gives_the_shape_that_the_schema_promises(op):
    for sample in SAMPLES[op]:
        inputs = sample.inputs
        if op in (ops.real, ops.imag):  # Their samples hold the two parts.
            inputs = [inputs[0] + 1j * inputs[1]]
        types = [TensorType(x.shape, x.dtype) for x in inputs]
        node = op(*(ops.parameter(type=each) for each in types), **sample.attributes)
        value = reference.compute(node, inputs)
        shapes = [x.shape for x in (value if op.has_several_results else [value])]
        assert shapes == [each.shape for each in node.result_types], sample


@pytest.mark.parametrize("op", [op for op in COMPUTING if op.decomposition], ids=str)
def test_composite_op_equals_its_decomposition(op):
    for sample in SAMPLES[op]:
        inputs = [ops.parameter(type=TensorType(x.shape, x.dtype)) for x in sample.inputs]
        whole = op(*inputs, **sample.attributes)
        results = ops.results(whole) if op.has_several_results else [whole]
        graph = decompose(Graph.between(inputs, results), {})
        assert not any(node.op.decomposition for node in graph.nodes)
        expected = reference.compute(whole, sample.inputs)
        actual = graph.evaluate(sample.inputs, reference.compute)
        for pair in zip(actual, expected if op.has_several_results else [expected], strict=True):
            assert_close(*pair)


def test_convolution_equals_plain_loops():
    for sample in small(ops.convolution):
        (x, weight), (windows, groups) = sample.inputs, sample.attributes["geometry"]
        actual = sample()
        expected = np.zeros(actual.shape)
        reads, writes = weight.shape[-2], weight.shape[-1] // groups
        for output, within, source in visits(x.shape[1:-1], windows):
            for channel in range(weight.shape[-1]):
                seen = x[:, *source, channel // writes * reads :][:, :reads]
                expected[:, *output, channel] += (seen * weight[*within, :, channel]).sum(-1)
        assert_close(actual, expected, 1e-4)


def test_max_pool_equals_plain_loops():
    for sample in small(ops.max_pool):
        (x,), actual = sample.inputs, sample()
        expected = np.full(actual.shape, -np.inf, x.dtype)
        for output, _, source in visits(x.shape[1:-1], sample.attributes["windows"]):
            expected[:, *output] = np.maximum(expected[:, *output], x[:, *source])
        assert_equal(actual, expected)


def test_windows_equal_numpys():
    for sample in SAMPLES[ops.windows]:
        axis, window = sample.attributes["axis"], sample.attributes["window"]
        slid = np.lib.stride_tricks.sliding_window_view(*sample.inputs, window.span, axis)
        slid = np.moveaxis(slid, -1, axis + 1)
        assert_equal(sample(), slid[*[slice(None)] * axis, :: window.stride, :: window.dilation])


@pytest.mark.parametrize("op", [ops.scatter, ops.scatter_add], ids=str)
def test_scatter_applies_its_updates_in_order(op):
    for sample in SAMPLES[op]:
        x, indices, updates = sample.inputs
        is_widened = op is ops.scatter_add and x.dtype == np.float32 and indices.size > 1024
        expected = x.astype(np.float64 if is_widened else x.dtype)
        for at in np.ndindex(indices.shape):
            row = expected[min(max(indices[at], 0), len(x) - 1), ...]
            with np.errstate(all="ignore"):
                row[...] = updates[at] if op is ops.scatter else row + updates[at]
        assert_equal(sample(), expected.astype(x.dtype))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for threefry2x32 with 20 rounds.
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(counter, key, expected):
    key, counter = (pb.asarray(low | high << 32, dtype=pb.uint64) for low, high in (key, counter))
    assert divmod(int(apply(ops.threefry, key, counter)), 2**32)[::-1] == expected


@pytest.mark.parametrize("dtype", [pb.int8, pb.uint8, pb.int32, pb.int64, pb.uint64], ids=str)
def test_floats_become_integers_by_truncating_and_saturating(dtype):
    values = [0.9, -0.9, 1.9, -1.9, 127.5, 128, -129, 256, 2.0**31, 2.0**63, 2.0**64, -1e30]
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [min(max(math.trunc(x), least), most) for x in values] + [most, least, 0]
    assert pb.asarray([*values, math.inf, -math.inf, math.nan]).astype(dtype).tolist() == expected


def test_integer_arithmetic_is_defined_everywhere():
    x = pb.asarray([-7, -1, 1, 7])
    assert (x // 0).tolist() == (x % 0).tolist() == [0, 0, 0, 0]
    assert (x ** pb.asarray(-1)).tolist() == [0, -1, 1, 0]
    assert (x ** pb.asarray(-2)).tolist() == [0, 1, 1, 0]
    assert (x << 64).tolist() == [0, 0, 0, 0]
    assert (x >> 64).tolist() == [-1, -1, 0, 0]


def test_chain_is_zero_wherever_its_seed_is():
    seed, slope = pb.asarray([0.0, 0, 2, 2]), pb.asarray([math.inf, math.nan, math.inf, 3])
    assert apply(ops.chain, seed, slope).tolist() == [0, 0, math.inf, 6]


def test_long_float32_sum_keeps_its_accuracy():
    assert_close(pb.full((10**6, 2), 0.1).sum(0), [10**5, 10**5], 1e-6)
