from pullback._base.errors import TracingError
from pullback._graph.graph import Graph
from pullback._graph.ops import custom
from pullback._runtime.context import node_of
from pullback._tensor.applying import call
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of, with_zeros
from pullback._transforms.autodiff.tape import pulled_back

# Rules that call each other could be traced without end. A graph holds this many orders of them.
TRACED_ORDERS = 3


@joint_vjp_of(custom.with_derivative)
def _with_derivative(
    seeds: list[Tensor | None],
    results: list[Tensor],
    inputs: list[Tensor],
    wanted: list[int],
    *,
    graph: Graph,
    backward: tuple[Graph, ...],
    name: str,
) -> dict[int, Tensor]:
    if not backward:
        raise TracingError(
            f"In a graph, the rule for {name} and those that call it reach order {TRACED_ORDERS}.",
            hint="For a higher derivative, run it uncompiled or under pb.eager().",
        )
    (rule,) = backward
    own = range(len(results), len(results) + len(rule.outputs))
    # The rule answers for the arguments, and the function's own code for what it captures.
    read = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    captured = [n for n in wanted if n >= own.stop and graph.parameters[n] in read]
    found = pulled_back(graph, inputs, seeds, captured) if captured else {}
    if any(n in own for n in wanted):
        operands = [*results, *with_zeros(seeds, results), *inputs[own.stop :]]
        found |= zip(own, call(rule, list(map(node_of, operands))), strict=True)
    return found
