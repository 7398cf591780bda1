"""Splitting a loss or a metric into terms that can each be joined over batches.

A term is a sum over the batch, divided by a count, by the number of samples or by nothing. The
value for several batches is each term's sums added up, and divided by its counts added up.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pullback._graph import ops
from pullback._graph.node import Node
from pullback._graph.types import float64
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import where
from pullback._tensor.shape import broadcast_to, concat, stack
from pullback._tensor.tensor import Tensor
from pullback.train._dependence import Dependence, Kind, Value, is_over_samples

# Terms are named by numbers, which ranks can exchange in a tensor. These two are fixed.
SAMPLES, TOTAL = "0", "1"

_DEEPEST = 100
_LINEAR = ops.identity, ops.convert, ops.without_derivative, ops.negative, ops.reshape, ops.sum
_GUARDS = ops.add, ops.maximum, ops.multiply, ops.divide, ops.where
_ROUNDING = 1e-6


class Term(NamedTuple):
    """A `weight` is a count, unless it has doubt and is the same in all batches."""

    value: Tensor
    weight: Tensor
    has_doubt: bool = False

    def tally(self) -> Tensor:
        return tally_of(self.weight, self.has_doubt)


def split(value: Tensor, dependence: Dependence) -> dict[str, Term]:
    """Return terms that add up to `value`, by names that hold from one batch to the next."""
    terms, seen, splitter = {}, collections.Counter[str](), _Splitter(dependence)
    for divisor, addends in splitter.parts(dependence.value_of(value), 0).items():
        name, weight = divisor.name, divisor.weight
        if divisor.form is _Form.SAMPLES:
            is_over_targets = splitter.rows_of_means == {dependence.target_rows}
            weight = dependence.target_rows if is_over_targets else dependence.samples
        elif divisor.form is not _Form.TOTAL:
            seen[name] += 1
            name = str(2 + zlib.crc32(f"{name} {seen[name]}".encode()))
        weight = weight.tensor() if isinstance(weight, Value) else _as_input(weight)
        terms[name] = Term(_added(addends), weight, divisor.has_doubt)
    if SAMPLES not in terms:  # A term that only some batches have is a mean over all.
        terms[SAMPLES] = Term(constant(0, value.dtype, value.shape), _as_input(dependence.samples))
    return terms


def main_name(names: Any) -> str:
    """Name the term that stands for the whole, where something belongs to no one term."""
    return next((name for name in names if name != SAMPLES), SAMPLES)


def tally_of(weight: Tensor, has_doubt: bool = False) -> Tensor:
    """Return `[weight, weight ** 2, 1, doubt]`, which adds up over batches."""
    weight = apply(ops.without_derivative, astype(weight, float64))
    rest = [constant(x, float64, weight.shape) for x in (1, has_doubt)]
    return stack([weight, weight * weight, *rest])


def divisor_of(tally: Tensor) -> Tensor:
    """Return what divides the sum of `weight * value` over the batches of a tally."""
    weight, batches = tally[0], where(tally[2] == 0, 1, tally[2])
    return where(weight == 0, 1, where(_is_count(tally), weight, weight / batches))


def sums_of(value: Tensor, weight: Tensor, has_doubt: bool, so_far: Tensor | None) -> Tensor:
    """Return a term's `[*tally, weight * value, value]`, added to any sums so far."""
    value, tally = astype(value, float64), tally_of(weight, has_doubt)
    if tally.shape[1:] != value.shape:
        tally = stack([broadcast_to(row, value.shape) for row in tally])
    # With `chain`, a mean over nothing adds zero even if it is NaN.
    sums = concat([tally, stack([apply(ops.chain, tally[0], value), value])])
    return sums if so_far is None else so_far + sums


def upgraded(pair: Tensor) -> Tensor:
    """Return the sums for a `[total, weight]` from a snapshot of version 1."""
    return concat([tally_of(pair[1]), pair[:1], pair[:1]])


def joined(sums: Any) -> Any:
    """Return a term's value for all the batches of its sums, which are a NumPy array."""
    mean = np.divide(sums[4], sums[0], out=np.zeros_like(sums[0]), where=sums[0] != 0)
    return np.where(_is_count(sums), mean, sums[5])


def _as_input(number: float) -> Tensor:
    return from_array(np.array(number, np.float64))


def _is_count(tally: Any) -> Any:
    weight, squares, batches, doubt = (tally[n] for n in range(4))
    return (doubt == 0) | (batches * squares > weight * weight * (1 + 1e-12))


class _Form(enum.Enum):
    PER_SAMPLE = enum.auto()  # Not summed yet.
    TOTAL = enum.auto()
    SAMPLES = enum.auto()  # A mean over the samples, or anything that is not understood.
    COUNT = enum.auto()
    NUMBER = enum.auto()  # Divided by a Python number, which may be a count.
    FACTOR = enum.auto()  # Multiplied by one over the number of samples.


@dataclasses.dataclass(frozen=True)
class _Divisor:
    """Parts with equal divisors make one term."""

    form: _Form
    key: Any = None
    name: str = dataclasses.field(default="", compare=False)
    weight: Any = dataclasses.field(default=1, compare=False)
    has_doubt: bool = dataclasses.field(default=False, compare=False)


_PER_SAMPLE, _SAMPLES = _Divisor(_Form.PER_SAMPLE), _Divisor(_Form.SAMPLES, name=SAMPLES)
_TOTAL = _Divisor(_Form.TOTAL, name=TOTAL, has_doubt=True)
# Tensors are made only once it is known that there are several terms.
_Parts = dict[_Divisor, list[Callable[[], Tensor]]]


class _Splitter:
    def __init__(self, dependence: Dependence) -> None:
        self._dependence, self._samples = dependence, max(dependence.samples, 1)
        self._sizes = self._samples, dependence.target_rows or self._samples
        self.rows_of_means: set[int] = set()
        self._found: dict[Value, _Parts] = {}
        self._unused: list[Value] | None = None

    def parts(self, x: Value, depth: int) -> _Parts:
        if x not in self._found:
            is_understood = x.kind and depth < _DEEPEST
            parts = self._parts(x, x.opened(), depth + 1) if is_understood else {_SAMPLES: []}
            if not depth:  # What is per sample at the top is that of a batch of one.
                parts = _regrouped(parts, lambda each: _SAMPLES if each is _PER_SAMPLE else each)
            self._found[x] = {next(iter(parts)): [x.tensor]} if len(parts) == 1 else parts
        return self._found[x]

    def _parts(self, x: Value, made: Value, depth: int) -> _Parts:
        op, inputs = made.node.op, made.inputs
        if op in (ops.multiply, ops.divide) and inputs:
            if parts := self._scaled(made, inputs, depth):
                return parts
        elif op in _LINEAR and inputs and (x.kind is Kind.POOLED or op is not ops.reshape):
            parts = _through(made, 0, self.parts(inputs[0], depth))
            return _regrouped(parts, functools.partial(_summed, made.node))
        if x.kind is not Kind.POOLED:
            return {_SAMPLES if x.kind is Kind.NORMALISED else _PER_SAMPLE: []}
        if op in (ops.add, ops.subtract) and _is_unbroadcast(made):
            return self._added(made, depth)
        # Any other function of one mean is weighted as that is. A `where` also keeps a sum.
        varying = [each for each in inputs[op is ops.where :] if each.kind]
        if len(varying) == 1 and varying[0].kind is Kind.POOLED and not varying[0].node.shape:
            first, *others = self.parts(varying[0], depth)
            if not others and (op is ops.where or first.form is _Form.COUNT):
                return {first: []}
        return {_SAMPLES: []}

    def _added(self, total: Value, depth: int) -> _Parts:
        rest = []
        # A loop that adds to a loss makes a long chain, so this does not recurse along it.
        while total.node.op in (ops.add, ops.subtract) and _is_unbroadcast(total):
            first, second = total.inputs
            rest.append((second, total.node.op is ops.subtract))
            total = first.opened() if first.kind is Kind.POOLED else first
            if not total.kind:
                break
        parts: _Parts = {}
        for x, is_negated in [(first, False), *reversed(rest)]:
            for divisor, addends in self.parts(x, depth).items():
                made = [functools.partial(_negated, addends)] if is_negated else addends
                parts[divisor] = [*parts.get(divisor, ()), *made]
        if _TOTAL not in parts:
            return parts
        # Beside a plain sum, a factor is the weight of a term, whatever its value.
        return _regrouped(parts, lambda each: _TOTAL if each.form is _Form.FACTOR else each)

    def _scaled(self, made: Value, inputs: list[Value], depth: int) -> _Parts | None:
        divides = made.node.op is ops.divide
        position = 0 if divides else int(not inputs[0].kind)
        x, other = inputs[position], inputs[1 - position]
        is_pooled = x.kind is Kind.POOLED
        if not x.kind or (other.node.shape and not is_pooled):
            return None
        is_constant = other.opened().node.op is ops.constant
        if divides and is_constant and (divisor := self._mean_of(x.opened(), other)):
            return {divisor: []}
        count = _count_in(other) if divides else None
        if other.kind and not count:
            return None
        parts = _through(made, position, self.parts(x, depth))
        if count:
            is_plain = all(each.form is not _Form.COUNT for each in parts)
            return {_counted(count) if is_plain else _SAMPLES: []}
        number = None if is_constant and not is_pooled else other.number()
        if number is None or not 0 < number < math.inf:
            return parts
        by = self._divided if divides else self._multiplied
        return _regrouped(parts, functools.partial(by, number))

    def _mean_of(self, total: Value, size: Value) -> _Divisor | None:
        """Recognise `mean`, which divides a sum over the samples by a constant."""
        if total.node.op is not ops.sum or not total.inputs or not is_over_samples(total.node):
            return None
        if (kind := total.inputs[0].kind) is Kind.SELECTED:
            return _Divisor(_Form.COUNT, total, "selected", size.number())
        if kind <= Kind.POOLED:
            return None
        self.rows_of_means.update(total.inputs[0].node.shape[:1])
        return _SAMPLES

    def _divided(self, number: float, old: _Divisor) -> _Divisor:
        if old.form in (_Form.SAMPLES, _Form.COUNT):
            return old
        if count := self._count_read_as(number):
            return _counted(count)
        number *= old.weight if old.form is _Form.NUMBER else 1
        has_doubt = all(number % size for size in self._sizes)
        return _Divisor(_Form.NUMBER, number, "number", number, has_doubt)

    def _multiplied(self, number: float, old: _Divisor) -> _Divisor:
        for size, share in itertools.product(self._sizes, (1, 2)):
            if old in (_TOTAL, _PER_SAMPLE) and abs(number * share * size - 1) < _ROUNDING:
                return _Divisor(_Form.FACTOR, share * size, "factor", share * size, size <= 2)
        return old

    def _count_read_as(self, number: float) -> Value | None:
        """Find the count behind `int(mask.sum())`. Equal ones take turns."""
        if self._unused is None:
            self._unused = list(filter(_count_in, self._dependence.unused()))
        for x in self._unused:
            if (read := float(x.node.value.view())) == number or (read, number) == (0, 1):
                self._unused = [*(each for each in self._unused if each is not x), x]
                return x
        return None


def _count_in(x: Value, depth: int = _DEEPEST) -> Value | None:
    """Return the sum over the batch in a divisor, without what scales it or keeps it from zero."""
    made = x.opened()
    op, inputs = made.node.op, made.inputs
    if not inputs or not depth:
        return x if x.kind is Kind.POOLED and made.node in x.scope.outermost.paths else None
    if op is ops.sum:
        is_count = inputs[0].kind in (Kind.PER_SAMPLE, Kind.SELECTED) and is_over_samples(made.node)
        # A mask that NumPy has made is not known to come from the batch.
        is_unknown = not x.kind and not x.node.shape and not inputs[0].inputs
        if is_count or is_unknown:
            return x
    elif op is ops.add and all(each.kind for each in inputs):
        return x if all(_count_in(each, depth // 2) for each in inputs) else None
    if op in _LINEAR:
        found = _count_in(inputs[0], depth - 1)
        return found and (found if x.node.shape == inputs[0].node.shape else x)
    operands = inputs[op is ops.where :]
    varying = [each for each in operands if each.kind]
    if op in _GUARDS and len(varying) == 1 and (op is not ops.divide or operands[0].kind):
        return _count_in(varying[0], depth - 1)
    return None


def _counted(count: Value) -> _Divisor:
    sources: set[Any] = set()
    key = count.origin(sources)
    return _Divisor(_Form.COUNT, key, str(sorted(map(str, sources))), count)


def _summed(node: Node, divisor: _Divisor) -> _Divisor:
    if isinstance(divisor.weight, Value) and divisor.weight.node.shape:
        return divisor if node.op not in (ops.sum, ops.reshape) else _SAMPLES
    is_pooled = node.op is ops.sum and is_over_samples(node)
    return _TOTAL if is_pooled and divisor is _PER_SAMPLE else divisor


def _is_unbroadcast(x: Value) -> bool:
    return bool(inputs := x.inputs) and all(each.node.shape == x.node.shape for each in inputs)


def _through(x: Value, position: int, parts: _Parts) -> _Parts:
    """Apply the op of `x`, which is linear in one input, to each part of that."""

    def applied(addends: list[Callable[[], Tensor]]) -> Tensor:
        inputs = [_added(addends) if n == position else y.tensor() for n, y in enumerate(x.inputs)]
        return apply(x.node.op, *inputs, **dict(x.node.attributes))

    return {divisor: [functools.partial(applied, addends)] for divisor, addends in parts.items()}


def _regrouped(parts: _Parts, change: Callable[[_Divisor], _Divisor]) -> _Parts:
    found: _Parts = {}
    for divisor, addends in parts.items():
        found.setdefault(change(divisor), []).extend(addends)
    return found


def _added(addends: list[Callable[[], Tensor]]) -> Tensor:
    return functools.reduce(operator.add, [make() for make in addends])


def _negated(addends: list[Callable[[], Tensor]]) -> Tensor:
    return -_added(addends)
