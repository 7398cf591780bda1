"""The NumPy interpreter: the debugger's mode, and the oracle for the other back ends."""

from collections.abc import Callable, Sequence

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._backends.reference import (
    contraction,
    elementwise,
    indexing,
    reduction,
    shape,
    window,
)
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.types import Array

RULES = {
    op: rule
    for family in (contraction, elementwise, indexing, reduction, shape, window)
    for op, rule in family.rules.items()
}


def compute(node: Node, inputs: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(RULES[node.op](*inputs, **dict(node.attributes)), node.dtype)


def prepare(graph: Graph) -> Callable[[Sequence[Buffer]], list[Buffer]]:
    def run(inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = graph.evaluate([buffer.view() for buffer in inputs], compute)
        return [Buffer.copy_of(output) for output in outputs]

    return run
