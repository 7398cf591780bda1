"""The table of VJP rules.

A rule is `rule(seed, result, *inputs, **attributes)`, and returns one input's cotangent. It is
written with tensor ops, so that it can be differentiated in turn. It may leave its cotangent
broadcast: the tape sums it back to the input's shape.

A joint rule serves an op with several results, or one whose cotangents share their work. It is
`rule(seeds, results, inputs, wanted, **attributes)`, where a seed of None is zero, and returns
cotangents by the positions of their inputs. It may leave out those that are zero or not `wanted`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pullback._graph.node import Op, Rule
from pullback._tensor.creation import zeros_like
from pullback._tensor.tensor import Tensor

Tensors: TypeAlias = Sequence[Tensor]
Seeds: TypeAlias = Sequence[Tensor | None]
Cotangents: TypeAlias = dict[int, Tensor]

# For each op, the rules by input. An input without one, such as an index, has no derivative.
RULES: dict[Op, dict[int | str | None, Callable[..., Any]]] = {}
JOINT = "joint"
# For an op whose rule can be 0 / 0: `limit(region, seeds, results, inputs, plain, **attributes)`,
# which replaces the rule. `plain(seeds)` applies that. See `regions.py`.
LIMITS: dict[Op, Callable[..., dict[int, Any]]] = {}


def vjp_of(op: Op, input: int | str | None = 0) -> Callable[[Rule], Rule]:
    """Register the rule for one input. With None it serves all, and is told which by `input=`."""

    def register(rule: Rule) -> Rule:
        RULES.setdefault(op, {})[input] = rule
        return rule

    return register


def joint_vjp_of(op: Op) -> Callable[[Rule], Rule]:
    return vjp_of(op, JOINT)


def without_slope(*ops: Op) -> None:
    """Declare that the derivative of these ops is zero wherever it exists."""
    RULES.update({op: {} for op in ops})


def or_zeros(seed: Tensor | None, result: Tensor) -> Tensor:
    return zeros_like(result) if seed is None else seed


def with_zeros(seeds: Seeds, results: Tensors) -> list[Tensor]:
    return [or_zeros(*pair) for pair in zip(seeds, results, strict=True)]


def at_positions(found: Cotangents, like: Tensors, positions: Sequence[int]) -> list[Tensor]:
    """Return some cotangents as a list, with zeros for those that are absent."""
    return [or_zeros(found.get(n), like[n]) for n in positions]
