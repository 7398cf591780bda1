"""The NumPy interpreter: the debugger's mode, and the oracle for the other back ends."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._backends.reference import (
    attention,
    composite,
    contraction,
    control,
    elementwise,
    foreign,
    indexing,
    linalg,
    ordering,
    placement,
    reduction,
    shape,
    window,
)
from pullback._graph.graph import Graph
from pullback._graph.halves import computes_in_float32
from pullback._graph.node import Node
from pullback._graph.types import HALVES, Array, float32

RULES = {
    op: rule
    for family in (
        attention,
        composite,
        contraction,
        control,
        elementwise,
        foreign,
        indexing,
        linalg,
        ordering,
        placement,
        reduction,
        shape,
        window,
    )
    for op, rule in family.rules.items()
}


def compute(node: Node, inputs: Sequence[Array]) -> Any:
    """Return a node's value, or a list if it has several."""
    with np.errstate(all="ignore"):
        if computes_in_float32(node):
            inputs = [x.astype(float32) if x.dtype in HALVES else x for x in inputs]
        value = RULES[node.op](*inputs, **dict(node.attributes))
        if node.op.has_several_results:
            return [
                np.asarray(x, type.dtype) for x, type in zip(value, node.result_types, strict=True)
            ]
        return np.asarray(value, node.dtype)


def prepare(graph: Graph) -> Callable[[Sequence[Buffer]], list[Buffer]]:
    def run(inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = graph.evaluate([buffer.view() for buffer in inputs], compute)
        return [Buffer.copy_of(output) for output in outputs]

    return run
