"""Where in the user's program something happened."""

import contextlib
import copy
import dis
import functools
import os
import sys
from types import CodeType
from typing import NamedTuple

import numpy as np

from pullback._base.thread_state import ThreadState, guard

PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The user's line is the innermost one outside of these.
_NOT_THE_USER = (
    PACKAGE + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    "<frozen ",  # Such as the machinery of imports.
    contextlib.__file__,
    copy.__file__,
    functools.__file__,
)


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, name: str) -> bool:
        return self.setdefault(name, name.startswith(_NOT_THE_USER))


library_files = _LibraryFiles()


class Source(NamedTuple):
    """An instruction of the user's code, with the module that was running."""

    code: CodeType
    offset: int
    module_path: str = ""

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    def __str__(self) -> str:
        place = f"{self.code.co_filename.removeprefix(os.getcwd() + os.sep)}:{self.line}"
        return f"{place}, in {self.module_path}" if self.module_path else place


class _SourceScope(ThreadState):
    def __init__(self) -> None:
        self.source: Source | None = None
        self.module_path = ""
        self.device: str | None = None


scope = _SourceScope()
guard(scope, "device")


def here() -> Source:
    """Return the user's innermost running line."""
    if (source := scope.source) is not None:
        return source
    frame = sys._getframe(1)
    while library_files[frame.f_code.co_filename] and (caller := frame.f_back):
        frame = caller
    return tuple.__new__(Source, (frame.f_code, frame.f_lasti, scope.module_path))


def is_library(code: CodeType) -> bool:
    return library_files[code.co_filename]


def is_discarded(name: str) -> bool:
    """Whether the running function was called as `name(...)` by a statement that does no more."""
    caller = sys._getframe(2)
    return _discards(caller.f_code, caller.f_lasti, name)


@functools.lru_cache(maxsize=1024)
def _discards(code: CodeType, offset: int, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    done = [step for step in steps if step.offset <= offset]
    if steps[len(done)].opname != "POP_TOP":
        return False
    # What is called starts where the call does. In `items.extend(map(name, xs))` it is `extend`.
    return any(step.argval == name and _start(step) == _start(done[-1]) for step in done)


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def attributed_to(source: Source | None) -> contextlib.AbstractContextManager[None]:
    """Make derived work, such as a derivative, speak of the line that it derives from."""
    return scope.changed(source=source)
