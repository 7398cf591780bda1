"""The VJP of `scan`: the same scan, keeping what is expensive to compute, and then one in reverse.

The first merges with the original when the two are in one program.
"""

from collections.abc import Sequence
from typing import Any

from pullback._capture.tracer import Tracer, symbol
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.passes import REARRANGING, inlining
from pullback._graph.traced_sizes import for_choice
from pullback._graph.types import is_inexact
from pullback._runtime.context import node_of
from pullback._tensor.applying import apply, apply_several
from pullback._tensor.creation import zeros_like
from pullback._tensor.shape import reshape
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.table import (
    Cotangents,
    Seeds,
    at_positions,
    joint_vjp_of,
)
from pullback._transforms.autodiff.tape import by_position, pulled_back

# Computing these again costs less than keeping them.
_CHEAP = REARRANGING | {
    *(ops.identity, ops.without_derivative, ops.convert, ops.where, ops.negative, ops.absolute),
    *(ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum),
    *(ops.equal, ops.not_equal, ops.less, ops.less_equal),
}


@joint_vjp_of(ops.scan)
def _scan(
    seeds: Seeds,
    results: Any,
    inputs: list[Tensor],
    wanted: list[int],
    *,
    body: Graph,
    carries: int,
    sliced: int,
    length: int,
    reverse: bool,
) -> Cotangents:
    body = body.rewrite(
        inlining(lambda node, operands: node.with_inputs(tuple(operands)), {ops.call})
    )
    varying, given = carries + sliced, by_position(seeds)
    floats = [n for n in range(carries) if is_inexact(inputs[n].dtype)]
    seeded_rows = [n for n in given if n >= carries]

    tracer, values = Tracer("A derivative rule"), dict[Node, Any]()
    arguments = [symbol(node.type) for node in body.parameters[:varying]]
    iteration_seeds = {n: symbol(body.outputs[n].type) for n in floats + seeded_rows}

    def iteration() -> dict[int, Node]:
        seeds = list(map(iteration_seeds.get, range(len(body.outputs))))
        found = pulled_back(body, arguments + inputs[varying:], seeds, {*floats, *wanted}, values)
        found |= dict(zip(floats, at_positions(found, arguments, floats), strict=True))
        return {position: node_of(cotangent) for position, cotangent in found.items()}

    found: dict[int, Node] = tracer.run(iteration)[0]
    values |= zip(body.parameters, arguments, strict=False)
    originals = {values[node]._node: node for node in _varying(body, varying)}
    rows = [n for n in found if carries <= n < varying]
    factors = {n: pair for n in found if n >= varying and (pair := _factors(found[n]))}
    summed = [n for n in found if n >= varying and n not in factors]
    totals = [ops.parameter(type=found[n].type) for n in summed]
    outputs = [
        *(found[n] for n in floats),
        *(ops.add(total, found[n]) for total, n in zip(totals, summed, strict=True)),
        *(found[n] for n in rows),
        *(factor for pair in factors.values() for factor in pair),
    ]
    kept = _worth_keeping(outputs, originals)

    keeping = Graph.between(body.parameters, body.outputs + [originals[x] for x in kept])
    history = apply_several(
        ops.scan,
        *inputs,
        body=keeping,
        carries=carries,
        sliced=sliced,
        length=length,
        reverse=reverse,
    )[len(body.outputs) :]
    parameters = [iteration_seeds[n]._node for n in floats] + totals
    parameters += [iteration_seeds[n]._node for n in seeded_rows] + kept
    (backward,), constants = tracer.graphs(parameters, outputs)
    starts = at_positions(given, inputs, floats) + [zeros_like(inputs[n]) for n in summed]
    sequences = [given[n] for n in seeded_rows] + history
    made = iter(apply_several(
        ops.scan, *starts, *sequences, *constants,
        body=backward, carries=len(starts), sliced=len(sequences),
        length=length, reverse=not reverse,
    ))  # fmt: skip
    cotangents = {n: next(made) for n in floats + summed + rows}
    for n in factors:
        left, right = (reshape(x, (-1, x.shape[-1])) for x in (next(made), next(made)))
        cotangents[n] = apply(ops.matmul, left.mT, right).astype(inputs[n].dtype)
    return cotangents


def _varying(body: Graph, count: int) -> list[Node]:
    """Return the values that differ from iteration to iteration."""
    found = dict.fromkeys(body.parameters[:count])
    for node in body.nodes:
        if any(operand in found for operand in node.inputs):
            found[node] = None
    return [node for node in found if not node.op.has_several_results]


def _worth_keeping(outputs: Sequence[Node], originals: dict[Node, Node]) -> list[Node]:
    kept, seen, stack = [], set(), list(outputs)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if node in originals and node.op not in _CHEAP:
                kept.append(node)
            else:
                stack += node.inputs
    return kept


def _factors(cotangent: Node) -> tuple[Node, Node] | None:
    """Return `a` and `b` if this is a thin `a.T @ b`, as a weight's cotangent is.

    Summed over the iterations, that is one product of the stacked factors, which is far faster.
    """
    while cotangent.op in (ops.identity, ops.convert):  # Mixed precision converts it.
        (cotangent,) = cotangent.inputs
    if cotangent.op is not ops.matmul or len(cotangent.shape) != 2:
        return None
    left, right = cotangent.inputs
    if not 0 < for_choice(left.type.size + right.type.size) <= for_choice(2 * cotangent.type.size):
        return None
    return left.inputs[0] if left.op is ops.transpose and left["axes"] == (1, 0) else ops.transpose(
        left, axes=(1, 0)
    ), right
