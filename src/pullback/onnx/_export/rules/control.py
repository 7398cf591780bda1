"""Ops that hold graphs. An ONNX body reads its constants from the graph around it, by name."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._graph import ops, passes
from pullback._graph.graph import Graph
from pullback._graph.node import Node
from pullback._graph.ops import collective, foreign
from pullback._graph.types import boolean, int64
from pullback.onnx._export.builder import Builder, OnnxBody, Value, value_of
from pullback.onnx._export.table import EXPANSIONS, REFUSED, RULES
from pullback.onnx._export.walk import write


def inlined(*inputs: Node, graph: Graph, **attributes: Any) -> list[Node]:
    return graph.evaluate(inputs, lambda node, operands: node.with_inputs(tuple(operands)))


EXPANSIONS.update(dict.fromkeys(passes.INLINED, inlined))
EXPANSIONS[ops.opaque] = lambda *operands: list(operands)
# ONNX cannot assert.
EXPANSIONS[ops.checked] = EXPANSIONS[ops.checked_finite] = lambda x, *holds, **attributes: x
REFUSED[foreign.python] = REFUSED[foreign.python_gradient] = "it is a Python function"
REFUSED[foreign.print] = "it prints"
REFUSED[collective.all_reduce] = "it needs the other processes"


def _body(
    builder: Builder, like: Sequence[Value], run: Callable[[list[Value]], Sequence[Value]]
) -> OnnxBody:
    inputs = [value_of(builder.unique("carried"), x.shape, x.dtype) for x in like]
    with builder.nested() as steps:
        # A body must make each of its outputs itself, and once.
        outputs = [value_of(builder.copied(x), x.shape, x.dtype) for x in run(inputs)]
    return OnnxBody(inputs, steps, outputs)


@RULES.of(ops.cond)
def _cond(
    builder: Builder, predicate: Value, *operands: Value, if_true: Graph, if_false: Graph
) -> list[str]:
    yes = _body(builder, [], lambda _: write(builder, if_true, operands))
    no = _body(builder, [], lambda _: write(builder, if_false, operands))
    return builder.several("If", len(yes.outputs), predicate, then_branch=yes, else_branch=no)


@RULES.of(ops.scan)
def _scan(
    builder: Builder,
    *operands: Value,
    body: Graph,
    carries: int,
    sliced: int,
    length: int,
    reverse: bool,
) -> list[str]:
    first, constants = operands[:carries], operands[carries + sliced :]
    # ONNX counts the iterations by the rows of an input, so it needs one.
    inputs = operands[carries:][:sliced] or [value_of(builder.count(length), [length], int64)]
    rows = [value_of("", x.shape[1:], x.dtype) for x in inputs]
    iteration = _body(
        builder,
        [*first, *rows],
        lambda xs: write(builder, body, [*xs[: carries + sliced], *constants]),
    )
    counts = {
        "scan_input_directions": len(rows),
        "scan_output_directions": len(iteration.outputs) - carries,
    }
    directions = {name: [1] * count for name, count in counts.items() if reverse and count}
    return builder.several(
        "Scan",
        len(iteration.outputs),
        *first,
        *inputs,
        body=iteration,
        num_scan_inputs=len(rows),
        **directions,
    )


@RULES.of(ops.while_loop)
def _while_loop(builder: Builder, *operands: Value, body: Graph) -> list[str]:
    count = len(body.outputs)
    first, constants = operands[:count], operands[count:]

    def run(inputs: list[Value]) -> list[Value]:
        following = write(builder, body, [*inputs[2:], *constants])
        return [following[0], *following]

    iteration = _body(builder, [value_of("", (), int64), value_of("", (), boolean), *first], run)
    return builder.several("Loop", count, "", first[0], *first, body=iteration)
