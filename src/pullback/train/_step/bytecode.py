"""Cutting a function's instructions into expressions, on each supported Python."""

import dis
import functools
import inspect
from types import CodeType

Steps = list[dis.Instruction]

_UNPACKING = "UNPACK_SEQUENCE", "UNPACK_EX", "FOR_ITER", "COPY"


@functools.lru_cache(maxsize=64)
def instructions(code: CodeType) -> Steps:
    steps = (x for step in dis.get_instructions(code) for x in _unfused(step))
    return [x for x in steps if x.opname != "EXTENDED_ARG"]


def up_to(code: CodeType, offset: int) -> Steps:
    return [step for step in instructions(code) if step.offset <= offset]


def pop_expression(steps: Steps) -> Steps:
    """Take the last instructions that leave one value, or none if they have branches."""
    taken, values = Steps(), 0
    while steps and values < 1:
        taken.insert(0, step := steps.pop())
        values += dis.stack_effect(step.opcode, step.arg)
    has_branch = any(step.opcode in dis.hasjrel or step.is_jump_target for step in taken[1:])
    is_a_part = any(step.opname in _UNPACKING or is_store(step) for step in taken)
    return [] if has_branch or is_a_part or values != 1 else taken


def operands(steps: Steps) -> tuple[Steps, Steps] | None:
    """Return those of the binary operator that some instructions end with."""
    *rest, last = steps
    if last.opname != "BINARY_OP" or last.is_jump_target:
        return None
    right = pop_expression(rest)
    return (pop_expression(rest) if right else []), right


def argument(caller: CodeType, offset: int, callee: CodeType, name: str) -> Steps | None:
    """Return what a call gives a parameter: nothing for a default, or None if it is unclear."""
    *steps, call = up_to(caller, offset)
    if call.opname not in ("CALL", "CALL_KW") or call.is_jump_target:
        return None
    if steps[-1].opname == "PRECALL":
        steps.pop()
    has_keywords = call.opname == "CALL_KW" or steps[-1].opname == "KW_NAMES"
    keywords = caller.co_consts[steps.pop().arg or 0] if has_keywords else ()
    given = [pop_expression(steps) for _ in range(call.arg or 0)][::-1]
    function = next((x for x in reversed(steps) if x.opname != "PUSH_NULL"), None)
    if not all(given) or function is None or function.argval != callee.co_name:
        return None
    parameters = inspect.getargs(callee).args
    if "." in callee.co_qualname.rpartition("<locals>.")[2]:  # A method, which may be static.
        if function.opname not in ("LOAD_METHOD", "LOAD_ATTR") or parameters[0] != "self":
            return None
        parameters = parameters[1:]
    names = [*parameters[: len(given) - len(keywords)], *keywords]
    return given[names.index(name)] if name in names else []


def loops_around(code: CodeType, offset: int) -> list[Steps]:
    """Return what each loop around an instruction iterates over. It is empty if that is unknown."""
    whole = instructions(code)
    starts = {x.argval for x in whole if x.opcode in dis.hasjrel and x.argval <= offset <= x.offset}
    heads = (next(n for n, x in enumerate(whole) if x.offset >= start) for start in sorted(starts))
    return [pop_expression(whole[: n - 1]) if whole[n].opname == "FOR_ITER" else [] for n in heads]


def is_variable(step: dis.Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree


def is_store(step: dis.Instruction) -> bool:
    return is_variable(step) and step.opname.startswith("STORE_")


def is_a_target(step: dis.Instruction) -> bool:
    """From Python 3.13 on, the first `_` in `_, _, x = shape` is dropped, and not stored."""
    return is_store(step) or step.opname == "POP_TOP"


def _unfused(step: dis.Instruction) -> Steps:
    """From Python 3.13 on, one instruction may name two variables."""
    if not (is_variable(step) and isinstance(step.argval, tuple)):
        return [step]
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    return [
        step._replace(opname=f"{verb}_FAST", opcode=dis.opmap[f"{verb}_FAST"], argval=name)
        for verb, name in zip(verbs, step.argval, strict=True)
    ]
