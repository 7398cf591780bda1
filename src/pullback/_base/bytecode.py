"""What the instruction that a frame is running does, and what becomes of its result.

Where the answer is not plain from the bytecode, there is none.
"""

import bisect
import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_IGNORED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_LAST = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_LOADS = ("LOAD_FAST", "LOAD_NAME")
_STORES = ("STORE_FAST", "STORE_NAME")
_MAKERS = ("CALL", "BINARY_", "UNARY_", "LOAD_ATTR")
_KEY_SLOTS = {"STORE_SUBSCR": 1, "STORE_SLICE": 2}
_SEES_VARIABLES = {"locals", "globals", "vars", "eval", "exec", "breakpoint"}


class AssignmentTarget(NamedTuple):
    """What a statement changes in place: a variable, or with no `name`, an expression's value."""

    name: str | None
    is_used_later: bool = False
    is_borrowed: bool = False  # The stack has no reference of its own.
    is_unpacked: bool = False  # As in `for i, row in enumerate(x)`.


class _Instruction(NamedTuple):
    name: str
    argument: Any
    effect: int
    instruction: dis.Instruction


class _Write(NamedTuple):
    """Positions: of the statement's start, of the step that gives its target, and of its end."""

    first: int
    target: int
    last: int


class Listing:
    """A function's instructions, each doing one thing."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self._code, self._handlers = code, bytecode.exception_entries
        self._steps = [step for each in bytecode for step in _steps_of(each)]
        self._offsets = [step.instruction.offset for step in self._steps]
        self._jumps = {
            n: self._from(step.argument)
            for n, step in enumerate(self._steps)
            if step.instruction.opcode in dis.hasjrel
        }
        self._joins = set(self._jumps.values())
        self._writes = {n: write for n in range(len(self._steps)) if (write := self._write(n))}
        self._targets: dict[int, AssignmentTarget | None] = {}

    def operator(self, offset: int) -> str | None:
        """Return the binary operator that is running, such as "%" or "+="."""
        step = self._steps[self._at(offset)]
        return step.instruction.argrepr if step.name == "BINARY_OP" else None

    def callee(self, offset: int) -> str | None:
        """Return the name of what is being called: "f" for `f(x)` and for `module.f(x)`."""
        n, height = self._at(offset), 0
        if self._steps[n].name not in ("CALL", "CALL_KW"):
            return None
        for step in reversed(self._steps[: n + 1]):
            if height >= -1 and step.name.startswith("LOAD_"):
                return str(step.argument)
            height += step.effect
        return None

    def target(self, offset: int) -> AssignmentTarget | None:
        """Return the target of a running `target[key] = value` or `target += value`."""
        if (n := self._at(offset)) not in self._targets:
            self._targets[n] = self._target(self._writes[n]) if n in self._writes else None
        return self._targets[n]

    def is_written_into(self, offset: int) -> bool:
        """Whether the running call is that of `f(x)[key] = value` or `f(x).T[i][j] = value`."""
        return self._at(offset) in self._written_into

    @functools.cached_property
    def _written_into(self) -> set[int]:
        found = set()
        for write in self._writes.values():
            n, height = write.target, 0
            while n >= 0 and height < 1 and n + 1 not in self._joins:
                if height == 0:
                    found.add(n)
                n, height = n - 1, height + self._steps[n].effect
        return found

    def _at(self, offset: int) -> int:
        n = bisect.bisect_right(self._offsets, offset) - 1
        return n + (self._steps[n].name == "PRECALL")  # Python 3.11 may make the call there.

    def _from(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def _start(self, end: int, count: int) -> int | None:
        """Return where the steps before `end` begin to push its top `count` operands."""
        while count > 0:
            if end == 0 or end in self._joins:
                return None
            end -= 1
            count -= self._steps[end].effect
        return end

    def _write(self, n: int) -> _Write | None:
        step, end, last = self._steps[n], n, n
        if step.name in _KEY_SLOTS:
            while self._steps[end - 1].name == "SWAP":  # Then it is `target[key] += value`.
                end -= 1
            above, operands = _KEY_SLOTS[step.name] + (end < n), _KEY_SLOTS[step.name] + 2
        elif (
            step.name == "BINARY_OP"
            and step.instruction.argrepr.endswith("=")
            and self._steps[n + 1].name.startswith(_STORES)
        ):
            above, operands, last = 1, 2, n + 1
        else:
            return None
        if (after := self._start(end, above)) is None or after in self._joins:
            return None
        return _Write(self._start(end, operands) or after - 1, after - 1, last)

    def _target(self, write: _Write) -> AssignmentTarget | None:
        step = self._steps[write.target]
        if not step.name.startswith(_LOADS):
            return AssignmentTarget(None) if step.name.startswith(_MAKERS) else None
        name = step.argument
        return AssignmentTarget(
            name, self._is_used(step, write.last + 1), "BORROW" in step.name, self._unpacks(name)
        )

    def _is_used(self, load: _Instruction, start: int) -> bool:
        """Whether a variable's object may be used from here on, other than to change it again."""
        name, is_global = load.argument, load.name == "LOAD_NAME"
        if _SEES_VARIABLES.intersection(self._code.co_names) or (
            is_global and name in _names_within(self._code)
        ):
            return True
        own = {
            n
            for write in self._writes.values()
            if self._steps[write.target].name.startswith(_LOADS)
            and self._steps[write.target].argument == name
            for n in range(write.first, write.last + 1)
        }
        queue, seen, is_replaced = [start], {start}, False
        for n in queue:
            step = self._steps[n]
            if n not in own and step.name.startswith(_LOADS + _STORES) and step.argument == name:
                if step.name.startswith(_LOADS):
                    return True
                is_replaced = True
            else:
                queue += (following := self._successors(n) - seen)
                seen |= following
        return is_global and not is_replaced  # A global outlives its code.

    def _successors(self, n: int) -> set[int]:
        offset = self._offsets[n]
        found = {self._from(x.target) for x in self._handlers if x.start <= offset < x.end}
        if n in self._jumps:
            found.add(self._jumps[n])
        if not self._steps[n].name.startswith(_LAST) and n + 1 < len(self._steps):
            found.add(n + 1)
        return found

    def _unpacks(self, name: str) -> bool:
        is_unpacking = False
        for step in self._steps:
            if not step.name.startswith("STORE_"):
                is_unpacking = step.name.startswith("UNPACK_")
            elif is_unpacking and step.argument == name:
                return True
        return False


listing = functools.lru_cache(maxsize=256)(Listing)


def _steps_of(instruction: dis.Instruction) -> list[_Instruction]:
    name, argument = instruction.opname, instruction.argval
    if name in _IGNORED:
        return []
    if name.count("FAST") == 2:  # Two in one, such as STORE_FAST_LOAD_FAST.
        middle = max(name.rfind("_LOAD"), name.rfind("_STORE"))
        halves = zip((name[:middle], name[middle + 1 :]), argument, strict=True)
        return [
            _Instruction(half, x, 1 if "LOAD" in half else -1, instruction) for half, x in halves
        ]
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    return [_Instruction(name, argument, effect, instruction)]


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that some code, or the code within it, names."""
    return {*code.co_names, *_names_within(code)}


def _names_within(code: CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return {name for each in inner for name in names_in(each)}
