"""From a graph to JAX's ops."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pullback._backends import reference
from pullback._backends.xla import callbacks, tensor_cores
from pullback._backends.xla.hardware import XlaTarget
from pullback._backends.xla.rules import RULES, control
from pullback._graph import ops
from pullback._graph.accumulation import scatter_add_in_float64
from pullback._graph.concatenation import with_pads_concatenated
from pullback._graph.graph import Graph
from pullback._graph.halves import widened
from pullback._graph.node import Node, Op
from pullback._graph.ops import collective
from pullback._graph.passes import REARRANGING, decompose, simplify, with_bodies
from pullback._graph.types import HALVES


def needs_host(node: Node) -> bool:
    return node.op.on_host and node.op not in RULES


def prepared(graph: Graph, target: XlaTarget) -> Graph:
    """Return the graph in ops that have rules, or that need the host."""
    expansions: dict[Op, Callable[..., Any]] = dict.fromkeys(RULES, lambda *_, **__: None)
    expansions |= tensor_cores.expansions(target) | {ops.scatter_add: scatter_add_in_float64}
    graph = decompose(_throughout(graph, widened), expansions)
    graph = with_pads_concatenated(simplify(graph, reference.compute))
    return graph if target.kind == "xla-cpu" else _throughout(graph, tensor_cores.narrowed)


def calls_python(graph: Graph) -> bool:
    """A reduction over the ranks does not, unless it is inside of a loop or a branch."""
    own = {node for node in graph.nodes if node.op is collective.all_reduce}
    return any(needs_host(node) for node in _every_node(graph) if node not in own)


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    return graph.evaluate(inputs, lowered)


RULES.update({op: functools.partial(rule, evaluate) for op, rule in control.nested.items()})


def lowered(node: Node, inputs: list[Any]) -> Any:
    if needs_host(node):
        return callbacks.call(node, inputs)
    with jax.named_scope(node.source.module_path or "step"):  # For JAX's profiler.
        value = RULES[node.op](*inputs, **dict(node.attributes))
    if _rounds_a_product(node):
        # LLVM narrows a multiplication of widened halves, and where the processor has half
        # arithmetic XLA then fuses it with an addition. It cannot do so across a selection.
        # `reduce_precision` would also stop that, but flushes subnormal numbers.
        value = jnp.where(jnp.isnan(value), jnp.nan, value)
    if not node.op.has_several_results:
        return lax.convert_element_type(value, node.dtype)
    pairs = zip(value, node.result_types, strict=True)
    return [lax.convert_element_type(x, type.dtype) for x, type in pairs]


def _rounds_a_product(node: Node) -> bool:
    if node.op is not ops.convert or node.dtype not in HALVES:
        return False
    while (node := node.inputs[0]).op in REARRANGING:
        pass
    return node.op in (ops.multiply, ops.chain, ops.power)


def _every_node(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in ops.bodies(node).values():
            yield from _every_node(body)


def _throughout(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Change a graph, and every graph that its nodes hold."""

    def within(body: Graph) -> Graph:
        return _throughout(body, change)

    return change(graph.rewrite(lambda node, inputs: with_bodies(node, inputs, within)))
