from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import RuleTable
from pullback._graph.types import Array

rules = RuleTable()
rules[ops.result] = lambda values, index, type: values[index]
rules[ops.opaque] = lambda *operands: operands

# Rules for ops that hold graphs. Each first takes the function that runs one.
nested = RuleTable()
_Run = Callable[[Graph, Sequence[Array]], list[Array]]


@nested.of(ops.cond)
def _cond(
    run: _Run, predicate: Array, *operands: Array, if_true: Graph, if_false: Graph
) -> list[Array]:
    return run(if_true if predicate else if_false, operands)


@nested.of(ops.scan)
def _scan(
    run: _Run, *operands: Array, body: Graph, carries: int, sliced: int, length: int, reverse: bool
) -> list[Any]:
    state, inputs = list(operands[:carries]), operands[carries : carries + sliced]
    stacked = [np.empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
    for iteration in reversed(range(length)) if reverse else range(length):
        rows = [x[iteration, ...] for x in inputs]
        results = run(body, [*state, *rows, *operands[carries + sliced :]])
        state = results[:carries]
        for whole, row in zip(stacked, results[carries:], strict=True):
            whole[iteration] = row
    return state + stacked


@nested.of(ops.while_loop)
def _while_loop(run: _Run, *operands: Array, body: Graph) -> list[Array]:
    state, constants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while state[0]:
        state = run(body, [*state, *constants])
    return state
