import os
import tempfile
from pathlib import Path

import pytest

import pullback as pb
from pullback._tensor.context import context

# Tests share compiled kernels with each other, but leave the user's own cache alone.
os.environ.setdefault(
    "PULLBACK_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"pullback-tests-{os.getuid()}")
)


@pytest.fixture(autouse=True)
def fresh_state():
    # One test's unfinished work and count of compilations must not reach the next.
    with context.changed(pending=[], journal=[], compilations={}):
        pb.random.seed(0)
        yield
    pb.set_default_float(pb.float32)
