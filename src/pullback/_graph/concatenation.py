"""The cotangents of neighbouring slices, as one concatenation instead of a sum of padded arrays."""

from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node, derived_from
from pullback._graph.passes import with_bodies
from pullback._graph.sizes import span


def with_pads_concatenated(graph: Graph) -> Graph:
    joined: set[Node] = set()

    def pieces(x: Node, axis: int) -> tuple[Node, ...]:
        # The sum turned a negative zero into a positive one, and no bit may change.
        is_open = x in joined and x["axis"] == axis
        return x.inputs if is_open else (ops.add(x, ops.filled(0, x.dtype)),)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op is not ops.add or (axis := _touching_axis(*inputs)) is None:
            return with_bodies(node, inputs, with_pads_concatenated)
        low, high = sorted(inputs, key=lambda pad: pad["ranges"][axis].start)
        ranges = list(low["ranges"])
        ranges[axis] = span(ranges[axis].start, high["ranges"][axis].stop)
        with derived_from(node):
            both = ops.concatenate(
                *pieces(low.inputs[0], axis), *pieces(high.inputs[0], axis), axis=axis
            )
            joined.add(both)
            if both.shape == node.shape:
                return both
            return ops.pad(both, low.inputs[1], ranges=tuple(ranges), shape=node.shape)

    is_needed = any(node.op is ops.pad or ops.bodies(node) for node in graph.nodes)
    return graph.rewrite(rule) if is_needed else graph


def _touching_axis(one: Node, other: Node) -> int | None:
    """Return the axis along which two arrays that are padded with zeros lie side by side."""
    if one.shape != other.shape or not (
        _is_padded_with_zeros(one) and _is_padded_with_zeros(other)
    ):
        return None
    pairs = enumerate(zip(one["ranges"], other["ranges"], strict=True))
    differing = [(axis, a, b) for axis, (a, b) in pairs if a != b]
    if len(differing) != 1:
        return None
    ((axis, a, b),) = differing
    return axis if a.stop == b.start or b.stop == a.start else None


def _is_padded_with_zeros(x: Node) -> bool:
    if x.op is not ops.pad or x.inputs[1].op is not ops.constant:
        return False
    return not any(x.inputs[1]["bits"]) and all(each and each.step == 1 for each in x["ranges"])
