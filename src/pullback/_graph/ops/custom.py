"""The op that keeps a hand-written derivative in a graph."""

from pullback._base.errors import ShapeError
from pullback._graph.graph import Graph
from pullback._graph.node import op_with
from pullback._graph.ops.control import applied
from pullback._graph.ops.requirements import listed
from pullback._graph.types import TensorType


@op_with(has_several_results=True, takes_halves=True)
def with_derivative(
    *operands: TensorType, graph: Graph, backward: tuple[Graph, ...], name: str
) -> tuple[TensorType, ...]:
    """The values of the function `name`, unchanged, with a rule for their derivative.

    The operands are those values, the function's inputs, and what else the rule reads. `graph`
    selects the values, or computes them again if the function captures floats, which are then the
    last operands and are differentiated through it.

    The one graph in `backward` takes the results, their seeds and the operands after the inputs,
    and gives a cotangent for each input. It is in a tuple since it does not run with this op.
    There is none where rules that call each other were followed no further.
    """
    values = applied(graph, operands)
    others = operands[len(values) :]
    for rule in backward:
        inputs, read = others[: len(rule.outputs)], others[len(rule.outputs) :]
        if len(backward) > 1 or applied(rule, (*values, *values, *read)) != inputs:
            raise ShapeError(f"The rule for {name} does not fit the inputs {listed(inputs)}.")
    return values
