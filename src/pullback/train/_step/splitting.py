"""Finding the terms of a loss or a metric in its graph."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._graph import ops
from pullback._graph.ops import composite
from pullback._graph.sizes import call, decided, is_size
from pullback._graph.types import float64
from pullback._tensor.applying import apply, from_array
from pullback._tensor.creation import constant
from pullback._tensor.tensor import Tensor
from pullback.train._step.dependence import Dependence, Value
from pullback.train._step.kinds import Kind
from pullback.train._step.numbers import Written, how_written
from pullback.train._step.terms import SAMPLES, TOTAL, Term

_DEEPEST, _DEEPEST_NORM = 100, 16
_REARRANGING = ops.reshape, ops.slice, ops.transpose
_LINEAR = ops.identity, ops.convert, ops.without_derivative, ops.negative, ops.sum, *_REARRANGING
_GUARDS = ops.add, ops.maximum, ops.multiply, ops.divide, ops.where
_ROUNDING = 1e-6


def split(value: Tensor, dependence: Dependence) -> dict[str, Term]:
    """Return terms that add up to `value`, by names that hold from one batch to the next."""
    whole = dependence.value_of(value)  # This settles which axis has the samples.
    terms, seen, splitter = {}, collections.Counter[str](), _Splitter(dependence)
    for divisor, addends in splitter.parts(whole, 0).items():
        name, weight = divisor.name, divisor.weight
        if divisor.form is _Form.SAMPLES:
            rows = splitter.rows_of_means
            is_over_targets = bool(rows) and all(x == dependence.target_rows for x in rows)
            weight = dependence.target_rows if is_over_targets else dependence.samples
        elif divisor.form is not _Form.TOTAL:
            seen[name] += 1
            name = str(2 + zlib.crc32(f"{name} {seen[name]}".encode()))
        weight = weight.tensor() if isinstance(weight, Value) else _as_input(weight)
        terms[name] = Term(_added(addends), weight, divisor.has_doubt)
    if SAMPLES not in terms:  # A term that only some batches have is a mean over all.
        terms[SAMPLES] = Term(constant(0, value.dtype, value.shape), _as_input(dependence.samples))
    return terms


def _as_input(number: float) -> Tensor:
    return constant(number, float64) if is_size(number) else from_array(np.array(number, float64))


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
    key: Any = dataclasses.field(default=None, hash=False)  # Sizes in it must be compared.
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
        is_of_one = bool(inputs) and inputs[0].kind is Kind.ONE_SAMPLE
        if op in (ops.multiply, ops.divide) and inputs:
            if parts := self._scaled(made, inputs, depth):
                return parts
        elif op in _LINEAR and inputs:
            if x.kind is Kind.POOLED or is_of_one or op not in _REARRANGING:
                parts = _through(made, 0, self.parts(inputs[0], depth))
                return _regrouped(parts, functools.partial(_summed, made))
        elif op is ops.concatenate and inputs and (x.kind is Kind.POOLED or is_of_one):
            parts = _merged([_placed(made, n, self.parts(y, depth)) for n, y in enumerate(inputs)])
            return _regrouped(parts, functools.partial(_summed, made))
        if x.kind is Kind.ONE_SAMPLE:
            if op is ops.add and inputs and inputs[0].number() == 0:
                return self.parts(inputs[1], depth)
            return {_TOTAL: []}  # Whatever it is, it is one addend of a total.
        if op is ops.multiply and (divisor := self._normaliser(inputs, depth)):
            return {divisor: []}
        if op is ops.matmul and made.node.type.size == 1 and _are_per_sample(inputs):
            return {_TOTAL: []}  # A dot product.
        if x.kind is not Kind.POOLED:
            return {_SAMPLES if x.kind is Kind.NORMALISED else _PER_SAMPLE: []}
        if op in (ops.add, ops.subtract) and _is_unbroadcast(made):
            return self._added(made, depth)
        if op in (ops.multiply, ops.power) and _is_power_of_a_norm(made):
            return {_TOTAL: []}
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
            if total.kind is not Kind.POOLED:
                break
        each = [(self.parts(x, depth), sign) for x, sign in [(first, False), *reversed(rest)]]
        parts = _merged([_negated(parts) if is_negated else parts for parts, is_negated in each])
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
        is_constant = other.opened().node.op in (ops.constant, ops.size)
        if divides and is_constant and (divisor := self._mean_of(x.opened(), other)):
            return {divisor: []}
        if not divides and _inverse_count(x):
            position, x, other = 1 - position, other, x
        count = _count_in(other) if divides else _inverse_count(other)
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
        written = how_written(*made.node.source[:2], 1 - position, number)
        if number == self._dependence.time_steps:  # Then `len(x)` counts no samples.
            written = min(written, Written.SETTING)
        if divides and x.kind is Kind.ONE_SAMPLE and number != 1:
            if number % self._samples:
                return parts
            if number in _own_sizes(x):  # It may be the sample's length, and not the batch's.
                written = Written.LITERAL
        return _regrouped(parts, functools.partial(by, number, written))

    def _normaliser(self, factors: list[Value], depth: int) -> _Divisor | None:
        """Find the count in `losses * (mask / mask.sum())`."""
        kinds = [x.kind for x in factors]
        if sorted(kinds) != [Kind.PER_SAMPLE, Kind.NORMALISED]:
            return None
        first, *others = self.parts(factors[kinds.index(Kind.NORMALISED)], depth)
        return first if first.form is _Form.COUNT and not others else None

    def _mean_of(self, total: Value, size: Value) -> _Divisor | None:
        """Recognise `mean`, which divides a sum over the samples by a constant."""
        if total.node.op is not ops.sum or not _pools(total):
            return None
        if (summed := total.inputs[0]).kind is Kind.SELECTED:
            return _Divisor(_Form.COUNT, total, "selected", size.number())
        self.rows_of_means.update(summed.node.shape[summed.spread.axis or 0 :][:1])
        return _SAMPLES

    def _divided(self, number: float, written: Written, old: _Divisor) -> _Divisor:
        if old.form in (_Form.SAMPLES, _Form.COUNT):
            return old
        if written is not Written.LITERAL and (count := self._count_read_as(number)):
            return _counted(count)
        has_doubt = not self._counts_samples(number, written)
        if old.form is _Form.NUMBER:
            number, has_doubt = number * old.weight, has_doubt and old.has_doubt
        return _Divisor(_Form.NUMBER, (number, has_doubt), "number", number, has_doubt)

    def _counts_samples(self, number: float, written: Written) -> bool:
        if written in (Written.LITERAL, Written.SETTING):
            return written is Written.SETTING and number in self._sizes
        units = (1, math.log(2)) if written is Written.SIZE else (1,)  # Nats or bits.
        ratios = [number / size / unit for size in self._sizes for unit in units]
        return bool(decided(call(_has_a_whole_number, *ratios)))

    def _multiplied(self, number: float, written: Written, old: _Divisor) -> _Divisor:
        if written in (Written.LITERAL, Written.SETTING):
            return old
        if old is _SAMPLES and written is Written.SIZE and number in self._sizes:
            return _TOTAL
        if written is Written.SIZE and number <= 1:
            return self._divided(1 / number, written, old)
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


def _has_a_whole_number(*numbers: float) -> bool:
    return any(math.isclose(x, round(x), rel_tol=_ROUNDING / 8) for x in numbers)


def _count_in(x: Value, depth: int = _DEEPEST) -> Value | None:
    """Return the sum over the batch in a divisor, without what scales it or keeps it from zero."""
    made = x.opened()
    op, inputs = made.node.op, made.inputs
    if not inputs or not depth:
        return x if x.kind is Kind.POOLED and made.node in x.scope.outermost.paths else None
    if op is ops.sum:
        is_count = _pools(made) and inputs[0].kind is not Kind.NORMALISED
        # A mask that NumPy has made is not known to come from the batch.
        is_unknown = not x.kind and not x.node.shape
        if is_count or is_unknown:
            return x
    elif op is ops.add and x.kind is Kind.POOLED and inputs[1].kind is Kind.ONE_SAMPLE:
        return x  # A loop over the samples has added it up.
    elif op is ops.add and all(each.kind for each in inputs):
        return x if all(_count_in(each, depth // 2) for each in inputs) else None
    elif op is ops.subtract and not inputs[0].kind:  # All but the padding.
        return x if _count_in(inputs[1], depth - 1) else None
    if op in _LINEAR:
        found = _count_in(inputs[0], depth - 1)
        return found and (found if x.node.shape == inputs[0].node.shape else x)
    operands = inputs[op is ops.where :]
    varying = [each for each in operands if each.kind]
    if op in _GUARDS and len(varying) == 1 and (op is not ops.divide or operands[0].kind):
        return _count_in(varying[0], depth - 1)
    return None


def _inverse_count(x: Value) -> Value | None:
    """Return the count in `1 / count`."""
    made = x.opened()
    is_inverse = x.kind is Kind.POOLED and made.node.op is ops.divide and not made.node.shape
    inputs = made.inputs if is_inverse else []
    return _count_in(inputs[1]) if inputs and not inputs[0].kind else None


def _counted(count: Value) -> _Divisor:
    sources: set[Any] = set()
    key = count.origin(sources)
    return _Divisor(_Form.COUNT, key, str(sorted(map(str, sources))), count)


def _summed(made: Value, divisor: _Divisor) -> _Divisor:
    op = made.node.op
    if isinstance(divisor.weight, Value) and divisor.weight.node.shape:
        return divisor if op not in (ops.sum, ops.concatenate, *_REARRANGING) else _SAMPLES
    if divisor is _TOTAL and made.kind >= Kind.PER_SAMPLE:
        return _PER_SAMPLE  # A stack of single samples.
    return _TOTAL if divisor is _PER_SAMPLE and op is ops.sum and _pools(made) else divisor


def _pools(reduction: Value) -> bool:
    """Whether it goes over the samples."""
    return reduction.kind is Kind.POOLED and any(x.kind > Kind.POOLED for x in reduction.inputs)


def _is_power_of_a_norm(x: Value) -> bool:
    """Whether this undoes the root of a sum over the samples, as `norm(x) ** 2` does."""
    return math.isclose(_degree(x, False, _DEEPEST_NORM), 1, rel_tol=_ROUNDING)


def _degree(x: Value, is_under_a_root: bool, depth: int) -> float:
    """Return which power of such a sum this is, or NaN."""
    made = x.opened()
    op, inputs = made.node.op, made.inputs
    if not x.kind:
        return 0
    if not (inputs and depth):
        return math.nan
    if _pools(made):  # Against overflow, a norm divides by the greatest element, and multiplies.
        return 0 if op is ops.max else 1 if op is ops.sum and is_under_a_root else math.nan
    if op in (ops.sqrt, composite.safe_sqrt, ops.power):
        exponent = (inputs[1].number() or math.nan) if op is ops.power else 0.5
        return exponent * _degree(inputs[0], is_under_a_root or exponent < 1, depth - 1)
    if op in (ops.multiply, ops.where, *_LINEAR):
        return sum(_degree(y, is_under_a_root, depth - 1) for y in inputs[op is ops.where :])
    return math.nan


def _own_sizes(x: Value) -> tuple[int, ...]:
    """Return the sizes of the array that one sample's number is a sum of."""
    while not (x := x.opened()).node.shape and (varying := [y for y in x.inputs if y.kind]):
        if x.node.op is ops.divide:
            return ()
        x = varying[0]
    return *x.node.shape, x.node.type.size


def _are_per_sample(values: list[Value]) -> bool:
    return {x.kind for x in values} == {Kind.PER_SAMPLE}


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


def _regrouped(parts: _Parts, change: Callable[[_Divisor], _Divisor]) -> _Parts:
    return _merged([{change(divisor): addends} for divisor, addends in parts.items()])


def _added(addends: list[Callable[[], Tensor]]) -> Tensor:
    return functools.reduce(operator.add, [make() for make in addends])
