"""Where a Python number in a loss came from, by the code that computed it.

Its value does not tell: with 100 samples, `total / 1000` and `total / (10 * len(x))` are alike.
So the expression is followed back through assignments, loops, closures and calls.
"""

import dis
import enum
import functools
import inspect
import itertools
import re
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import NamedTuple

from pullback.train._step import bytecode
from pullback.train._step.bytecode import Steps, is_store, is_variable
from pullback.train._step.hints import learner

# The code and the offset of an operator, and then of each call that led to it.
Stack = Sequence[tuple[CodeType, int]]

_BATCH_SIZE = re.compile(
    r"(batch|mb)_?(size|sz|len)|(^|_)m?bsz?$|^_?((mini_?|micro_?)?batch|num_graphs)$", re.IGNORECASE
)
# These name a batch's size only if they have its value.
_LETTERS = frozenset("BNMbnm")


class Basis(enum.IntEnum):
    """What a number is made from. An expression has the highest basis of its parts."""

    LITERAL = enum.auto()  # 1000
    CONSTANT = enum.auto()  # SCALE, self.scale, len(dataset)
    BATCH_SIZE = enum.auto()  # A constant whose name says so: args.batch_size
    UNTRACED = enum.auto()  # An argument whose caller is not known.
    DATA = enum.auto()  # A variable that a loop over the batch counts up.
    SHAPE = enum.auto()  # len(x), x.shape[1], x.size


class Provenance(NamedTuple):
    """A number is `factor * size ** power`, as far as the code shows."""

    basis: Basis
    power: int = 0
    factor: float = 1
    axes: frozenset[int | None] = frozenset()  # Those of a shape that it reads. None is all.


_LITERAL, _CONSTANT = Provenance(Basis.LITERAL), Provenance(Basis.CONSTANT)
_UNTRACED, _DATA = Provenance(Basis.UNTRACED, 1), Provenance(Basis.DATA, 1)


def provenance_of(stack: Stack, position: int) -> Provenance:
    """Trace the left (0) or right (1) operand of an operator."""
    operands = bytecode.operands(bytecode.up_to(*stack[0]))
    return _Frame(stack, frozenset()).expression(operands[position] if operands else [])


class _Frame(NamedTuple):
    stack: Stack
    seen: frozenset[str]  # The variables that are being traced already.

    @property
    def code(self) -> CodeType:
        return self.stack[0][0]

    def expression(self, steps: Steps) -> Provenance:
        if not steps:
            return _UNTRACED
        last = steps[-1]
        if len(steps) == 1 and type(last.argval) in (int, float) and last.opname == "LOAD_CONST":
            return Provenance(Basis.LITERAL, factor=last.argval)
        if len(steps) == 1 and is_variable(last):
            return self.variable(last.argval)
        if (operands := bytecode.operands(steps)) and all(operands):
            return _combined(last.argrepr.rstrip("="), *map(self.expression, operands))
        return self.mentioned_in(steps)

    def mentioned_in(self, steps: Steps) -> Provenance:
        """Any other expression, such as a call, may be made from all that it mentions."""
        pairs = list(itertools.pairwise([*steps, bytecode.instructions(self.code)[-1]]))
        axes = frozenset(axis for pair in pairs for axis in _axes_read(*pair))
        if axes and self._may_be_of_the_batch(steps):
            return Provenance(Basis.SHAPE, 1, axes=axes)
        bare = (x.argval for x, after in pairs if is_variable(x) and after.opname != "LOAD_ATTR")
        parts = [self.variable(name) for name in dict.fromkeys(bare)]
        if names := [x.argval for x in steps if x.opcode in dis.hasname]:
            parts.append(_named(names[-1]))
        keys = (x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str)
        return _highest([*parts, *map(_named, keys)])

    def variable(self, name: str) -> Provenance:
        """A variable is all that is assigned to it."""
        if name in self.seen:
            return _LITERAL
        inner, whole = self._replace(seen=self.seen | {name}), bytecode.instructions(self.code)
        parts = [
            inner._assigned(n) for n, x in enumerate(whole) if is_store(x) and x.argval == name
        ]
        if name in (*inspect.getargs(self.code).args, *self.code.co_freevars):
            parts.append(self._from_outside(name))
        found = _highest(parts or [_UNTRACED])
        is_named = found.basis <= Basis.CONSTANT and _BATCH_SIZE.search(name)
        return Provenance(Basis.BATCH_SIZE, 1) if is_named else found

    def _assigned(self, index: int) -> Provenance:
        whole = bytecode.instructions(self.code)
        store = whole[index]
        before = list(itertools.dropwhile(bytecode.is_a_target, whole[index::-1]))
        if before[0].opname == "UNPACK_SEQUENCE" and before[1].argval == "shape":
            return Provenance(Basis.SHAPE, 1, axes=frozenset([index - len(before)]))
        steps = [] if store.is_jump_target else bytecode.pop_expression(whole[:index])
        if steps:
            found = self.expression(steps)
        else:  # With branches, or as one of a tuple, it may be all that its statement mentions.
            statement = [*itertools.takewhile(lambda x: not is_store(x), before)][::-1]
            found = self.mentioned_in(statement)._replace(factor=1)
        if steps and not any(is_variable(x) and x.argval == store.argval for x in steps):
            return found
        # A loop's counter is as large as the loop is long.
        return _highest([found, *map(self._length, bytecode.loops_around(self.code, store.offset))])

    def _length(self, iterable: Steps) -> Provenance:
        if not iterable or any(x.opname == "LOAD_ATTR" for x in iterable):
            return _DATA if not iterable or self._may_be_of_the_batch(iterable) else _CONSTANT
        found = self.expression(iterable)
        return _DATA if found.basis is Basis.UNTRACED else found._replace(factor=1)

    def _from_outside(self, name: str) -> Provenance:
        code, callers = self.code, self.stack[1:]
        if name in code.co_freevars:
            for n, (caller, _) in enumerate(callers):
                if name in caller.co_cellvars:
                    return _Frame(callers[n:], frozenset()).variable(name)
        elif callers and (given := bytecode.argument(*callers[0], code, name)) is not None:
            return _Frame(callers, frozenset()).expression(given) if given else _named(name)
        return _named(name) if (code, name) in learner.hints.variables else _UNTRACED

    def _may_be_of_the_batch(self, steps: Steps) -> bool:
        names = {x.argval for x in steps if is_variable(x)} - {"self"}
        return any((self.code, name) not in learner.hints.variables for name in names)


def _named(name: str) -> Provenance:
    value = learner.hints.numbers_by_name.get(name)
    is_its_letter = name in _LETTERS and value in learner.hints.full_sizes
    if is_its_letter or _BATCH_SIZE.search(name):
        return Provenance(Basis.BATCH_SIZE, 1)
    return Provenance(Basis.CONSTANT, factor=value or 1)


def _combined(symbol: str, left: Provenance, right: Provenance) -> Provenance:
    found = _highest([left, right])
    if symbol == "*":
        return found._replace(power=left.power + right.power, factor=left.factor * right.factor)
    if symbol in ("/", "//") and right.factor:
        return found._replace(power=left.power - right.power, factor=left.factor / right.factor)
    if symbol == "**" and right.factor == -1:
        return found._replace(power=-left.power, factor=1 / (left.factor or 1))
    return found


def _highest(parts: Iterable[Provenance]) -> Provenance:
    def higher(one: Provenance, other: Provenance) -> Provenance:
        return max(other, one, key=lambda x: x.basis)._replace(axes=one.axes | other.axes)

    return functools.reduce(higher, parts, _LITERAL)


def _axes_read(step: dis.Instruction, after: dis.Instruction) -> list[int | None]:
    if step.argval == "shape":
        return [
            after.argval if after.opname == "LOAD_CONST" and type(after.argval) is int else None
        ]
    return [0] if step.argval == "len" else [None] if step.argval == "size" else []
