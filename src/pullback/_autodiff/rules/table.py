"""The table of VJP rules.

A rule is `rule(seed, result, *inputs, **attributes)`, and returns one input's cotangent. It is
written with tensor ops, so that it can be differentiated in turn. It may leave its cotangent
broadcast: the tape sums it back to the input's shape.
"""

from collections.abc import Callable

from pullback._graph.node import Op, Rule
from pullback._tensor.tensor import Tensor

# For each op, the rules by input. An input without one, such as an index, has no derivative.
RULES: dict[Op, dict[int | None, Callable[..., Tensor]]] = {}


def vjp_of(op: Op, input: int | None = 0) -> Callable[[Rule], Rule]:
    """Register the rule for one input. With None it serves all, and is told which by `input=`."""

    def register(rule: Rule) -> Rule:
        RULES.setdefault(op, {})[input] = rule
        return rule

    return register


def without_slope(*ops: Op) -> None:
    """Declare that the derivative of these ops is zero wherever it exists."""
    RULES.update({op: {} for op in ops})
