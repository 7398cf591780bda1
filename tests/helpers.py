"""Assertions that many tests share."""

import contextlib
import dataclasses
import os
import sys

import numpy as np

import pullback as pb

# With these XLA compiles in a fifth of the time. Tests of what an op computes do not use them.
QUICK_XLA = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
}


def assert_equal(actual, expected):
    """The same shape, dtype and values."""
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """The same shape, and the same values up to rounding."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance / 10)


def values_of(tree):
    """Plain lists, which compare with `==`."""
    return {path: tensor.tolist() for path, tensor in pb.leaves(tree).items()}


def place(lines_below=0):
    """The caller's file and line, as errors and warnings write them."""
    frame = sys._getframe(1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno + lines_below}"


@contextlib.contextmanager
def counting():
    """Yield counters that, after the block, hold what the block added."""
    before, added = dataclasses.asdict(pb.counters()), pb.counters()
    yield added
    for name, count in dataclasses.asdict(pb.counters()).items():
        setattr(added, name, count - before[name])
