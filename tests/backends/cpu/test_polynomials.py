"""The transcendental functions, against the C library's at a higher precision."""

import itertools
import math

import numpy as np
import pytest

import pullback as pb
from pullback._backends import cpu, programs
from pullback._backends.cpu.target import host

# The most units in the last place, in float32 and in float64.
BOUNDS = {
    "exp": (1.5, 1.5),
    "expm1": (2, 2),
    "log": (1.5, 1.5),
    "log1p": (2, 2),
    "log2": (1, 1),
    "log10": (1, 1),
    "sin": (1, 1),
    "cos": (1, 1),
    "tan": (1, 2.5),
    "asin": (2.5, 2.5),
    "acos": (2.5, 2.5),
    "atan": (1.5, 1.5),
    "sinh": (2, 2),
    "cosh": (2, 2),
    "tanh": (3, 3),
    "asinh": (2, 2),
    "acosh": (2.5, 2.5),
    "atanh": (2, 2),
    "erf": (2, 2),
    "atan2": (2, 2),
    "pow": (1.5, 1.5),
}
WIDER = {np.float32: np.float64, np.float64: np.longdouble}


def special(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 1 - info.epsneg, 1 + info.eps, 1 / info.eps + 1, np.inf, np.nan]
    sizes = np.array([*sizes, info.smallest_subnormal, info.tiny, info.max, info.max / 1.5], dtype)
    return np.concatenate([sizes, -sizes])


def everywhere(dtype, count):
    """Numbers of both signs and all exponents, NaNs included."""
    return np.frombuffer(np.random.default_rng(count).bytes(count * dtype().itemsize), dtype)


def arguments(name, dtype, count):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([info.max, info.tiny, info.smallest_subnormal], dtype=np.float64)
    near_one = 1 + random.standard_normal(count) * 10 ** random.uniform(-16, -1, count)
    if name not in ("pow", "atan2"):
        roots = random.integers(0, 10**7, count) * np.pi / 2  # Of the sine and the cosine.
        around = (edges[:, None] + np.linspace(-1.5, 1.5, 301)).ravel()
        spans = [random.uniform(-end, end, count) for end in (1, 2, 12, 750)]
        every = [everywhere(dtype, 4 * count), special(dtype), near_one, roots, around, *spans]
        return [np.concatenate(every, dtype=dtype)]
    # The exponents of these bases lead to powers of every size.
    bases = np.concatenate([abs(everywhere(dtype, count)), near_one, random.uniform(0, 3, count)])
    pairs = [
        np.transpose(list(itertools.product(special(dtype), repeat=2))),
        everywhere(dtype, 2 * count).reshape(2, -1),
        random.uniform(-4, 4, (2, count)),
        [random.uniform(-4, 4, count), random.integers(-40, 40, count)],
        [bases, random.uniform(edges[2], edges[0], 3 * count) / np.log(bases)],
    ]
    return list(np.concatenate(pairs, axis=1, dtype=dtype))


def require_bounds(dtype, count):
    if np.finfo(WIDER[dtype]).eps == np.finfo(dtype).eps:
        pytest.skip("This platform's long double is no wider than float64.")
    with np.errstate(all="ignore"):
        inputs = {name: arguments(name, dtype, count) for name in BOUNDS}
        found = pb.compile(lambda inputs: {x: getattr(pb, x)(*inputs[x]) for x in inputs})(inputs)
        for name, bounds in BOUNDS.items():
            truth = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
            exact = truth(*(x.astype(WIDER[dtype]) * 1 for x in inputs[name]))
            actual, rounded = np.asarray(found[name]), exact.astype(dtype)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
            np.testing.assert_array_equal(*np.signbit([actual[finite], rounded[finite]]), name)
            unit = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max * 0.75))
            errors = np.where(finite, abs(actual - exact) / unit, 0)
            worst = [x[errors.argmax()] for x in inputs[name]]
            assert errors.max() <= bounds[dtype is np.float64], (name, worst)


@pytest.mark.parametrize("dtype", WIDER)
def test_the_error_is_within_its_bound(dtype, target):
    require_bounds(dtype, 100_000 if dtype is np.float32 and target == host() else 5000)


@pytest.mark.parametrize("dtype", WIDER)
def test_the_bounds_hold_without_a_fused_multiply_add(dtype, monkeypatch):
    plain = host()._replace(has_fused_multiply_add=False)
    monkeypatch.setattr(cpu, "prepare", lambda graph, *pairs: cpu.Executable(graph, plain, *pairs))
    monkeypatch.setattr(programs, "compiled", programs.ProgramCache(native=True))
    require_bounds(dtype, 5000)


@pytest.mark.parametrize("dtype", WIDER)
def test_an_answer_that_a_float_can_hold_is_exact(dtype):
    info, power = np.finfo(dtype), pb.compile(pb.pow)
    cases = [(x, n) for x in range(-300, 300) for n in range(54) if abs(x**n) < 1 / float(info.eps)]
    bases, exponents = np.array(cases, dtype).T
    assert power(bases, exponents).tolist() == [x**n for x, n in cases]
    roots = np.arange(1, 4000, dtype=dtype)
    assert power(roots * roots, dtype(0.5)).tolist() == roots.tolist()
    assert power(roots / 7, dtype(1)).tolist() == (roots / 7).tolist()
    octaves = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.ldexp(dtype(1), octaves)
    assert power(dtype(2), octaves.astype(dtype)).tolist() == twos.tolist()
    assert pb.compile(pb.log2)(twos).tolist() == octaves.tolist()
    tens = np.array([float(f"1e{n}") for n in range(-30, 30)], dtype)
    assert pb.compile(pb.log10)(tens).tolist() == list(range(-30, 30))
