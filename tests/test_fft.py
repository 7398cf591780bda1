"""`pullback.fft` against NumPy's."""

import inspect

import array_api_strict as strict
import numpy as np
import pytest

import pullback as pb
from pullback import fft
from pullback._backends import cpu, programs
from tests.backends.conftest import targets
from tests.helpers import assert_close, assert_equal

OF_REALS = ("rfft", "ihfft", "rfftn")


def signal(name, shape, dtype="float64"):
    real, imag = np.random.default_rng(shape).normal(size=(2, *shape)).astype(dtype)
    return real if name in OF_REALS else real + 1j * imag


def test_names_and_arguments_are_the_standards():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default) for x in parameters]

    assert fft.__all__ == sorted(strict.fft.__all__)
    for name in fft.__all__:
        assert arguments(getattr(fft, name)) == arguments(getattr(strict.fft, name))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_one_axis_with_each_option(name):
    x = signal(name, (5, 6))
    for options in [
        {},
        {"n": 9, "norm": "ortho"},
        {"n": 4, "axis": 0, "norm": "forward"},
        {"n": 1},
    ]:
        assert_close(getattr(fft, name)(x, **options), getattr(np.fft, name)(x, **options), 1e-13)
    assert pb.check_gradient(lambda x: getattr(fft, name)(x, n=5), x[0], order=2)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_several_axes_with_each_option(name):
    x = signal(name, (3, 4, 5))
    for options in [{}, {"axes": (2, 0), "norm": "ortho"}, {"s": (-1, 7), "axes": (0, 1)}]:
        assert_close(getattr(fft, name)(x, **options), getattr(np.fft, name)(x, **options), 1e-13)
    assert_close(getattr(fft, name)(x, s=(2, 6)), getattr(np.fft, name)(x, (2, 6), (1, 2)), 1e-13)


def three_transforms(xp, z):
    return xp.fft(z), xp.rfft(z.real), xp.irfft(z, n=z.shape[-1])


# Each radix, odd and even lengths, rows left over from a vector, and what goes to pocketfft.
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), "f8"),
        ((3, 2), "f4"),
        ((9, 4), "f4"),
        ((2, 3, 42), "f8"),
        ((19, 400), "f4"),
        ((2, 45), "f4"),
        ((1, 2 * 11 * 23), "f8"),
        ((2048,), "f4"),
        ((2, 2 * 101), "f8"),
        ((2**14,), "f4"),
        ((0, 6), "f4"),
    ],
    ids=str,
)
def test_native_code_is_right_to_rounding_at_any_length(shape, dtype):
    z = signal("fft", shape, dtype)
    actual = pb.compile(lambda z: three_transforms(fft, z))(z)
    for ours, theirs in zip(
        actual, three_transforms(np.fft, z.astype(np.clongdouble)), strict=True
    ):
        assert (ours.shape, ours.real.dtype) == (theirs.shape, dtype)
        error = np.linalg.norm(np.asarray(ours) - theirs)
        assert error <= 3 * np.finfo(dtype).eps * np.linalg.norm(theirs)


def test_neither_the_vectors_nor_the_other_rows_change_a_bit(monkeypatch):
    z, function = signal("fft", (17, 24), "float32"), lambda z: [fft.rfft(z.real)]
    z[0] = np.nan
    alone = pb.compile(function)(z[16])
    for target in targets().values():
        monkeypatch.setattr(
            cpu, "prepare", lambda graph, *x, t=target: cpu.Executable(graph, t, *x)
        )
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        for whole, row in zip(pb.compile(function)(z), alone, strict=True):
            assert_equal(whole[16], row)


@pytest.mark.filterwarnings("ignore:This line has compiled")
def test_the_bits_do_not_depend_on_the_shapes_that_ran_before(monkeypatch):
    shapes = [(3, 16), (3, 20), (3, 24), (3, 40), (9, 40), (10, 40), (11, 40)]
    signals = [signal("rfft", shape) for shape in shapes]
    spectra = [np.asarray(pb.compile(fft.rfft)(x)) for x in signals]
    for n in (3, 6):
        monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
        assert_equal(pb.compile(fft.rfft)(signals[n]), spectra[n])


def test_a_graph_takes_any_number_of_rows_and_any_length():
    def filtered(x):
        return fft.irfft(fft.rfft(x) ** 2, n=x.shape[1])

    for axes, shapes in [({"rows": 0}, [(1, 8), (13, 8)]), ({"time": 1}, [(3, 5), (3, 12)])]:
        graph = pb.compile(pb.graph.trace(filtered, pb.graph.free(np.ones((3, 8)), **axes)))
        for x in (signal("rfft", shape) for shape in shapes):
            assert_close(graph(x), np.fft.irfft(np.fft.rfft(x) ** 2, x.shape[1]), 1e-12)


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies_and_shifts(n):
    assert_close(fft.fftfreq(n, d=0.1), np.fft.fftfreq(n, 0.1))
    assert_close(fft.rfftfreq(n, dtype=pb.float64), np.fft.rfftfreq(n), 1e-15)
    x = np.arange(3 * n).reshape(3, n)
    assert_equal(fft.fftshift(x), np.fft.fftshift(x))
    assert_equal(fft.ifftshift(x, axes=1), np.fft.ifftshift(x, 1))


def test_integers_and_halves_give_complex64():
    assert (
        fft.fft(pb.arange(4)).dtype == fft.rfft(pb.ones(4, dtype=pb.float16)).dtype == pb.complex64
    )


def test_numpys_transforms_keep_the_gradient():
    x = signal("rfft", (2, 6))
    slope = pb.gradient(lambda x: (abs(np.fft.fft2(x)) ** 2).sum(), x)
    assert_close(slope, 2 * x.size * x, 1e-12)  # Parseval's theorem.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fft.rfft(pb.asarray([1j])), "A real transform cannot take complex64"),
        (lambda: fft.fft(pb.ones(0)), "length of a Fourier transform"),
        (lambda: fft.irfft(pb.ones(1)), "length of a Fourier transform"),
        (lambda: fft.fft(pb.ones(3), norm="none"), "norm must be"),
        (lambda: fft.fft(1.0), "[Aa]xis"),
        (lambda: fft.fftn(pb.ones((2, 2)), s=(2,), axes=(0, 1)), "a length for each"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
