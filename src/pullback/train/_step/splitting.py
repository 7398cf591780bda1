"""Taking a loss or a metric apart into terms, each with its own divisor.

`cross_entropy(a, y) + 0.1 * errors.sum()` has two: a sum over a count of labels, and a plain sum.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._base.errors import warn
from pullback._graph import ops
from pullback._graph.sizes import is_size
from pullback._graph.types import float64
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import constant
from pullback._tensor.tensor import Tensor
from pullback.train._step.dependence import Dependence
from pullback.train._step.divisors import MEAN, NOT_SUMMED, SUM, Divisor, Form, Scalings, counted
from pullback.train._step.kinds import REARRANGING, Kind
from pullback.train._step.patterns import (
    LINEAR,
    count_in,
    inverse_count,
    is_power_of_a_norm,
    own_sizes,
    pools,
)
from pullback.train._step.terms import SAMPLES, Term
from pullback.train._step.values import Value

_DEEPEST = 100
# The addends of each term. Their tensors are made only once it is known that there are several.
_Parts = dict[Divisor, list[Callable[[], Tensor]]]


def split(value: Tensor, dependence: Dependence) -> dict[str, Term]:
    """Return terms that add up to `value`, by names that hold from one batch to the next."""
    whole = dependence.value_of(value)  # This settles which axis has the samples.
    terms, seen, splitter = {}, collections.Counter[str](), _Splitter(dependence)
    parts = splitter.parts(whole, 0)
    if dependence.may_be_time_major and dependence.joins_gradients and _has_a_sum(parts):
        _warn_unless_a_sum_either_way(whole, dependence)
    for divisor, addends in parts.items():
        name, weight, total = divisor.name, divisor.weight, _added(addends)
        if divisor.form is Form.SAMPLES:
            rows = splitter.rows_of_means
            is_over_targets = bool(rows) and all(x == dependence.target_rows for x in rows)
            weight = dependence.target_rows if is_over_targets else dependence.samples
        elif divisor.form is not Form.TOTAL:
            seen[name] += 1
            name = str(2 + zlib.crc32(f"{name} {seen[name]}".encode()))
        weight = weight.tensor() if isinstance(weight, Value) else _as_input(weight)
        total = total * divisor.ranks if divisor.ranks > 1 else total
        terms[name] = Term(total, weight, divisor.has_doubt)
    if SAMPLES not in terms:  # A term that only some batches have is a mean over all.
        terms[SAMPLES] = Term(constant(0, value.dtype, value.shape), _as_input(dependence.samples))
    return terms


def _as_input(number: float) -> Tensor:
    return constant(number, float64) if is_size(number) else from_array(np.array(number, float64))


def _has_a_sum(parts: _Parts) -> bool:
    return any(divisor.has_doubt for divisor in parts)


def _warn_unless_a_sum_either_way(whole: Value, dependence: Dependence) -> None:
    with contextlib.closing(dependence.as_time_major()) as other:
        if _has_a_sum(_Splitter(other).parts(Value(whole.node, other), 0)):
            return
    warn(
        "This adds up along the batch's first axis and averages along its second. The first is "
        "taken to hold the samples, so the batches' gradients are added up. Pass batch_axis=0 to "
        "the Learner to confirm that, or batch_axis=1 if the batches are time-major.",
        whole.node.source,
    )


class _Splitter:
    """Walks back from the loss. A part with no addends stands for the whole value at hand."""

    def __init__(self, dependence: Dependence) -> None:
        self._samples, self._scalings = max(dependence.samples, 1), Scalings(dependence)
        self.rows_of_means: set[int] = set()
        self._found: dict[Value, _Parts] = {}

    def parts(self, x: Value, depth: int) -> _Parts:
        if x not in self._found:
            is_understood = x.kind and depth < _DEEPEST
            parts = self._parts(x, x.opened(), depth + 1) if is_understood else {MEAN: []}
            if not depth:  # What is per sample at the top is that of a batch of one.
                parts = _regrouped(parts, lambda each: MEAN if each is NOT_SUMMED else each)
            self._found[x] = {next(iter(parts)): [x.tensor]} if len(parts) == 1 else parts
        return self._found[x]

    def _parts(self, x: Value, made: Value, depth: int) -> _Parts:
        """`made` is `x` as the op that makes it."""
        op, inputs = made.node.op, made.inputs
        if inputs and (parts := self._linear(x, made, depth)):
            return parts
        if x.kind is Kind.ONE_SAMPLE:
            if op is ops.add and inputs and inputs[0].number() == 0:
                return self.parts(inputs[1], depth)
            return {SUM: []}  # Whatever it is, it is one addend of a total.
        if op is ops.multiply and (divisor := self._normaliser(inputs, depth)):
            return {divisor: []}
        if op is ops.matmul and _contracts_the_samples(made):
            return {SUM: []}
        if x.kind is Kind.POOLED:
            return self._pooled(made, depth)
        return {MEAN if x.kind is Kind.NORMALISED else NOT_SUMMED: []}

    def _linear(self, x: Value, made: Value, depth: int) -> _Parts | None:
        """An op that is linear in its input applies to each part of that."""
        op, inputs = made.node.op, made.inputs
        if op in (ops.multiply, ops.divide):
            return self._scaled(made, inputs, depth)
        is_reduced = x.kind is Kind.POOLED or inputs[0].kind is Kind.ONE_SAMPLE
        if op in LINEAR and (is_reduced or op not in REARRANGING):
            parts = _through(made, 0, self.parts(inputs[0], depth))
        elif op is ops.concatenate and is_reduced:
            parts = _merged([_placed(made, n, self.parts(y, depth)) for n, y in enumerate(inputs)])
        else:
            return None
        return _regrouped(parts, functools.partial(_summed, made))

    def _pooled(self, made: Value, depth: int) -> _Parts:
        op = made.node.op
        if op in (ops.add, ops.subtract) and _is_unbroadcast(made):
            return self._added(made, depth)
        if op in (ops.multiply, ops.power) and is_power_of_a_norm(made):
            return {SUM: []}
        # Any other function of one mean is weighted as that is. A `where` also keeps a sum.
        varying = [each for each in made.inputs[op is ops.where :] if each.kind]
        if len(varying) == 1 and varying[0].kind is Kind.POOLED and not varying[0].node.shape:
            first, *others = self.parts(varying[0], depth)
            if not others and (op is ops.where or first.form is Form.COUNT):
                return {first: []}
        return {MEAN: []}

    def _added(self, total: Value, depth: int) -> _Parts:
        rest = []
        # A loop that adds to a loss makes a long chain, so this does not recurse along it.
        while total.node.op in (ops.add, ops.subtract) and _is_unbroadcast(total):
            first, second = total.inputs
            rest.append((second, total.node.op is ops.subtract))
            total = first.opened() if first.kind is Kind.POOLED else first
            if total.kind is not Kind.POOLED:
                break
        each = [(self.parts(x, depth), sign) for x, sign in [(first, False), *reversed(rest)]]
        parts = _merged([_negated(parts) if is_negated else parts for parts, is_negated in each])
        if SUM not in parts:
            return parts
        # Beside a plain sum, a factor is the weight of a term, whatever its value.
        return _regrouped(parts, lambda each: SUM if each.form is Form.FACTOR else each)

    def _scaled(self, made: Value, inputs: list[Value], depth: int) -> _Parts | None:
        divides = made.node.op is ops.divide
        position = 0 if divides else int(not inputs[0].kind)
        x, other = inputs[position], inputs[1 - position]
        is_pooled = x.kind is Kind.POOLED
        if not x.kind or (other.node.shape and not is_pooled):
            return None
        is_constant = other.opened().node.op in (ops.constant, ops.size)
        if divides and is_constant and (divisor := self._mean_of(x.opened(), other)):
            return {divisor: []}
        if not divides and inverse_count(x):
            position, x, other = 1 - position, other, x
        count = count_in(other) if divides else inverse_count(other)
        if other.kind and not count:
            return None
        parts = _through(made, position, self.parts(x, depth))
        if count:
            is_plain = all(each.form is not Form.COUNT for each in parts)
            return {counted(count) if is_plain else MEAN: []}
        number = None if is_constant and not is_pooled else other.number()
        if number is None or not 0 < number < math.inf:
            return parts
        if not divides:
            change = functools.partial(self._scalings.multiplied, made, 1 - position, number)
            return _regrouped(parts, change)
        is_of_one = x.kind is Kind.ONE_SAMPLE and number != 1
        if is_of_one and number % self._samples:
            return parts
        is_own = is_of_one and number in own_sizes(x)  # The sample's length, and not the batch's.
        return _regrouped(parts, lambda old: self._scalings.divided(made, number, old, is_own))

    def _normaliser(self, factors: list[Value], depth: int) -> Divisor | None:
        """Find the count in `losses * (mask / mask.sum())`."""
        kinds = [x.kind for x in factors]
        if sorted(kinds) != [Kind.PER_SAMPLE, Kind.NORMALISED]:
            return None
        first, *others = self.parts(factors[kinds.index(Kind.NORMALISED)], depth)
        return first if first.form is Form.COUNT and not others else None

    def _mean_of(self, total: Value, size: Value) -> Divisor | None:
        """Recognise `mean`, which divides a sum over the samples by a constant."""
        if total.node.op is not ops.sum or not pools(total):
            return None
        if (summed := total.inputs[0]).kind is Kind.SELECTED:
            return Divisor(Form.COUNT, total, name="selected", weight=size.number())
        self.rows_of_means.update(summed.node.shape[summed.spread.axis or 0 :][:1])
        return MEAN


def _summed(made: Value, divisor: Divisor) -> Divisor:
    op = made.node.op
    if isinstance(divisor.weight, Value) and divisor.weight.node.shape:
        return divisor if op not in (ops.sum, ops.concatenate, *REARRANGING) else MEAN
    if divisor is SUM and made.kind >= Kind.PER_SAMPLE:
        return NOT_SUMMED  # A stack of single samples.
    return SUM if divisor is NOT_SUMMED and op is ops.sum and pools(made) else divisor


def _contracts_the_samples(product: Value) -> bool:
    """Whether it sums over them, as a dot product and `x.T @ x` do."""
    if {x.kind for x in product.inputs} != {Kind.PER_SAMPLE}:
        return False
    return product.node.type.size == 1 or [x.spread.axis for x in product.inputs] == [1, 0]


def _is_unbroadcast(x: Value) -> bool:
    return bool(inputs := x.inputs) and all(each.node.shape == x.node.shape for each in inputs)


def _through(x: Value, position: int, parts: _Parts, other: Any = Value.tensor) -> _Parts:
    """Apply the op of `x`, which is linear in one input, to each part of that."""

    def applied(addends: list[Callable[[], Tensor]]) -> Tensor:
        inputs = [_added(addends) if n == position else other(y) for n, y in enumerate(x.inputs)]
        return apply(x.node.op, *inputs, **dict(x.node.attributes))

    return {divisor: [functools.partial(applied, addends)] for divisor, addends in parts.items()}


def _placed(x: Value, position: int, parts: _Parts) -> _Parts:
    """Put each part of one input of a concatenation among zeros."""
    return _through(x, position, parts, lambda y: constant(0, y.node.dtype, y.node.shape))


def _negated(parts: _Parts) -> _Parts:
    def negated(addends: list[Callable[[], Tensor]]) -> Tensor:
        return -_added(addends)

    return {divisor: [functools.partial(negated, addends)] for divisor, addends in parts.items()}


def _merged(several: list[_Parts]) -> _Parts:
    found: _Parts = {}
    for divisor, addends in itertools.chain.from_iterable(each.items() for each in several):
        found.setdefault(divisor, []).extend(addends)
    return found


def _regrouped(parts: _Parts, change: Callable[[Divisor], Divisor]) -> _Parts:
    return _merged([{change(divisor): addends} for divisor, addends in parts.items()])


def _added(addends: list[Callable[[], Tensor]]) -> Tensor:
    return functools.reduce(operator.add, [make() for make in addends])
