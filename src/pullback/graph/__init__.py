"""Functions and models as graphs, which are printed, cut, saved, and run without their source."""

from pullback.graph._free import free
from pullback.graph._graph import Graph, load, named, trace
from pullback.graph._python import PythonOp, builder

__all__ = ["Graph", "PythonOp", "builder", "free", "load", "named", "trace"]
