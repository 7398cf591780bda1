from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import RuleTable

rules = RuleTable({ops.result: lambda values, index, type: values[index]})


@rules.of(ops.opaque)
def _opaque(*operands: Array) -> Any:
    return lax.optimization_barrier(operands)


def _run(graph: Graph, operands: Sequence[Array]) -> list[Array]:
    from pullback._backends.xla.lowering import evaluate  # It imports this table.

    return evaluate(graph, operands)


@rules.of(ops.cond)
def _cond(predicate: Array, *operands: Array, if_true: Graph, if_false: Graph) -> Any:
    return lax.cond(predicate, lambda: _run(if_true, operands), lambda: _run(if_false, operands))


@rules.of(ops.scan)
def _scan(
    *operands: Array, body: Graph, carries: int, sliced: int, length: int, reverse: bool
) -> list[Array]:
    def turn(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _run(body, [*state, *rows, *operands[carries + sliced :]])
        return results[:carries], results[carries:]

    inputs = list(operands[carries : carries + sliced])
    state, stacked = lax.scan(turn, list(operands[:carries]), inputs, length, reverse)
    return state + stacked


@rules.of(ops.while_loop)
def _while_loop(*operands: Array, body: Graph) -> list[Array]:
    first, constants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    return lax.while_loop(
        lambda state: state[0], lambda state: _run(body, [*state, *constants]), first
    )
