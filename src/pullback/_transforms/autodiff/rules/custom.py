from collections.abc import Sequence

from pullback._base.errors import ArgumentError, TracingError
from pullback._graph.graph import Graph
from pullback._graph.ops import custom
from pullback._runtime.context import node_of
from pullback._tensor.applying import call
from pullback._tensor.creation import zeros_like
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import joint_vjp_of

# Rules that call each other could be traced without end. A graph holds this many orders of them.
TRACED_ORDERS = 3


def require_constant_values(name: str, wanted: Sequence[int], count: int) -> None:
    """The values were computed from constant arguments, so only a capture can make them vary."""
    if wanted[0] < count:
        raise ArgumentError(
            f"{name} has a custom derivative, but uses a tensor that is being differentiated and "
            "is not among its arguments.",
            hint="Pass that tensor as an argument.",
        )


def filled(seeds: Sequence[Tensor | None], results: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(y) if seed is None else seed for seed, y in zip(seeds, results, strict=True)]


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
    require_constant_values(name, wanted, len(results))
    if not backward:
        raise TracingError(
            f"In a graph, the rule for {name} and those that call it reach order {TRACED_ORDERS}.",
            hint="For a higher derivative, run it uncompiled or under pb.eager().",
        )
    (rule,) = backward
    operands = [*results, *filled(seeds, results), *inputs[len(results) + len(rule.outputs) :]]
    return dict(enumerate(call(rule, list(map(node_of, operands))), len(results)))
