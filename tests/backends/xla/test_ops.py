"""Every op through XLA, against the reference."""

import dataclasses

import numpy as np
import pytest

import pullback as pb
from pullback._backends import programs
from pullback._backends.xla.lowering import RULES
from pullback._backends.xla.memory import DeviceBuffer
from pullback._graph import ops
from pullback._graph.node import OPS
from pullback._graph.ops import Window
from pullback._graph.passes import INLINED
from pullback._tensor.applying import apply
from tests.backends.test_ops import SUMMING, allowance
from tests.helpers import assert_equal
from tests.samples import COMPUTING, SAMPLES

NEVER_MET = {ops.parameter, ops.identity, ops.without_derivative, *INLINED}
NEVER_MET |= {ops.checked, ops.checked_finite}
SIGNED_ZEROS = {ops.divide, ops.floor_divide, ops.remainder, ops.negative, ops.round, ops.trunc}
# In units of the last place. XLA's own formulas, such as that of sinh, lose more than libm's.
ROUNDING = {np.dtype("float32"): 16, np.dtype("float64"): 512}


def test_every_op_has_a_rule_or_a_decomposition_or_runs_on_the_host():
    missing = [op for op in OPS.values() if not (op in RULES or op.decomposition or op.on_host)]
    assert set(missing) <= NEVER_MET


def flushed(x):
    """XLA on a CPU takes numbers below the smallest normal one as zero."""
    if x.dtype.kind != "f":
        return x
    return np.where(abs(x) <= np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)


def mistakes(sample, actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), sample
    right = flushed(actual) == flushed(expected)
    if expected.dtype.kind == "f":
        allowed = allowance(sample, expected)
        if not (sample.op.exact or sample.op in SUMMING):
            scale = np.maximum(abs(expected), sample.op.on_host)
            allowed = np.maximum(
                allowed, ROUNDING[expected.dtype] * np.finfo(scale.dtype).eps * scale
            )
        right |= np.isfinite(expected) & (abs(actual - expected) <= allowed)
        if sample.op in SIGNED_ZEROS:
            right &= np.signbit(actual) == np.signbit(expected)
        right |= np.isnan(actual) & np.isnan(expected)
    places = [tuple(map(int, place)) for place in np.argwhere(~right)]
    return [
        f"{sample}: {actual[place]!r} at {place}, not {expected[place]!r}, from "
        f"{[x[place].item() for x in sample.inputs if x.shape == expected.shape]}"
        for place in places[:3]
    ]


@pytest.mark.parametrize("op", COMPUTING, ids=str)
def test_xla_agrees_with_the_reference(op):
    samples = [dataclasses.replace(x, inputs=tuple(map(flushed, x.inputs))) for x in SAMPLES[op]]
    inputs = [[pb.asarray(x) for x in sample.inputs] for sample in samples]

    def every_sample(inputs):
        return [sample(*tensors) for sample, tensors in zip(samples, inputs, strict=True)]

    with pb.eager():
        expected = [np.asarray(y) for y in every_sample(inputs)]
    results = pb.compile(every_sample)(inputs)
    if op in RULES:
        assert any(isinstance(y._node.value, DeviceBuffer) for y in results)
    with np.errstate(all="ignore"):
        triples = zip(samples, map(np.asarray, results), expected, strict=True)
        found = [line for each in triples for line in mistakes(*each)]
    assert not found, "\n".join(found)


def test_the_logarithm_of_a_power_of_two_is_whole():
    exponents = np.arange(-100, 100, dtype=np.float32)
    assert pb.compile(pb.log2)(2**exponents).tolist() == exponents.tolist()


def test_a_long_reduction_of_a_product_is_right():
    """jaxlib 0.10.2 gets this wrong with its default options."""
    x = np.zeros((32769, 3), np.float32)
    x[:, 0] = np.arange(32769)
    squares = pb.compile(lambda x: ((y := x @ pb.eye(3)) * y).sum(-1))(x)
    np.testing.assert_allclose(np.asarray(squares), x[:, 0] ** 2, rtol=1e-6)


def test_the_gradient_of_a_split_is_one_concatenation():
    def gradient(x):
        return pb.gradient(lambda x: (x[:, :2] * x[:, 4:]).sum() + (x[:, 2:4] ** 2).sum(), x)

    def in_order(x):
        return pb.gradient(lambda x: sum((n + 1) * part.sum() for n, part in enumerate(x)), x)

    x = np.arange(18.0).reshape(3, 6)
    assert_equal(pb.compile(gradient)(x), np.hstack([x[:, 4:], 2 * x[:, 2:4], x[:, :2]]))
    assert_equal(pb.compile(in_order)(x), np.ones((3, 6)) * [[1], [2], [3]])
    program = next(reversed(programs.compiled._programs.values())).executable
    assert " pad(" not in program._executables[-1].compiled.as_text()


@pytest.mark.parametrize("window", [Window(40, 3), Window(4, 4), Window(33, 1, 2)])
def test_long_and_tiling_windows(window):
    def there_and_back(x):
        patches = apply(ops.windows, x, axis=1, window=window)
        return patches, apply(ops.overlap_add, patches, axis=1, window=window, length=72)

    x = pb.arange(288.0).reshape(2, 72, 2)
    with pb.eager():
        expected = there_and_back(x)
    for actual, wanted in zip(pb.compile(there_and_back)(x), expected, strict=True):
        assert_equal(actual, wanted)
