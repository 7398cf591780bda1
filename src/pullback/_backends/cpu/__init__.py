"""The native back end: our own code generator, on LLVM."""

from collections.abc import Mapping

from pullback._backends.cpu import target
from pullback._backends.cpu.executable import Executable
from pullback._graph.graph import Graph


def prepare(graph: Graph, overwrites: Mapping[int, int] = {}) -> Executable:
    """`overwrites` maps the positions of outputs to those of inputs whose memory they may take."""
    return Executable(graph, target.host(), overwrites)
