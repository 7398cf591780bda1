from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._backends import reference
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import RuleTable
from pullback._graph.types import Array

rules = RuleTable()
rules[ops.result] = lambda values, index, type: values[index]
rules[ops.opaque] = lambda *operands: operands


def _run(graph: Graph, operands: Sequence[Array]) -> list[Array]:
    return graph.evaluate(operands, reference.compute)


@rules.of(ops.cond)
def _cond(predicate: Array, *operands: Array, if_true: Graph, if_false: Graph) -> list[Array]:
    return _run(if_true if predicate else if_false, operands)


@rules.of(ops.scan)
def _scan(
    *operands: Array, body: Graph, carries: int, sliced: int, length: int, reverse: bool
) -> list[Any]:
    state, inputs = list(operands[:carries]), operands[carries : carries + sliced]
    stacked = [np.empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
    for turn in reversed(range(length)) if reverse else range(length):
        rows = [x[turn, ...] for x in inputs]
        results = _run(body, [*state, *rows, *operands[carries + sliced :]])
        state = results[:carries]
        for whole, row in zip(stacked, results[carries:], strict=True):
            whole[turn] = row
    return state + stacked


@rules.of(ops.while_loop)
def _while_loop(*operands: Array, body: Graph) -> list[Array]:
    state, constants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while state[0]:
        state = _run(body, [*state, *constants])
    return state
