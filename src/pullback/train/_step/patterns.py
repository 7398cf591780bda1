"""Recognising counts and norms in the graph of a loss."""

import math

from pullback._graph import ops
from pullback._graph.ops import composite
from pullback.train._step.kinds import REARRANGING, Kind
from pullback.train._step.values import Value

_DEEPEST, _DEEPEST_NORM = 100, 16
LINEAR = ops.identity, ops.convert, ops.without_derivative, ops.negative, ops.sum, *REARRANGING
_GUARDS = ops.add, ops.maximum, ops.multiply, ops.divide, ops.where


def count_in(x: Value, depth: int = _DEEPEST) -> Value | None:
    """Return the sum over the batch in a divisor, without what scales it or keeps it from zero."""
    made = x.opened()
    op, inputs = made.node.op, made.inputs
    if not inputs or not depth:
        return x if x.kind is Kind.POOLED and made.node in x.scope.outermost.paths else None
    if op is ops.sum:
        is_count = pools(made) and inputs[0].kind is not Kind.NORMALISED
        # A mask that NumPy has made is not known to come from the batch.
        is_unknown = not x.kind and not x.node.shape
        if is_count or is_unknown:
            return x
    elif op is ops.add and x.kind is Kind.POOLED and inputs[1].kind is Kind.ONE_SAMPLE:
        return x  # A loop over the samples has added it up.
    elif op is ops.add and all(each.kind for each in inputs):
        return x if all(count_in(each, depth // 2) for each in inputs) else None
    elif op is ops.subtract and not inputs[0].kind:  # All but the padding.
        return x if count_in(inputs[1], depth - 1) else None
    if op in LINEAR:
        found = count_in(inputs[0], depth - 1)
        return found and (found if x.node.shape == inputs[0].node.shape else x)
    operands = inputs[op is ops.where :]
    varying = [each for each in operands if each.kind]
    if op in _GUARDS and len(varying) == 1 and (op is not ops.divide or operands[0].kind):
        return count_in(varying[0], depth - 1)
    return None


def inverse_count(x: Value) -> Value | None:
    """Return the count in `1 / count`."""
    made = x.opened()
    is_inverse = x.kind is Kind.POOLED and made.node.op is ops.divide and not made.node.shape
    inputs = made.inputs if is_inverse else []
    return count_in(inputs[1]) if inputs and not inputs[0].kind else None


def pools(reduction: Value) -> bool:
    """Whether it goes over the samples."""
    return reduction.kind is Kind.POOLED and any(x.kind > Kind.POOLED for x in reduction.inputs)


def is_power_of_a_norm(x: Value) -> bool:
    """Whether this undoes the root of a sum over the samples, as `norm(x) ** 2` does."""
    return math.isclose(_degree(x, False, _DEEPEST_NORM), 1, rel_tol=1e-6)


def _degree(x: Value, is_under_a_root: bool, depth: int) -> float:
    """Return which power of such a sum this is, or NaN."""
    made = x.opened()
    op, inputs = made.node.op, made.inputs
    if not x.kind:
        return 0
    if not (inputs and depth):
        return math.nan
    if pools(made):  # Against overflow, a norm divides by the greatest element, and multiplies.
        return 0 if op is ops.max else 1 if op is ops.sum and is_under_a_root else math.nan
    if op in (ops.sqrt, composite.safe_sqrt, ops.power):
        exponent = (inputs[1].number() or math.nan) if op is ops.power else 0.5
        return exponent * _degree(inputs[0], is_under_a_root or exponent < 1, depth - 1)
    if op in (ops.multiply, ops.where, *LINEAR):
        return sum(_degree(y, is_under_a_root, depth - 1) for y in inputs[op is ops.where :])
    return math.nan


def own_sizes(x: Value) -> tuple[int, ...]:
    """Return the sizes of the array that one sample's number is a sum of."""
    while not (x := x.opened()).node.shape and (varying := [y for y in x.inputs if y.kind]):
        if x.node.op is ops.divide:
            return ()
        x = varying[0]
    return *x.node.shape, x.node.type.size
