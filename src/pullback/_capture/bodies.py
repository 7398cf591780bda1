"""Functions as the bodies of ops, and bodies as functions."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from pullback._base import trees
from pullback._capture.reach import Reach
from pullback._capture.tracer import Tracer, capture
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, Op, derived_from
from pullback._graph.passes import selecting
from pullback._runtime.context import context, rebind
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.leaves import leaves
from pullback._tensor.tensor import Tensor
from pullback._tensor.weak import WeakFloat, unrounded


def as_one_op(op: Op, function: Callable[[], Any], subject: str, **attributes: Any) -> Any:
    """Return `function()`, with all of its ops in the `graph` of one."""
    if context.eager:
        return function()
    tracer = Tracer(subject)
    result, changes = tracer.run(function)
    # Whatever it made and kept, such as a module's last output, is a result too.
    kept = Reach({"function": function, "result": result}).tensors()
    kept += [exact for x in kept if (exact := unrounded(x)) is not None]
    made = [x for x in kept if x._node.serial > tracer.start and x._node.value is None]
    if not made and not changes:
        return result
    (graph,), operands = tracer.graphs([], [*(x._node for x in made), *changes.values()])
    values = apply_several(op, *operands, graph=graph, **attributes)
    for tensor, value in zip(made, values, strict=False):
        if unrounded(tensor) is not None:
            cast(WeakFloat, tensor)._rounded = value._node
        tensor._node = value._node
        context.pending.append(weakref.ref(tensor))
    for tensor, value in zip(changes, values[len(made) :], strict=True):
        rebind(tensor, value._node)
    return result


def labelled(name: str, function: Callable[..., Any], *tensors: Tensor, **details: Any) -> Any:
    """Return `function(*tensors)` as a call that says what it is, for formats that have that op.

    The call's first operands are `tensors`, and its results are those of `function` in the order
    of `leaves`. The function may change nothing.
    """
    if context.eager:
        return function(*tensors)
    body = capture(function, tensors, name)
    assert not body.writes
    label = name, tuple(sorted(details.items()))
    values = apply_several(ops.call, *tensors, *body.inputs, graph=body.graph, label=label)
    replacements = dict(zip(map(id, leaves(body.result).values()), values, strict=True))
    return trees.replaced(body.result, replacements)


def replay(
    graph: Graph, arguments: Sequence[Tensor], values: dict[Node, Any] | None = None
) -> list[Tensor]:
    """Apply a graph's ops to tensors. `values` is filled with what each node became."""

    @selecting
    def rule(node: Node, inputs: list[Tensor]) -> Any:
        with derived_from(node):
            attributes = dict(node.attributes)
            value = (apply_several if node.op.has_several_results else apply)(
                node.op, *inputs, **attributes
            )
        return value

    def recorded(node: Node, inputs: list[Tensor]) -> Any:
        value = rule(node, inputs)
        if values is not None:
            values[node] = value
        return value

    return graph.evaluate(arguments, recorded)
