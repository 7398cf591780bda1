"""Whether a Python number in a loss can be a count of the batch, by how it is written.

Its value does not tell: with 100 samples, `total / 1000` and `total / (10 * len(x))` are alike.
"""

import dis
import enum
import functools
import inspect
import itertools
from types import CodeType, FunctionType
from typing import Any

from pullback._base.thread_state import ThreadState
from pullback._graph.sizes import decided
from pullback.train import _dependencies

_UNPACKING = ("UNPACK_SEQUENCE", "UNPACK_EX", "FOR_ITER", "COPY")


class Written(enum.IntEnum):
    """An expression is the highest of its parts."""

    LITERAL = enum.auto()  # 1000
    SETTING = enum.auto()  # SCALE, self.scale, len(dataset), x.shape[1]
    UNKNOWN = enum.auto()  # The argument of a function, or a variable that a loop counts up.
    SIZE = enum.auto()  # len(x), x.shape[0], x.size


class _Settings(ThreadState):
    """What the loss and the metrics can reach before any batch, which so is no count of one."""

    known: frozenset[Any] = frozenset()


settings = _Settings()


def settings_in(functions: Any) -> frozenset[Any]:
    """Return the numbers that some functions hold, and as `(code, name)` their own variables."""
    flat, found = _dependencies.flatten(functions, _dependencies.DEPENDENCIES), set[Any]()
    for value, owner, key in zip(flat.values, flat.owners, flat.keys, strict=True):
        if type(value) is FunctionType and _dependencies.is_users(value.__module__):
            codes = _dependencies.nested_code(value.__code__)
            found.update(x for code in codes for x in code.co_consts if type(x) in (int, float))
        elif type(value) in (int, float):
            found.add(value)
            if type(function := flat.values[owner]) is FunctionType:
                found.add((function.__code__, key))
    return frozenset(found)


def how_written(code: CodeType, offset: int, position: int, number: float) -> Written:
    """Look at the left (0) or right (1) operand of the operator at an offset."""
    written, outer = _operand(code, offset, position)
    if written > Written.SETTING or not outer:
        return written
    # Arguments and the variables of a closure are settings only if they were there before.
    known = settings.known
    if all((code, name) in known for name in outer) or (decided(number) in known and number > 2):
        return Written.SETTING
    return Written.UNKNOWN


_Reading = tuple[Written, frozenset[str]]  # With the variables that come from outside the code.
_UNKNOWN: _Reading = Written.UNKNOWN, frozenset()


@functools.lru_cache(maxsize=1024)
def _operand(code: CodeType, offset: int, position: int) -> _Reading:
    steps = [step for step in _instructions(code) if step.offset <= offset]
    if (operator := steps.pop()).opname != "BINARY_OP" or operator.is_jump_target:
        return _UNKNOWN
    for _ in range(2 - position):
        if not (operand := _pop_expression(steps)):
            return _UNKNOWN
    return _expression(operand, code, frozenset())


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for step in dis.get_instructions(code) for x in _unfused(step)]


def _expression(steps: list[dis.Instruction], code: CodeType, seen: frozenset[str]) -> _Reading:
    has_variable = any(_is_variable(step) and step.argval != "self" for step in steps)
    pairs = list(itertools.pairwise([*steps, _instructions(code)[-1]]))
    if has_variable and any(itertools.starmap(_reads_a_size, pairs)):
        return Written.SIZE, frozenset()
    bare = {x.argval for x, after in pairs if _is_variable(x) and after.opname != "LOAD_ATTR"}
    has_name = any(step.opcode in dis.hasname for step in steps)
    own: _Reading = Written.SETTING if has_name else Written.LITERAL, frozenset()
    return _highest([own, *(_variable(name, code, seen | {name}) for name in bare - seen)])


def _variable(name: str, code: CodeType, seen: frozenset[str]) -> _Reading:
    """A variable is all that is assigned to it."""
    whole, parts = _instructions(code), list[_Reading]()
    if name in (*inspect.getargs(code).args, *code.co_freevars):
        parts.append((Written.SETTING, frozenset({name})))
    loops = [(x.argval, x.offset) for x in whole if x.opcode in dis.hasjrel and x.argval < x.offset]
    for n, store in enumerate(whole):
        if not _is_store(store) or store.argval != name:
            continue
        if any(start <= store.offset <= end for start, end in loops):
            return _UNKNOWN
        if steps := [] if store.is_jump_target else _pop_expression(whole[:n]):
            parts.append(_expression(steps, code, seen))
            continue
        # With branches, or as one of a tuple, it may be anything that its statement mentions.
        before = itertools.dropwhile(_is_store, whole[n::-1])
        steps = list(itertools.takewhile(lambda x: not _is_store(x), before))[::-1]
        parts.append(min(_expression(steps, code, seen), _UNKNOWN, key=lambda x: x[0]))
    return _highest(parts or [_UNKNOWN])


def _highest(parts: list[_Reading]) -> _Reading:
    return max(x for x, _ in parts), frozenset().union(*(outer for _, outer in parts))


def _is_store(step: dis.Instruction) -> bool:
    return _is_variable(step) and step.opname.startswith("STORE_")


def _unfused(step: dis.Instruction) -> list[dis.Instruction]:
    """From Python 3.13 on, one instruction may name two variables."""
    if not (_is_variable(step) and isinstance(step.argval, tuple)):
        return [step]
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    return [
        step._replace(opname=f"{verb}_FAST", opcode=dis.opmap[f"{verb}_FAST"], argval=name)
        for verb, name in zip(verbs, step.argval, strict=True)
    ]


def _pop_expression(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Take the last instructions that leave one value, or none if they have branches."""
    taken, values = list[dis.Instruction](), 0
    while steps and values < 1:
        taken.insert(0, step := steps.pop())
        values += dis.stack_effect(step.opcode, step.arg)
    has_branch = any(step.opcode in dis.hasjrel or step.is_jump_target for step in taken[1:])
    is_a_part = any(step.opname in _UNPACKING or _is_store(step) for step in taken)
    return [] if has_branch or is_a_part or values != 1 else taken


def _reads_a_size(step: dis.Instruction, after: dis.Instruction) -> bool:
    is_later_axis = after.opname.startswith("LOAD_") and type(after.argval) is int and after.argval
    return step.argval in ("len", "size") or (step.argval == "shape" and not is_later_axis)


def _is_variable(step: dis.Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree
