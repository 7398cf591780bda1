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
    SETTING = enum.auto()  # SCALE, self.scale, len(dataset)
    SIZE = enum.auto()  # len(x), x.shape[0], x.size
    UNKNOWN = enum.auto()  # A local variable, or the argument of a function.


@functools.lru_cache(maxsize=1024)
def how_written(code: CodeType, offset: int, position: int) -> Written:
    """Look at the left (0) or right (1) operand of the operator at an offset."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    is_after_branch = steps[-1].is_jump_target
    if steps.pop().opname != "BINARY_OP" or is_after_branch:
        return Written.UNKNOWN
    for _ in range(2 - position):
        operand = _pop_expression(steps)
    if not operand:
        return Written.UNKNOWN
    if not any(step.opcode in dis.hasname or _is_variable(step) for step in operand):
        return Written.LITERAL
    has_variable = any(_is_variable(step) and step.argval != "self" for step in operand)
    if has_variable and any(step.argval in ("len", "shape", "size") for step in operand):
        return Written.SIZE
    pairs = itertools.zip_longest(operand, [step.opname for step in operand[1:]])
    is_bare = any(_is_variable(step) and after != "LOAD_ATTR" for step, after in pairs)
    return Written.UNKNOWN if is_bare else Written.SETTING


def _pop_expression(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Take the last instructions that leave one value, or none if they have branches."""
    taken, values = list[dis.Instruction](), 0
    while steps and values < 1:
        taken.insert(0, step := steps.pop())
        values += dis.stack_effect(step.opcode, step.arg)
    has_branch = any(step.opcode in dis.hasjrel or step.is_jump_target for step in taken[1:])
    return [] if has_branch or values != 1 else taken


def _is_variable(step: dis.Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree
