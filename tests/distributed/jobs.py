"""Starting real jobs, and reading what their ranks saved."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import QUICK_XLA

SCRIPT = Path(__file__).with_name("scenarios.py")
LAUNCH = [sys.executable, "-m", "pullback", "launch"]
QUIET = {"PULLBACK_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONWARNINGS": "error"}
QUICK = {"XLA_FLAGS": " ".join(f"--{name}={x}".lower() for name, x in QUICK_XLA.items())}


def start(*command, **variables):
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | QUIET | QUICK | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process):
    try:
        out, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def launch(count, folder, *names, options=(), **variables):
    folder.mkdir(exist_ok=True)
    return finished(start(*LAUNCH, "-n", count, *options, SCRIPT, folder, *names, **variables))


def results_in(folder):
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("rank-*.pickle"))]


def assert_alike(ours, theirs, tolerance, path=""):
    """Compare two trees. With a tolerance of 0, their floats must have the same values."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_alike(ours[key], theirs[key], tolerance, f"{path}.{key}")
    elif isinstance(theirs, list | tuple):
        assert_alike(dict(enumerate(ours)), dict(enumerate(theirs)), tolerance, path)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=path, strict=True)
    elif not isinstance(theirs, float):
        assert ours == theirs, path
    else:
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance), path
