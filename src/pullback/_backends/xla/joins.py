"""Turning a sum of padded neighbours into one concatenation.

The gradient of a split pads each part to the whole and adds them, and XLA would store every one.
"""

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node


def joined(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op is ops.add and all(_is_padded_with_zeros(x, node) for x in inputs):
            found = _side_by_side(*inputs) or _side_by_side(*inputs[::-1])
            if found:
                return found
        return node.with_inputs(tuple(inputs))

    return graph.rewrite(rule)


def _is_padded_with_zeros(x: Node, total: Node) -> bool:
    if x.op is not ops.pad or x.shape != total.shape:
        return False
    fill = x.inputs[1]
    return fill.op is ops.constant and not any(fill["bits"])


def _side_by_side(first: Node, second: Node) -> Node | None:
    ranges, others = list(first["ranges"]), second["ranges"]
    axes = [axis for axis, places in enumerate(ranges) if places != others[axis]]
    if len(axes) != 1:
        return None
    before, after = ranges[axis := axes[0]], others[axis]
    if (before.step, after.step, before.stop) != (1, 1, after.start):
        return None
    ranges[axis] = range(before.start, after.stop)
    both = ops.concatenate(first.inputs[0], second.inputs[0], axis=axis)
    return ops.pad(both, first.inputs[1], ranges=tuple(ranges), shape=first.shape)
