"""Native solvers, determinants and Cholesky factors, against LAPACK."""

import numpy as np
import pytest

import pullback as pb
from pullback import linalg
from pullback._backends import cpu, programs
from pullback._backends.cpu import threads
from pullback._backends.cpu.target import host


def matrices(size):
    """Full, in need of pivoting at every step, lower, upper and diagonal."""
    random = np.random.default_rng(size)
    full = random.standard_normal((size, size))
    strong = full + 2 * size**0.5 * np.diag(random.choice([-1, 1], size))
    rolled = np.roll(strong, 1, 0) * (1 - np.eye(size) * (size > 2))
    return np.stack([full, rolled, np.tril(strong), np.triu(strong), np.diag(np.diag(strong))])


def everything(a, b, definite):
    return linalg.solve(a, b), *linalg.slogdet(a), linalg.det(a), linalg.cholesky(definite)


def problem(size, columns):
    a = matrices(size)
    b = np.random.default_rng(0).standard_normal((len(a), size, columns))
    return a, b, a @ a.mT + np.eye(size)


@pytest.mark.parametrize(("size", "columns"), [(1, 1), (3, 9), (6, 6), (13, 2), (25, 1), (70, 53)])
def test_results_are_lapacks(size, columns, target):
    a, b, definite = problem(size, columns)
    expected = np.linalg.solve(a, b), *np.linalg.slogdet(a), np.linalg.det(a)
    found = pb.compile(everything)(a, b, definite)
    for ours, theirs in zip(found, [*expected, np.linalg.cholesky(definite)], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("size", "columns"), [(1, 1), (3, 9), (13, 2), (70, 53)])
def test_a_gradient_solves_with_the_same_factors(size, columns, target):
    a, b, _ = problem(size, columns)
    gradient = pb.compile(lambda a, b: pb.gradient(lambda x: (linalg.solve(a, x) ** 2).sum(), b))
    with pb.profile() as profile:
        found = gradient(a, b)
    expected = np.linalg.solve(a.mT, 2 * np.linalg.solve(a, b))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-10)
    assert sum(row.calls for row in profile.rows() if row.name.startswith("lu_factors")) == 1


def test_the_width_of_the_vectors_changes_no_bit(monkeypatch):
    found = []
    for vector_bytes in (32, 64):
        target = host()._replace(vector_bytes=vector_bytes)
        monkeypatch.setattr(
            cpu, "prepare", lambda x, *rest, on=target: cpu.Executable(x, on, *rest)
        )
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        found.append([np.asarray(x).tobytes() for x in pb.compile(everything)(*problem(70, 53))])
    assert found[0] == found[1]


@pytest.mark.parametrize("size", [3, 25])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_results(size):
    a, b, definite = problem(size, 1)
    for x in (a, definite):
        x[0, -1, 0], x[2, 0, 0], x[3, -1, -1] = np.nan, np.inf, -np.inf
    for found in map(np.asarray, pb.compile(everything)(a, b, definite)):
        assert np.isnan(found[[0, 2, 3]]).all()
        assert np.isfinite(found[[1, 4]]).all()


@pytest.mark.parametrize("size", [3, 25])
def test_singular_and_indefinite_matrices_are_found(size):
    a, b, definite = problem(size, 1)
    a[0, -1], a[1, :, 1], a[2, 1, 1], a[3, -1, -1], a[4] = 2 * a[0, 0], 0, 0, 0, 0
    sign, logarithm, determinant = pb.compile(lambda a: (*linalg.slogdet(a), linalg.det(a)))(a)
    assert sign.tolist() == determinant.tolist() == [0] * 5
    assert logarithm.tolist() == [-np.inf] * 5
    solve = pb.compile(linalg.solve)
    for each in a:
        with pytest.raises(ValueError, match="singular"):
            solve(each, b[0])
    definite[1, -1, -1] = 0
    with pytest.raises(ValueError, match="not positive definite"):
        pb.compile(linalg.cholesky)(definite)


def test_a_determinant_does_not_overflow_on_its_way():
    a = np.diag([1e200, -1e200, 1e-200, 1e-200])
    np.testing.assert_allclose(pb.compile(linalg.det)(a), -1, rtol=1e-12)


def test_the_gradient_of_a_determinant_needs_lapack_only_where_that_is_lost():
    nearly = np.arange(9.0).reshape(3, 3) + np.diag([0, 0, 1e-13])
    lost = [np.diag([2.0, 3, 0]), 1e-120 * matrices(3)[1], 1e120 * matrices(3)[1]]
    gradient = pb.compile(lambda a: pb.gradient(lambda a: linalg.det(a).sum(), a))
    for batch, is_native in (([*matrices(3)[:3], nearly], True), ([nearly, *lost], False)):
        with pb.profile() as profile:
            found = np.asarray(gradient(a := np.stack(batch)))
        expected = np.cross(np.roll(a, -1, axis=1), np.roll(a, -2, axis=1))
        assert (abs(found - expected).max((1, 2)) < 1e-13 * abs(expected).max((1, 2))).all()
        assert ("on NumPy" not in profile.table("kernel")) == is_native


def test_a_loop_that_solves_and_sorts_never_returns_to_numpy():
    a, b, _ = problem(6, 1)

    def step(x, a):
        x = pb.cumulative_sum(pb.sort(linalg.solve(a, x)))
        return x, linalg.slogdet(a).logabsdet

    with pb.profile() as profile:
        last, logarithms = pb.compile(lambda x, a: pb.scan(step, x, a))(b[0, :, 0], a)
    assert "NumPy" not in profile.table("kernel")
    x = b[0, :, 0]
    for each in a:
        x = np.sort(np.linalg.solve(each, x)).cumsum()
    np.testing.assert_allclose(last, x, rtol=1e-10)
    np.testing.assert_allclose(logarithms, np.linalg.slogdet(a).logabsdet, rtol=1e-10)


@pytest.mark.parametrize("size", [192, 317])
def test_threads_that_share_a_matrix_change_no_bit(size, target, monkeypatch):
    a, b, _ = problem(size, 3)
    a[4, -1, 0] = a[4, 0, -1] = np.nan

    def solve(a, b):
        return linalg.solve(a, b), *linalg.slogdet(a)

    found, calls = [], []
    for team in map(threads.Team, (1, len(a) + 1)):
        monkeypatch.setattr(threads, "team", lambda team=team: team)
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        with pb.profile() as profile:
            found.append([np.asarray(x) for x in pb.compile(lambda a, b: solve(a, b))(a, b)])
        calls.append(sum(row.calls for row in profile.rows() if row.name.startswith("lu_factors")))
    assert calls[0] == 1 < calls[1]
    expected = np.linalg.solve(a[:4], b[:4]), *np.linalg.slogdet(a[:4])
    for alone, shared, theirs in zip(*found, expected, strict=True):
        np.testing.assert_array_equal(alone, shared)
        np.testing.assert_allclose(shared[:4], theirs, rtol=1e-9, atol=1e-10)
        assert np.isnan(shared[4]).all()


def test_a_loop_may_solve_with_a_large_matrix_that_changes_and_one_that_does_not():
    a, b, _ = problem(200, 1)

    def turn(x, matrix):
        return linalg.solve(a[1], linalg.solve(matrix, x)), None

    expected = b[0]
    for matrix in a:
        expected = np.linalg.solve(a[1], np.linalg.solve(matrix, expected))
    found, _ = pb.scan(turn, pb.asarray(b[0]), pb.asarray(a))
    np.testing.assert_allclose(found, expected, atol=1e-9 * abs(expected).max(), rtol=0)
