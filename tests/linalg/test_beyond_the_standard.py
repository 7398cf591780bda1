"""Triangular solves, `lstsq`, `expm`, `eig` and `check=False`, against SciPy and NumPy."""

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg
from tests.helpers import assert_close, assert_equal

back_ends = pytest.mark.parametrize("run", [lambda f: f, pb.compile], ids=["numpy", "native"])


def drawn(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@back_ends
@pytest.mark.parametrize("upper", [False, True])
def test_a_triangular_solve_reads_one_triangle(run, upper):
    a, b = drawn(37, 37) + 8 * np.eye(37), drawn(2, 37, 14)
    kept = np.triu(a) if upper else np.tril(a)
    a[kept == 0] = np.nan
    assert_close(run(linalg.solve_triangular)(a, b, upper=upper), np.linalg.solve(kept, b), 1e-12)


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_solve(upper):
    a = drawn(2, 4, 4) @ drawn(2, 4, 4).mT + np.eye(4)
    for b in (drawn(4), drawn(2, 4, 3)):
        found = linalg.cholesky_solve(linalg.cholesky(a, upper=upper), b, upper=upper)
        assert_close(found, np.linalg.solve(a, b), 1e-12)


@back_ends
def test_without_the_check_a_bad_matrix_alone_gives_nan(run):
    a, b = np.stack([4 * np.eye(2), np.diag([1.0, 0])]), np.ones(2)
    calls = [
        (lambda check: linalg.cholesky(a, check=check), 2 * np.eye(2)),
        (lambda check: linalg.inv(a, check=check), np.eye(2) / 4),
        (lambda check: linalg.solve(a, b, check=check), b / 4),
        (lambda check: linalg.solve_triangular(a, b, check=check), b / 4),
        (lambda check: linalg.cholesky_solve(a, b, check=check), b / 16),
    ]
    results = run(lambda: [call(False) for call, _ in calls])()
    for actual, (call, expected) in zip(results, calls, strict=True):
        assert_equal(actual, [expected, expected * np.nan])
        with pytest.raises(ValueError, match=r"singular|not positive definite"):
            call(True).tolist()


def test_a_compiled_loop_goes_on_past_a_failed_factorisation():
    def step(best, variance):
        root = linalg.cholesky(variance * pb.eye(2), check=False)[0, 0]
        return pb.where(root > best, root, best), None

    assert pb.scan(step, pb.asarray(0.0), pb.asarray([4.0, -1, 9, 0]))[0].item() == 3


@pytest.mark.parametrize("a", [drawn(6, 3), drawn(2, 5), drawn(5, 1) * drawn(3)], ids=np.shape)
def test_lstsq(a):
    for b in (drawn(len(a)), drawn(len(a), 2)):
        solution, _, rank, values = np.linalg.lstsq(a, b)
        expected = solution, ((a @ solution - b) ** 2).sum(0), rank, values
        for ours, theirs in zip(linalg.lstsq(a, b), expected, strict=True):
            assert_close(ours, theirs, 1e-12)


def test_lstsq_keeps_an_unscaled_feature_and_leaves_no_residual():
    years = np.float32(2000 + np.arange(1000) % 21)
    line = linalg.lstsq(np.stack([years, years**0], axis=1), 3 * years - 6000)
    assert line.rank == 2 and line.solution.dtype == pb.float32
    np.testing.assert_allclose(line.solution, [3, -6000], rtol=1e-6)
    powers = np.vander(np.linspace(0, 1, 200), 14)
    assert linalg.lstsq(powers, powers.sum(axis=1)).residuals < 1e-24


def test_expm_keeps_a_small_diagonal_beside_a_large_element():
    expected = [[np.e, 1e8 * np.sinh(1)], [0, 1 / np.e]]
    np.testing.assert_allclose(linalg.expm(np.float32([[1, 1e8], [0, -1]])), expected, rtol=1e-6)


def test_lstsq_has_gradients_and_checks_shapes():
    assert pb.check_gradient(lambda a, b: linalg.lstsq(a, b)[:2], drawn(2, 4, 2), drawn(4))
    with pytest.raises(pb.ShapeError, match="right side"):
        linalg.lstsq(drawn(4, 2), drawn(2))


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_expm_of_small_and_large_matrices_in_one_batch(dtype):
    skew = drawn(4, 4) - drawn(4, 4).T
    a = np.stack([0 * skew, drawn(4, 4) / 100, drawn(4, 4) * 3, skew * 30]).astype(dtype)
    a = a * (0.1 + 1j) if dtype == "complex128" else a
    actual, expected = np.asarray(linalg.expm(a)), scipy.linalg.expm(a.astype(complex))
    errors, sizes = (np.linalg.norm(x, axis=(1, 2)) for x in (actual - expected, expected))
    assert actual.dtype == dtype
    assert (errors < 200 * np.finfo(dtype).eps * sizes).all()


def test_expm_has_a_gradient_and_ends_on_any_input():
    a, seed = drawn(3, 3) * 5, drawn(3, 3, 1)[..., 0]
    slope = pb.gradient(lambda a: (linalg.expm(a) * seed).sum(), a)
    assert_close(slope, scipy.linalg.expm_frechet(a.T, seed)[1], 1e-10)
    assert np.isnan(linalg.expm(np.array([[[np.inf]], [[np.nan]]]))).all()
    assert linalg.expm(np.array([[-1e300]])).item() == 0


def test_eig_of_a_real_matrix_is_complex_and_has_gradients():
    values, vectors = linalg.eig(pb.asarray([[0.0, -4], [1, 0]]))
    assert values.dtype == vectors.dtype == pb.complex64
    assert_close(values, [2j, -2j])
    assert_close(vectors, np.array([[2, 2], [-1j, 1j]]) / 5**0.5)
    assert pb.check_gradient(linalg.eig, drawn(4, 4), order=2)
    assert_equal(pb.gradient(lambda a: linalg.eigvals(a).real.sum(), np.eye(2)), np.eye(2))


def test_a_tie_in_eig_gives_nan_and_no_plausible_zero():
    def root(a):
        values, vectors = linalg.eig(a)
        return (vectors * pb.sqrt(values) @ linalg.inv(vectors))[0, 1].real

    assert np.isnan(pb.gradient(root, np.eye(2))).any()
    assert_close(pb.gradient(root, np.diag([1.0, 4.0])), [[0, 1 / 3], [0, 0]])
    squares = pb.hessian(lambda a: (linalg.eigvals(a) ** 2).real.sum(), np.eye(2))
    assert np.isnan(squares).any()
