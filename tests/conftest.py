import gc
import getpass
import math
import os
import sys
import tempfile
from pathlib import Path

import pytest

import pullback as pb
from pullback._backends import devices
from pullback._capture import cache
from pullback._runtime.context import context
from tests.helpers import QUICK_XLA

# Tests share compiled kernels with each other, but leave the user's own cache alone.
os.environ.setdefault(
    "PULLBACK_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"pullback-tests-{getpass.getuser()}")
)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Copies between xla-cpu:0 and xla-cpu:1 are then between two of JAX's devices.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
gc.set_threshold(20_000)  # Imports and traces make many objects and little garbage.
# A test with one of these marks is skipped on other systems.
SYSTEMS = {
    "linux": (sys.platform == "linux", "It needs /proc, or another part of Linux."),
    "posix": (os.name == "posix", "It needs fork, or the signals, limits or links of POSIX."),
    "windows": (os.name == "nt", "Only Windows behaves so."),
}


def pytest_runtest_setup(item):
    for name, (is_here, reason) in SYSTEMS.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(devices, "in_use", devices.in_use)  # Naming a device sets it for good.
    # Tests count compilations and change the compiler, so none may find another's step on disk.
    monkeypatch.setattr("pullback._backends.cpu.stored._LEAST_NODES", math.inf)
    monkeypatch.setattr("pullback.data._provenance._excerpts", {})
    # One test's unfinished work and count of compilations must not reach the next.
    with context.changed(pending=[], journal=[], compilations={}):
        pb.random.seed(0)
        yield
    pb.set_default_float(pb.float32)


@pytest.fixture(autouse=True)
def no_plots_unless_asked(request, monkeypatch):
    """Drawing takes far longer than these runs do."""
    if not request.node.get_closest_marker("draws"):
        for reporter in (pb.train.Curves, pb.train.Statistics):
            monkeypatch.setattr(reporter, "_write", lambda self, run: None)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a loss of power could tell. The tests of storage, and all other processes, do wait."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def quick_xla(monkeypatch):
    """For tests of what happens around XLA's kernels."""
    from pullback._backends.xla.settings import _OPTIONS

    monkeypatch.setitem(_OPTIONS, "xla-cpu", _OPTIONS["xla-cpu"] | QUICK_XLA)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Or else each full collection walks every library, and the programs of all earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def followed_calls(monkeypatch):
    """The compiled functions whose Python has run, once for each such call."""
    functions, decide = [], cache._BackOff.is_time_to_trace

    def noting(back_off):
        functions.append(sys._getframe(1).f_locals["function"])
        return decide(back_off)

    monkeypatch.setattr(cache._BackOff, "is_time_to_trace", noting)
    return functions
