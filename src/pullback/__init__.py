"""Pullback: ordinary, mutable Python, run as one compiled program for each training step."""

# ruff: noqa: F401, F403
import importlib
from types import ModuleType

from pullback import _settings, data, nn, optim, random, train
from pullback._counters import counters
from pullback._errors import DtypeError, PullbackError, PullbackWarning, ShapeError
from pullback._exports.arrays import *
from pullback._exports.arrays import __dict__ as _arrays
from pullback._exports.devices import *
from pullback._exports.graphs import *
from pullback._exports.linalg import *
from pullback._exports.types import *
from pullback._profile import profile
from pullback._tensor.compilation.compiled import compile
from pullback._tensor.context import eager
from pullback._tensor.control.branches import checkpoint, cond
from pullback._tensor.control.loops import scan, while_loop
from pullback._tensor.pending import barrier
from pullback._tensor.trees import leaves, map_leaves

globals().update({name: x for name, x in _arrays.items() if name.startswith("__array")})
__all__ = [name for name in globals() if name[0] != "_" and name not in ("importlib", "ModuleType")]


def __getattr__(name: str) -> ModuleType:
    """Import the less used modules when they are first named."""
    if name in ("distributed", "graph", "linalg", "onnx", "plan"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_settings.configure_logging()
