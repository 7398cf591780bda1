"""The float32 polynomials, against NumPy and `math` in float64."""

import math

import numpy as np
import pytest

import pullback as pb

# Every 4,099th float32: a million numbers of both signs and all exponents, NaNs included.
EVERYWHERE = np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)
EDGES = [0.0, -0.0, np.inf, -np.inf, 1, 88.72, 88.73, -87.4, -103.9, -104.1, 1e-45]
ROOTS = np.arange(0, 10**7, 101) * np.pi / 2  # Of the sine and the cosine.
INPUTS = np.concatenate([EVERYWHERE, np.linspace(-12, 12, 200_001), EDGES, ROOTS], dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "truth", "units_in_the_last_place"),
    [
        (pb.exp, np.exp, 1.5),
        (pb.log, np.log, 1.5),
        (pb.tanh, np.tanh, 3),
        (pb.erf, np.vectorize(math.erf), 2),
        (pb.expm1, np.expm1, 2),
        (pb.log1p, np.log1p, 2),
        (pb.sin, np.sin, 1),
        (pb.cos, np.cos, 1),
    ],
    ids=["exp", "log", "tanh", "erf", "expm1", "log1p", "sin", "cos"],
)
def test_the_error_is_within_its_bound(function, truth, units_in_the_last_place, target):
    actual = np.asarray(pb.compile(function)(INPUTS))
    with np.errstate(all="ignore"):
        exact = truth(INPUTS.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    errors = abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
    assert errors.max() <= units_in_the_last_place
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
