"""What divides a sum over the samples: a count, which makes it a mean, or a mere scale."""

import dataclasses
import enum
import math
from typing import Any

from pullback._base.errors import warn
from pullback._graph.sizes import call, decided, hint_of
from pullback.train._step.dependence import Dependence
from pullback.train._step.hints import learner
from pullback.train._step.kinds import Kind
from pullback.train._step.numbers import Basis, Provenance, provenance_of
from pullback.train._step.patterns import count_in
from pullback.train._step.terms import SAMPLES, TOTAL
from pullback.train._step.values import Value

_ROUNDING = 1e-6


class Form(enum.Enum):
    PER_SAMPLE = enum.auto()  # Not summed yet.
    TOTAL = enum.auto()
    SAMPLES = enum.auto()  # A mean over the samples, or anything that is not understood.
    COUNT = enum.auto()  # Divided by a sum over the batch, such as that of a mask.
    NUMBER = enum.auto()  # Divided by a Python number.
    FACTOR = enum.auto()  # Multiplied by a number that may be one over that of the samples.


@dataclasses.dataclass(frozen=True)
class Divisor:
    """Parts of a loss with equal divisors make one term. The last fields are those of a `Term`."""

    form: Form
    key: Any = dataclasses.field(default=None, hash=False)  # Sizes in it must be compared.
    ranks: int = 1  # How many each divide their part of the sum by the whole batch's size.
    name: str = dataclasses.field(default="", compare=False)
    weight: Any = dataclasses.field(default=1, compare=False)
    has_doubt: bool = dataclasses.field(default=False, compare=False)


NOT_SUMMED, MEAN = Divisor(Form.PER_SAMPLE), Divisor(Form.SAMPLES, name=SAMPLES)
SUM = Divisor(Form.TOTAL, name=TOTAL, has_doubt=True)


def counted(count: Value) -> Divisor:
    name = str(sorted(map(str, count.sources())))
    return Divisor(Form.COUNT, count.key(), name=name, weight=count)


class Scalings:
    """Says what becomes of a divisor when its sum is divided or multiplied by a Python number."""

    def __init__(self, dependence: Dependence) -> None:
        self._dependence, self._samples = dependence, max(dependence.samples, 1)
        self._sizes = self._samples, dependence.target_rows or self._samples
        self._counts_read: list[Value] | None = None

    def divided(self, op: Value, number: float, old: Divisor, is_literal: bool = False) -> Divisor:
        if old.form in (Form.SAMPLES, Form.COUNT):
            return old
        found = Provenance(Basis.LITERAL) if is_literal else self._provenance(op, 1, number)
        return self._divided(op, number, found, old)

    def multiplied(self, op: Value, position: int, number: float, old: Divisor) -> Divisor:
        """The number is the operand at `position`."""
        found = self._provenance(op, position, number)
        if found.basis is Basis.LITERAL:
            return old
        if old.form in (Form.SAMPLES, Form.COUNT):  # `mean * len(x)`
            is_undone = found.basis is Basis.SHAPE and found.power > 0
            return SUM if is_undone and self._is_a_count(op, number, found) else old
        if found.power < 0:  # `1 / len(x) * total`
            inverse = found._replace(power=-found.power, factor=1 / (found.factor or 1))
            return self._divided(op, 1 / number, inverse, old)
        if number < 1 and (count := self._count_read_as(1 / number)):
            return counted(count)
        if found.basis >= Basis.UNTRACED and old in (SUM, NOT_SUMMED):
            for size in [share * size for size in self._sizes for share in (1, 2)]:
                if abs(number * size - 1) < _ROUNDING:
                    return Divisor(Form.FACTOR, size, 1, "factor", size, self._samples <= 2)
        return old

    def _provenance(self, op: Value, position: int, number: float) -> Provenance:
        found = provenance_of(self._dependence.stack_of(op), position)
        # An argument that cannot be traced is a constant if the loss holds one of that value.
        if (
            found.basis is Basis.UNTRACED
            and number > 2
            and decided(number) in learner.hints.numbers
        ):
            return Provenance(Basis.CONSTANT)
        return found

    def _divided(self, op: Value, number: float, found: Provenance, old: Divisor) -> Divisor:
        if found.basis is not Basis.LITERAL and (count := self._count_read_as(number)):
            return counted(count)
        has_doubt, ranks = not self._is_a_count(op, number, found), old.ranks
        if found.basis is Basis.BATCH_SIZE and not has_doubt:
            ranks = learner.hints.ranks()
        if old.form is Form.NUMBER:
            number, has_doubt = number * old.weight, has_doubt and old.has_doubt
        return Divisor(Form.NUMBER, (number, has_doubt), ranks, "number", number, has_doubt)

    def _is_a_count(self, op: Value, number: float, found: Provenance) -> bool:
        """Whether the number grows with the batch."""
        if found.basis is Basis.LITERAL or found.power < 0:
            return False
        if found.basis is Basis.BATCH_SIZE:
            return found.power > 0
        if found.basis is Basis.CONSTANT:
            self._warn_if_the_batch_size(op, number)
            return False
        if found.basis is Basis.SHAPE and not self._reads_the_samples(op, number, found):
            return False
        units = {1, found.factor or 1, math.log(2) if found.basis is Basis.SHAPE else 1}  # Bits.
        ratios = [number / size / unit for size in self._sizes for unit in units]
        return bool(decided(call(_has_a_whole_number, *ratios)))

    def _reads_the_samples(self, op: Value, number: float, found: Provenance) -> bool:
        """Whether a size that is read from a shape can be that of the samples' axis."""
        if None in found.axes:
            return True
        axes, others, has_samples = [n for n in found.axes if n is not None], [], False
        for x in self._dependence.seen_by_the_loss():
            shape, own = x.node.shape, x.spread.axis if x.kind >= Kind.PER_SAMPLE else -1
            # Nobody counts samples by the last axis of a vector.
            for axis in [n for n in axes if -len(shape) * (len(shape) > 1) <= n < len(shape)]:
                if axis % len(shape) == (own or 0):
                    has_samples = True
                elif x.kind is not Kind.POOLED:
                    others.append(hint_of(shape[axis]))
        size = hint_of(number) / (found.factor or 1)
        if not has_samples or len(found.axes) > 1 or not any(_is_near(size, x) for x in others):
            return has_samples
        if self._dependence.batch_axis in found.axes:
            return any(_is_near(size, hint_of(x)) for x in self._sizes)
        self._warn_if_the_batch_size(op, size)
        return False

    def _warn_if_the_batch_size(self, op: Value, number: float) -> None:
        """A later batch, which may be short, can have such a size by chance."""
        hints, number = learner.hints, hint_of(number)
        if not self._dependence.joins_gradients or hints.position.batch:
            return
        sizes = *map(hint_of, self._sizes), hints.batch_size or 0
        if number > 1 and any(_is_near(number, x) for x in sizes):
            warn(
                f"This divides a sum over the batch by {number:g}, which is also the batch's size. "
                "It is taken for a scale, so the batches' gradients are added up. For their mean, "
                "divide by len(targets). To confirm the scale, multiply by one over it.",
                op.node.source,
            )

    def _count_read_as(self, number: float) -> Value | None:
        """Find the count behind `int(mask.sum())`. Equal ones take turns."""
        if self._counts_read is None:
            numbers = (x for x in self._dependence.unused() if x.kind is Kind.POOLED)
            known = (x for x in numbers if x.node.value is not None and not x.node.shape)
            self._counts_read = list(filter(count_in, known))
        for x in self._counts_read:
            read = float(x.node.value.view())
            if _is_near(read, decided(number)) or (read, number) == (0, 1):
                self._counts_read = [*(each for each in self._counts_read if each is not x), x]
                return x
        return None


def _is_near(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING / 4)


def _has_a_whole_number(*numbers: float) -> bool:
    return any(_is_near(x, round(x)) for x in numbers)
