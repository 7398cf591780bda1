"""The array functions against NumPy."""

import collections
import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest

import pullback as pb
from tests.helpers import assert_close, assert_equal

FLOATS = np.array([-np.inf, -2.5, -1, -0.5, -0.0, 0, 0.3, 1, 1.5, 4, np.inf, np.nan], np.float32)
INTEGERS = np.array([-7, -1, 0, 1, 2, 5], np.int32)
BLOCK = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)

ROUNDING = "floor ceil round trunc"
ARITHMETIC = "add subtract multiply floor_divide remainder maximum minimum"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
LOGIC = "logical_and logical_or logical_xor"


def cases(names, *arrays):
    return [pytest.param(name, arrays, id=f"{name}-{arrays[0].dtype}") for name in names.split()]


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        *cases(
            f"negative abs sign square sqrt exp expm1 log log1p tanh sin cos {ROUNDING}", FLOATS
        ),
        *cases("isnan isinf isfinite logical_not", FLOATS),
        *cases(f"negative abs sign square bitwise_invert isnan isfinite {ROUNDING}", INTEGERS),
        *cases(f"{ARITHMETIC} divide pow {COMPARISONS} {LOGIC}", FLOATS[:, None], FLOATS),
        *cases(f"{ARITHMETIC} {COMPARISONS} {LOGIC}", INTEGERS[:, None], INTEGERS),
        *cases("bitwise_and bitwise_or bitwise_xor", INTEGERS[:, None], INTEGERS),
        *cases("pow bitwise_left_shift bitwise_right_shift", INTEGERS[:, None], INTEGERS[2:]),
        *cases("add multiply maximum bitwise_xor", INTEGERS[:, None] > 0, INTEGERS > 0),
        *cases("clip", FLOATS[:, None, None], FLOATS[:, None], FLOATS),
    ],
)
def test_elementwise_function_equals_numpys(name, arrays):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*arrays)
    assert_equal(getattr(pb, name)(*map(pb.asarray, arrays)), expected)


def test_erf_equals_pythons():
    assert_close(pb.erf(FLOATS), [math.erf(x) for x in FLOATS])


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ],
)
def test_operator_takes_numbers_and_arrays_on_either_side(name):
    function, x, y = getattr(operator, name), np.array([1, 2, 5]), np.array([3, 2, 1])
    for other in (y, 3, np.int64(3), y.tolist()):
        for actual, expected in [
            (function(pb.asarray(x), other), function(x, other)),
            (function(other, pb.asarray(x)), function(other, x)),
        ]:
            assert isinstance(actual, pb.Tensor)
            assert_equal(actual, expected)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, -1, 0.5, 2.0])
def test_power_of_a_number(exponent):
    assert_close(pb.asarray(abs(BLOCK)) ** exponent, abs(BLOCK) ** exponent)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    "name", ["sum", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"]
)
def test_reduction_equals_numpys(name, keepdims):
    x = BLOCK > 0 if name in ("any", "all") else BLOCK
    for axis in [None, 0, -1] + [(2, 0), ()] * (not name.startswith("arg")):
        expected = getattr(np, name)(x, axis=axis, keepdims=keepdims)
        by_function = getattr(pb, name)(x, axis=axis, keepdims=keepdims)
        for actual in (by_function, getattr(pb.asarray(x), name)(axis, keepdims=keepdims)):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)


def test_reductions_at_their_edges():
    empty = pb.zeros((0, 2))
    assert empty.sum(0).tolist() == [0, 0]
    assert (bool(empty.all()), bool(empty.any())) == (True, False)
    assert math.isnan(empty.mean())
    assert math.isnan(pb.ones(1).var(correction=1))
    assert_close(pb.std(BLOCK, correction=1), BLOCK.std(ddof=1))
    assert_equal(pb.sum(np.full(3, 200, np.uint8)), np.uint64(600))
    assert_equal(pb.mean([True, False]), np.float32(0.5))
    assert int(pb.argmin(np.array([0, -128, -128], np.int8))) == 1
    assert int(pb.argmin([1, math.nan, 0])) == int(pb.argmax([1, math.nan, 2])) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "xp.reshape(x, (4, -1))",
        "x.reshape(-1)",
        "x.reshape(6, 4)",
        "x[:0].reshape(-1, 6)",
        "xp.permute_dims(x, (1, -1, 0))",
        "xp.moveaxis(x, 0, -1)",
        "xp.moveaxis(x, (0, 1), (2, 0))",
        "x.T",
        "(x > 0).cumsum()",
        "(x > 0).cumsum(1, dtype=xp.int8)",
        "((x > 0) + 1).prod(-1, keepdims=True)",
        "x.mT",
        "xp.broadcast_to(x[:, :1], (5, 2, 3, 4))",
        "xp.expand_dims(x, axis=-1)",
        "xp.expand_dims(x, axis=(0, 3))",
        "xp.squeeze(x[:1, :1], axis=1)",
        "x[:1, :1].squeeze()",
        "xp.flip(x)",
        "xp.flip(x[:0], axis=(0, 2))",
        "xp.concat([x, x[:, :1], x[:, :0]], axis=-2)",
        "xp.concat([x, x[0]], axis=None)",
        "xp.stack([x, -x], axis=-1)",
        "xp.asarray([[x[0, 0], x[0, 1]], [x[1, 0], x[1, 1]]])",
        "xp.where(x > 0, x, 2)",
        "xp.clip(x, max=0.5)",
        "xp.take(x, [[2, 0], [-1, 1]], axis=1)",
        "xp.take(x, [23, 0])",
        "xp.take(x, [], axis=1)",
        "xp.take_along_axis(x, x.argmax(1, keepdims=True), axis=1)",
        "xp.zeros_like(x)",
        "xp.ones_like(x, dtype=xp.int8)",
        "xp.full_like(x, 7)",
        "xp.full((2, 3), True)",
        "xp.zeros(np.array([2, 3]), dtype=xp.int8)",
        "xp.asarray([np.ones(2), np.ones(2)])",
        "xp.arange(5)",
        "xp.arange(7, -4, -3)",
        "xp.arange(4, 2)",
        "xp.arange(xp.asarray(3))",
        "xp.arange(2**60, 2**60 + 3)",
        "xp.arange(2**63, 2**63 + 3, dtype=xp.uint64)",
        "xp.arange(1, 2, 0.25, dtype=xp.float64)",
        "xp.linspace(-1, 1, 5, dtype=xp.float32)",
        "xp.linspace(0, 1, 4, endpoint=False, dtype=xp.float64)",
        "xp.linspace(3, 4, 1, dtype=xp.float64)",
        "xp.eye(3, 4, k=1, dtype=xp.int32)",
    ],
)
def test_rearranging_and_creating_equal_numpys(expression):
    actual = eval(expression, {"xp": pb, "np": np, "x": pb.asarray(BLOCK)})
    assert isinstance(actual, pb.Tensor)
    assert_equal(actual, eval(expression, {"xp": np, "np": np, "x": BLOCK}))


@pytest.mark.parametrize("left", [(4,), (3, 4), (0, 4), (2, 3, 4), (5, 1, 3, 4)], ids=str)
@pytest.mark.parametrize("right", [(4,), (4, 2), (2, 4, 6), (1, 1, 4, 1)], ids=str)
def test_matmul_equals_numpys(left, right):
    x, y = (np.arange(math.prod(shape)).reshape(shape) for shape in (left, right))
    assert_equal(pb.asarray(x) @ pb.asarray(y), x @ y)


def test_promotion_within_a_kind_follows_numpy():
    kinds = [[pb.bool, pb.int8, pb.int16, pb.int64, pb.uint8, pb.uint32], [pb.float32, pb.float64]]
    for first, second in (pair for kind in kinds for pair in itertools.product(kind, kind)):
        result = pb.maximum(pb.ones(1, dtype=first), pb.ones(1, dtype=second))
        assert result.dtype == np.promote_types(first, second)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        (pb.float32, np.ones(1, np.int64), pb.float32),
        (pb.float32, np.float64(2), pb.float32),
        (pb.float64, 0.1, pb.float64),
        (pb.int8, 1, pb.int8),
        (pb.int64, 0.5, pb.float32),
        (pb.bool, 1, pb.int64),
        (pb.uint8, True, pb.uint8),
        (pb.bfloat16, 0.1, pb.bfloat16),
        (pb.bfloat16, np.ones(1, np.int64), pb.bfloat16),
        (pb.bfloat16, np.ones(1, np.float16), pb.float32),
        (pb.float16, np.ones(1, np.float32), pb.float32),
        (pb.bfloat16, np.ones(1), pb.float64),
    ],
)
def test_promotion_across_kinds_keeps_the_floats_width(dtype, other, expected):
    assert (pb.ones(1, dtype=dtype) * other).dtype == expected


def test_number_need_not_fit_the_integers_that_it_divides_or_is_compared_with():
    pixels = np.array([0, 128, 255], np.uint8)
    assert_equal(pb.asarray(pixels) / 256, np.float32([0, 0.5, 255 / 256]))
    for name, number in itertools.product(COMPARISONS.split(), (-1, 255, 256, 2**70)):
        expected = [getattr(np, name)(float(x), float(number)) for x in pixels]
        assert_equal(getattr(pb, name)(pb.asarray(pixels), number), expected)


@pytest.mark.parametrize("default", [pb.float32, pb.float64], ids=str)
def test_python_floats_make_the_default_float(default):
    pb.set_default_float(default)
    made = [pb.asarray(0.1), pb.asarray([1, 0.5]), pb.zeros(1), pb.full(1, 0.5), pb.arange(2.0)]
    made += [pb.eye(1), pb.linspace(0, 1, 2), pb.arange(2) / 2, pb.exp(1), pb.random.normal()]
    assert {x.dtype for x in made} == {default}
    assert float(made[0]) == float(default.type(0.1))
    assert pb.asarray(np.zeros(1)).dtype == pb.float64


def test_floats_saturate_as_integers_whichever_way_they_are_converted():
    x = np.array([1e10, -1e10, np.nan, -1.9])
    for converted in (pb.asarray(x, dtype=pb.int8), pb.asarray(x).astype(pb.int8)):
        assert converted.tolist() == [127, -128, 0, -1]


def test_tensor_shares_no_memory_with_arrays():
    array = np.arange(6.0).reshape(2, 3).astype(">f8")
    x = pb.asarray(array.T[::-1])
    doubled = x * 2
    array[:] = 0
    copied = np.asarray(x)
    copied[:] = 0
    assert x.tolist() == (doubled / 2).tolist() == [[2, 5], [1, 4], [0, 3]]


def test_change_in_place_reaches_that_one_object():
    x = pb.asarray([1.0, 2])
    same, others = x, [x[:], +x, x.reshape(2), copy.copy(x), copy.deepcopy(x), x.astype(x.dtype)]
    x += np.ones(2)
    assert_equal(same, np.float32([2, 3]))
    assert [other.tolist() for other in others] == [[1, 2]] * len(others)


def test_reading_as_python_values():
    x = pb.asarray(2.5) * 1
    assert (float(x), int(x), bool(x), x.item(), f"{x:.2f}") == (2.5, 2, True, 2.5, "2.50")
    assert (complex(x), 2.5 in x, 3 in pb.eye(2)) == (2.5, True, False)
    assert "abc"[pb.asarray(1)] == "b"
    assert [row.tolist() for row in pb.eye(2)] == [[1, 0], [0, 1]]
    assert repr(pb.arange(2)) == "Tensor([0, 1], dtype=int64)"
    assert_equal(pickle.loads(pickle.dumps(-pb.asarray(BLOCK))), -BLOCK)


def test_numpys_functions_read_tensors():
    x = pb.asarray(BLOCK)
    assert_equal(np.mean(x, axis=0), BLOCK.mean(0))
    assert_equal(np.stack(collections.deque([x, x])), [BLOCK, BLOCK])


def test_integers_to_a_negative_power_are_refused():
    with pytest.raises(pb.DtypeError, match=r"-1\.0"):
        pb.arange(1, 3) ** -1
    assert (pb.arange(1, 3) ** -1.0).tolist() == [1, 0.5]


def test_a_factor_beyond_float16_is_not_rounded_to_zero_or_infinity():
    large, small = (pb.asarray([value], dtype=pb.float16) for value in (60_000, 0.125))
    results = [large / 100_000, large * 1e-8, 80_000 * small, 120_000 / large, large * 0]
    for result, expected in zip(results, [0.6, 6e-4, 10_000, 2, 0], strict=True):
        assert result.dtype == pb.float16 and result.item() == float(np.float16(expected))
