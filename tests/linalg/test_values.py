"""`pullback.linalg` against array-api-strict, and on matrices that it cannot take."""

import inspect
import math

import array_api_strict as strict
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pullback as pb
from pullback import linalg
from tests.helpers import assert_close, assert_equal, place

quick = settings(max_examples=20, derandomize=True, deadline=None, database=None)
SIZES = st.sampled_from([3, 2, 4, 1, 0])
BATCHES = st.sampled_from([(), (2,), (2, 1), (0,)])
FLOATS = st.sampled_from(["float64", "float32"])
ORDERS = [1, -1, 2, -2, math.inf, -math.inf]


def drawn(shape, dtype="float64"):
    return np.random.default_rng(shape).uniform(-4, 4, shape).astype(dtype)


@st.composite
def matrices(draw, square=False, sizes=SIZES):
    rows = draw(sizes)
    return drawn((*draw(BATCHES), rows, rows if square else draw(sizes)), draw(FLOATS))


def assert_standard(name, *operands, **options):
    theirs = [strict.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]
    with np.errstate(all="ignore"):
        expected = getattr(strict.linalg, name)(*theirs, **options)
    actual = getattr(linalg, name)(*operands, **options)
    assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for ours, standard in pairs:
        standard = np.from_dlpack(standard)
        assert ours.dtype == standard.dtype
        assert_close(ours, standard, 1e-4 if ours.dtype == pb.float32 else 1e-10)


def test_names_and_arguments_are_the_standards():
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for name in strict.linalg.__all__:
        ours = [each for each in arguments(getattr(linalg, name)) if each[0] != "check"]
        assert ours == arguments(getattr(strict.linalg, name))


@quick
@given(matrices(square=True), st.integers(-2, 6), st.booleans())
def test_functions_of_square_matrices(x, power, upper):
    for name in ("det", "slogdet", "inv"):
        assert_standard(name, x)
    positive = x @ x.mT / 16 + np.eye(x.shape[-1], dtype=x.dtype)
    assert_standard("matrix_power", positive, power)
    assert_standard("cholesky", positive, upper=upper)
    assert_standard("eigh", x + x.mT)
    assert_standard("eigvalsh", x + x.mT)


@quick
@given(matrices(), st.booleans(), st.integers(-5, 5))
def test_functions_of_any_matrices(x, complete, offset):
    assert_standard("qr", x, mode="complete" if complete else "reduced")
    assert_standard("svd", x, full_matrices=complete)
    for name in ("svdvals", "pinv", "matrix_transpose"):
        assert_standard(name, x)
    for name in ("diagonal", "trace"):
        assert_standard(name, x, offset=offset)
        assert_standard(name, x.astype(np.int8), offset=offset)


@quick
@given(matrices(square=True), st.sampled_from([(), (1,), (3, 1, 1)]), SIZES, FLOATS)
def test_solve_broadcasts_and_promotes(a, batch, columns, dtype):
    assert_standard("solve", a, drawn((*batch, a.shape[-1], columns), dtype))
    assert_standard("solve", a, drawn(a.shape[-1:], dtype))


@quick
@given(matrices(sizes=st.integers(1, 4)), st.booleans())
def test_matrix_norms(x, keepdims):
    for ord in ["fro", "nuc", None, *ORDERS]:
        assert_standard("matrix_norm", x, ord=ord, keepdims=keepdims)


@quick
@given(st.data(), FLOATS, st.booleans())
def test_vector_norms(data, dtype, keepdims):
    x = np.round(drawn(data.draw(arrays.array_shapes(max_side=3)), dtype) / 2)
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1) | arrays.valid_tuple_axes(x.ndim))
    for ord in [0, 0.5, 1.5, 3, *ORDERS]:
        assert_standard("vector_norm", x, ord=ord, axis=axis, keepdims=keepdims)


def test_a_high_power_does_not_overflow_a_norm():
    x = pb.asarray([300.0, 400])
    assert_close(linalg.vector_norm(x, ord=20), (300**20 + 400**20) ** (1 / 20))
    assert_close(linalg.vector_norm(x, ord=-20), (300**-20 + 400**-20) ** (-1 / 20))


def test_norms_of_nothing_are_zero():
    for ord in (1, 2, math.inf):
        assert linalg.vector_norm(pb.ones((2, 0)), axis=1, ord=ord).tolist() == [0, 0]
        assert linalg.matrix_norm(pb.ones((2, 0)), ord=ord).tolist() == 0


def test_rank_and_pseudoinverse_drop_small_singular_values():
    x = drawn((2, 5, 2)) @ drawn((2, 2, 4))
    for name in ("matrix_rank", "pinv"):
        assert_standard(name, x)
        assert_standard(name, x, rtol=0.9)
    graded = np.stack([np.diag([1, 1e-2, 1e-4])] * 2)
    assert linalg.matrix_rank(graded, rtol=pb.asarray([1e-1, 1e-3])).tolist() == [1, 2]
    assert_close(linalg.trace(linalg.pinv(graded, rtol=[1e-1, 1e-3])), [1, 101])
    assert linalg.matrix_rank(pb.zeros((2, 2))).tolist() == 0
    assert linalg.matrix_rank(pb.zeros((2, 0))).tolist() == 0


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_products_of_vectors(dtype):
    assert_standard("outer", drawn((3,), dtype), drawn((2,), dtype))
    assert_standard("cross", drawn((2, 1, 3), dtype), drawn((4, 3), dtype))
    assert_standard("cross", drawn((2, 3, 4), dtype), drawn((3, 1), dtype), axis=-2)


def test_integers_count_as_floats_unless_the_answer_is_whole():
    assert_equal(linalg.det([[1, 2], [3, 4]]), np.float32(-2))
    assert_equal(linalg.matrix_power([[1, 1], [1, 0]], 90)[0, 1], np.int64(2880067194370816120))


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_half_precision_keeps_its_dtype_and_does_not_overflow_on_the_way(dtype):
    x = pb.asarray([[4, 2], [2, 2]], dtype=dtype)
    found = [linalg.cholesky(x), linalg.inv(x), linalg.slogdet(x).sign]
    found.append(linalg.vector_norm(pb.asarray([384, 512], dtype=dtype)))
    assert int(linalg.matrix_rank(pb.eye(130, dtype=dtype))) == 130
    assert [y.dtype for y in found] == [dtype] * 4
    assert [y.tolist() for y in found] == [[[2, 0], [1, 1]], [[0.5, -0.5], [-0.5, 1]], 1, 640]


def test_the_bits_do_not_depend_on_the_threads_of_blas():
    x, found = drawn((300, 300)), []
    for threads in (1, 2):
        with threadpoolctl.threadpool_limits(threads), pb.eager():
            found.append(np.asarray(linalg.inv(x)))
    assert_equal(*found)


@pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: linalg.inv(x), "singular"),
        (lambda x: linalg.solve(x, pb.zeros(2)), "singular"),
        (lambda x: linalg.matrix_power(x, -2), "singular"),
        (lambda x: pb.gradient(lambda x: linalg.solve(x, x).sum(), x), "singular"),
        (lambda x: linalg.cholesky(x), "not positive definite"),
    ],
)
def test_a_bad_matrix_is_an_error_at_the_users_line(call, words, run):
    function, good = run(call), np.eye(2)
    assert np.isfinite(function(pb.asarray([good, good]))).all()
    with pytest.raises(ValueError, match=words) as caught:
        np.asarray(function(pb.asarray([good, np.ones((2, 2))])))
    assert f"{place().partition(':')[0]}:{call.__code__.co_firstlineno}" in str(caught.value)


def test_a_failed_step_changes_nothing():
    count = pb.zeros(())

    @pb.compile
    def step(x):
        count[...] += 1
        return linalg.cholesky(x)

    step(pb.eye(2))
    with pytest.raises(pb.PullbackError, match="positive definite"):
        step(-pb.eye(2))
    assert float(count) == 1


def test_only_a_solve_that_runs_can_fail():
    singular = np.ones((2, 2))
    safely = pb.compile(lambda a: pb.cond(linalg.det(a) != 0, linalg.inv, linalg.pinv, a))
    assert_close(safely(singular), singular / 4)

    @pb.compile
    def solve_in_turn(matrices):
        return pb.scan(lambda b, a: (linalg.solve(a, b), None), matrices[0], matrices)[0]

    assert_close(solve_in_turn(np.stack([2 * np.eye(2)] * 3)), np.eye(2) / 4)
    with pytest.raises(ValueError, match="singular"):
        solve_in_turn(np.stack([np.eye(2), singular, np.eye(2)]))


def test_a_singular_matrix_has_a_determinant():
    x = pb.ones((2, 2))
    assert [float(y) for y in (linalg.det(x), *linalg.slogdet(x))] == [0, 0, -math.inf]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["cholesky", "det", "eigh", "inv", "pinv", "qr", "slogdet", "svd"])
def test_a_matrix_that_is_not_finite_gives_nan_and_leaves_the_others_alone(name, bad):
    x = np.stack([np.eye(3) + 1] * 2)
    x[0, 0, 2] = bad
    both, alone = getattr(linalg, name)(x), getattr(linalg, name)(x[1])
    for y, expected in zip(pb.leaves([both]).values(), pb.leaves([alone]).values(), strict=True):
        assert np.isnan(y[0]).all()
        assert_equal(y[1], expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: linalg.inv(x), ValueError, r"inv takes square matrices .* \(2, 3\)"),
        (lambda x: linalg.cholesky(x), ValueError, "cholesky takes square"),
        (lambda x: linalg.svd(x[0]), ValueError, "svd takes matrices"),
        (lambda x: linalg.trace(x[0]), ValueError, "trace takes matrices"),
        (lambda x: linalg.qr(x, mode="r"), ValueError, "'reduced' or 'complete'"),
        (lambda x: linalg.solve(pb.eye(3), x), ValueError, r"pass b\[..., None\]"),
        (lambda x: linalg.solve(pb.eye(3), 1), ValueError, r"right side of shape \(\)"),
        (lambda x: linalg.solve(pb.ones((2, 1, 1)), pb.ones((3, 1, 1))), ValueError, "broadcast"),
        (lambda x: linalg.pinv(x, rtol=[1, 2]), ValueError, "broadcast"),
        (lambda x: linalg.matrix_power(x, 2), ValueError, "matrix_power takes square"),
        (lambda x: linalg.matrix_power(pb.eye(2), 0.5), TypeError, "must be an integer"),
        (lambda x: linalg.matrix_norm(x, ord=3), ValueError, "not 3"),
        (lambda x: linalg.vector_norm(x, ord="fro"), ValueError, "must be a number"),
        (lambda x: linalg.cross(x, x, axis=0), ValueError, "size 3 on axis 0"),
        (lambda x: linalg.outer(x, x), ValueError, "two vectors"),
    ],
)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(pb.ones((2, 3)))
    assert isinstance(caught.value, pb.PullbackError)
