"""Every op on the native back end, against the reference."""

import numpy as np
import pytest

import pullback as pb
from pullback._backends import reference
from pullback._graph import ops
from pullback._transforms.autodiff.rules import RULES as VJP_RULES
from tests.samples import COMPUTING, SAMPLES

SUMMING = {
    ops.sum,
    ops.matmul,
    ops.convolution,
    ops.convolution_input_gradient,
    ops.convolution_weight_gradient,
    ops.scatter_add,
    ops.overlap_add,
}
ROUNDING = {ops.logaddexp, ops.softmax, ops.log_softmax, ops.max_pool_spread}
ELIMINATING = {ops.linalg.solve, ops.linalg.det, ops.linalg.slogdet, ops.linalg.cholesky}
ELIMINATING.add(ops.linalg.solve_triangular)
ELIMINATING |= {ops.linalg.cofactors}
COMPOSITE = {ops.attention.__name__, ops.composite.__name__}


@pytest.mark.parametrize(
    "table", [SAMPLES, reference.RULES, VJP_RULES], ids=["sample", "reference", "vjp"]
)
def test_every_op_has_an_entry(table):
    assert [op for op in COMPUTING if op not in table] == []


def allowance(sample, expected):
    """How far rounding may move each element of a float result."""
    epsilon = np.finfo(expected.dtype).eps
    if sample.op in SUMMING:  # The error of a sum follows its terms' sizes, not its own.
        sizes = [
            np.nan_to_num(abs(x), posinf=0) if x.dtype.kind == "f" else x for x in sample.inputs
        ]
        with pb.eager():
            return 8 * epsilon * np.asarray(sample(*map(pb.asarray, sizes)))
    if sample.op in ELIMINATING and expected.dtype == np.float64:  # LAPACK has another order.
        condition = np.minimum(np.linalg.cond(sample.inputs[0]), 1000).max()
        return 4 * epsilon * condition * np.maximum(abs(expected), 1)
    if sample.op.schema.__module__ == ops.fourier.__name__:
        return 4 * epsilon * np.linalg.norm(expected)
    if sample.op in ops.special.FUNCTIONS:  # tests/tensor/test_special.py holds them to less.
        return 16 * epsilon * np.maximum(abs(expected), 1)
    if sample.op in ROUNDING or sample.op.schema.__module__ in COMPOSITE:
        return 8 * epsilon * np.maximum(abs(expected), 1)
    if sample.op.schema.__module__ == ops.elementwise.__name__ and not sample.op.exact:
        return 8 * np.maximum(epsilon * abs(expected), np.finfo(expected.dtype).smallest_subnormal)
    return 0


def mistakes(sample, actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return [f"{sample}: {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"]
    right = actual == expected
    if expected.dtype.kind == "f":
        with np.errstate(all="ignore"):
            right |= np.isfinite(expected) & (abs(actual - expected) <= allowance(sample, expected))
        if sample.op.exact:
            right &= np.signbit(actual) == np.signbit(expected)
        right |= np.isnan(actual) & np.isnan(expected)
    places = [tuple(map(int, place)) for place in np.argwhere(~right)]
    return [
        f"{sample}: {actual[place]!r} at {place}, not {expected[place]!r}, from "
        f"{[x[place].item() for x in sample.inputs if x.shape == expected.shape]}; "
        f"{len(places)} of {expected.size} differ"
        for place in places[:3]
    ]


@pytest.mark.parametrize("op", COMPUTING, ids=str)
def test_native_code_agrees_with_the_reference(op, target):
    samples = SAMPLES[op]
    inputs = [[pb.asarray(x) for x in sample.inputs] for sample in samples]

    def every_sample(inputs):
        return [sample(*tensors) for sample, tensors in zip(samples, inputs, strict=True)]

    with pb.eager():
        expected = [np.asarray(y) for y in every_sample(inputs)]
    before = pb.counters()
    actual = [np.asarray(y) for y in pb.compile(every_sample)(inputs)]
    after = pb.counters()
    assert after.compiled_runs == before.compiled_runs + 1
    assert after.interpreted_runs == before.interpreted_runs
    found = [
        line for each in zip(samples, actual, expected, strict=True) for line in mistakes(*each)
    ]
    assert not found, "\n".join(found)
    for sample, tensors in zip(samples, inputs, strict=True):
        assert [np.asarray(x).tobytes() for x in tensors] == [x.tobytes() for x in sample.inputs]
