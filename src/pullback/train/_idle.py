"""Proving that a function of `(event, run)` ignores an event.

A step that nobody listens to can be replayed whole, and most such functions act on one event.
"""

import dis
import sys
from collections.abc import Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

from pullback._base import trees
from pullback._capture.proof import is_immutable
from pullback.train._events import Event

# With jumps, these compare values and do nothing else.
_COMPARING = frozenset(
    """RESUME NOP NOT_TAKEN EXTENDED_ARG COPY COPY_FREE_VARS MAKE_CELL POP_TOP TO_BOOL UNARY_NOT
    LOAD_CONST LOAD_SMALL_INT BUILD_TUPLE BUILD_LIST COMPARE_OP IS_OP CONTAINS_OP RETURN_VALUE
    RETURN_CONST""".split()  # noqa: SIM905
)
_MOST_STEPS = 256
_Chain = list[str]  # A global or a cell, and the attributes that are read from it.


class FunctionHandler:
    """Calls a function with one event, and notes the instructions that its first call runs."""

    def __init__(self, function: FunctionType, event: Event) -> None:
        self._function, self._event = function, event
        self._code: Any = None
        self._compared: list[tuple[_Chain, Any]] | None = None  # If that is all that it did.

    def __call__(self, run: Any) -> None:
        if self._code is self._function.__code__ or sys.gettrace():
            self._function(self._event, run)
        else:
            self._watch(run)

    def is_idle(self) -> bool:
        """Whether a call now would only compare the event with constants, and return."""
        if self._compared is None or self._code is not self._function.__code__:
            return False
        compared = self._compared
        return not compared or all(self._value_of(chain) is value for chain, value in compared)

    def _watch(self, run: Any) -> None:
        code = self._code = self._function.__code__
        steps, self._compared = {x.offset: x for x in dis.get_instructions(code)}, None
        ran: list[dis.Instruction] = []

        def note(frame: FrameType, kind: str, argument: object) -> Any:
            if frame.f_code is not code:
                return None
            frame.f_trace_opcodes = True
            if kind == "opcode":
                ran.append(steps[frame.f_lasti])
                if len(ran) > _MOST_STEPS or _chains_in(ran, code.co_varnames[0]) is None:
                    ran.clear()
                    sys.settrace(None)  # It does something, which must run as usual.
            return note

        sys.settrace(note)
        try:
            self._function(self._event, run)
        finally:
            if sys.gettrace() is note:  # A breakpoint may have started a debugger.
                sys.settrace(None)
        # A variable of the function's own, such as the run, is no constant.
        chains = _chains_in(ran, code.co_varnames[0]) if ran else None
        if chains is not None and not any(chain[0] in code.co_cellvars for chain in chains):
            compared = [(chain, self._value_of(chain)) for chain in chains]
            self._compared = compared if all(is_immutable(x) for _, x in compared) else None

    def _value_of(self, chain: _Chain) -> Any:
        value = trees.get_child(self._function, chain[0])
        for name in chain[1:]:
            if value is Event:
                value = Event.__members__.get(name, trees.MISSING)
            else:
                value = vars(value).get(name, trees.MISSING) if type(value) is ModuleType else None
        return trees.MISSING if value is None else value


def _chains_in(steps: Sequence[dis.Instruction], event: str) -> list[_Chain] | None:
    """Return the names that some instructions read, or None if they do more than compare."""
    chains: list[_Chain] = []
    is_in_chain = False
    for step in steps:
        name, was_in_chain, is_in_chain = step.opname, is_in_chain, False
        if name.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == event:
            continue
        if name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            chains.append([step.argval])
            is_in_chain = True
        elif name == "LOAD_ATTR" and was_in_chain:
            chains[-1].append(step.argval)
            is_in_chain = True
        elif name not in _COMPARING and "JUMP" not in name:
            return None
    return chains
