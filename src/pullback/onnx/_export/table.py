"""What becomes of each of our ops in ONNX.

An op has a rule, which writes ONNX nodes; or an expansion into other ops, of its own or from its
schema; or a reason for refusing it. An expansion that gives None leaves its op to its rule.
"""

import functools
from collections.abc import Callable
from typing import Any

from pullback._graph.node import Node, Op, RuleTable
from pullback._runtime.context import context
from pullback._tensor.applying import wrap
from pullback._tensor.tensor import Tensor

# `rule(builder, *input values, **attributes)` gives a name, a `Laid` or a `Value`, or a list.
RULES = RuleTable()
EXPANSIONS = RuleTable()
REFUSED: dict[Op, str] = {}
# The rules of these ops see no booleans, no integers that runtimes neglect, and no bfloat16.
WIDENED: set[Op] = set()


def expands(*ops: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an expansion that is written with tensors."""

    def register(function: Callable[..., Tensor | None]) -> Callable[..., Any]:
        @functools.wraps(function)
        def expansion(*inputs: Node, **attributes: Any) -> Node | None:
            with context.changed(tapes=(), pending=[], eager=False, numbers_are_constants=True):
                result = function(*map(wrap, inputs), **attributes)
            return None if result is None else result._node

        EXPANSIONS.update(dict.fromkeys(ops, expansion))
        return function

    return register
