"""Whether a Python number in a loss can be a count of the batch, by how it is written.

Its value does not tell: with 100 samples, `total / 1000` and `total / (10 * len(x))` are alike.
"""

import dis
import enum
import functools
import itertools
from types import CodeType


class Written(enum.Enum):
    LITERAL = enum.auto()  # 1000
    SETTING = enum.auto()  # SCALE, self.scale, len(dataset), x.shape[1]
    SIZE = enum.auto()  # len(x), x.shape[0], x.size
    UNKNOWN = enum.auto()  # A local variable, or the argument of a function.


@functools.lru_cache(maxsize=1024)
def how_written(code: CodeType, offset: int, position: int) -> Written:
    """Look at the left (0) or right (1) operand of the operator at an offset."""
    steps = [
        x for step in dis.get_instructions(code) if step.offset <= offset for x in _unfused(step)
    ]
    if (operator := steps.pop()).opname != "BINARY_OP" or operator.is_jump_target:
        return Written.UNKNOWN
    for _ in range(2 - position):
        if not (operand := _pop_expression(steps)):
            return Written.UNKNOWN
    if not any(step.opcode in dis.hasname or _is_variable(step) for step in operand):
        return Written.LITERAL
    has_variable = any(_is_variable(step) and step.argval != "self" for step in operand)
    pairs = list(itertools.pairwise([*operand, operator]))
    if has_variable and any(itertools.starmap(_reads_a_size, pairs)):
        return Written.SIZE
    is_bare = any(_is_variable(step) and after.opname != "LOAD_ATTR" for step, after in pairs)
    return Written.UNKNOWN if is_bare else Written.SETTING


def _unfused(step: dis.Instruction) -> list[dis.Instruction]:
    """From Python 3.13 on, one instruction may name two variables."""
    if not (_is_variable(step) and isinstance(step.argval, tuple)):
        return [step]
    load = step._replace(opname="LOAD_FAST", opcode=dis.opmap["LOAD_FAST"])
    return [load._replace(argval=name) for name in step.argval]


def _pop_expression(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Take the last instructions that leave one value, or none if they have branches."""
    taken, values = list[dis.Instruction](), 0
    while steps and values < 1:
        taken.insert(0, step := steps.pop())
        values += dis.stack_effect(step.opcode, step.arg)
    has_branch = any(step.opcode in dis.hasjrel or step.is_jump_target for step in taken[1:])
    return [] if has_branch or values != 1 else taken


def _reads_a_size(step: dis.Instruction, after: dis.Instruction) -> bool:
    is_later_axis = after.opname.startswith("LOAD_") and type(after.argval) is int and after.argval
    return step.argval in ("len", "size") or (step.argval == "shape" and not is_later_axis)


def _is_variable(step: dis.Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree
