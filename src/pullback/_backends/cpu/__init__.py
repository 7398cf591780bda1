"""The native back end: our own code generator, on LLVM."""

from pullback._backends.cpu import target
from pullback._backends.cpu.executable import Executable
from pullback._graph.graph import Graph


def prepare(graph: Graph) -> Executable:
    return Executable(graph, target.host())
