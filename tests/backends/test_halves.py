"""float16 and bfloat16: every op computes in float32 and rounds once, on both back ends."""

import dataclasses

import numpy as np
import pytest

import pullback as pb
from pullback._graph import ops
from tests.helpers import assert_equal
from tests.samples import COMPUTING, SAMPLES

both_halves = pytest.mark.parametrize("half", [pb.float16, pb.bfloat16], ids=str)
both_back_ends = pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["numpy", "native"])


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def assert_same_floats(actual, expected):
    """NaNs may differ in their payloads, but zeros not in their signs."""
    assert actual.dtype == expected.dtype
    actual, expected = cast(actual, np.float32), cast(expected, np.float32)
    assert_equal(actual, expected)
    assert_equal(np.signbit(actual), np.signbit(expected))


@both_halves
def test_every_half_widens_exactly(half, target):
    x = np.arange(2**16, dtype=np.uint16).view(half)
    wide = pb.compile(lambda x: x.astype(pb.float32))(pb.asarray(x))
    assert_same_floats(wide, cast(x, np.float32))


@both_halves
def test_float32_rounds_to_the_nearest_half_and_ties_to_even(half, target):
    high = np.arange(2**20, dtype=np.uint32) << 12  # Every tie of both dtypes is among these.
    x = np.concatenate([high - 1, high, high + 1]).view(np.float32)
    assert_same_floats(pb.compile(lambda x: x.astype(half))(pb.asarray(x)), cast(x, half))


def float32_sample(op):
    """The op's first small sample in float32, or None."""
    fitting = (
        sample
        for sample in SAMPLES[op]
        if sample.smooth
        and any(x.dtype == np.float32 and 1 < x.size < 2000 for x in sample.inputs)
        and "dtype" not in sample.attributes
    )
    return next(fitting, None)


@both_halves
@both_back_ends
def test_each_op_gives_its_float32_result_rounded_once(half, run):
    def with_floats(sample, convert):
        inputs = tuple(convert(x) if x.dtype == np.float32 else x for x in sample.inputs)
        return dataclasses.replace(sample, inputs=inputs)

    samples = [sample for sample in map(float32_sample, COMPUTING) if sample]
    assert {ops.sum, ops.matmul, ops.convolution, ops.pad} <= {sample.op for sample in samples}
    narrow = [with_floats(sample, lambda x: cast(x, half)) for sample in samples]
    wide = [with_floats(sample, lambda x: cast(cast(x, half), np.float32)) for sample in samples]
    inputs = [[pb.asarray(x) for x in sample.inputs] for sample in narrow + wide]
    results = run(lambda inputs: [f(*x) for f, x in zip(samples * 2, inputs, strict=True)])(inputs)
    for sample, actual, expected in zip(samples, results, results[len(samples) :], strict=False):
        dtype = half if expected.dtype == pb.float32 else expected.dtype
        assert actual.dtype == dtype, sample
        np.testing.assert_array_equal(
            cast(actual, float), cast(cast(expected, dtype), float), str(sample)
        )


@both_halves
@both_back_ends
def test_a_fused_chain_rounds_after_every_op(half, run):
    x = cast(np.random.default_rng(0).normal(size=(5, 19)), half)
    third = np.asarray(1 / 3, half)
    assert_same_floats(run(lambda x: (x * (1 / 3) + x) * x)(pb.asarray(x)), (x * third + x) * x)


@both_halves
@both_back_ends
def test_sums_and_means_accumulate_in_float32(half, run):
    def totals(x):
        return x[:4096].sum(), x[:4096] @ x[:4096], x.mean(), (x * 300).std()

    results = run(totals)(pb.ones(100_000, dtype=half))
    assert [(y.dtype, float(y)) for y in results] == [(half, n) for n in (4096, 4096, 1, 0)]


@both_halves
@both_back_ends
def test_conversions_to_and_from_every_dtype(half, run):
    others = [pb.bool, pb.int8, pb.uint32, pb.int64, pb.float16, pb.bfloat16, pb.float64]
    x = np.array([0, 1, 3, 100])

    def there_and_back(x):
        return [x.astype(dtype).astype(half) for dtype in others], (x * 100).astype(pb.int8)

    results, saturated = run(there_and_back)(pb.asarray(x, dtype=half))
    assert [y.tolist() for y in results] == [x.astype(dtype).tolist() for dtype in others]
    assert saturated.tolist() == [0, 100, 127, 127]


@both_halves
@both_back_ends
def test_gradients_have_the_dtype_of_their_input(half, run):
    def loss(w, x):
        return pb.sum(pb.tanh(x @ w.astype(half)).astype(pb.float32))

    w, x = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 4, 4)).astype(np.float32)
    dw, dx = run(lambda w, x: pb.gradient(loss, w, x))(pb.asarray(w), pb.asarray(x, dtype=half))
    assert (dw.dtype, dx.dtype) == (pb.float32, half)
    slope = 1 - np.tanh(x @ w) ** 2
    np.testing.assert_allclose(dw, x.T @ slope, atol=2 * pb.finfo(half).eps)
    np.testing.assert_allclose(cast(dx, float), slope @ w.T, atol=2 * pb.finfo(half).eps)


@both_halves
@both_back_ends
def test_bodies_of_loops_and_branches_round_too(half, run):
    def total(x):
        def step(state, each):
            return pb.cond(each > 0, lambda: state + each, lambda: state), state

        return pb.scan(step, pb.zeros((), dtype=half), x)[0]

    limit = 2 / pb.finfo(half).eps  # Past this, adding 1 rounds back down.
    x = pb.asarray([limit, 1, -1, 1], dtype=half)
    value, gradient = run(lambda x: pb.value_with_gradient(total, x))(x)
    assert (value.dtype, float(value), gradient.tolist()) == (half, limit, [1, 1, 0, 1])


def test_the_gradient_of_a_long_running_product_does_not_gather_roundings():
    x = (1 + 0.001 * np.random.default_rng(0).standard_normal(5000)).astype(np.float16)
    found = pb.gradient(lambda x: pb.cumulative_prod(x).sum(), pb.asarray(x))
    expected = np.cumprod(x, dtype=float)[::-1].cumsum()[::-1] / x
    np.testing.assert_allclose(np.asarray(found), expected, rtol=2e-3)
