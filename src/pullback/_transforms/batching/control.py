"""The batching rules of the ops that hold graphs.

Where members disagree about a branch or another iteration of a loop, all of them run it, and only
the `active` ones keep the result. The others run on the operands of an active member. So they fail
no check, enter no endless loop, and put no NaN in a gradient.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops.custom import with_derivative
from pullback._graph.passes import REARRANGING
from pullback._graph.types import int32, is_inexact
from pullback._transforms.batching.graphs import (
    RULES,
    Flags,
    Value,
    applied,
    batched,
    flags_of,
    moved,
    nodes_of,
    results,
)
from pullback._transforms.batching.rules import ELEMENTWISE

# On any operands these cannot fail, and no derivative of theirs, of any order, depends on a float.
_HARMLESS = REARRANGING | {ops.constant, ops.iota, ops.concatenate, ops.sum, ops.identity}
_HARMLESS |= {ops.add, ops.subtract, ops.negative, ops.where, ops.convert}


@RULES.of(ops.call)
def _call(size: int, *inputs: Value, graph: Graph, label: Any = None) -> list[Value]:
    return applied(graph, size, inputs)


@RULES.of(ops.opaque)
def _opaque(size: int, *inputs: Value) -> list[Value]:
    return results(ops.opaque(*nodes_of(inputs)), flags_of(inputs))


@RULES.of(ops.checkpoint)
def _checkpoint(size: int, *inputs: Value, graph: Graph) -> list[Value]:
    whole, flags = batched(graph, size, flags_of(inputs))
    return results(ops.checkpoint(*nodes_of(inputs), graph=whole), flags)


@RULES.of(with_derivative)
def _with_derivative(
    size: int, *inputs: Value, graph: Graph, backward: tuple[Graph, ...], name: str
) -> list[Node]:
    count, flags, rules = len(graph.outputs), flags_of(inputs), []
    for rule in backward:
        end = count + len(rule.outputs)
        whole = batched(rule, size, (True,) * 2 * count + flags[end:])
        whole_rule = whole.having([True] * len(rule.outputs), size)
        cotangents = [
            x if is_batched else ops.sum(x, axes=(0,))
            for x, is_batched in zip(whole_rule.outputs, flags[count:end], strict=True)
        ]
        rules.append(Graph.between(whole_rule.parameters, cotangents))
    graph = batched(graph, size, flags).having([True] * count, size)
    node = with_derivative(*nodes_of(inputs), graph=graph, backward=tuple(rules), name=name)
    return ops.results(node)


@RULES.of(ops.scan)
def _scan(
    size: int, *inputs: Value, body: Graph, carries: int, sliced: int, **attributes: Any
) -> list[Value]:
    body, flags = _loop_body(body, size, flags_of(inputs), carries)
    rows = [moved(x.node, 0, int(x.is_batched)) for x in inputs[carries : carries + sliced]]
    operands = *_first(inputs[:carries], flags, size), *rows, *nodes_of(inputs[carries + sliced :])
    loop = ops.scan(*operands, body=body, carries=carries, sliced=sliced, **attributes)
    found = results(loop, flags)
    return found[:carries] + [Value(moved(x, int(flag), 0), flag) for x, flag in found[carries:]]


def _loop_body(body: Graph, size: int, flags: Flags, carries: int) -> tuple[Graph, Flags]:
    """Return the body and its outputs' flags. A carry is batched if it ever becomes so."""
    while True:
        whole = batched(body, size, flags)
        carried = tuple(map(operator.or_, flags[:carries], whole.flags))
        if carried == flags[:carries]:
            outputs = carried + whole.flags[carries:]
            return whole.having(outputs, size), outputs
        flags = carried + flags[carries:]


def _first(carries: Sequence[Value], flags: Flags, size: int) -> list[Node]:
    return [x.whole(size) if flag else x.node for x, flag in zip(carries, flags, strict=False)]


@RULES.of(ops.while_loop)
def _while_loop(size: int, *inputs: Value, body: Graph) -> Any:
    count = len(body.outputs)
    together, flags = _loop_body(body, size, flags_of(inputs), count)
    constants = inputs[count:]
    if not flags[0]:
        operands = *_first(inputs[:count], flags, size), *nodes_of(constants)
        return results(ops.while_loop(*operands, body=together), flags)
    if _prints(body):
        return None
    # One more carry says whether any member goes on.
    first = [x.whole(size) for x in inputs[:count]]
    first.insert(0, _any(first[0]))
    parameters = [ops.parameter(type=x.type) for x in (*first, *nodes_of(constants))]
    state, flags = parameters[1 : 1 + count], (True,) * count + flags_of(constants)
    found = _on_active(body, size, state[0], list(map(Value, parameters[1:], flags)))
    following = [_chosen(state[0], new, old) for new, old in zip(found, state, strict=True)]
    body = Graph.between(parameters, [_any(following[0]), *following])
    return ops.results(ops.while_loop(*first, *nodes_of(constants), body=body))[1:]


@RULES.of(ops.cond)
def _cond(size: int, predicate: Value, *inputs: Value, if_true: Graph, if_false: Graph) -> Any:
    if not predicate.is_batched:
        true, false = (batched(x, size, flags_of(inputs)) for x in (if_true, if_false))
        flags = tuple(map(operator.or_, true.flags, false.flags))
        branches = {"if_true": true.having(flags, size), "if_false": false.having(flags, size)}
        return results(ops.cond(predicate.node, *nodes_of(inputs), **branches), flags)
    if _prints(if_true) or _prints(if_false):
        return None
    taken = _if_any(if_true, size, predicate.node, inputs)
    other = _if_any(if_false, size, ops.bitwise_invert(predicate.node), inputs)
    return [_chosen(predicate.node, x, y) for x, y in zip(taken, other, strict=True)]


def _if_any(branch: Graph, size: int, active: Node, inputs: Sequence[Value]) -> list[Node]:
    """Run a branch, unless no member takes it."""
    if _is_harmless(branch):
        return _on_active(branch, size, active, inputs)
    parameters = [ops.parameter(type=x.type) for x in (active, *nodes_of(inputs))]
    operands = list(map(Value, parameters[1:], flags_of(inputs)))
    run = Graph.between(parameters, _on_active(branch, size, parameters[0], operands))
    skip = Graph.between(parameters, [ops.filled(0, x.dtype, x.shape) for x in run.outputs])
    return ops.results(
        ops.cond(_any(active), active, *nodes_of(inputs), if_true=run, if_false=skip)
    )


def _on_active(graph: Graph, size: int, active: Node, inputs: Sequence[Value]) -> list[Node]:
    """Run a graph for a batch with some active member. The others' results mean nothing."""
    if not _is_harmless(graph):
        leader = ops.argmax(ops.convert(active, dtype=int32), axis=0)
        members = ops.where(active, ops.iota(shape=(size,)), leader)
        inputs = [Value(ops.gather(x.node, members), True) if x.is_batched else x for x in inputs]
    return [x.whole(size) for x in applied(graph, size, inputs)]


def _chosen(condition: Node, x: Node, y: Node) -> Node:
    return ops.where(Value(condition, True).aligned(len(x.shape) - 1), x, y)


def _any(flags: Node) -> Node:
    return ops.max(flags, axes=(0,))


def _is_harmless(graph: Graph) -> bool:
    return all(
        node.op in _HARMLESS or (node.op in ELEMENTWISE and not is_inexact(node.dtype))
        for node in graph.nodes
    )


def _prints(graph: Graph) -> bool:
    """A member that is not active must print nothing, so these run member by member."""
    return any(node.op is ops.foreign.print for node in _within(graph))


def _within(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in ops.bodies(node).values():
            yield from _within(body)
