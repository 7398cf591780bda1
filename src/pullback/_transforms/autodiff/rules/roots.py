"""Roots and their kin, at the point where a zero seed meets an infinite slope or a kink.

There `sqrt(x) ** 2` has a gradient of 1, and `abs(x) ** 2` a second derivative of 2. `drift` is the
derivative of the seed by the op's result.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._graph import ops
from pullback._graph.node import Op
from pullback._graph.ops import composite
from pullback._tensor.applying import apply
from pullback._tensor.creation import astype
from pullback._tensor.elementwise import abs, isfinite, where
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.limits import Downstream, unknown_slope
from pullback._transforms.autodiff.regions import Region
from pullback._transforms.autodiff.rules.elementwise import chain
from pullback._transforms.autodiff.table import LIMITS
from pullback._transforms.autodiff.tape import summed_to


def _limit(op: Op, is_singular: Callable[..., Tensor], *of_each: Callable[..., Tensor]) -> None:
    """Register where an op is singular, and each input's cotangent there."""

    def rule(
        region: Region,
        seeds: Sequence[Tensor],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        plain: Callable[[Sequence[Tensor]], dict[int, Tensor]],
        **attributes: Any,
    ) -> dict[int, Tensor]:
        (seed,), (y,) = seeds, results
        is_lost = is_singular(y, *inputs) & (seed == 0)
        downstream, direction = Downstream(region), astype(is_lost, y.dtype)
        drift = downstream.drifts(dict.fromkeys(range(len(region.starts)), direction))[0]
        if not _has_the_right_slope(op, region):
            unknown = unknown_slope(inputs[0] - apply(ops.without_derivative, inputs[0]))
            drift = drift + where(downstream.matters(direction), unknown, 0)
        found = plain([where(is_lost, 0, seed)])
        for n in found.keys() & range(len(of_each)):
            limit = where(is_lost, of_each[n](drift, *inputs), 0)
            found[n] = found[n] + summed_to(limit, inputs[n].shape)
        return found

    LIMITS[op] = rule


def _has_the_right_slope(op: Op, region: Region) -> bool:
    """Whether the limit's derivative by the op's input is the true second derivative."""
    if op in (ops.sqrt, ops.power):
        return region.is_a_square and len(region.seeds) == 1
    return op not in (ops.acos, ops.asin, ops.acosh)


# The inverse function is flat there, so the drift is divided by its second derivative.
_limit(ops.sqrt, lambda y, x: y == 0, lambda drift, x: drift / 2)
_limit(ops.power, lambda y, a, b: (a == 0) & (b == 0.5), lambda drift, a, b: drift / 2)
_limit(ops.acos, lambda y, x: abs(x) == 1, lambda drift, x: -drift * x)
_limit(ops.asin, lambda y, x: abs(x) == 1, lambda drift, x: -drift * x)
_limit(ops.acosh, lambda y, x: y == 0, lambda drift, x: drift)
_limit(
    composite.safe_sqrt, lambda y, x: y == 0, lambda drift, x: where(isfinite(drift), drift / 2, 0)
)
# These are zero, but their derivatives are not.
_limit(ops.absolute, lambda y, x: y == 0, lambda drift, x: chain(x, drift))
_limit(
    ops.hypot,
    lambda y, a, b: y == 0,
    lambda drift, a, b: chain(a, drift),
    lambda drift, a, b: chain(b, drift),
)
