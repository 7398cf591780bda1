"""The control ops over flat lists of tensors, for functions that change no Python state.

A tensor from outside that a function changes in place becomes one more result, or carry.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback._base.errors import ShapeError
from pullback._capture.tracer import Tracer, symbol
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op
from pullback._graph.types import TensorType, boolean, int64
from pullback._runtime.context import node_of, rebind
from pullback._tensor import printing
from pullback._tensor.applying import apply_several
from pullback._tensor.tensor import Tensor

Tensors = Sequence[Tensor]


class Traced(NamedTuple):
    outputs: list[Node]
    changes: dict[Tensor, Node]


def traced(tracer: Tracer, function: Callable[[], Tensors]) -> Traced:
    found = Traced(*tracer.run(lambda: [node_of(tensor) for tensor in function()]))
    for tensor, node in found.changes.items():
        if node.type != tensor._node.type:
            raise ShapeError(
                f"{tracer.subject} changes a tensor of {tensor._node.type} into {node.type}.",
                source=node.source,
                hint="What a branch or a loop changes must keep its shape and dtype.",
            )
    return found


def cond(selector: Tensor, tracer: Tracer, *branches: Traced) -> list[Tensor]:
    """Run one branch. A boolean chooses the first of two if it is true, and an index any."""
    changed = list({x: None for branch in branches for x in branch.changes})
    outputs = [
        branch.outputs + [branch.changes.get(x) or tracer.see(x) for x in changed]
        for branch in branches
    ]
    if not outputs[0]:
        return []
    graphs, operands = tracer.graphs([], *outputs)
    if selector.dtype == boolean:
        true, false = graphs
        results = apply_several(ops.cond, selector, *operands, if_true=true, if_false=false)
    else:
        results = apply_several(ops.call, selector, *operands, graph=_bisection(graphs))
    return _written_back(changed, results, len(branches[0].outputs))


def _bisection(graphs: Sequence[Graph], first: int = 0) -> Graph:
    """Return the graph of an index and the operands that runs `graphs[index - first]`."""
    index = ops.parameter(type=TensorType((), int64))
    parameters, half = [index, *graphs[0].parameters], len(graphs) // 2
    if not half:
        return Graph.between(parameters, graphs[0].outputs)
    below, above = _bisection(graphs[:half], first), _bisection(graphs[half:], first + half)
    is_below = ops.less(index, ops.filled(first + half, int64))
    parameters = [ops.parameter(type=x.type) for x in parameters[1:]]
    chosen = ops.cond(is_below, index, *parameters, if_true=below, if_false=above)
    return Graph.between([index, *parameters], ops.results(chosen))


class TracedLoop:
    """The traced body of a loop. `step(carries, rows)` returns the next carries, then rows."""

    def __init__(
        self,
        step: Callable[[list[Tensor], list[Tensor]], Tensors],
        carries: Tensors,
        sliced: Tensors = (),
        subject: str = "A derivative rule",
    ) -> None:
        self.carries, self.sliced, self.tracer = carries, sliced, Tracer(subject)
        state = [symbol(x._node.type) for x in carries]
        rows = [symbol(TensorType(x.shape[1:], x.dtype)) for x in sliced]
        self._parameters = [x._node for x in state + rows]
        self.outputs, self.changes = traced(self.tracer, lambda: step(state, rows))

    def scan(self, length: int, reverse: bool = False) -> list[Tensor]:
        """Return the last carries, then the stacked rows."""
        carries = len(self.carries) + len(self.changes)
        return self._apply(
            ops.scan, carries=carries, sliced=len(self.sliced), length=length, reverse=reverse
        )

    def while_true(self) -> list[Tensor]:
        """Return the carries once the first is false."""
        return self._apply(ops.while_loop)

    def _apply(self, op: Op, **attributes: int) -> list[Tensor]:
        count, changed = len(self.carries), list(self.changes)
        parameters, outputs = list(self._parameters), list(self.outputs)
        parameters[count:count] = map(self.tracer.see, changed)
        outputs[count:count] = self.changes.values()
        if not outputs:
            return []
        (body,), constants = self.tracer.graphs(parameters, outputs)
        operands = [*self.carries, *changed, *self.sliced, *constants]
        return _written_back(changed, apply_several(op, *operands, body=body, **attributes), count)


def _written_back(changed: Tensors, results: list[Tensor], start: int) -> list[Tensor]:
    """Give changed tensors their new values, which begin at `start`, and return the others."""
    for tensor, value in zip(changed, results[start:], strict=False):
        rebind(tensor, value._node)
    printing.flush()
    return results[:start] + results[start + len(changed) :]
