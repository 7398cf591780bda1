from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import RuleTable

rules = RuleTable({ops.result: lambda values, index, type: values[index]})


@rules.of(ops.opaque)
def _opaque(*operands: Array) -> Any:
    return lax.optimization_barrier(operands)


# Rules for ops that hold graphs. Each first takes the function that runs one.
nested = RuleTable()
_Run = Callable[[Graph, Sequence[Array]], list[Array]]


@nested.of(ops.cond)
def _cond(run: _Run, predicate: Array, *operands: Array, if_true: Graph, if_false: Graph) -> Any:
    return lax.cond(predicate, lambda: run(if_true, operands), lambda: run(if_false, operands))


@nested.of(ops.scan)
def _scan(
    run: _Run, *operands: Array, body: Graph, carries: int, sliced: int, length: int, reverse: bool
) -> list[Array]:
    def iteration(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(body, [*state, *rows, *operands[carries + sliced :]])
        return results[:carries], results[carries:]

    inputs = list(operands[carries : carries + sliced])
    state, stacked = lax.scan(iteration, list(operands[:carries]), inputs, length, reverse)
    return state + stacked


@nested.of(ops.while_loop)
def _while_loop(run: _Run, *operands: Array, body: Graph) -> list[Array]:
    first, constants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    return lax.while_loop(
        lambda state: state[0], lambda state: run(body, [*state, *constants]), first
    )
