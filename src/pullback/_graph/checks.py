"""Checks of indices and of finite values.

A program never stops at a bad value. It clamps an index, and also returns the lowest and the
highest reading of each check. If one is out of range, the caller throws the results away.
"""

from collections.abc import Iterator, Sequence

from pullback._base.errors import (
    ArgumentError,
    IndexRangeError,
    NotFiniteError,
    PullbackError,
    StepLimitError,
)
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.loops import CONTROL
from pullback._graph.node import Node, derived_from
from pullback._graph.passes import inlining
from pullback._graph.sizes import span
from pullback._graph.types import int64

# The noun of the check with which a `while_loop` counts up to its `max_steps`.
STEP = "step"
ITERATION = "iteration"  # Likewise for `fixed_point`.
_ASSERTIONS = (ops.checked, ops.checked_finite)


def checks_in(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Yield each check, with the one of `nodes` that is it or holds it."""
    for node in nodes:
        if _is_check(node):
            yield node, node
        elif node.op.has_several_results:
            for body in ops.bodies(node).values():
                yield from ((check, node) for check, _ in checks_in(body.nodes))


def inline_with_checks(graph: Graph) -> Graph:
    """Inline every call, and add two outputs for each check, in the order of `checks_in`."""
    bounds: list[Node] = []

    def copy(node: Node, inputs: list[Node]) -> Node | list[Node]:
        if node.op in CONTROL:
            with derived_from(node):
                results, count = _THREADING[node.op](node, inputs), len(node.result_types)
            bounds.extend(results[count:])
            return results[:count]
        if _is_check(node):
            readings = _readings(node, inputs[-1])
            axes = tuple(range(len(readings.shape)))
            bounds.extend([ops.min(readings, axes=axes), ops.max(readings, axes=axes)])
        return inputs[0] if node.op in _ASSERTIONS else node.with_inputs(tuple(inputs))

    outputs = graph.evaluate(graph.parameters, inlining(copy))
    return Graph.between(graph.parameters, outputs + bounds)


def _through_cond(node: Node, inputs: list[Node]) -> list[Node]:
    """The checks of the branch that is not taken read zero, which is always in range."""
    total, before = 2 * len(list(checks_in([node]))), 0
    branches, count = {}, len(node.result_types)
    for name, branch in ops.bodies(node).items():
        branch = inline_with_checks(branch)
        own = branch.outputs[count:]
        bounds = [ops.filled(0, int64)] * total
        bounds[before : (before := before + len(own))] = own
        branches[name] = Graph.between(branch.parameters, branch.outputs[:count] + bounds)
    return ops.results(ops.cond(*inputs, **branches))


def _through_loop(node: Node, inputs: list[Node]) -> list[Node]:
    """The bounds so far are further carries. A `while_loop` also stops at a failed check."""
    body, count, is_scan = (
        inline_with_checks(node["body"]),
        len(node.result_types),
        node.op is ops.scan,
    )
    carries = node["carries"] if is_scan else count
    outputs, bounds = body.outputs[:count], body.outputs[count:]
    earlier = [ops.parameter(type=bound.type) for bound in bounds]
    joined = [
        (ops.maximum if position % 2 else ops.minimum)(*pair)
        for position, pair in enumerate(zip(earlier, bounds, strict=True))
    ]
    checks = [] if is_scan else [check for check, _ in checks_in([node])]
    for check, lowest, highest in zip(checks, bounds[::2], bounds[1::2], strict=False):
        allowed = valid_range(check)
        above = ops.less_equal(ops.filled(allowed.start, int64), lowest)
        below = ops.less(highest, ops.filled(allowed.stop, int64))
        outputs[0] = ops.bitwise_and(outputs[0], ops.bitwise_and(above, below))

    def inserted(extra: list[Node], into: list[Node]) -> list[Node]:
        return into[:carries] + extra + into[carries:]

    body = Graph.between(inserted(earlier, body.parameters), inserted(joined, outputs))
    changes = {"body": body, "carries": carries + len(bounds)} if is_scan else {"body": body}
    operands = inserted([ops.filled(0, int64)] * len(bounds), inputs)
    results, end = (
        ops.results(node.op(*operands, **(dict(node.attributes) | changes))),
        carries + len(bounds),
    )
    return results[:carries] + results[end:] + results[carries:end]


_THREADING = {ops.cond: _through_cond, ops.scan: _through_loop, ops.while_loop: _through_loop}


def valid_range(check: Node) -> range:
    if check.op in _ASSERTIONS:
        return range(1)
    return span(-check["size"] if check["noun"] == "index" else 0, check["size"])


def failure(check: Node, index: int) -> PullbackError:
    if check.op is ops.checked:
        return ArgumentError(check["message"], source=check.source)
    if check.op is ops.checked_finite:
        return NotFiniteError(f"The {check['noun']} is NaN or infinite.", source=check.source)
    if check["noun"] == STEP:
        return StepLimitError(
            f"The condition of this while_loop still holds after max_steps={check['size']} steps.",
            source=check.source,
        )
    if check["noun"] == ITERATION:
        return StepLimitError(
            f"This fixed_point, or its gradient, has not converged in max_steps={check['size']}.",
            source=check.source,
            hint="The function must be a contraction. If it is, raise max_steps or tolerance.",
        )
    allowed = valid_range(check)
    return IndexRangeError(
        f"{check['noun'].capitalize()} {index} is out of range: it must be from "
        f"{allowed.start} to {allowed.stop - 1}.",
        source=check.source,
    )


def _is_check(node: Node) -> bool:
    return (node.op is ops.checked_index or node.op in _ASSERTIONS) and node.inputs[
        -1
    ].type.size > 0


def _readings(check: Node, x: Node) -> Node:
    """Return the indices themselves, or 1 where an assertion fails and 0 elsewhere."""
    if check.op is ops.checked:
        return ops.convert(ops.bitwise_invert(x), dtype=int64)
    if check.op is ops.checked_index:
        return x
    return ops.convert(ops.not_equal(ops.subtract(x, x), ops.filled(0, x.dtype)), dtype=int64)
