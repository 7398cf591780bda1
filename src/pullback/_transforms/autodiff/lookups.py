"""Finding the rows of a table's gradient in the graph that would compute all of it.

The backward pass is dense: each lookup adds its rows into zeros. Those operands are taken instead,
so the table of zeros is dead code, and no derivative rule needs to know of sparse gradients.
"""

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._tensor.applying import nodes_of_call, wrap
from pullback._tensor.creation import arange, constant
from pullback._tensor.sparse import SparseGradient, from_dense, from_lookups
from pullback._tensor.tensor import Tensor

_CALLS = ops.call, ops.checkpoint
_UNCHANGING = ops.identity, ops.placement.beside, ops.reshape


def as_sparse(gradient: Tensor | None, table: Node) -> SparseGradient:
    """None is the gradient of a table that the value does not depend on."""
    count, rest = table.shape[0], table.shape[1:]
    if gradient is None:
        return SparseGradient(arange(0), constant(0, table.dtype, (0, *rest)), count)
    if not (found := _lookups(gradient._node)):
        return from_dense(gradient)
    tensors = list(map(wrap, found))
    return from_lookups(tensors[::2], tensors[1::2], count)


def _lookups(gradient: Node) -> list[Node] | None:
    """Return indices and updates in turn, or None if the gradient has any other term."""
    found, waiting = list[Node](), [gradient]
    while waiting:
        node = waiting.pop()
        op, inputs = node.op, node.inputs
        if node.type != gradient.type or node.value is not None:
            return None
        if op is ops.add:
            waiting += inputs
        elif op in _UNCHANGING:
            waiting.append(inputs[0])
        elif op is ops.scatter_add:
            found += inputs[1:]
            waiting.append(inputs[0])
        elif op is ops.result and inputs[0].op in _CALLS:
            if (part := _part(inputs[0]["graph"], node["index"])) is None:
                return None
            # This second call merges with the first when the two are inlined into one program.
            found += nodes_of_call(part, inputs[0].inputs)[1]
        elif op is not ops.constant or any(node["bits"]):
            return None
    return found


def _part(graph: Graph, index: int) -> Graph | None:
    if (key := ("lookups", index)) not in graph.derived:
        found = _lookups(graph.outputs[index])
        graph.derived[key] = Graph.between(graph.parameters, found) if found else None
    part: Graph | None = graph.derived[key]
    return part
