"""Complex tensors against NumPy's, on each back end, and their gradients."""

import contextlib

import numpy as np
import pytest

import pullback as pb
from pullback import linalg, nn, optim
from pullback._tensor import elementwise
from tests.helpers import assert_close, assert_equal


def drawn(*shape, dtype=np.complex128):
    real, imag = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imag).astype(dtype)


@pytest.fixture(params=["numpy", "cpu", "xla"])
def run(request):
    """Return a function that runs another on arrays, on one back end."""

    def run(function, *arrays):
        place = pb.device("xla-cpu") if request.param == "xla" else contextlib.nullcontext()
        with place, pb.eager() if request.param == "numpy" else contextlib.nullcontext():
            return pb.compile(function)(*map(pb.asarray, arrays))

    return run


UNARY = """abs acos acosh angle asin asinh atan atanh conj cos cosh exp expm1 imag log log10 log1p
log2 negative real reciprocal sign sin sinh sqrt square tan tanh""".split()  # noqa: SIM905
both_widths = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def assert_all_close(actual, expected, dtype):
    tolerance = 32 * np.finfo(dtype).eps
    for name, theirs in expected.items():
        ours = np.asarray(actual[name])
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
        np.testing.assert_allclose(ours, theirs, tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [("numpy", "c8"), ("cpu", "c8"), ("cpu", "c16"), ("xla", "c8")],
    indirect=["run"],
)
def test_functions_of_each_element(run, dtype):
    z = (drawn(40, 1) * [1e-3, 0.3, 1, 4]).astype(dtype)
    actual = run(lambda z: {name: getattr(elementwise, name)(z) for name in UNARY}, z)
    expected = {name: getattr(np, name)(z.astype(np.clongdouble)) for name in UNARY}
    expected["log1p"] = 2 * np.arctanh(
        z.astype(complex) / (2 + z.astype(complex))
    )  # NumPy's rounds.
    assert_all_close(actual, expected, dtype)
    assert {x.dtype for x in actual.values()} == {np.dtype(dtype), np.finfo(dtype).dtype}


def test_the_sign_of_zero_chooses_the_side_of_a_branch_cut():
    sizes = [-2, -0.5, 0.5, 2]
    z = np.array(
        [complex(*p) for x in sizes for zero in (0.0, -0.0) for p in [(x, zero), (zero, x)]]
    )
    names = ["sqrt", "log", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
    actual = pb.compile(lambda z: {name: getattr(pb, name)(z) for name in names})(z)
    assert_all_close(actual, {name: getattr(np, name)(z) for name in names}, np.complex128)


def test_large_and_small_numbers_neither_overflow_nor_vanish():
    z = np.array([3e37 + 2e37j, -2e-30 + 1e-30j, 50 + 1j, 1e20j], np.complex64)

    def functions(xp, z):
        found = {name: getattr(xp, name)(z) for name in ("abs", "sqrt", "log", "asinh", "atanh")}
        return found | {"divide": z / (2 * z.conj()), "tanh": xp.tanh(z[1:3])}

    actual = pb.compile(lambda z: functions(pb, z))(z)
    assert_all_close(actual, functions(np, z.astype(complex)), np.complex64)


def everything_else(xp, z, w):
    written = z.copy()
    written[xp.asarray([2, 0])] = w[:2] * 1j
    return {
        "arithmetic": (z + 1) * (w - 2j) / (w + 0.5),
        "powers": z**w + z**2 + z**-1 + 2**w,
        "zero power": xp.zeros_like(z) ** xp.asarray([0, 1, 2, 3]),
        "compared": xp.stack([z == z, z != w, z == z.real]),
        "rounded": xp.round(z * 3),
        "chosen": xp.where(z.real > 0, z, 1.5),
        "truth": xp.astype(z * xp.asarray([0, 1, 1j, 0]), xp.bool),
        "moved": xp.concat([xp.flip(z, axis=0).T, xp.roll(w, 1, axis=1).T])[1::2],
        "taken": z[xp.asarray([2, 2, 0])],
        "written": written,
        "padded": xp.pad(z, 1),
        "product": z @ w.T,
        "einsum": xp.einsum("ij,kj->ik", z, w.real),
        "vecdot": xp.vecdot(z, w),
        "reduced": xp.stack([xp.sum(z, axis=0), xp.mean(z, axis=0), xp.prod(z, axis=0)]),
        "spread": xp.stack([xp.var(z), xp.std(z)]),
        "running": xp.cumulative_sum(z, axis=1) + xp.cumulative_prod(w, axis=1),
        "finite": xp.stack(
            [
                f(z + xp.asarray([0, np.inf, complex(0, np.nan), 0]))
                for f in (xp.isnan, xp.isinf, xp.isfinite)
            ]
        ),
    }


def test_arithmetic_indexing_products_and_totals(run):
    z, w = drawn(3, 4), drawn(3, 4, 1)[..., 0]
    actual = run(lambda z, w: everything_else(pb, z, w), z, w)
    assert_all_close(actual, everything_else(np, z, w), np.complex128)


def test_loops_and_branches_carry_complex_values(run):
    def orbit(c):
        last, path = pb.scan(lambda z, _: (z * z + c, z), pb.zeros_like(c), pb.arange(4))
        grown = pb.while_loop(lambda z: abs(z).max() < 9, lambda z: z * (1 + 1j), c)
        return path, pb.cond(abs(last).sum() > 0, lambda: last, lambda: c), grown

    c, path = drawn(3) / 2, [np.zeros(3, complex)]
    for _ in range(4):
        path.append(path[-1] ** 2 + c)
    grown = next(z for n in range(99) if abs(z := c * (1 + 1j) ** n).max() >= 9)
    for actual, expected in zip(run(orbit, c), (path[:-1], path[-1], grown), strict=True):
        assert_close(actual, expected, 1e-12)
    assert pb.check_gradient(orbit, c)
    slope = run(lambda c: pb.gradient(lambda c: orbit(c)[2].real.sum(), c), c)
    assert_close(slope, np.conj(grown / c), 1e-12)


def test_promotion_keeps_the_width_of_the_tensors():
    single, double = pb.ones(2), pb.ones(2, dtype=pb.float64)
    assert (single * 1j).dtype == pb.asarray(1j).dtype == (pb.arange(2) + 1j).dtype == pb.complex64
    assert (double * 1j).dtype == (double + single * 1j).dtype == pb.complex128
    assert (pb.ones(2, dtype=pb.bfloat16) * 1j).dtype == (single * 1j * 0.5).dtype == pb.complex64
    assert (double * 0.1j).tolist() == [0.1j, 0.1j]
    assert complex(pb.asarray(1 + 2j)) == 1 + 2j
    assert pb.finfo(pb.complex64) == pb.finfo(pb.float32)
    assert pb.can_cast(pb.float32, pb.complex64)
    assert not pb.can_cast(pb.complex64, pb.float64)
    assert pb.linspace(0, 2j, 3).tolist() == [0, 1j, 2j]
    assert pb.unique_values(pb.asarray([1j, 1, 1j, -1j])).tolist() == [-1j, 1j, 1]
    assert pb.isin(pb.asarray([1j, 2]), pb.asarray([1j])).tolist() == [True, False]
    pb.set_default_float(pb.float64)
    assert pb.asarray([1, 1j]).dtype == pb.complex128


def store(z):
    x = pb.zeros(2)
    x[:] = z
    return x


def test_a_write_into_a_part_is_not_lost_in_silence():
    z = pb.asarray([1j, 2])
    with pytest.raises(pb.PullbackError):
        z.real[0] = 1


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z.astype(pb.float32),
        lambda z: pb.asarray(np.asarray(z), dtype=pb.float32),
        store,
        lambda z: z < 1,
        lambda z: z // 2,
        lambda z: pb.gradient(pb.sum, z),
        *(pb.max, pb.argmax, pb.argmin, pb.sort, pb.floor, pb.erf, pb.signbit, nn.relu, nn.softmax),
    ],
)
def test_nothing_drops_an_imaginary_part_or_orders_complex_numbers(function):
    with pytest.raises(pb.DtypeError, match=r"complex|Cannot make"):
        function(pb.asarray([1j, 2]))


def test_losses_measure_the_size_of_a_difference():
    z, target = pb.asarray([3 + 4j, 1j]), pb.asarray([0, 1j])
    assert (nn.mse_loss(z, target).item(), nn.l1_loss(z, target).item()) == (12.5, 2.5)


def test_a_gradient_holds_those_of_the_two_parts():
    z = pb.asarray(3 + 4j)
    assert pb.gradient(lambda z: (z * z.conj()).real, z).item() == 6 + 8j
    assert pb.gradient(lambda z: (z * z).imag, z).item() == 8 + 6j
    assert pb.gradient(abs, 0j).item() == 0
    assert_close(pb.gradient(abs, 0.3 + 0.4j), 0.6 + 0.8j, 1e-15)
    assert_close(pb.gradient(lambda x: pb.exp(1j * x).imag, pb.asarray(1.0)), np.cos(1))


@pytest.mark.parametrize("name", UNARY)
def test_gradients_of_each_element_to_second_order(name):
    assert pb.check_gradient(getattr(elementwise, name), drawn(2), order=2)


def test_gradients_of_everything_else():
    def smooth(z, w):
        return {
            k: x for k, x in everything_else(pb, z, w).items() if k not in ("zero power", "finite")
        }

    assert pb.check_gradient(smooth, drawn(9, 4), drawn(9, 4, 1)[..., 0])


def factorised(a, b, tall):
    definite = a @ a.conj().mT + pb.eye(a.shape[-1])
    lower = linalg.cholesky(definite)
    return {
        "solve": linalg.solve(a, b),
        "triangular": linalg.solve_triangular(a, b, upper=True),
        "cholesky": (lower, linalg.cholesky_solve(lower, b)),
        "det": (linalg.det(a), *linalg.slogdet(a)),
        "pinv": (linalg.pinv(tall), linalg.pinv(tall.mT)),
        "norms": (
            linalg.vector_norm(b),
            linalg.matrix_norm(a, ord=2),
            linalg.matrix_norm(a, ord=1),
        ),
        "eigh": linalg.eigh(a),
        "eig": linalg.eig(a),
        "qr": (linalg.qr(tall), linalg.qr(tall.mT)),
        "svd": (linalg.svd(tall, full_matrices=False), linalg.svd(tall.mT, full_matrices=False)),
    }


def test_linear_algebra(run):
    a, b, tall = drawn(2, 3, 3), drawn(3, 2), drawn(4, 3)
    found, adjoint = run(factorised, a, b, tall), a.conj().mT
    definite, norm = a @ adjoint + np.eye(3), np.linalg.norm
    expected = {
        "solve": [np.linalg.solve(a, b)],
        "triangular": [np.linalg.solve(np.triu(a), b)],
        "cholesky": (np.linalg.cholesky(definite), np.linalg.solve(definite, b)),
        "det": (np.linalg.det(a), *np.linalg.slogdet(a)),
        "pinv": (np.linalg.pinv(tall), np.linalg.pinv(tall.T)),
        "norms": (norm(b), norm(a, 2, (1, 2)), norm(a, 1, (1, 2))),
    }
    for name, values in expected.items():
        for ours, theirs in zip(pb.leaves(found[name]).values(), values, strict=True):
            assert_close(ours, theirs, 1e-11)
    for name, matrix in {"eigh": (a + adjoint) / 2, "eig": a}.items():
        values, vectors = map(np.asarray, found[name])
        assert_close(matrix @ vectors, vectors * values[:, None], 1e-11)
        assert_close(norm(vectors, axis=-2), np.ones((2, 3)), 1e-11)
    for (q, r), (u, s, vh), matrix in zip(found["qr"], found["svd"], (tall, tall.T), strict=True):
        assert_close(q @ r, matrix, 1e-11)
        assert_close(u * s @ vh, matrix, 1e-11)


@pytest.mark.parametrize(
    "name", ["solve", "triangular", "cholesky", "det", "pinv", "norms", "eigh", "eig", "qr", "svd"]
)
def test_gradients_of_linear_algebra(name):
    arguments, directions = (
        [drawn(*x, n)[..., 0] for x in [(3, 3), (3, 2), (4, 3)]] for n in (1, 2)
    )

    def along_a_line(t):
        return factorised(*(x + t * dx for x, dx in zip(arguments, directions, strict=True)))[name]

    assert pb.check_gradient(along_a_line, pb.asarray(0.1 + 0.2j), order=2)


@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.SGD])
def test_an_optimizer_takes_each_part_as_a_parameter(make):
    z, target = pb.asarray(drawn(5)), pb.asarray(drawn(5, 1)[:, 0])
    parts, one, other = [+z.real, +z.imag], make(0.1), make(0.1)

    def loss(z):
        return (abs(z * z - target) ** 2).sum()

    for _ in range(4):
        one.update(z, optim.clip_by_norm(optim.clip_by_value(pb.gradient(loss, z), 3), 2))
        grads = pb.gradient(lambda parts: loss(elementwise.complex(*parts)), parts)
        other.update(parts, optim.clip_by_norm(optim.clip_by_value(grads, 3), 2))
    assert_close(z, np.asarray(elementwise.complex(*parts)), 1e-12)
    with pytest.raises(ValueError, match="Muon does not orthogonalize complex"):
        optim.Muon().update(z, z)


def test_the_other_transforms_take_complex_numbers():
    z, x = pb.asarray(drawn(3, 4)), pb.asarray([0.5, 2.0])
    assert_close(pb.vmap(lambda row: pb.fft.fft(row * row))(z), np.fft.fft(np.asarray(z) ** 2))
    assert_close(pb.jvp(pb.exp, (z,), (z * 1j,))[1], np.exp(z) * np.asarray(z) * 1j)
    assert_close(pb.jacobian(lambda x: pb.exp(1j * x[0]), x), [1j * np.exp(0.5j), 0])
    assert_close(
        pb.jacobian(lambda z: pb.stack([z.real, z.imag, abs(z)]), 3 + 4j), [1, 1j, 0.6 + 0.8j]
    )
    with pytest.raises(pb.DtypeError, match="either the value or the arguments to be real"):
        pb.jacobian(pb.exp, z)
    root = pb.asarray([1 + 1j], dtype=pb.complex128)
    optim.minimize(lambda z: (abs(z * z + 4) ** 2).sum(), root)
    assert_close(root, [2j], 1e-7)


def test_lapack_and_python_ops_take_complex_batches_of_any_size():
    doubled = pb.graph.PythonOp(lambda z: 2 * z)
    function = pb.compile(lambda z: linalg.det(doubled(z)))
    for count in range(4, 9):
        assert_close(function(z := drawn(count, 2, 2)), np.linalg.det(2 * z), 1e-12)


class Filter(nn.Module):
    def __init__(self, dtype):
        self.gains = pb.random.normal(5, dtype=dtype)

    def __call__(self, x):
        return pb.fft.irfft(pb.fft.rfft(x) * self.gains).astype(x.dtype)


@both_widths
def test_complex_weights_are_saved_and_loaded(dtype, tmp_path):
    model, other, x = Filter(dtype), Filter(dtype), pb.random.normal((2, 8))
    nn.save_weights(model, tmp_path / "a.safetensors")
    nn.load_weights(other, tmp_path / "a.safetensors")
    assert_equal(other.gains, model.gains)
    other.gains = pb.zeros(5)
    with pytest.raises(ValueError, match="gains"):
        nn.load_weights(other, tmp_path / "a.safetensors")
    pb.graph.trace(lambda x: model(x) * 2j, x).save(tmp_path / "a.pullback")
    assert_close(pb.graph.load(tmp_path / "a.pullback")(x), np.asarray(model(x)) * 2j)


@both_widths
def test_a_complex_model_trains_and_resumes_to_the_bit(dtype, tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)

    class Killed(Exception):
        pass

    def trained(folder, last_step=None):
        def kill(event, learner):
            if event == pb.train.Event.AFTER_BATCH and learner.step == last_step:
                raise Killed

        pb.random.seed(0)
        model, batches = Filter(dtype), pb.data.Loader((x, np.roll(x, 1, axis=1)), 8, shuffle=True)
        callbacks = [kill, pb.train.Snapshots(pb.train.Every(steps=10)), pb.train.Statistics()]
        callbacks.append(pb.train.WeightAverage(0.5))
        options = {"run_dir": tmp_path / folder, "callbacks": callbacks}
        pb.train.Learner(model, optim.Adam(0.1), nn.mse_loss, batches, **options).fit(epochs=20)
        return model.gains

    with pytest.raises(Killed):
        trained("broken", last_step=25)
    unbroken = trained("unbroken")
    assert_equal(trained("broken"), unbroken)
    assert abs(np.asarray(unbroken) - np.exp(-2j * np.pi * np.arange(5) / 8))[1:4].max() < 0.1
